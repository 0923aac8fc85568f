"""The stop button in the kernel: count a double click once, and hold presses back while requests are under way."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

# A second press this soon would only cut short the clean-up after the first.
_DOUBLE_CLICK_SECONDS = 1.0


@dataclass
class _Handler:
    previous: object
    pressed_at: float = -_DOUBLE_CLICK_SECONDS
    # While presses are held back: whom to wake, and how many there were.
    wake: Callable[[], None] | None = None
    held: int = 0

    @property
    def was_just_pressed(self) -> bool:
        return time.monotonic() - self.pressed_at < _DOUBLE_CLICK_SECONDS

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.was_just_pressed:
            return
        self.pressed_at = time.monotonic()
        if self.wake:
            self.held += 1
            self.wake()
        elif callable(self.previous):
            self.previous(number, frame)
        elif self.previous is not signal.SIG_IGN:
            raise KeyboardInterrupt


_handler: _Handler | None = None


@contextlib.contextmanager
def debounced(*, in_cell: bool = False) -> Iterator[_Handler | None]:
    """Around all of one command. Signals only reach the main thread, so in others it does nothing.

    The interrupt that ends a command is shown without our frames.
    `in_cell`, the handler stays after a press, or the next could hit the kernel while that shows the cell's error.
    ipykernel puts its own handler back after each cell.
    """
    global _handler
    if threading.current_thread() is not threading.main_thread():
        yield None
    elif _handler:
        yield _handler
    else:
        previous = signal.getsignal(signal.SIGINT)
        handler = _Handler(previous)
        try:
            _handler = handler
            signal.signal(signal.SIGINT, handler)
            yield handler
        except KeyboardInterrupt as error:
            vars(error).update(vars(interrupt()) | vars(error))
            raise
        finally:
            _handler = None
            if not (in_cell and handler.was_just_pressed):
                signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)


@contextlib.contextmanager
def held(wake: Callable[[], None]) -> Iterator[Callable[[], int]]:
    """A press only calls `wake`, and KeyboardInterrupt comes at the end. Yields a way to count the presses."""
    with debounced() as handler:
        if handler is None or handler.wake:
            yield lambda: handler.held if handler else 0
            return
        try:
            handler.held, handler.wake = 0, wake
            yield lambda: handler.held
        finally:
            handler.wake = None
        if handler.held:
            raise interrupt()


@contextlib.contextmanager
def let_through() -> Iterator[None]:
    """Inside `held`, while the user is asked for a line: a press raises at once."""
    handler = _handler if threading.current_thread() is threading.main_thread() else None
    wake = handler and handler.wake
    try:
        if handler:
            handler.wake = None
        yield
    finally:
        if handler:
            handler.wake = wake or None


def interrupt(*lines: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that IPython shows without the kernel's frames."""
    error = KeyboardInterrupt()
    vars(error).update(lines=lines, _render_traceback_=lambda: ["\x1b[31mKeyboardInterrupt\x1b[0m", *lines])
    return error
