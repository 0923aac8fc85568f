"""Keep every error in watching, whether ours or one that a user's object raises, away from the user's loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .._fail_soft import cause, fail_soft
from ..errors import SendError
from .doctor.case import DoctorWarning

_T = TypeVar("_T")


class Guard:
    """Makes the calls into one part of the watching. `what` completes "Could not ...".

    After an error, the user gets one line, and this and all later calls return None. Each run has new guards.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self.failure: str | None = None

    def __call__(self, function: Callable[..., _T], *arguments: object) -> _T | None:
        try:
            return None if self.failure else function(*arguments)
        except (DoctorWarning, SendError):  # These are raised on purpose, for the user.
            raise
        except Exception as error:
            with fail_soft(self._what):
                raise
            self.failure = cause(error)
            return None
