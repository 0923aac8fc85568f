"""What the event loop has for the user to see, on its way to the cell's thread, which waits and shows it."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TypeVar

from .. import _log
from .._fail_soft import fail_soft
from .._protocol import messages as m
from .._protocol.output_messages import Output
from . import stop_button
from .view import View

_T = TypeVar("_T")
_TICK = 0.2


class Updates:
    """Even the debug log goes this way, since a notebook shows another thread's output under the wrong cell."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[View], object] | None] = queue.SimpleQueue()
        self._status = ""

    # --- On the event loop ---

    def output(self, item: Output) -> None:
        self._queue.put(lambda view: view.output(item))

    def call(self, show: Callable[[View], object]) -> None:
        self._queue.put(show)

    def refresh(self) -> None:
        self._queue.put(lambda view: view.refresh())

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._queue.put(lambda view: view.status(text))

    def log(self, source: str, line: m.Log) -> None:
        self._queue.put(
            lambda _: _log.warn_once(line.text) if line.is_warning else _log.emit(source, line.text, line.when)
        )

    def debug(self, text: str) -> None:
        if _log.is_debugging():
            self.log("kernel", m.Log(text, time.time()))

    def wake(self, *_: object) -> None:
        self._queue.put(None)  # Which is safe in a signal's handler too.

    # --- In the cell's thread ---

    def uninterrupted(self) -> AbstractContextManager[Callable[[], int]]:
        return stop_button.held(self.wake)

    def wait(self, future: Future[_T], view: View, on_press: Callable[[], None]) -> _T:
        """The stop button calls `on_press` meanwhile, and raises only afterwards."""
        with self.uninterrupted():
            future.add_done_callback(self.wake)
            self.wait_until(future.done, view, on_press)
            return future.result()

    def wait_until(self, is_done: Callable[[], bool], view: View, on_press: Callable[[], None]) -> None:
        with self.uninterrupted() as count_presses:
            passed_on = 0

            def pass_on() -> bool:
                nonlocal passed_on
                if passed_on < (presses := count_presses()):
                    passed_on = presses
                    on_press()
                return is_done()

            self.show_until(pass_on, view)

    def show_until(self, is_done: Callable[[], bool], view: View) -> None:
        refresh_at = time.monotonic() + _TICK
        # What was queued before the end is shown too.
        while not is_done() or not self._queue.empty():
            try:
                show = self._queue.get(timeout=max(0, refresh_at - time.monotonic()))
            except queue.Empty:
                show = None
            with fail_soft("show what the ranks do"):
                if show:
                    show(view)
                if time.monotonic() >= refresh_at:
                    refresh_at = time.monotonic() + _TICK
                    view.refresh()
