"""Hold back the kernel's interrupts while it and the ranks must stay in agreement."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Interrupts:
    """While `held`, SIGINT only adds to `count` and calls `wake`. KeyboardInterrupt comes at the end."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._holding = False
        self.count = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self._holding or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.count = 0
        previous = signal.signal(signal.SIGINT, self._on_signal)
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)
        if self.count:
            raise interrupt()

    def _on_signal(self, *_: object) -> None:
        self.count += 1
        self._wake()


def interrupt(*lines: str) -> KeyboardInterrupt:
    """A KeyboardInterrupt that IPython shows without the kernel's frames."""
    error = KeyboardInterrupt()
    error._render_traceback_ = lambda: ["\x1b[31mKeyboardInterrupt\x1b[0m", *lines]  # type: ignore[attr-defined]
    return error
