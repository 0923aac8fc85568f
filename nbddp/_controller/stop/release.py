"""Decide when the ranks that an Abort holds may raise, and whether their collectives must be aborted first.

Whatever can finish is left to finish. An aborted NCCL kernel hands garbage to its own GPU and to its peers, so all
ranks copy what is at risk before any of them aborts.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Set
from enum import Enum, auto

from ..._protocol import messages as m
from ..._protocol.stop_messages import Phase, Preserve, Preserved, Release
from . import deadlock

# Closing gloo's connections in the middle of a transfer can strand a peer, so traffic gets this long to drain.
_DRAIN_SECONDS = 0.2
# With no progress for this long, a collective is taken to be stuck for a reason that does not show, as on a broken
# link. A GPU that has not come to its collectives gets longer.
_COLLECTIVE_SECONDS, _KERNEL_SECONDS = 8.0, 60.0
# A little more than the ranks give their copies.
_PRESERVE_SECONDS = 25.0
# For ranks that have been released, or that have no reason to take long.
_GIVE_UP_SECONDS = 10.0


class Verdict(Enum):
    PROCEED = auto()
    ABORT = auto()
    # For a collective that can still finish, for a GPU that computes, or for a rank that needs time.
    AWAIT_COLLECTIVE = auto()
    AWAIT_GPU = auto()
    AWAIT_RANK = auto()


def judge(positions: Mapping[int, m.Position], finished: Set[int]) -> Verdict:
    """`finished` are the ranks that will issue nothing more. Pure."""
    live = {rank: position for rank, position in positions.items() if rank not in finished}
    if any(position.phase is Phase.RUNNING for position in live.values()):
        return Verdict.AWAIT_RANK
    halted = {rank for rank, position in live.items() if position.phase is not Phase.INTERRUPTED}
    waiting = deadlock.waits(positions).keys() & live.keys()
    stuck = deadlock.stuck_ranks(positions, finished, halted) & live.keys()
    if any(position.busy for rank, position in live.items() if rank not in waiting):
        return Verdict.AWAIT_GPU
    if waiting - stuck:
        is_saving = any(position.shielded for rank, position in live.items() if rank not in waiting)
        return Verdict.AWAIT_RANK if is_saving else Verdict.AWAIT_COLLECTIVE
    # A rank that does not heed the signal may be in a wait that torch keeps no record of.
    ignores_signal = any(each.phase is Phase.SIGNALLED and not each.shielded for each in live.values())
    return Verdict.ABORT if stuck or ignores_signal else Verdict.PROCEED


_PATIENCE = {
    Verdict.ABORT: _DRAIN_SECONDS,
    Verdict.AWAIT_COLLECTIVE: _COLLECTIVE_SECONDS,
    Verdict.AWAIT_GPU: _KERNEL_SECONDS,
}


class ReleaseControl:
    """For one request, from the Abort on. The group has `size` ranks, and `post` sends one a message."""

    def __init__(self, serial: int, ranks: Iterable[int], size: int, post: Callable[[int, object], None]) -> None:
        self._serial, self._ranks, self._size, self._post = serial, set(ranks), size, post
        self.allow_time()
        self._seen: object = None
        self._since = time.monotonic()
        self._has_proceeded = self._has_cut = self.has_aborted = False
        # From a Preserve until the abort: the ranks that it waits for, and those that have answered.
        self._preserving: set[int] | None = None
        self._preserved: set[int] = set()
        self._in_gloo: set[int] = set()
        self.verdict = Verdict.AWAIT_RANK
        # The ranks that wait in gloo on a system where nothing can end that.
        self.beyond_release: set[int] = set()

    @property
    def is_preserving(self) -> bool:
        return self._preserving is not None

    def allow_time(self) -> None:
        self._give_up_at = time.monotonic() + _GIVE_UP_SECONDS

    def drop(self, rank: int) -> None:
        """It has finished the request, or died."""
        self._ranks.discard(rank)

    def on_positions(self, positions: Mapping[int, m.Position], finished: Set[int]) -> None:
        """A rank without a position is dead or does not answer, and counts as behind in every group."""
        if self.is_preserving:
            return
        absent = {rank: m.Position(0) for rank in range(self._size) if rank not in positions}
        self.verdict = judge({**positions, **absent}, {*finished, *absent})
        now, seen = time.monotonic(), (self.verdict, {rank: each.progress for rank, each in positions.items()})
        if seen != self._seen:
            self._seen, self._since = seen, now
        if self.verdict is Verdict.PROCEED and not self._has_proceeded:
            self._has_proceeded = True
            self._tell(Release(self._serial))
        elif now - self._since >= _PATIENCE.get(self.verdict, float("inf")):
            self._in_gloo = {rank for rank in deadlock.waits(positions) if not positions[rank].busy}
            self._preserve(set(positions))

    def hear(self, rank: int, message: Preserved) -> None:
        if self._preserving is not None:
            self._preserved.add(rank)
            self._has_cut |= message.in_flight
            if rank in self._in_gloo and not message.can_close_gloo:
                self.beyond_release.add(rank)

    def gives_up_on(self, awaited: Set[int]) -> bool:
        """Call it often, since it also aborts once the copies are made. Returns whether more waiting is useless."""
        is_overdue = time.monotonic() - self._since > _PRESERVE_SECONDS
        if self._preserving is not None and (self._preserving & self._ranks <= self._preserved or is_overdue):
            self._abort()
        # Each of these waits has a limit of its own.
        if not self.has_aborted and (self.is_preserving or self.verdict in _PATIENCE):
            self.allow_time()
            return False
        return awaited <= self.beyond_release or time.monotonic() > self._give_up_at

    def close(self) -> None:
        """Nobody will look after the ranks that are left. If they come back, they must find nothing to wait for."""
        if self._ranks and not self.is_preserving and not self.has_aborted:
            self._preserve(set())
        if self.is_preserving:
            self._abort()

    def _preserve(self, answering: set[int]) -> None:
        self._preserving, self._since = answering, time.monotonic()
        self._tell(Preserve(self._serial))

    def _abort(self) -> None:
        for rank in self._ranks:
            is_late = self._has_cut and rank not in self._preserved and not self.has_aborted
            self._post(rank, Release(self._serial, abort=True, late=is_late))
        self._preserving, self._since, self.has_aborted = None, time.monotonic(), True

    def _tell(self, message: object) -> None:
        for rank in self._ranks:
            self._post(rank, message)
