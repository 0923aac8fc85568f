"""Forks share the position of each file that was open, so one's seek makes another read the wrong bytes."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from typing import Any

from .._introspect import notebook, objects
from .live import graph

_DESCRIPTORS = "/proc/self/fd"
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
# The modules whose objects are files, or read from one that they hold.
_READERS = frozenset({"_io", "bz2", "codecs", "gzip", "lzma", "tarfile", "tempfile", "wave", "zipfile"})


def held_by(parts: graph.Graph) -> dict[int, graph.Path]:
    """The descriptors of the files and archives that a dataset may read from, each with the path to it."""
    found: dict[int, graph.Path] = {}
    for path, obj in parts.places.values():
        if notebook.module_of(type(obj)) in _READERS:
            inside = (part.obj for part in objects.walk(obj, depth=3, limit=256))
            file: Any = next((each for each in inside if type(each) in _FILES), None)
            with contextlib.suppress(OSError, ValueError):  # It is closed, or in memory.
                # Text that can be written is a log, even in mode "w+", and its writers rely on one position.
                if file and file.readable() and not (type(file) is io.TextIOWrapper and file.writable()):
                    found.setdefault(file.fileno(), path)
    return found


def position(descriptor: int) -> int | None:
    """None for anything but a regular file."""
    with contextlib.suppress(OSError):
        return os.lseek(descriptor, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(descriptor).st_mode) else None
    return None


def before_forks(parts: graph.Graph) -> dict[int, int]:
    """By descriptor, the positions that each fork is to have for itself. By the time it runs, they may have moved.

    That is of all files that are open only for reading, since a library may hold one where no walk finds it.
    """
    if not os.path.isdir(_DESCRIPTORS):
        return {}
    import fcntl

    held, found = held_by(parts), {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):  # It has been closed since, as the listing's own is.
            wanted = descriptor in held or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if wanted and (at := position(descriptor)) is not None:
                found[descriptor] = at
    return found


def separate(positions: dict[int, int]) -> None:
    """In a fork: open each file again under its old descriptor, which works for one that was deleted too."""
    for descriptor, at in positions.items():
        import fcntl

        # Another thread may have closed it before the fork, and its number may be a pipe's by now.
        if position(descriptor) is not None:
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                os.lseek(own, at, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)
