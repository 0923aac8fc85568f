"""What nbddp says about itself: the debug log that NBDDP_DEBUG=1 turns on, and warnings that are given once."""

from __future__ import annotations

import contextvars
import logging
import os
import sys
import time
from collections.abc import Callable

# Set in a rank, whose lines the kernel shows. It gets the text, the time, and whether that is a warning.
forward: Callable[[str, float, bool], None] | None = None
# Set in a thread whose lines belong elsewhere than on stderr, such as under the cell of a background run.
writer: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("writer")
_warned: set[str] = set()


def is_debugging() -> bool:
    return os.environ.get("NBDDP_DEBUG", "").strip() == "1"


def debug(text: str, *args: object) -> None:
    """`args` are formatted as by `logging`, and must not be users' objects."""
    if is_debugging():
        text, now = text % args if args else text, time.time()
        forward(text, now, False) if forward else emit("kernel", text, now)


def emit(source: str, text: str, when: float) -> None:
    """Hand a line to the logger "nbddp". If the user has given that no handler, the line goes to stderr."""
    logger = logging.getLogger("nbddp")
    record = logger.makeRecord(logger.name, logging.DEBUG, "", 0, f"{source}: {text}", (), None)
    record.created, record.msecs = when, when % 1 * 1000
    if logger.handlers:
        logger.handle(record)
    else:
        _write(logging.Formatter("%(asctime)s nbddp %(message)s").format(record))


def warn_once(text: str) -> None:
    """Tell the user, unless this process has. The kernel shows one line for all the ranks that say the same."""
    if text not in _warned:
        _warned.add(text)
        forward(text, time.time(), True) if forward else _write(f"nbddp: {text}")


def forward_earlier_warnings() -> None:
    """In a new rank. Nobody has seen those that the fork server gave."""
    if forward:
        for text in sorted(_warned):
            forward(text, time.time(), True)


def _write(line: str) -> None:
    write(f"{line}\n") if (write := writer.get(None)) else print(line, file=sys.stderr)


def _after_fork() -> None:
    global forward
    forward = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
