"""Tell when a request has stalled: the ranks have waited for each other for long, or no loop has advanced."""

from __future__ import annotations

import time
from collections.abc import Set

from ..._monitor.reports import Report
from . import deadlock
from .polls import Polls

SECONDS = 10.0


class StallWatch:
    def __init__(self) -> None:
        # What each rank's loops had come to at its last report, and when any last moved.
        self._counts: dict[int, object] = {}
        self._advanced_at = 0.0
        self._idle_seconds, self._has_stalled = SECONDS, False

    def hear(self, rank: int, report: Report) -> None:
        counts = [(loop.epoch, loop.done) for loop in report.loops]
        if report.tables or counts != self._counts.get(rank, []):
            self._counts[rank], self._advanced_at = counts, time.monotonic()

    def headline(self, polls: Polls, unanswering: Set[int]) -> str:
        """After each round of polls. Empty unless it has stalled."""
        now, had_stalled, self._has_stalled = time.monotonic(), self._has_stalled, True
        waited, idle = now - polls.moved_at, now - max(polls.moved_at, self._advanced_at)
        if waited > SECONDS and (unanswering or deadlock.waits(polls.positions)):
            return f"Some ranks wait for others: {waited:.0f} s so far."
        if idle > self._idle_seconds and self._advanced_at:
            return f"No rank has come to another batch: {idle:.0f} s so far."
        self._has_stalled = False
        self._idle_seconds *= 1 + had_stalled  # Its steps may just be that slow.
        return ""
