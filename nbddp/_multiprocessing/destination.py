"""Where a pickle of multiprocessing's is going.

The pickler is not told, and it matters: a forked child has the notebook's definitions already, along
with locks and huge globals that could not or should not be sent.
"""

from __future__ import annotations

import enum
import multiprocessing
import sys

from .._compat import stdlib_multiprocessing
from .._compat.stdlib_multiprocessing import has_children
from .._process.fork_hooks import in_each_fork


class Destination(enum.Enum):
    FRESH = enum.auto()  # A process that starts, or has started, as a fresh interpreter.
    FORK = enum.auto()  # A process that shares this one's memory image.
    EITHER = enum.auto()  # A bare pipe, in a process that has both kinds around it.


# What is at the other end of a bare pipe. None until this process has spawned one, or is a child itself.
_beyond_pipes: Destination | None = None


def note_neighbours(kind: Destination) -> None:
    global _beyond_pipes
    _beyond_pipes = kind


def find() -> Destination:
    if stdlib_multiprocessing.is_starting_child() or sys.platform == "win32":
        return Destination.FRESH
    if (is_for_forks := stdlib_multiprocessing.queue_is_for_forks()) is not None:
        return Destination.FORK if is_for_forks else Destination.FRESH
    return _beyond_pipes or (Destination.FORK if default_start_method() == "fork" else Destination.EITHER)


def default_start_method() -> str:
    # Asking for the default context would fix it, and a later set_start_method() would fail.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def is_parent_or_sibling() -> bool:
    """Whether the receiver cannot be a child of this process."""
    is_child = multiprocessing.parent_process() is not None
    return is_child and not stdlib_multiprocessing.is_starting_child() and not has_children()


def is_parent(pid: int) -> bool:
    parent = multiprocessing.parent_process()
    return stdlib_multiprocessing.is_loading_start_arguments() or (parent is not None and parent.pid == pid)


in_each_fork(lambda: note_neighbours(Destination.FORK))
