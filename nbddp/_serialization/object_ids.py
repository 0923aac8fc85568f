"""Keep objects identical between values that are sent apart.

Sender and receiver both know the mutable objects inside a value by object ids, so a later value can refer
to the receiver's object rather than bring a second copy. This is how an optimizer finds the parameters
of a model that was sent before it.

`is_immutable`, `may_hold_code` and `Handle` are used on variables that no cell has read. So they run no code of
the object's or of its metaclass's, as `isinstance`, or hashing, comparing or asking its class would.
"""

from __future__ import annotations

import collections
import enum
import itertools
import logging
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import xxhash

from .._introspect import notebook, objects
from .memo import MOST_ITEMS, Memo

# The version of the entry that brought the object, and its number among that entry's objects.
ObjectId = tuple[str, int]

_MUTABLE_BUILTINS = frozenset(map(id, (list, dict, set, bytearray, object, types.CellType, types.FunctionType)))
_MAY_BE_LONG = frozenset(map(id, (list, dict, tuple)))
# Their instances are singletons, constants, or made anew by each pickling.
_SKIPPED_MODULES = frozenset({"builtins", "dataclasses", "pickle", "typing"})
_SKIPPED_NAMES = frozenset(
    {"TypedStorage", "_ArrayFunctionDispatcher", "dtype", "layout", "memory_format", "qscheme", "ufunc"}
)
_MOST_HELD = 10_000
_name_of, _qualname_of = (vars(type)[name].__get__ for name in ("__name__", "__qualname__"))
_object_of = operator.itemgetter(1)
allows_weak_references = vars(type)["__weakrefoffset__"].__get__


def is_immutable(value: object) -> bool:
    return not issubclass(type(value), type | types.ModuleType) and not is_mutable(type(value))


def assigned_again(assigned: Mapping[str, bool]) -> set[str]:
    """Those of `assignments.take()` that count. `model = model.cpu()` does not, as it only hands the model back."""
    return {name for name, reads_itself in assigned.items() if not reads_itself or is_immutable(notebook.lookup(name))}


def may_hold_code(value: object) -> bool:
    """Whether using it could run a notebook function. Numbers, arrays and modules cannot."""
    kind = type(value)
    return not (objects.is_atom(value) or kind is types.ModuleType or _name_of(kind) in ("Tensor", "ndarray"))


def is_storage(obj: object) -> bool:
    return bool(_name_of(type(obj)) == "UntypedStorage")


class Handle:
    """Refers to an object without keeping it alive, if its type allows that."""

    __slots__ = ("_strong", "_weak")

    def __init__(self, obj: object) -> None:
        self.point_at(obj)

    @property
    def is_strong(self) -> bool:
        return self._weak is None

    def point_at(self, obj: object) -> None:
        self._weak = weakref.ref(obj) if allows_weak_references(type(obj)) else None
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

    def references(self) -> int:
        """How many others there are to its object."""
        return sys.getrefcount(self.get()) - 1 - self.is_strong

    def release_if_unused(self) -> bool:
        # One reference is ours, and one is the argument.
        if sys.getrefcount(self._strong) <= 2:
            self._strong = notebook.MISSING
        return self._strong is notebook.MISSING


def choose(memo: Memo, root: object, common: Set[int], copies: Set[int]) -> tuple[Memo, set[int]]:
    """The objects in a pickler's memo that get an object id, and the `id`s of lists and dicts that may need one too.

    Those have a second owner, and get one if they are `common`. `copies` are containers that were made for this
    pickle, whose items are in the original too.
    """
    records, left_out = _long_containers(memo, copies)
    # The last is a probe, which only its entry refers to.
    chosen: list[tuple[int, Any]] = [*_of_types(memo, is_mutable), (-1, [])]
    counts = [sys.getrefcount(obj) for _, obj in chosen]
    unowned = counts.pop()
    # A dict that nothing owns is the state that __getstate__ made, and no second owner of what is in it.
    states = [obj for (_, obj), count in zip(chosen, counts, strict=False) if count == unowned and type(obj) is dict]
    borrowed = collections.Counter(id(value) for state in states for value in state.values())
    found, held = {}, 0
    for (position, obj), count in sorted(zip(chosen, counts, strict=False), key=lambda pair: pair[0][0]):
        owners = count - unowned - borrowed.get(at := id(obj), 0)
        if isinstance(obj, types.FunctionType) and notebook.importable(obj):
            continue
        if at in records and owners <= records[at]:
            continue
        if not allows_weak_references(type(obj)) and obj is not root and at not in common:
            # A list or dict can only be held strongly. Holding a model's or an optimizer's inner ones
            # would keep its tensors in memory after `del model`.
            if held >= _MOST_HELD or not (owners > 1 or _is_plain(obj)):
                if owners > 1:
                    left_out.add(at)
                continue
            held += 1
        found[at] = (position, obj)
    return found, left_out


