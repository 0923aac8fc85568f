"""From the ranks' positions: who waits for whom, and whether that wait can ever end. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass

from .._wire.messages import Position
from .._words import name_ranks

# Stands for the name of a collective that is known only by the counts.
_UNNAMED = "collective"


@dataclass(frozen=True)
class Wait:
    """A rank is in `op`, which needs all of `ranks`, or any one of them if it is a send or recv."""

    op: str
    ranks: frozenset[int]
    # The group, and which of its collectives this is.
    slot: tuple[str, int] | None = None


def waits(positions: Mapping[int, Position]) -> dict[int, Wait]:
    found = {}
    for rank, position in positions.items():
        if position.exchange:
            found[rank] = Wait(position.exchange[0], frozenset(position.exchange[1]))
            continue
        for name, traffic in position.traffic.items():
            if not (traffic.pending or traffic.partial):
                continue
            counts = {other: _issued(positions[other], name) for other in traffic.members if other in positions}
            lead = traffic.issued - min(counts.values()) if traffic.partial else 0
            pending = (_UNNAMED,) * (lead - len(traffic.pending)) + traffic.pending
            if not pending:
                continue
            number = traffic.issued - len(pending) + 1
            late = {other for other, issued in counts.items() if issued < number}
            if late or rank not in found:
                found[rank] = Wait(pending[0], frozenset(late), (name, number))
    return found


def is_deadlock(positions: Mapping[int, Position], finished: Set[int]) -> bool:
    """Whether some rank waits for something that will never come. A rank that runs may yet do anything."""
    waiting = waits(positions)
    ops: dict[object, set[str]] = {}
    for rank, wait in waiting.items():
        if wait.slot:
            if wait.ranks & finished:
                return True
            members = positions[rank].traffic[wait.slot[0]].members
            ops.setdefault((wait.slot, members), set()).add(wait.op)
    if any(len(different - {_UNNAMED}) > 1 for different in ops.values()):
        return True
    stuck = {rank for rank in waiting if positions[rank].waiting and rank not in finished}
    while freed := {rank for rank in stuck if _may_end(rank, waiting[rank], positions, stuck | set(finished))}:
        stuck -= freed
    return bool(stuck)


def describe(positions: Mapping[int, Position], finished: Mapping[int, str]) -> list[str]:
    """A line for each set of ranks that are in the same place. `finished` says how each of those ended."""
    waiting = waits(positions)
    places: dict[str, list[int]] = {}
    for rank in sorted({*positions, *finished}):
        position, wait = positions.get(rank), waiting.get(rank)
        words = [finished[rank]] if rank in finished else []
        if wait:
            words.append(f"{'with an unfinished' if words else 'waiting in'} {wait.op}")
            words += [f"for {name_ranks(wait.ranks)}"] if wait.ranks else []
        if position and rank not in finished:
            words += [] if wait else ["running"]
            words += [f"while handling {position.handling},"] if position.handling else []
            words += [f"at {position.line}"] if position.line else []
        places.setdefault(" ".join(words), []).append(rank)
    return [f"{name_ranks(ranks)}: {place}" for place, ranks in places.items()]


def _issued(position: Position, group: str) -> int:
    return position.traffic[group].issued if group in position.traffic else 0


def _may_end(rank: int, wait: Wait, positions: Mapping[int, Position], still: Set[int]) -> bool:
    if wait.slot:
        return not wait.ranks & still
    # A transfer that both ends have started goes on, wherever their main threads are.
    offers = (offer for peer in wait.ranks & positions.keys() for offer in positions[peer].offers)
    return any(op != wait.op and rank in peers for op, peers in offers) or not wait.ranks <= still
