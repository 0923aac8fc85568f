"""The groups that are open. Loading the extension imports this, and leaves the rest until there is one."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .commands import Commands

_open: weakref.WeakSet[Commands] = weakref.WeakSet()
add, discard = _open.add, _open.discard


def notice(assigned: Collection[str]) -> None:
    """Kernel code has run. The names in `assigned` count as new even if they have the same value."""
    for each in list(_open):
        each.variables.ledger.notice(assigned)


def contested() -> set[str]:
    """The names for which that matters."""
    return {name for each in list(_open) for name in each.variables.ledger.contested_in_kernel()}


def close_all() -> None:
    for each in list(_open):
        each.close()
