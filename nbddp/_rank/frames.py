"""Look at the main thread's stack, from any thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from .._ship import sources


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def places(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """The module and function of each frame, innermost first."""
    while frame:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, in words."""
    while frame:
        if sources.is_users(frame.f_code.co_filename) and frame.f_lineno:
            return sources.line_in_words(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""


def handling() -> BaseException | None:
    """The exception that the main thread is in an `except` or `finally` block for."""
    found = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return found[1] if isinstance(found, tuple) else found
