"""The table of `%ddp status`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._wording import size

if TYPE_CHECKING:
    from .._controller.rank_group import RankGroup


def table(group: RankGroup) -> str:
    from .._controller.launch.node import QUIET_SECONDS

    memory, gpus, partition = group.hosts.memory(), group.hosts.placement.gpus, group.hosts.partition()
    rows = [("rank", "host", "pid", "device", "memory", "state")]
    for each in group.ranks:
        device = f"GPU {gpus[each.rank]}" if gpus else "cpu"
        nbytes = None if each.exit else memory.get(each.rank)
        if each.exit:
            state = f"dead: {each.exit.ending}"
        elif each.quiet >= QUIET_SECONDS:
            state = f"no answer for {each.quiet:.0f} s"
        elif partition and each.rank in partition.ranks:
            state = f"cut off from {group.hosts.placement.hosts[0]}"
        else:
            state = each.state.name.lower()
        rows.append((str(each.rank), each.hostname, str(each.pid), device, size(nbytes) if nbytes else "-", state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{group.hosts.placement}.", *lines])
