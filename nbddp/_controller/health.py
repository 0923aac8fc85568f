"""How a group is doing: what keeps it from running code or handing out values, and what the user can do about it."""

from __future__ import annotations

from collections.abc import Iterable

from .._protocol.messages import Where
from .._wording import listing, name_ranks, size, some
from ..errors import NbddpError, RankDied, RankTimeout
from .launch import node
from .rank_group import RankGroup
from .states import GroupState, RankState
from .stop import deadlock

_PING_SECONDS, _STATUS_SECONDS = 5.0, 1.0
_OTHER_MACHINES = (
    "`%ddp restart --keep` starts new ranks, with other `--hosts` if you give them, and carries it all over."
)


def require_ready(group: RankGroup) -> None:
    """Raise unless the group can run code."""
    for each in group.ranks:
        if (end := each.exit) and (end.with_node or not any(other.node and other.node.lost for other in group.ranks)):
            # No cell has told of a node that was lost between two of them.
            first = [f"{end.line(each.rank)}, so these ranks cannot run code.", *(end.details if end.with_node else ())]
            raise RankDied("\n".join(first + lines(group)), each.rank, end.exitcode)
    if not group.is_whole or group.state is not GroupState.READY:
        text = "\n".join(["These ranks cannot run code.", *lines(group)])
        raise RankTimeout(text, min(silent)) if (silent := group.silent) else NbddpError(text)


def require_reachable(group: RankGroup, rank: int) -> None:
    """Raise unless this rank can hand out values."""
    if end := group.ranks[rank].exit:
        raise RankDied("\n".join([f"{end.line(rank)}, and its variables are lost.", *lines(group)]), rank, end.exitcode)
    if rank in group.newcomers:
        raise NbddpError("\n".join([f"rank {rank} is new, and has yet to get its variables.", *lines(group)]))
    if rank in group.silent:
        raise RankTimeout("\n".join([f"rank {rank} cannot be reached.", *lines(group)]), rank)
    if group.ranks[rank].state is RankState.STUCK and not can_be_read(group, rank):
        raise NbddpError(
            "\n".join([f"rank {rank} is busy in code that does not let Python run.", *lines(group, [rank])])
        )


def can_be_read(group: RankGroup, rank: int) -> bool:
    handle = group.ranks[rank]
    if handle.exit or rank in group.newcomers | group.silent:
        return False
    return handle.state is not RankState.STUCK or bool(group.query([rank], Where, _PING_SECONDS))


def spoiled_lines(group: RankGroup) -> list[str]:
    spoiled = {each.rank: each.answer.damage.spoiled for each in group.ranks if each.answer.damage.spoiled}
    if not spoiled.keys() - set(group.in_state(RankState.DEAD)):
        return []
    names = listing(dict.fromkeys(name for each in spoiled.values() for name in each))
    return [
        f"Spoiled on {name_ranks(spoiled)}: {names}. That was computed from the garbage of an aborted collective, "
        "and cannot be pulled or saved from there. Use another rank's, load a checkpoint, or make it anew."
    ]


def lines(group: RankGroup, busy: Iterable[int] = ()) -> list[str]:
    found, fault = [*filter(None, [group.trouble]), *spoiled_lines(group)], group.fault
    if lost := [each.rank for each in group.ranks if each.has_lost_device and not each.exit]:
        found.insert(0, f"After this CUDA error, the values that {name_ranks(lost)} had on the GPU are lost.")
    dead, stuck = group.in_state(RankState.DEAD), group.in_state(RankState.STUCK)
    if silent := group.silent:
        handles = [group.ranks[rank] for rank in sorted(silent)]
        hosts, seconds = some(dict.fromkeys(each.host for each in handles)), max(each.quiet for each in handles)
        found.append(
            f"Nothing has been heard from {hosts} for {seconds:.0f} s. If the network is back within "
            f"{node.LOST_SECONDS:g} s in all, the ranks will work again, with their variables."
        )
    if partition := group.hosts.partition():
        found.append(f"{partition.words} If that changes, the ranks will work again, with their variables.")
    if unexplained := set(stuck) - silent - (fault.beyond_release if fault else set()):
        found.append(f"Nothing could stop {group.name(unexplained)}. If that changes, the ranks will work again.")
        found += [f"  {place}" for place in fault.stuck_places] if fault else []
    alive = sorted(set(range(len(group.ranks))) - {*dead, *busy, *silent, *group.newcomers})
    if not alive:
        return [*found, "No rank is left." if len(dead) == len(group.ranks) else _how_to_go_on(group)]
    damaged = {each.rank for each in group.ranks if each.has_lost_device or each.answer.damage.spoiled}
    rank = min(alive, key=lambda rank: (rank in damaged, rank in stuck))
    pull = f"`%ddp pull NAME --rank {rank}`, or Group.pull(name, rank={rank})"
    which = "Other values" if rank in damaged else "Values"
    return [*found, f"{which} can still be pulled from {name_ranks(alive)}: {pull}.", _how_to_go_on(group)]


def _how_to_go_on(group: RankGroup) -> str:
    if not group.is_connected:
        return _OTHER_MACHINES
    if not (ranks := group.to_replace):
        return "If that keeps failing, `%ddp restart --keep` starts new ranks with these variables."
    living = [rank for rank in ranks - group.newcomers if not group.ranks[rank].exit]
    kept = ", and carries over what can still be read there" if living else ""
    return f"The next %%ddp cell replaces {name_ranks(ranks)}{kept}."


def status_table(group: RankGroup) -> str:
    """For `%ddp status`."""
    memory, gpus, partition = group.hosts.memory(), group.hosts.placement.gpus, group.hosts.partition()
    rows = [("rank", "host", "pid", "device", "memory", "state")]
    for each in group.ranks:
        device = f"GPU {gpus[each.rank]}" if gpus else "cpu"
        nbytes = None if each.exit else memory.get(each.rank)
        if each.exit:
            state = f"dead: {each.exit.ending}"
        elif each.quiet >= node.QUIET_SECONDS:
            state = f"no answer for {each.quiet:.0f} s"
        elif each.has_lost_device or each.rank in group.newcomers:
            state = "its GPU is lost" if each.has_lost_device else "new, without variables"
        elif partition and each.rank in partition.ranks:
            state = f"cut off from {group.hosts.placement.hosts[0]}"
        else:
            state = each.state.name.lower()
        rows.append((str(each.rank), each.hostname, str(each.pid), device, size(nbytes) if nbytes else "-", state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    busy = {*group.in_state(RankState.RUNNING), *group.in_state(RankState.STUCK)} - group.unheard(node.QUIET_SECONDS)
    positions = group.query(busy, Where, _STATUS_SECONDS)
    places = deadlock.describe(positions, {}, busy - positions.keys(), stacks=True)
    return "\n".join([f"{group.hosts.placement}.", *table, *places])
