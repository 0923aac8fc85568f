"""Measure the use of the processor and of memory, by this process and by a loader's workers."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

import psutil

from ..reports import WorkerSnapshot

_EVERY_SECONDS = 1.0


class UsageMeter:
    """Reads at most once a second, and keeps the last reading of a process that has gone."""

    def __init__(self) -> None:
        self._process: psutil.Process | None = None
        self._read_at = -_EVERY_SECONDS
        self._used: float | None = None
        self._last: tuple[float | None, int | None] = (None, None)

    def read(self, pid: int | None) -> tuple[float | None, int | None]:
        """The cores that it has used since the reading before, and its resident memory."""
        now = time.monotonic()
        if pid is None or now - self._read_at < _EVERY_SECONDS:
            return self._last
        with contextlib.suppress(psutil.Error, OSError):  # It has gone, or no descriptor is free.
            if self._process is None or self._process.pid != pid:
                self._process, self._used = psutil.Process(pid), None
            used, memory = sum(self._process.cpu_times()[:2]), self._process.memory_info().rss
            if memory:
                self._last = (None if self._used is None else (used - self._used) / (now - self._read_at), memory)
            self._used = used
        self._read_at = now
        return self._last


class WorkerMeters:
    """One loader's workers in an epoch that `started` then, by time.monotonic()."""

    def __init__(self, count: int, started: float) -> None:
        self.batches = [0] * count
        self._started = time.time() - (time.monotonic() - started)
        self._meters = [UsageMeter() for _ in range(count)]
        self._last = (WorkerSnapshot(0, "starting"),) * count

    def read(self, stats: Any) -> tuple[WorkerSnapshot, ...]:
        """What `stats` no longer knows stays as it was."""
        rows, found = [], dict(enumerate(stats.workers() if stats else ()))
        for number, old in enumerate(self._last):
            pid, state, ready_at = found.get(number, (None, old.state, None))
            # A worker that was ready before this epoch began cost it nothing.
            startup = old.startup if ready_at is None else max(0.0, ready_at - self._started)
            rows.append(WorkerSnapshot(self.batches[number], state, startup, *self._meters[number].read(pid)))
        self._last = tuple(rows)
        return self._last


def gpu_memory() -> int | None:
    """What torch holds of this process's GPU. It asks torch's allocator, and never the GPU."""
    torch = sys.modules.get("torch")
    with contextlib.suppress(RuntimeError, AttributeError):  # torch may be half imported.
        if torch and torch.cuda.is_initialized():
            return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    return None
