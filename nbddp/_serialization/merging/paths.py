"""The paths by which an object's parts are known, and which of them differ between two readings. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._introspect.objects import Path, Step

# A path has the steps of `_introspect/objects.py`, and may end in one of these.
# A container's items, all together.
CONTENTS: Step = ("contents", None)
# What an object's `__setstate__` takes, and what its constructor takes. Only a new object can have other ARGUMENTS.
STATE: Step = ("state", None)
ARGUMENTS: Step = ("arguments", None)
# Of an array or a tensor. WRITES counts them, so that one which leaves the same data shows too.
DATA: Step = ("data", None)
DEVICE: Step = ("device", None)
WRITES: Step = ("writes", None)

# A fingerprint for each part. That of a number or a string is bytes, and is equal in all processes.
Parts = Mapping[Path, object]


class KeyOrder(NamedTuple):
    """The CONTENTS of a dict whose items are parts of their own. Adding or removing one does not change it."""

    keys: tuple[object, ...]


def changed(base: Parts, now: Parts) -> list[Path]:
    """The parts that differ, without those inside one that does."""
    if base == now:
        return []
    found = dict.fromkeys(path for path in {**base, **now} if _differs(base.get(path), now.get(path)))
    # A move to another device may bring a new tensor, with a count of its own.
    if found.pop((WRITES,), False) is None and (DEVICE,) not in found:
        found[DATA,] = None
    outer = {_extent(path): path for path in found}
    return [path for path in found if not any(outer.get(path[:n], path) != path for n in range(len(path) + 1))]


def covers(outer: Path, inner: Path) -> bool:
    """Whether the part `inner` is `outer`, or is inside it."""
    extent = _extent(outer)
    return inner[: len(extent)] == extent


def overlaps(path: Path, others: Iterable[Path]) -> bool:
    return any(covers(path, other) or covers(other, path) for other in others)


def label(path: Path) -> object:
    """The attribute or key that it ends in, or one of the steps above."""
    return path and (path[-1] if path[-1] in (CONTENTS, STATE, ARGUMENTS, DATA, DEVICE) else path[-1][1])


def _extent(path: Path) -> Path:
    return path[:-1] if path and path[-1] in (CONTENTS, STATE, ARGUMENTS) else path


def _differs(old: object, new: object) -> bool:
    if type(old) is KeyOrder and type(new) is KeyOrder and old != new:
        kept = tuple(filter(set(new.keys).__contains__, old.keys))
        return new.keys[: len(kept)] != kept
    return old != new
