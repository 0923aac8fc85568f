"""The patch of multiprocessing's pickler, and multiprocessing's private names."""

from __future__ import annotations

import ctypes
import multiprocessing
import sys
from types import FrameType
from typing import Any

from .registry import Feature

DUMP = "multiprocessing.reduction:ForkingPickler.dump"

PICKLER = Feature(
    "notebook code in child processes",
    "Child processes that are not forks cannot use what cells define. Define it in a module.",
    needs=["multiprocessing.context:get_spawning_popen", "multiprocessing.process:_children"],
    patches=[DUMP],
)
QUEUES = Feature(
    "telling forks from fresh interpreters",
    "Forked children may be sent definitions that they have already, which is slower.",
    needs=["multiprocessing.queues:Queue._feed", "multiprocessing.queues:SimpleQueue._rlock"],
)
FORKSERVER = Feature(
    "preloading torch for forkserver",
    "Each child that forkserver starts takes seconds to import torch.",
    needs=["multiprocessing.forkserver:ForkServer._preload_modules"],
)

# The methods that feed a queue, and where each keeps one of that queue's locks.
_LOCK_IN_FRAME = {
    ("multiprocessing.queues", "_feed"): lambda local: local["writelock"],
    ("multiprocessing.queues", "put"): lambda local: local["self"]._rlock,
    ("multiprocessing.pool", "_handle_tasks"): lambda local: local["outqueue"]._rlock,
}
_CTYPES = (ctypes.Array, ctypes.Structure, ctypes._SimpleCData)


@PICKLER.or_else(False)
def is_starting_child() -> bool:
    return multiprocessing.context.get_spawning_popen() is not None


@PICKLER.or_else(False)
def has_children() -> bool:
    # active_children() would also reap them, from a thread that does not own them.
    return bool(multiprocessing.process._children)  # type: ignore[attr-defined]


def is_loading_start_arguments() -> bool:
    """Until a new child has loaded them, it does not know its parent."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def is_shared_value(obj: object) -> bool:
    return issubclass(type(obj), _CTYPES) and hasattr(obj, "_wrapper")


@QUEUES.or_else(None)
def queue_is_for_forks() -> bool | None:
    """Of the queue that this thread is pickling an item for. None if it is not."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if lock_in := _LOCK_IN_FRAME.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            lock = lock_in(variables := frame.f_locals)
            if isinstance(variables, dict):
                # Before Python 3.13 the frame keeps this copy, and with it the item that is being sent.
                variables.clear()
            # A lock made for forks has no name, since no other process needs to look it up.
            return lock._semlock.name is None
        frame = frame.f_back
    return None


def replace_forkserver_preload(old: list[str], new: list[str]) -> None:
    """Does nothing if the list is not `old`, or forkserver is not in use."""
    server: Any = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server and FORKSERVER.is_on and server._preload_modules == old:
        multiprocessing.set_forkserver_preload(new)
