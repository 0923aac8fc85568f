"""From a cell's use of a variable to the shared objects that it involves. It runs none of the user's code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ..._introspect import bytecode, cell_uses, notebook, objects, reach
from ..._introspect.cell_uses import Use, UseKind
from ..._introspect.objects import Path
from ..._serialization import classes, tensors
from ..._serialization.merging import paths
from ..._serialization.merging.shared_objects import ObjectTable, SharedObject

_LABELS: dict[object, object] = {paths.DATA: cell_uses.DATA, paths.CONTENTS: cell_uses.CONTENTS}
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


@dataclass
class UsedObjects:
    use: Use
    # The parts on the way to the object, and the places of the object and of all that it holds.
    way: list[tuple[SharedObject, Path]] = field(default_factory=list)
    inside: dict[SharedObject, list[Path]] = field(default_factory=dict)

    def all(self) -> list[SharedObject]:
        return list(dict.fromkeys([*(shared for shared, _ in self.way), *self.inside]))

    def needs_data(self) -> bool:
        labels = self.use.labels
        return self.use.kind is not UseKind.HOLD and (labels is None or cell_uses.DATA in labels)

    def is_affected_by(self, shared: SharedObject, change: Path) -> bool:
        if any(shared is each and paths.covers(change, path) for each, path in self.way):
            return True
        label = paths.label(change)
        if not paths.overlaps(change, self.inside.get(shared, ())) or label == paths.DEVICE:
            return False
        if self.use.kind is UseKind.HOLD:
            # Training leaves it made of the same objects.
            return label not in (paths.DATA, "training", "requires_grad") and change[0] != ("var", "state")
        return self.use.labels is None or _LABELS.get(label, label) in self.use.labels


def follow(table: ObjectTable, use: Use, value: Any) -> tuple[UsedObjects, object]:
    """`value` is the variable's. Also returns the object that the use's steps lead to, as far as that can be told."""
    way, is_whole_way = [], True
    for step in use.steps:
        if (hops := _hops(value, step)) is None:
            is_whole_way = False
            break
        for holder, part, inner in hops:
            if place := table.place_of(holder):
                way.append((place[0], (*place[1], part)))
            value = inner
    if use.holder and not is_whole_way:  # A property, or an index into an array, may read anything in it.
        use = replace(use, labels=None)
    if use.is_shown and tensors.is_model(value):  # That shows its layers, and no weights.
        use = replace(use, kind=UseKind.HOLD)
    writes_data = not is_whole_way and issubclass(type(value), torch.Tensor | np.ndarray)
    if use.is_replaced and not writes_data:  # What was there is not looked into.
        use = replace(use, labels=frozenset())
    found = UsedObjects(use, way)
    for shared, path in table.places_in([value]) if use.labels != frozenset() else ():
        if shared.is_followed:
            found.inside.setdefault(shared, []).append(path)
    return found, value


def _hops(obj: Any, step: objects.Step) -> list[tuple[Any, objects.Step, Any]] | None:
    """How `obj.name` or `obj[key]` is reached: each holder, the step in it, and what is there. None if by code."""
    (how, key), own = step, objects.variables(obj)
    if tensors.is_model(obj):
        children = own.get("_modules", {})
        is_sequence = issubclass(type(obj), torch.nn.Sequential | torch.nn.ModuleList) and type(key) is int
        key = list(children)[key] if is_sequence and -len(children) <= key < len(children) else key
        for table in _MODULE_TABLES:
            if key in own.get(table, ()):
                return [(obj, ("var", table), own[table]), (own[table], ("item", key), own[table][key])]
    if how == "attr" and key in own:
        return [(obj, ("var", key), own[key])]
    if how == "attr" and key in objects.slots(type(obj)):
        return [(obj, ("attr", key), getattr(obj, key, None))]
    if how == "attr" and issubclass(type(obj), torch.Tensor) and key in ("data", "requires_grad"):
        return [(obj, step, None)] if key == "requires_grad" else []
    if issubclass(type(obj), dict) and dict.__contains__(obj, key) and (how == "item" or not hasattr(dict, key)):
        return [(obj, ("item", key), dict.__getitem__(obj, key))]
    if how == "item" and type(obj) in (list, tuple) and type(key) is int and -len(obj) <= key < len(obj):
        return [(obj, ("member", key % len(obj)), obj[key])]
    return None


def globals_read_by(value: Any) -> Iterable[str]:
    """By the notebook's functions in it, and by the methods of the notebook's classes."""
    functions: list[Any] = []
    kinds = {id(value): value} if issubclass(type(value), type) else {}
    for obj in reach.reachable([value]):
        functions += [obj] if type(obj) is FunctionType else []
        kinds.setdefault(id(type(obj)), type(obj))
    for kind in filter(classes.travels_by_value, kinds.values()):
        functions += [each for each in bytecode.methods(kind) if each.__name__ != "__init__" or kind is value]
    own = [each for each in functions if each.__globals__ is notebook.namespace()]
    return dict.fromkeys(name for function in own for name in bytecode.uses(function.__code__).reads)