def _long_containers(memo: Memo, copies: Set[int]) -> tuple[dict[int, int], set[int]]:
    """Of their items, by `id`: very many plain instances, and lists and dicts with a second owner that `memo` omits.

    To follow an instance by itself costs ten times as much as to send it, so those are part of their container.
    Each comes with the number of references to it that the container accounts for.
    """
    records, shared, alone = dict[int, int](), set[int](), next(map(sys.getrefcount, [[]]))
    containers = _of_types(memo, lambda kind: id(kind) in _MAY_BE_LONG)
    for _, obj in itertools.compress(containers, map(MOST_ITEMS.__lt__, map(len, map(_object_of, containers)))):
        items = obj.values() if type(obj) is dict else obj
        kinds = set(map(type, items))
        if not _MUTABLE_BUILTINS.isdisjoint(map(id, kinds)):
            others = itertools.compress(items, map(alone.__lt__, map(sys.getrefcount, items)))
            shared.update(id(item) for item in others if id(type(item)) in _MUTABLE_BUILTINS)
        if len(obj) > _MOST_HELD and (plain := set(filter(_is_record, kinds))):
            later = (id(item) for item in itertools.islice(items, MOST_ITEMS, None) if type(item) in plain)
            records |= dict.fromkeys(later, 1 + (id(obj) in copies))
    return records, shared - memo.keys() if shared else shared


def _is_record(kind: type) -> bool:
    is_plain = has_default_reduce(kind) and not hasattr(kind, "__setstate__")
    return is_plain and id(kind) not in _MUTABLE_BUILTINS and is_mutable(kind)


def _of_types(memo: Memo, is_wanted: Callable[[type], bool]) -> list[tuple[int, Any]]:
    """It runs no Python code for each entry."""
    types_ = list(map(type, map(_object_of, memo.values())))
    return list(itertools.compress(memo.values(), map(set(filter(is_wanted, set(types_))).__contains__, types_)))


def numbers_by_path(chosen: list[Any], root: object) -> list[int]:
    """For the ids of what each rank has pickled by itself: equal for objects of one type in one place of `root`.

    So a model is one object on all ranks, though a trainer around it, or a log beside it, has more on rank 0.
    """

    def inside(obj: Any) -> Iterable[tuple[objects.Step, Any]]:
        is_long = (base := objects.container_type(obj)) and base.__len__(obj) > MOST_ITEMS
        return () if is_long else objects.parts(obj)

    numbers: dict[int, int] = {}
    # Keys that are no atoms, such as the parameters in an optimizer's state, all read alike.
    repeats = collections.Counter[tuple[int, str]]()
    for part in objects.walk(root, inside):
        place = numbers[id(part.parent.obj)] if part.parent else 0, objects.in_words([part.step])
        repeats[place] += 1
        numbers[id(part.obj)] = _hashed(place, repeats[place], _name_of(type(part.obj)))
    # Those without a path are matched by position, between ranks that have the same kinds of them.
    shape = _hashed([_name_of(type(obj)) for obj in chosen if id(obj) not in numbers])
    others = (_hashed(shape, position) for position in itertools.count())
    return [numbers[id(obj)] if id(obj) in numbers else next(others) for obj in chosen]


def _hashed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(parts).encode())


def has_default_reduce(kind: Any) -> bool:
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def is_mutable(kind: type) -> bool:
    """Whether its instances have an identity worth keeping. Others are values, like a number or a path."""
    if id(kind) in _MUTABLE_BUILTINS:
        return True
    module = notebook.module_of(kind)
    if issubclass(kind, type | logging.Logger | enum.Enum) or module in _SKIPPED_MODULES:
        return False
    if module == "__main__" or "<locals>" in _qualname_of(kind):
        return not issubclass(kind, (*objects.ATOMS, tuple, frozenset))
    # What hashes by value is a value, like a path or a date. Tensors define a hash, but by identity.
    bases = list(map(objects.variables, objects.mro(kind)))
    hashing = next(base["__hash__"] for base in bases if "__hash__" in base)
    by_identity = hashing is None or hashing is object.__hash__ or any("__torch_function__" in base for base in bases)
    return by_identity and _name_of(kind) not in _SKIPPED_NAMES


def _is_plain(obj: object, depth: int = 3) -> bool:
    """Whether it looks like configuration: containers of numbers and strings."""
    if objects.is_atom(obj) or type(obj) is object:
        return True
    if not depth or type(obj) not in (list, dict, tuple, set):
        return False
    items: Any = obj.values() if isinstance(obj, dict) else obj
    return all(_is_plain(item, depth - 1) for item in itertools.islice(items, 16))
