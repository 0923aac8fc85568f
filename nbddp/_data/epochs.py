"""Number a loader's passes and find their seeds, with the same result on every rank."""

from __future__ import annotations

import collections
import os
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

from .. import distributed
from .._serialization.environment import seeds
from . import cell_state


class _Counter:
    """Hands out numbers. One is spent only when its pass goes past the first batch, so a peek spends none."""

    def __init__(self, first: int = 0) -> None:
        self.next = first
        self.peeks = 0
        # Those of passes that have yielded nothing yet, as in zip(loader, loader).
        self.waiting: weakref.WeakKeyDictionary[Turn, int] = weakref.WeakKeyDictionary()

    def free(self) -> int:
        number, taken = self.next, set(self.waiting.values())
        while number in taken:
            number += 1
        return number

    def spend(self, number: int) -> None:
        self.next, self.peeks = max(self.next, number + 1), 0


@dataclass(eq=False)
class Turn:
    """One pass's numbers. `shift` moves the start of this rank's share, so that repeated peeks differ."""

    seed: int
    epoch: int
    shift: int = 0
    claims: tuple[tuple[_Counter, int], ...] = ()
    counted: bool = False


# For the present cell: the loaders that were made, and those without a seed that were used, by their looks.
_period: object = None
_made: collections.Counter[str] = collections.Counter()
_used: dict[str, _Counter] = {}


class Epochs:
    """`looks` describes the loader in terms that are the same on all ranks."""

    _salt: int | None

    def __init__(self, looks: str) -> None:
        self._looks, self._first = looks, 0
        _follow_period()
        _made[looks] += bool(cell_state.current)
        self._token = f"{cell_state.current.number} {_made[looks]} {looks}" if cell_state.current else uuid.uuid4().hex
        self._begin()

    def __getstate__(self) -> dict[str, Any]:
        # Iterating must not make a loader count as changed in place, or it would be sent to the ranks again.
        return {"_looks": self._looks, "_first": self._first, "_token": self._token}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def set(self, epoch: int) -> None:
        self._follow()
        self._first, self._counter = epoch, _Counter(epoch)
        if not cell_state.current:
            # What the ranks reached with their copies no longer applies.
            self._token = uuid.uuid4().hex
        cell_state.report(self._token, epoch)

    def upcoming(self, seed: int | None) -> Turn:
        """What the next pass would get."""
        common = self._follow()
        claims = [(self._counter, self._counter.free())]
        if seed is None:
            # Two loaders, or one that is made anew for each epoch, must not shuffle alike.
            if self._salt is None:
                others = _used.setdefault(self._looks, _Counter())
                claims.append((others, others.free()))
            salt = claims[-1][1] if self._salt is None else self._salt
            seed = cell_state.derive(common, salt) if salt else common
        peeks = max(counter.peeks for counter, _ in claims)
        return Turn(seed, claims[0][1], max(0, peeks - 1), tuple(claims))

    def take(self, seed: int | None) -> Turn:
        turn = self.upcoming(seed)
        for counter, number in turn.claims:
            counter.waiting[turn] = number
        if distributed.world_size() == 1:
            self.count(turn)
        return turn

    def note_first_batch(self, turn: Turn) -> None:
        for counter, _ in turn.claims:
            counter.waiting.pop(turn, None)
            counter.peeks += not turn.counted

    def count(self, turn: Turn) -> None:
        """The pass is more than a peek."""
        for counter, number in turn.claims:
            counter.waiting.pop(turn, None)
            counter.spend(number)
        if len(turn.claims) > 1 and self._salt is None and turn.claims[1][0] is _used.get(self._looks):
            self._salt = turn.claims[1][1]
        if turn.claims[0][0] is self._counter:
            cell_state.report(self._token, self._counter.next)
        turn.counted = True

    def _begin(self) -> None:
        self._counter = _Counter(self._first)
        self._salt = None
        self._era: object = None

    def _follow(self) -> int:
        """Catch up with a new cell or a new torch seed, and return the seed of loaders that have none."""
        common = _follow_period()
        era = (common, cell_state.current and cell_state.current.number)
        if era != self._era:
            levelled = cell_state.current.epochs if cell_state.current else {}
            self._counter, self._salt = _Counter(levelled.get(self._token, self._counter.next)), None
            self._era = era
        return common


def _follow_period() -> int:
    global _period
    period: tuple[int, int]
    if cell_state.current:
        period = (cell_state.current.seed, cell_state.current.number)
    elif "RANK" in os.environ or distributed.world_size() > 1:
        # A script's ranks often have torch seeds of their own.
        period = (0, 0)
    else:
        period = seeds.current()
    if period != _period:
        _made.clear()
        _used.clear()
        _period = period
    return period[0]
