"""The standard streams of a worker, which it shares with the others."""

from __future__ import annotations

import sys


def write_whole_lines() -> None:
    """So that those of several workers do not mix."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(line_buffering=True, write_through=False)
