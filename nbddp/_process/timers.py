"""Let threads that only poll sleep for longer."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator

_SET_TIMERSLACK, _GET_TIMERSLACK = 29, 30


@contextlib.contextmanager
def slack_for_new_threads(seconds: float) -> Iterator[None]:
    """On Linux, their waits may last this much longer when they time out. Data wakes them as soon as ever."""
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    before = prctl(_GET_TIMERSLACK, 0, 0, 0, 0)
    prctl(_SET_TIMERSLACK, round(seconds * 1e9), 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_TIMERSLACK, max(0, before), 0, 0, 0)
