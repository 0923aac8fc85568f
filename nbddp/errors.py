"""The exceptions that users see."""

from __future__ import annotations


class NbddpError(Exception):
    """Base of nbddp's errors."""

    __module__ = "nbddp"

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the kernel's frames, which say nothing about the fault.
        first, *rest = str(self).split("\n")
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {first}", *rest]


class OptionError(NbddpError, ValueError):
    """An option or argument makes no sense. The magics turn it into a one-line usage error."""


class SendError(NbddpError):
    """A value cannot be copied to another process."""

    __module__ = "nbddp"


class RankError(NbddpError):
    """A rank failed. `rank` is its number, and `__cause__` its own exception if it raised one."""

    __module__ = "nbddp"

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


class RankDied(RankError):
    """A rank's process ended. `exitcode` is minus the signal's number if a signal ended it."""

    __module__ = "nbddp"

    def __init__(self, message: str, rank: int = 0, exitcode: int | None = None) -> None:
        super().__init__(message, rank)
        self.exitcode = exitcode


class RankTimeout(RankError):
    """The time limit passed, or the ranks were in a deadlock."""

    __module__ = "nbddp"
