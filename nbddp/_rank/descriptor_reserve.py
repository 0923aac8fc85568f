"""Spare file descriptors, so that a rank can recover and run another cell after one has used up all the others."""

from __future__ import annotations

import contextlib
import os
import sys


class DescriptorReserve:
    """It holds them open, since a cell can lower the hard limit too."""

    def __init__(self) -> None:
        """Call it before the rank has threads. With any, Linux takes some 10 ms to grow the table of descriptors."""
        # New groups take a few each, and rank 0's store takes one for each rank.
        self._size = 24 + 2 * int(os.environ["WORLD_SIZE"])
        self._held: list[int] = []
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):  # The limit is lower.
                os.close(fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 64 + 2 * self._size))

    def fill(self) -> None:
        """Before the user's code runs. It takes as many as it can get."""
        with contextlib.suppress(OSError):
            while len(self._held) < self._size:
                self._held.append(os.dup(self._held[0]) if self._held else os.open(os.devnull, os.O_RDONLY))

    def release(self) -> None:
        while self._held:
            with contextlib.suppress(OSError):  # The user's code has closed it.
                os.close(self._held.pop())

    def release_if_needed(self) -> None:
        try:
            os.close(os.dup(2))
        except OSError:
            self.release()
