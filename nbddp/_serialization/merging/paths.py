"""The paths by which an object's parts are known, and which of them differ between two readings. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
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
    return [path for path in found if found.keys().isdisjoint(_around(path))]


def covers(outer: Path, inner: Path) -> bool:
    """Whether the part `inner` is `outer`, or is inside it."""
    return outer == inner or outer in _around(inner)


def overlaps(path: Path, others: Iterable[Path]) -> bool:
    return any(covers(path, other) or covers(other, path) for other in others)


def label(path: Path) -> object:
    """The attribute or key that it ends in, or one of the steps above."""
    return path and (path[-1] if path[-1] in (CONTENTS, STATE, ARGUMENTS, DATA, DEVICE) else path[-1][1])


def _around(path: Path) -> Iterator[Path]:
    """The parts that this one is inside of."""
    for at, step in enumerate(path):
        yield path[:at]
        if step != ARGUMENTS:
            yield (*path[:at], ARGUMENTS)
        if step not in (ARGUMENTS, STATE):
            yield (*path[:at], STATE)
        if step[0] in ("item", "member"):
            yield (*path[:at], CONTENTS)


def _differs(old: object, new: object) -> bool:
    if type(old) is KeyOrder and type(new) is KeyOrder and old != new:
        kept = tuple(filter(set(new.keys).__contains__, old.keys))
        return new.keys[: len(kept)] != kept
    return old != new
