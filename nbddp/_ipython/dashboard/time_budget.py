"""How much processor time drawing may take. While no core is idle, that time is taken from the ranks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import psutil

# Charts then get this share of one core, and can save up so much.
_TIME_SHARE, _MOST_SAVED_SECONDS = 0.005, 0.05
# The first drawing imports NumPy, and must not hold up the next for long.
_MOST_OWED_SECONDS = 0.02


class TimeBudget:
    def __init__(self) -> None:
        self._seconds, self._filled_at, self._idle = 0.0, time.monotonic(), psutil.cpu_times().idle
        # Whether no core was idle between the last two refills.
        self.is_machine_busy = False

    @property
    def has_time(self) -> bool:
        return self._seconds > 0

    def refill(self) -> None:
        now, idle = time.monotonic(), psutil.cpu_times().idle
        passed = now - self._filled_at
        self.is_machine_busy = idle - self._idle < passed
        earned = passed * _TIME_SHARE if self.is_machine_busy else _MOST_SAVED_SECONDS
        self._seconds, self._filled_at, self._idle = min(_MOST_SAVED_SECONDS, self._seconds + earned), now, idle

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._seconds = max(-_MOST_OWED_SECONDS, self._seconds - (time.thread_time() - started))
