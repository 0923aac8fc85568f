"""Run a call that may never return on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_T = TypeVar("_T")


def start(name: str, call: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"nbddp-{name}", daemon=True).start()
    return future


def join(future: Future[_T]) -> Future[_T]:
    """Wait in a way that an interrupt ends. On Windows no signal ends an unlimited wait."""
    while not wait([future], 0.1).done:
        pass
    return future
