"""Number a loader's epochs and find their seeds, with the same result on every rank."""

from __future__ import annotations

import collections
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .. import distributed
from .._serialization.environment import seeds
from . import cell_state, loader_state
from .cell_state import derive
from .loader_state import LoaderState

# With more peeks than this, they are how the loop takes its batches, and must not all get the same.
_MOST_PEEKS_BEFORE_RESUMING = 16


class _Sequence:
    """Hands out numbers.

    One is spent only when its epoch goes past the first batch, so a peek, `next(iter(loader))`, spends none.
    """

    def __init__(self, first: int = 0) -> None:
        self.next = first
        self.peeks = 0
        # The numbers of epochs that have yielded nothing yet, as in zip(loader, loader).
        self.waiting: weakref.WeakKeyDictionary[Epoch, int] = weakref.WeakKeyDictionary()

    def free(self) -> int:
        number, taken = self.next, set(self.waiting.values())
        while number in taken:
            number += 1
        return number


@dataclass(eq=False)
class Epoch:
    """One iteration over a loader. `shift` moves the start of this rank's share, so that repeated peeks differ."""

    counter: EpochCounter
    seed: int
    number: int
    shift: int
    # Whether the user gave the seed. If not, the loader's torch.Generator may decide instead.
    is_seeded: bool
    generator: Any
    # The number that it is to spend from the loader's sequence and, without a seed, from that of similar loaders.
    claims: list[tuple[_Sequence, int]]
    # The loaded state that it begins at, if any.
    resumes: LoaderState | None = None
    begun: bool = False
    counted: bool = False

    def seeds(self, world_size: int) -> tuple[int, int]:
        """The seed that the `world_size` ranks which split the epoch have in common, and this rank's own."""
        common, rank = derive(self.seed, self.number), distributed.rank()
        if self.generator is None or self.is_seeded:
            return common, derive(common, rank, self.shift)
        if world_size > 1:
            # Scripts seed it by rank, and a peek moves it, so it cannot decide an order that is to be split.
            return common, derive(common, rank, self.shift, self.generator.initial_seed())
        drawn = int(torch.empty((), dtype=torch.int64, device=self.generator.device).random_(generator=self.generator))
        return drawn, derive(drawn, rank)

    def note_batch(self) -> None:
        """A batch is asked for. With the second, the epoch is more than a peek."""
        if self.begun and not self.counted:
            self.counter.count(self)
        for sequence, _ in () if self.counted else self.claims:
            sequence.waiting.pop(self, None)
            sequence.peeks += 1
        self.begun = True


# For the present cell: the loaders that were made, and those without a seed that were used, by their descriptions.
_period: object = None
_made: collections.Counter[str] = collections.Counter()
_used: dict[str, _Sequence] = {}


