"""A signal's handler can raise in the middle of any code. Code that ignores its own errors must let that one pass."""

from __future__ import annotations

import contextlib
import signal
import traceback
from collections.abc import Iterator


def raise_if_from_handler(error: Exception) -> None:
    handlers = map(signal.getsignal, signal.valid_signals())
    # A handler may be a function, a method, or a partial of one.
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


@contextlib.contextmanager
def ignoring_own_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_from_handler(error)
