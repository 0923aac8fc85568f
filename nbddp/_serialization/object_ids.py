"""Identity between values that travel apart.

The mutable objects inside a value are its anchors. Sender and receiver both know each by a token, so a
later value can refer to the receiver's object rather than bring a second copy. This is how an
optimizer finds the parameters of a model that went before it.
"""

from __future__ import annotations

import collections
import itertools
import logging
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

from .._introspect import notebook
from . import classes

# The version of the entry that brought the object, and its position among that entry's anchors.
ObjectId = tuple[str, int]

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MUTABLE_BUILTINS = frozenset({list, dict, set, bytearray, object, types.CellType, types.FunctionType})
# Their instances are singletons, constants, or made anew by each pickling.
_SKIPPED_MODULES = frozenset({"builtins", "dataclasses", "pickle", "typing", f"{__package__}.classes"})
_SKIPPED_NAMES = frozenset(
    {"TypedStorage", "_ArrayFunctionDispatcher", "dtype", "layout", "memory_format", "qscheme", "ufunc"}
)
_MOST_HELD = 10_000


def is_immutable(value: object) -> bool:
    """Whether assigning this same object again still counts as a new assignment."""
    return not isinstance(value, type | types.ModuleType | types.FunctionType) and not _is_mutable(type(value))


def may_hold_code(value: object) -> bool:
    """Whether using it could run a notebook function. Numbers, arrays and modules cannot."""
    kind = type(value)
    return not (kind in _ATOMS or kind is types.ModuleType or kind.__name__ in ("Tensor", "ndarray"))


def is_storage(obj: object) -> bool:
    return type(obj).__name__ == "UntypedStorage"


class Handle:
    """Refers to an object without keeping it alive, if its type allows that."""

    __slots__ = ("_strong", "_weak")

    def __init__(self, obj: object, *, strong: bool = False) -> None:
        self._weak = weakref.ref(obj) if type(obj).__weakrefoffset__ and not strong else None
        self._strong = obj if self._weak is None else notebook.MISSING

    def get(self) -> Any:
        """The object, or MISSING."""
        if self._weak is None:
            return self._strong
        obj = self._weak()
        return notebook.MISSING if obj is None else obj

    def refers_to(self, obj: object) -> bool:
        """One whose object has gone refers to nothing, not even to MISSING."""
        return self._strong is obj if self._weak is None else obj is not None and self._weak() is obj

    @property
    def is_strong(self) -> bool:
        return self._weak is None

    def release_if_unused(self) -> None:
        # One reference is ours, and one is the argument.
        if sys.getrefcount(self._strong) <= 2:
            self._strong = notebook.MISSING


def choose(memo: dict[int, tuple[int, Any]], root: object) -> dict[int, tuple[int, Any]]:
    """The anchors among a pickler's memo, in the same form: position and object, by id."""
    probe = {0: (0, [])}  # type: ignore[var-annotated]
    kinds = {kind for kind in {type(obj) for _, obj in memo.values()} if _is_mutable(kind)}
    chosen = [(position, obj) for position, obj in memo.values() if type(obj) in kinds]
    chosen += [(-1, obj) for _, obj in probe.values()]
    counts = [sys.getrefcount(obj) for _, obj in chosen]
    unowned = counts.pop()
    # A dict that nothing owns is the state that __getstate__ made, and no second owner of what is in it.
    states = [obj for (_, obj), count in zip(chosen, counts, strict=False) if count == unowned and type(obj) is dict]
    borrowed = collections.Counter(id(value) for state in states for value in state.values())
    found, held = {}, 0
    for (position, obj), count in sorted(zip(chosen, counts, strict=False), key=lambda pair: pair[0][0]):
        if isinstance(obj, types.FunctionType) and notebook.importable(obj):
            continue
        if not type(obj).__weakrefoffset__ and obj is not root:
            # A list or dict can only be held strongly. Holding a model's or an optimizer's inner ones
            # would keep its tensors in memory after `del model`.
            if held >= _MOST_HELD or not (count - borrowed[id(obj)] > unowned + 1 or _is_plain(obj)):
                continue
            held += 1
        found[id(obj)] = (position, obj)
    return found


class ObjectTable:
    """The receiver's objects by token. None of them outlives its last real use for long."""

    def __init__(self) -> None:
        self._handles: dict[str, list[Handle]] = {}
        self._strong: dict[str, list[Handle]] = {}

    def add(self, version: str, objects: Iterable[object]) -> None:
        handles = self._handles[version] = list(map(Handle, objects))
        self._strong[version] = [handle for handle in handles if handle.is_strong]

    def get(self, token: ObjectId) -> Any:
        handles = self._handles.get(token[0], [])
        return handles[token[1]].get() if token[1] < len(handles) else notebook.MISSING

    def prune(self) -> None:
        for version, handles in list(self._handles.items()):
            # Outer objects come first, so one pass frees whole nests.
            for handle in self._strong[version]:
                handle.release_if_unused()
            if all(handle.get() is notebook.MISSING for handle in handles):
                del self._handles[version], self._strong[version]


def _is_mutable(kind: type) -> bool:
    if kind in _MUTABLE_BUILTINS:
        return True
    if issubclass(kind, type | logging.Logger) or hasattr(kind, "_member_map_"):
        return False
    if classes.travels_by_value(kind):
        return not issubclass(kind, (*_ATOMS, tuple, frozenset))
    if kind.__module__ in _SKIPPED_MODULES or kind.__name__ in _SKIPPED_NAMES:
        return False
    # What hashes by value is a value, like a path or a date. Tensors define a hash, but by identity.
    return kind.__hash__ in (None, object.__hash__) or hasattr(kind, "__torch_function__")


def _is_plain(obj: object, depth: int = 3) -> bool:
    """Whether it looks like configuration: containers of numbers and strings."""
    if type(obj) in _ATOMS or type(obj) is object:
        return True
    if not depth or type(obj) not in (list, dict, tuple, set):
        return False
    items: Any = obj.values() if isinstance(obj, dict) else obj
    return all(_is_plain(item, depth - 1) for item in itertools.islice(items, 16))
