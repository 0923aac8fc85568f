"""The table of `%ddp status`."""

from __future__ import annotations

import psutil

from .._group.crew import Member
from .._group.session import Session
from .._host import deaths
from .._words import size


def table(session: Session) -> str:
    session.catch_up()
    rows = [("rank", "host", "pid", "device", "memory", "state")]
    for member in session.crew.members:
        assert member.hello and member.leader
        gpus = session.placement.gpus
        device = f"GPU {gpus[member.rank]}" if gpus else "cpu"
        state = f"dead: {deaths.ending(member.death.exitcode)}" if member.death else "stuck" if member.owes else "idle"
        rows.append((str(member.rank), member.hello.host, str(member.leader.pid), device, _memory(member), state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{session.placement}.", *lines])


def _memory(member: Member) -> str:
    if member.death or not member.leader:
        return "-"
    try:
        info = psutil.Process(member.leader.pid).memory_full_info()
    except psutil.Error:
        return "-"
    # Pages that ranks share with each other count in proportion.
    return size(getattr(info, "pss", info.rss))
