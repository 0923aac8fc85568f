"""The table of `%ddp status`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._wording import size

if TYPE_CHECKING:
    from .._controller.session import Session


def table(session: Session) -> str:
    session.catch_up()
    memory, gpus = session.crew.memory(), session.placement.gpus
    rift = session.crew.rift()
    unheard = session.quiet
    rows = [("rank", "host", "pid", "device", "memory", "state")]
    for member in session.crew.members:
        assert member.hello
        device = f"GPU {gpus[member.rank]}" if gpus else "cpu"
        nbytes = None if member.death else memory.get(member.rank)
        if member.death:
            state = f"dead: {member.death.ending}"
        elif member.rank in unheard:
            state = f"no answer for {member.quiet:.0f} s"
        elif rift and member.rank in rift.ranks:
            state = f"cut off from {session.placement.hosts[0]}"
        else:
            state = "stuck" if member.owes else "idle"
        rows.append(
            (str(member.rank), member.hello.host, str(member.pid), device, size(nbytes) if nbytes else "-", state)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{session.placement}.", *lines])
