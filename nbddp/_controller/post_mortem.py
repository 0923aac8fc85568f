"""Lead from an error to the ranks whose frames `%debug` opens. Loading the extension imports this."""

from __future__ import annotations

import uuid
import weakref
from typing import Protocol

# An error has plain values only, since it may be pickled, and must not keep a Group's ranks running.
_ATTRIBUTE = "_nbddp_request"


class Debuggable(Protocol):
    def debug(self, serial: int, rank: int | None) -> bool:
        """Open the debugger on what that request has left. Returns False if no rank can."""


_groups: weakref.WeakValueDictionary[str, Debuggable] = weakref.WeakValueDictionary()


def linked(error: BaseException, group: Debuggable, serial: int) -> BaseException:
    _groups[key := uuid.uuid4().hex] = group
    vars(error)[_ATTRIBUTE] = key, serial, vars(error).get("rank")
    return error


def is_linked(error: object) -> bool:
    return isinstance(error, BaseException) and _ATTRIBUTE in vars(error)


def debug(error: BaseException) -> bool:
    """Returns False if its ranks have ended."""
    key, serial, rank = vars(error)[_ATTRIBUTE]
    return (group := _groups.get(key)) is not None and group.debug(serial, rank)
