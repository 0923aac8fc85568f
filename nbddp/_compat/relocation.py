"""What the modules for accelerate, transformers and Lightning share.

Their objects note, as they are made, which process they are in. On the way between the kernel and a rank they leave
those attributes behind, and the receiver makes them anew.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from .registry import Feature

Reduction = tuple[Any, ...]
# It takes an object, and whether that goes from the kernel to the ranks. None leaves it to other reducers.
Reducer = Callable[[Any, bool], Reduction | None]


@dataclass
class NotRelocatable(Exception):
    """An object would be wrong in another process. `reason` ends a sentence that starts with its name.

    Without a `fix`, the user is to move the line that calls one of `calls`.
    """

    reason: str
    calls: Collection[str] = ()
    fix: str = ""
    # As opposed to by what was done with it later.
    is_by_construction: bool = False


def guarded(feature: Feature, call: str, reducers: dict[str, Reducer]) -> dict[str, Reducer]:
    """By "module:class". With the feature off, the first class is refused, since each rank would train alone."""
    first, safe = next(iter(reducers)), {name: feature.or_else(None)(reduce) for name, reduce in reducers.items()}

    def reduce_first(obj: Any, to_ranks: bool) -> Reduction | None:
        reduction = safe[first](obj, to_ranks)
        if to_ranks and not feature.is_on:
            raise NotRelocatable("was set up for the kernel alone", [call, type(obj).__name__])
        return reduction

    return safe | {first: reduce_first}


def without(obj: object, names: Collection[str], set_up: Callable[[Any, dict[str, Any]], None]) -> Reduction:
    """Reduce `obj` to its other attributes. The receiver calls `set_up` with the new object and those."""
    state = {name: value for name, value in vars(obj).items() if name not in names}
    return copyreg.__newobj__, (type(obj),), state, None, None, set_up  # type: ignore[attr-defined]


def emptied(obj: object, names: Collection[str]) -> Reduction:
    """Reduce `obj` with None for these attributes."""
    return copyreg.__newobj__, (type(obj),), vars(obj) | dict.fromkeys(names)  # type: ignore[attr-defined]


def same(obj: object) -> object:
    return obj
