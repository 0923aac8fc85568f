"""The groups that are open. Loading the extension imports this, and leaves the rest until there is one."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .driver import Driver

_open: weakref.WeakSet[Driver] = weakref.WeakSet()
add, discard = _open.add, _open.discard


def notice(assigned: Collection[str]) -> None:
    """Kernel code has run. The names in `assigned` count as new even if they have the same value."""
    for driver in list(_open):
        driver.notice(assigned)


def contested() -> set[str]:
    """The names for which that matters."""
    return {name for driver in list(_open) for name in driver.contested()}


def close_all() -> None:
    for driver in list(_open):
        driver.close()
