"""Where a pickle of multiprocessing's is going.

The pickler is not told, and it matters: a forked child has the notebook's definitions already, along
with locks and huge globals that could not or should not be sent.
"""

from __future__ import annotations

import enum
import multiprocessing
import multiprocessing.context
import sys
from types import FrameType

from .._process.fork_hooks import in_each_fork

# The methods that feed a queue, and where each keeps one of that queue's locks.
_LOCK_IN_FRAME = {
    ("multiprocessing.queues", "_feed"): lambda local: local["writelock"],
    ("multiprocessing.queues", "put"): lambda local: local["self"]._rlock,
    ("multiprocessing.pool", "_handle_tasks"): lambda local: local["outqueue"]._rlock,
}

_has_spawned = False
_is_fork = False


class Destination(enum.Enum):
    NEW_CHILD = enum.auto()
    """A fresh interpreter that is being started."""
    FRESH = enum.auto()
    """A queue between processes that started as fresh interpreters."""
    FORK = enum.auto()
    """A process that shares this one's memory image."""
    EITHER = enum.auto()
    """A bare pipe, in a process that has both kinds around it."""


def note_spawn() -> None:
    """Record that this process has started a fresh interpreter, or is one."""
    global _has_spawned
    _has_spawned = True


def starting_child() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


def default_start_method() -> str:
    # Asking for the default context would fix it, and a later set_start_method() would fail.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def find() -> Destination:
    if starting_child():
        return Destination.NEW_CHILD
    if sys.platform == "win32":
        return Destination.FRESH
    frame: FrameType | None = sys._getframe()
    while frame:
        if lock_in := _LOCK_IN_FRAME.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            lock = lock_in(variables := frame.f_locals)
            if isinstance(variables, dict):
                # Before Python 3.13 the frame keeps this copy, and with it the item that is being sent.
                variables.clear()
            # A lock made for forks has no name, since no other process needs to look it up.
            return Destination.FORK if lock._semlock.name is None else Destination.FRESH
        frame = frame.f_back
    return (
        Destination.EITHER if _has_spawned or not (_is_fork or default_start_method() == "fork") else Destination.FORK
    )


def has_children() -> bool:
    # active_children() would also reap them, from a thread that does not own them.
    return bool(multiprocessing.process._children)  # type: ignore[attr-defined]


def is_from_parent(sender: int) -> bool:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid == sender


def _after_fork() -> None:
    global _has_spawned, _is_fork
    _has_spawned, _is_fork = False, True


in_each_fork(_after_fork)
