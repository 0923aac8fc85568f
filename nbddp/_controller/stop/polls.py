"""Ask the ranks where they are, round after round, and tell from the answers whether they make progress."""

from __future__ import annotations

import time
from collections.abc import Callable, Set

from ..._protocol.messages import Position, Where
from ..._protocol.stop_messages import Phase
from . import deadlock

# A listening thread that gets to run answers well within this.
_ANSWER_SECONDS = 0.5


class Polls:
    """During one request. `post` sends a message to a rank."""

    def __init__(self, serial: int, post: Callable[[int, object], None]) -> None:
        self._number, self._post = serial * 2**32, post
        # When this round began, and when a rank was last seen to issue or finish a collective.
        self.started_at = self.moved_at = time.monotonic()
        # Of this round: the answers, who has yet to give one, and who had finished the request when it began.
        self.positions: dict[int, Position] = {}
        self.asked: set[int] = set()
        self.finished: set[int] = set()
        self._missed_last: set[int] = set()
        # Each rank's last answer, of whichever round.
        self.latest: dict[int, Position] = {}
        self._progress: object = None
        # How many rounds in a row have shown the same deadlock. The ranks answer at different moments, so one
        # round proves nothing.
        self.deadlocked_rounds = 0

    @property
    def unanswering(self) -> set[int]:
        """The ranks whose listening threads do not get to run."""
        is_overdue = time.monotonic() - self.started_at > _ANSWER_SECONDS
        return set(self.asked) if is_overdue else self.asked & self._missed_last

    def answering(self, working: Set[int]) -> dict[int, Position]:
        """Where those of these ranks were last seen that say where they are."""
        ranks = working - self.unanswering
        return {rank: position for rank, position in self.latest.items() if rank in ranks}

    def blocking(self, working: Set[int]) -> set[int]:
        """Those of these ranks that hold up a stop, without the ones that only wait for them."""
        positions = self.answering(working)
        held = {rank for rank, position in positions.items() if position.phase is Phase.HELD and not position.busy}
        return set(working - held - deadlock.waits(positions).keys() or working)

    def start(self, ranks: Set[int], working: Set[int]) -> None:
        self._number += 1
        self._missed_last, self.started_at = self.asked, time.monotonic()
        self.positions, self.asked, self.finished = {}, set(ranks), set(ranks - working)
        for rank in ranks:
            self._post(rank, Where(self._number))

    def hear(self, rank: int, position: Position) -> bool:
        """Returns whether it answers this round."""
        if position.poll == self._number:
            self.positions[rank] = self.latest[rank] = position
            self.asked.discard(rank)
        return position.poll == self._number

    def end_round(self) -> bool:
        """Once all have answered. Returns whether they are where they were in the last round."""
        before, self._progress = self._progress, {rank: each.progress for rank, each in self.positions.items()}
        if before != self._progress:
            self.moved_at, self.deadlocked_rounds = time.monotonic(), 0
        is_deadlock = deadlock.is_deadlock(self.positions, self.finished)
        self.deadlocked_rounds = self.deadlocked_rounds + 1 if is_deadlock else 0
        return before == self._progress
