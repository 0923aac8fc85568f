"""Take a rank's page faults before the rank is needed.

A fork maps or copies each of the fork server's pages when it first uses it, and those faults are half of
the time to a rank's first step. All ranks use much the same pages. So the first to exit note which they
had, and later spares have Linux fault those in while they wait. That changes no byte.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

# Marks, and the advice that has the same effect as that use of a page. Linux has it from 5.14.
_READ, _WRITTEN = 1, 2
_POPULATE = {_READ: 22, _WRITTEN: 23}
# In the top byte of an entry of /proc/self/pagemap.
_PRESENT, _OF_A_FILE, _EXCLUSIVE = 0x80, 0x20, 0x01
# A rank that has written more, as by compiling a model, says little about the next, and each spare would hold as much.
_MOST_WRITTEN = 2**26 // mmap.PAGESIZE


class PageMarks:
    """A mark for each page of the fork server's private mappings, in memory that all of its forks share."""

    def __init__(self) -> None:
        # The address and the number of pages of each.
        self._regions: list[tuple[int, int]] = []
        with contextlib.suppress(OSError):
            for span, permissions, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
                start, end = (int(address, 16) for address in span.split(b"-"))
                if permissions.startswith(b"r") and permissions.endswith(b"p"):
                    self._regions.append((start, (end - start) // mmap.PAGESIZE))
        total = sum(count for _, count in self._regions)
        self._marks = np.frombuffer(mmap.mmap(-1, total + 1), np.uint8)[:total]

    def note(self) -> None:
        """Mark the pages that this process has used, unless another has done that."""
        if self._marks.any():
            return
        # Some sandboxes have no such file.
        with contextlib.suppress(OSError, ValueError), open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = (os.pread(file.fileno(), 8 * count, start // mmap.PAGESIZE * 8) for start, count in self._regions)
            flags = np.concatenate([(np.frombuffer(each, np.uint64) >> np.uint64(56)).astype("u1") for each in entries])
            read = flags & (_PRESENT | _OF_A_FILE) == _PRESENT | _OF_A_FILE
            written = flags & (_PRESENT | _OF_A_FILE | _EXCLUSIVE) == _PRESENT | _EXCLUSIVE
            if written.sum() <= _MOST_WRITTEN:
                self._marks[:] = np.where(written, _WRITTEN, read * _READ)

    def fault_in(self, is_needed: Callable[[], bool]) -> None:
        """Map or copy the marked pages, until this process `is_needed`."""
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        for run in self._runs():
            if is_needed():
                return
            # If it fails, the fault is only put off.
            madvise(*run)

    def _runs(self) -> Iterator[tuple[int, int, int]]:
        first = 0
        for start, count in self._regions if self._marks.any() else ():
            marks, first = self._marks[first : first + count], first + count
            for mark, advice in _POPULATE.items():
                edges = np.flatnonzero(np.diff(marks == mark, prepend=False, append=False)) * mmap.PAGESIZE
                yield from ((start + begin, end - begin, advice) for begin, end in edges.reshape(-1, 2).tolist())
