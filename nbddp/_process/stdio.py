"""The standard streams of a worker, which it shares with the others."""

from __future__ import annotations

import sys

from .._compat import stdlib_process


def set_up_for_worker() -> None:
    """It reads no keyboard, and writes whole lines, so that those of several workers do not mix."""
    stdlib_process.take_keyboard_away()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(line_buffering=True, write_through=False)
