"""Look at the main thread's stack, from any thread."""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from .._introspect import cell_sources, heap

_T = TypeVar("_T")


def main_frame() -> FrameType | None:
    return _of_main_thread(sys._current_frames)


def places(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """The module and function of each frame, innermost first."""
    while frame:
        yield str(frame.f_globals.get("__name__", "")), frame.f_code.co_name
        frame = frame.f_back


def text(frame: FrameType | None) -> str:
    """The line that the frame is at. Some instructions, such as a loop's jump back, belong to none."""
    number = frame.f_lineno if frame else None
    return linecache.getline(frame.f_code.co_filename, number) if frame and number else ""


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, in words."""
    return next(users_lines(frame), "")


def users_lines(frame: FrameType | None) -> Iterator[str]:
    while frame:
        # Read once, since the frame runs on meanwhile.
        if cell_sources.is_users(frame.f_code.co_filename) and (number := frame.f_lineno):
            yield cell_sources.line_in_words(frame.f_code.co_filename, number)
        frame = frame.f_back


def handling() -> BaseException | None:
    """The exception that the main thread is in an `except` or `finally` block for."""
    found = _of_main_thread(sys._current_exceptions)
    return found[1] if isinstance(found, tuple) else found


def _of_main_thread(by_thread: Callable[[], dict[int, _T]]) -> _T | None:
    # These hold the interpreter's list of threads, and before Python 3.12 a collection that starts
    # meanwhile can deadlock on it.
    with heap.without_collections():
        return by_thread().get(threading.main_thread().ident or 0)
