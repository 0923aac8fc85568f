"""Bring the ranks to one step boundary.

1. Each is asked for the next boundary that it can hold at, and passes none until it is told the target.
2. The target is the highest answer. Each runs up to the first boundary from there on, and says which that is.
3. If those differ, or if a rank waits in a collective for one that is held, the target moves on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace

from ..._protocol.messages import Position
from ..._protocol.stop_messages import Boundary, NextBoundary, Pause, Paused
from . import deadlock

SECONDS = 5.0
_numbers = itertools.count(1)


class BoundaryPause:
    """`message` is the first that the ranks get, and `post` sends one to a rank."""

    def __init__(self, message: Pause, ranks: Iterable[int], post: Callable[[int, object], None]) -> None:
        self._message, self._ranks, self._post = replace(message, number=next(_numbers)), set(ranks), post
        self._answers: dict[int, Boundary] = {}
        self._target: Boundary | None = None
        self._paused: dict[int, Boundary] = {}
        # Whether it is known that they never will meet.
        self.has_failed = False
        for rank in self._ranks:
            post(rank, self._message)

    @property
    def has_met(self) -> bool:
        return self._ranks <= self._paused.keys()

    @property
    def holds_some(self) -> bool:
        return bool(self._paused)

    def hear(self, rank: int, message: NextBoundary | Paused) -> None:
        if message.number != self._message.number:
            return
        if message.boundary is None:
            self.has_failed = True
        elif isinstance(message, NextBoundary):
            self._answers[rank] = message.boundary
        elif self._target and message.boundary > self._target:
            self._aim(message.boundary)
        elif message.boundary == self._target:
            self._paused[rank] = message.boundary
        self._aim_first()

    def drop(self, rank: int) -> None:
        """It has finished the request."""
        self._ranks.discard(rank)
        self._aim_first()

    def on_positions(self, positions: Mapping[int, Position], finished: Set[int]) -> None:
        """They have stayed the same for a moment."""
        if deadlock.is_deadlock(positions, finished):
            self.has_failed = True
        elif (
            self._target and deadlock.stuck_ranks(positions, {*finished, *self._idle(positions)}) - self._paused.keys()
        ):
            self._aim(Boundary(self._target.steps + 1, 1))

    def _idle(self, positions: Mapping[int, Position]) -> set[int]:
        """The held ranks whose GPUs will not come to any more collectives either."""
        return {rank for rank in self._paused if rank in positions and not positions[rank].busy}

    def _aim_first(self) -> None:
        if self._target is None and self._answers and self._ranks <= self._answers.keys():
            self._aim(max(self._answers.values()))

    def _aim(self, target: Boundary) -> None:
        self._target, self._paused = target, {}
        for rank in self._ranks:
            self._post(rank, replace(self._message, target=target))
