"""A process's use of the processor and of memory."""

from __future__ import annotations

import contextlib
import sys
import time

import psutil

_EVERY_SECONDS = 1.0


class Gauge:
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
        with contextlib.suppress(psutil.Error):
            if self._process is None or self._process.pid != pid:
                self._process, self._used = psutil.Process(pid), None
            used, memory = sum(self._process.cpu_times()[:2]), self._process.memory_info().rss
            if memory:
                self._last = (None if self._used is None else (used - self._used) / (now - self._read_at), memory)
            self._used = used
        self._read_at = now
        return self._last


def gpu_memory() -> int | None:
    """What torch holds of this process's GPU. It asks torch's allocator, and never the GPU."""
    torch = sys.modules.get("torch")
    with contextlib.suppress(RuntimeError, AttributeError):  # torch may be half imported.
        if torch and torch.cuda.is_initialized():
            return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    return None
