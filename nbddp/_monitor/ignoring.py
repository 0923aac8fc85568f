"""Which of the doctor's codes the user has silenced in this process."""

from __future__ import annotations

import collections
import weakref

_in_force: collections.Counter[str] = collections.Counter()
_watching: weakref.WeakSet[CodesInForce] = weakref.WeakSet()


def in_force() -> frozenset[str]:
    return frozenset(+_in_force.copy())


class CodesInForce:
    """The codes that have been in force at any time since this was made. Findings come later than their causes."""

    def __init__(self) -> None:
        self.codes = in_force()
        _watching.add(self)


class Ignored:
    """Puts the codes in force at once. The end of a `with` block takes back only what this has done."""

    def __init__(self, codes: frozenset[str]) -> None:
        self._codes, self._is_on = codes, False
        self.__enter__()

    def __enter__(self) -> None:
        if not self._is_on:
            self._is_on = True
            _in_force.update(self._codes)
            for each in list(_watching):
                each.codes |= self._codes

    def __exit__(self, *_: object) -> None:
        if self._is_on:
            self._is_on = False
            _in_force.subtract(self._codes)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_is_on": False}  # It has done nothing in the process that gets the copy.

    def _ipython_display_(self) -> None:
        """Show nothing as a cell's last expression."""
