"""Make the fork server's memory cheap to fork, and take a rank's page faults before the rank is needed.

A fork maps or copies each of the fork server's pages when it first uses it, and those faults are half of
the time to a rank's first step. All ranks use much the same pages. So the first rank 0 to exit notes which it
had, and later spares have Linux fault those in while they wait. That changes no byte.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

# The advice that has the same effect as reading a page, and as writing to it. Linux has them from 5.14.
_POPULATE_READ, _POPULATE_WRITE = 22, 23
# In the top byte of an entry of /proc/self/pagemap.
_PRESENT, _OF_A_FILE, _EXCLUSIVE = 0x80, 0x20, 0x01
# A rank that has written more, as by compiling a model, says little about the next, and each spare would hold as much.
_MOST_WRITTEN = 2**26 // mmap.PAGESIZE
_MOST_RANGES = 2**15
# A launch waits for so many at most, which is under a millisecond.
_RANGES_AT_ONCE = 32
# The advice that moves memory into huge pages, from Linux 6.1, and their size with pages of 4 KiB.
_COLLAPSE, _HUGE = 25, 2**21

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def use_huge_pages(is_needed: Callable[[], bool]) -> bool:
    """A fork then copies one entry of the page table for 512, and takes a third as long. Writes still copy 4 KiB.

    Returns False if this process `is_needed` before that is done. Forks that exist keep the old pages for themselves.
    """
    with contextlib.suppress(OSError, psutil.Error):
        for region in psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else ():
            start, end = (int(address, 16) for address in region.addr.split("-"))
            # It would fill the gaps of one that is mostly unused, such as a stack.
            if region.path in ("[heap]", "[anon]") and region.anonymous > 0.9 * region.size:
                for address in range(start + -start % _HUGE, end - _HUGE + 1, _HUGE):
                    if is_needed():
                        return False
                    if _madvise(address, _HUGE, _COLLAPSE):  # The system has none to give.
                        return True
    return True


class UsedPages:
    """Which pages of the fork server's private mappings a rank has used, in memory that all of its forks share."""

    def __init__(self) -> None:
        # The address and the number of pages of each.
        self._regions: list[tuple[int, int]] = []
        with contextlib.suppress(OSError):
            for span, permissions, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
                start, end = (int(address, 16) for address in span.split(b"-"))
                if permissions.startswith(b"r") and permissions.endswith(b"p"):
                    self._regions.append((start, (end - start) // mmap.PAGESIZE))
        # Rows of arguments for madvise, and then zeros.
        self._ranges = np.frombuffer(mmap.mmap(-1, _MOST_RANGES * 3 * 8), np.int64).reshape(-1, 3)

    def note(self) -> None:
        """Note the pages that this process has used, unless another has done that."""
        if self._ranges[0, 0]:
            return
        # Some sandboxes have no such file.
        with contextlib.suppress(OSError, ValueError), open("/proc/self/pagemap", "rb", buffering=0) as file:
            ranges, written_count = [], 0
            for start, count in self._regions:
                entries = np.frombuffer(os.pread(file.fileno(), 8 * count, start // mmap.PAGESIZE * 8), np.uint64)
                flags = (entries >> np.uint64(56)).astype("u1")
                read = flags & (_PRESENT | _OF_A_FILE) == _PRESENT | _OF_A_FILE
                written = flags & (_PRESENT | _OF_A_FILE | _EXCLUSIVE) == _PRESENT | _EXCLUSIVE
                written_count += int(written.sum())
                for used, advice in ((read, _POPULATE_READ), (written, _POPULATE_WRITE)):
                    edges = start + np.flatnonzero(np.diff(used, prepend=False, append=False)) * mmap.PAGESIZE
                    ranges += [(begin, end - begin, advice) for begin, end in edges.reshape(-1, 2).tolist()]
            if written_count <= _MOST_WRITTEN:
                self._ranges[: len(ranges)] = ranges

    def fault_in(self, is_needed: Callable[[], bool]) -> None:
        """Map or copy those pages, until this process `is_needed`."""
        for first in range(0, _MOST_RANGES, _RANGES_AT_ONCE):
            if not self._ranges[first, 0] or is_needed():
                return
            for arguments in self._ranges[first : first + _RANGES_AT_ONCE].tolist():
                _madvise(*arguments)  # If it fails, the fault is only put off.
