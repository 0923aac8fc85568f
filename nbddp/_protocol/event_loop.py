"""The one event loop of a kernel or an agent, on a thread of its own.

It serves every connection and owns the state of all groups. It runs no users' code, and no interrupt reaches it.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")

# By pid. A fork must not even close the loop that it inherits, since that shares its selector with the parent's.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_THREAD = "nbddp-event-loop"


def get() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.SelectorEventLoop()
        # The thread starts first, so that an interrupt cannot leave a loop on record that nothing runs.
        threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
        if _loops.setdefault(pid, loop) is not loop:
            loop.call_soon_threadsafe(loop.stop)
    return _loops[pid]


def is_current() -> bool:
    return threading.current_thread().name == _THREAD


def call(function: Callable[..., object], *args: object) -> None:
    """From any thread, and from finalizers. Calls are made in order."""
    get().call_soon_threadsafe(function, *args)


def submit(coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
    """Coroutines start in order."""
    return asyncio.run_coroutine_threadsafe(coroutine, get())
