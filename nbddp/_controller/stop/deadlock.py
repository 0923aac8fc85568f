"""From the ranks' positions: who waits for whom, and whether that wait can ever end. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

from ..._protocol.messages import Position
from ..._wording import name_ranks

# Stands for the name of a collective that is known only by the counts.
_UNNAMED = "collective"


@dataclass(frozen=True)
class Wait:
    """A rank is in `op`, which needs all of `ranks`, or any one of them if it is a send or recv."""

    op: str
    ranks: frozenset[int]
    # The group, and which of its collectives this is.
    slot: tuple[str, int] | None = None
    size: str = ""


def waits(positions: Mapping[int, Position]) -> dict[int, Wait]:
    found = {}
    for rank, position in positions.items():
        if position.exchange:
            found[rank] = Wait(position.exchange[0], frozenset(position.exchange[1]))
            continue
        for name, collectives in position.collectives.items():
            if not (collectives.pending or collectives.partial):
                continue
            counts = {other: _reached(positions[other], name) for other in collectives.members if other in positions}
            lead = collectives.issued - min(counts.values()) if collectives.partial else 0
            pending = (_UNNAMED,) * (lead - len(collectives.pending)) + collectives.pending
            if len(pending) == collectives.queued:
                continue
            number = collectives.issued - len(pending) + 1
            late = {other for other, reached in counts.items() if reached < number}
            if late or rank not in found:
                found[rank] = Wait(pending[0], frozenset(late), (name, number), collectives.size)
    return found


def is_deadlock(positions: Mapping[int, Position], finished: Set[int]) -> bool:
    """Whether some rank waits for something that will never come. A rank that runs may yet do anything."""
    return bool(stuck_ranks(positions, finished))


def stuck_ranks(positions: Mapping[int, Position], finished: Set[int], halted: Set[int] = frozenset()) -> set[int]:
    """Those whose wait can never end.

    A `halted` rank is being stopped. Whatever its peers issue from now on is no match for what it has under way.
    """
    waiting = waits(positions)
    certain = _mismatched(positions, waiting)
    for rank, wait in waiting.items():
        if wait.slot:
            absent = any(_issued(positions[other], wait.slot[0]) < wait.slot[1] for other in wait.ranks)
            is_certain = bool(wait.ranks & finished) or (rank in halted and absent)
        else:
            working = {other for other in wait.ranks & positions.keys() if positions[other].busy} - waiting.keys()
            is_certain = rank in halted and not _may_end(rank, wait, positions, wait.ranks - working)
        certain |= {rank} if is_certain else set()
    stuck = certain | {rank for rank in waiting if (positions[rank].waiting or rank in halted) and rank not in finished}
    while freed := {rank for rank in stuck - certain if _may_end(rank, waiting[rank], positions, stuck | {*finished})}:
        stuck -= freed
    return stuck


def describe(
    positions: Mapping[int, Position], finished: Mapping[int, str], unanswering: Set[int], *, stacks: bool = False
) -> list[str]:
    """A line for each set of ranks that are in the same place. `finished` says how each of those ended.

    With `stacks`, the lines that have led there follow it.
    """
    waiting = waits(positions)
    has_sizes = len({waiting[rank].size for rank in _mismatched(positions, waiting)} - {""}) > 1
    places: dict[str, list[int]] = {}
    for rank in sorted({*positions, *finished}):
        position, wait = positions.get(rank), waiting.get(rank)
        words = [finished[rank]] if rank in finished else []
        if wait:
            words.append(f"{'with an unfinished' if words else 'waiting in'} {wait.op}")
            words += [f"of {wait.size} elements"] if has_sizes and wait.size else []
            words += [f"for {name_ranks(wait.ranks)}"] if wait.ranks else []
        if position and rank not in finished:
            words += [] if wait else ["running"]
            words += [f"while handling {position.handling},"] if position.handling else []
            words += [f"at {position.line}"] if position.line else []
        callers = position.stack[-2::-1] if stacks and position and rank not in finished else ()
        places.setdefault("\n    called from ".join([" ".join(words), *callers]), []).append(rank)
    if unanswering:
        places["busy in code that does not let Python run"] = sorted(unanswering)
    return [f"{name_ranks(ranks)}: {place}" for place, ranks in places.items()]


def _issued(position: Position, group: str) -> int:
    return position.collectives[group].issued if group in position.collectives else 0


def _reached(position: Position, group: str) -> int:
    """Fewer than it has issued, while its GPU is behind."""
    return _issued(position, group) - (position.collectives[group].queued if group in position.collectives else 0)


def _mismatched(positions: Mapping[int, Position], waiting: Mapping[int, Wait]) -> set[int]:
    """The ranks that are at the same point of a group, but in different collectives or with different sizes."""
    together: dict[object, list[int]] = {}
    for rank, wait in waiting.items():
        if wait.slot:
            together.setdefault((wait.slot, positions[rank].collectives[wait.slot[0]].members), []).append(rank)
    found = set()
    for ranks in together.values():
        ops, sizes = {waiting[rank].op for rank in ranks}, {waiting[rank].size for rank in ranks}
        if len(ops - {_UNNAMED}) > 1 or len(sizes - {""}) > 1:
            found.update(ranks)
    return found


def _may_end(rank: int, wait: Wait, positions: Mapping[int, Position], still: Set[int]) -> bool:
    if wait.slot:
        return not wait.ranks & still
    # A transfer that both ends have started goes on, wherever their main threads are.
    offers = (offer for peer in wait.ranks & positions.keys() for offer in positions[peer].offers)
    return any(op != wait.op and rank in peers for op, peers in offers) or not wait.ranks <= still
