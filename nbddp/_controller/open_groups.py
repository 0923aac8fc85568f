"""The groups that are open. Loading the extension imports this, and leaves the rest until there is one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .variables.records import VariableTable

# Each group's record of its variables, and what closes the group.
_open: weakref.WeakKeyDictionary[VariableTable, Callable[[], object]] = weakref.WeakKeyDictionary()
add = _open.__setitem__


def notice(assigned: Mapping[str, bool]) -> None:
    """Kernel code has run. `assigned` has the names that it assigned, even if they have the same value."""
    for table in list(_open):
        table.notice(assigned)


def contested() -> set[str]:
    """The names for which that matters."""
    return {name for table in list(_open) for name in table.contested_in_kernel()}


def close_all() -> None:
    for table, close in list(_open.items()):
        close()
        table.clear()
