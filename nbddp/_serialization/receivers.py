"""What the receivers of a pickle share with this process. On another machine, that may be nothing."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator


class Receivers:
    """Receivers on this machine."""

    def shares_file(self, path: str) -> bool:
        """Whether they find this very file at this path."""
        return self.shares_memory()

    def shares_memory(self) -> bool:
        return True


class RemoteReceivers(Receivers):
    """A receiver on another machine, of which nothing is known."""

    def shares_memory(self) -> bool:
        return False


# For each thread, since another may be feeding a queue of multiprocessing's at the same time.
_current: contextvars.ContextVar[Receivers] = contextvars.ContextVar("reach")


def current() -> Receivers:
    return _current.get(Receivers())


@contextlib.contextmanager
def towards(receivers: Receivers) -> Iterator[None]:
    token = _current.set(receivers)
    try:
        yield
    finally:
        _current.reset(token)


def identity(path: str) -> tuple[int, int, int] | None:
    """Equal on the machines that mount one file, and unequal for a copy of it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