class EpochCounter:
    """One loader's. `description` is the same on all ranks, and the token made from it names the loader among them."""

    # Users' checkpoints hold this name and the keys of the state, so neither depends on the package's layout.
    __module__, __qualname__ = "nbddp", "DataLoader._EpochCounter"

    def __init__(self, description: str) -> None:
        _follow_period()
        cell = cell_state.current
        _made[description] += bool(cell)
        token = f"{cell.number} {_made[description]} {description}" if cell else uuid.uuid4().hex
        self.__setstate__({"_looks": description, "_first": 0, "_token": token})

    def __getstate__(self) -> dict[str, Any]:
        # Iterating must not make a loader count as changed in place, or it would be sent to the ranks again.
        state = {"_looks": self._description, "_first": self._first, "_token": self._token}
        return state | ({"_loaded": self._loaded_as_dict} if self._loaded else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._description, self._first, self._token = state["_looks"], state["_first"], state["_token"]
        self._sequence = _Sequence(self._first)
        # Tells this loader's seed from those of similar loaders, once it has had an epoch.
        self._salt: int | None = None
        self._followed: object = None
        self._take_loaded(loader_state.from_dict(state["_loaded"]) if "_loaded" in state else None)

    def load(self, state: LoaderState) -> None:
        """Its seed holds from now on, and its position for the next epoch."""
        self.set(state.epoch)
        self._take_loaded(state)

    def _take_loaded(self, state: LoaderState | None) -> None:
        self._loaded, self._loaded_as_dict = state, state and loader_state.as_dict(state)
        self._has_resumed = False

    def set(self, number: int) -> None:
        self._follow()
        # Loops set each epoch, also the one that they are about to resume.
        if (loaded := self._loaded) and (self._has_resumed or number != loaded.epoch):
            self._take_loaded(LoaderState(loaded.epoch, loaded.seed, loaded.is_seeded))
        self._first, self._sequence = number, _Sequence(number)
        if not cell_state.current:
            # What the ranks reached with their copies no longer applies.
            self._token = uuid.uuid4().hex
        cell_state.report(self._token, number)

    def upcoming(self, seed: int | None, generator: Any) -> Epoch:
        """The next epoch, without taking it."""
        common, is_seeded = self._follow(), seed is not None
        claims = [(self._sequence, self._sequence.free())]
        if loaded := self._loaded:
            peeks, number = self._sequence.peeks, claims[0][1]
            is_due = number == loaded.epoch and not self._has_resumed and peeks <= _MOST_PEEKS_BEFORE_RESUMING
            shift = loaded.shift if is_due and loaded.read else max(0, peeks - 1)
            return Epoch(
                self, loaded.seed, number, shift, loaded.is_seeded, generator, claims, loaded if is_due else None
            )
        if seed is None:
            # Two loaders, or one that is made anew for each epoch, must not shuffle alike.
            if self._salt is None:
                others = _used.setdefault(self._description, _Sequence())
                claims.append((others, others.free()))
            salt = claims[-1][1] if self._salt is None else self._salt
            seed = derive(common, salt) if salt else common
        peeks = max(sequence.peeks for sequence, _ in claims)
        return Epoch(self, seed, claims[0][1], max(0, peeks - 1), is_seeded, generator, claims)

    def take(self, seed: int | None, generator: Any) -> Epoch:
        epoch = self.upcoming(seed, generator)
        for sequence, number in epoch.claims:
            sequence.waiting[epoch] = number
        # A peek must not use up the rest of an epoch.
        if distributed.world_size() == 1 and not (epoch.resumes and epoch.resumes.read):
            self.count(epoch)
        return epoch

    def count(self, epoch: Epoch) -> None:
        """The epoch is more than a peek."""
        for sequence, number in epoch.claims:
            sequence.waiting.pop(epoch, None)
            sequence.next, sequence.peeks = max(sequence.next, number + 1), 0
        if len(epoch.claims) > 1 and self._salt is None and epoch.claims[1][0] is _used.get(self._description):
            self._salt = epoch.claims[1][1]
        if epoch.claims[0][0] is self._sequence:
            cell_state.report(self._token, self._sequence.next)
        self._has_resumed |= epoch.resumes is not None and epoch.resumes is self._loaded
        epoch.counted = True

    def _follow(self) -> int:
        """Catch up with a new cell or a new torch seed, and return the seed of loaders that have none."""
        common = _follow_period()
        now = (common, cell_state.current and cell_state.current.number)
        if now != self._followed:
            reached = cell_state.current.epochs if cell_state.current else {}
            self._sequence, self._salt = _Sequence(reached.get(self._token, self._sequence.next)), None
            self._followed = now
        return common


def _follow_period() -> int:
    global _period
    period: tuple[int, int]
    if cell_state.current:
        period = (cell_state.current.seed, cell_state.current.number)
    elif distributed.rank_variable("RANK") or distributed.world_size() > 1:
        # A script's ranks often have torch seeds of their own.
        period = (0, 0)
    else:
        period = seeds.current()
    if period != _period:
        _made.clear()
        _used.clear()
        _period = period
    return period[0]
