"""New values for some of an object's parts: read them in the kernel, and set them in a rank."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from dataclasses import dataclass
from typing import Any, cast

from ..._introspect import notebook, objects, reach
from ..._introspect.objects import Path, Step
from ..object_ids import ObjectId
from ..pickler import PickleOptions, reducer
from . import array_data
from .parts import VIRTUAL_SUBCLASSES, members, virtual_subclasses
from .paths import ARGUMENTS, CONTENTS, DATA, DEVICE, STATE


class Deleted:
    """The value of a part that is not there."""


@dataclass(frozen=True)
class Edit:
    """With an empty path, `value` has the steps of all the parts that the object is to keep."""

    object_id: ObjectId
    path: Path
    value: Any


def value_at(obj: Any, path: Path) -> Any:
    """What an Edit of that part carries."""
    return functools.reduce(_get, path, obj)


def set_part(obj: Any, path: Path, value: Any, undo: contextlib.ExitStack) -> None:
    """For any part but DATA and DEVICE, which could not be undone without a copy of the data."""
    holder, step = value_at(obj, path[:-1]), path[-1]
    if step == ARGUMENTS or (step == STATE and array_data.is_plain_array(holder)):
        undo.callback(replace_everywhere, value, holder)
        replace_everywhere(holder, value)
    else:
        undo.callback(_set, holder, step, _get(holder, step))
        _set(holder, step, value)


def replace_everywhere(old: object, new: object) -> None:
    """In all that the notebook's variables hold, but for tuples and objects that are written in C."""
    variables = notebook.namespace()
    for holder in [variables, *reach.reachable(list(variables.values()))]:
        if type(holder) is types.CellType:
            with contextlib.suppress(ValueError):  # It is empty.
                holder.cell_contents = new if holder.cell_contents is old else holder.cell_contents
            continue
        is_container = issubclass(type(holder), dict | list | collections.deque)
        found: list[Step] = (
            [("item", key) for key, item in objects.items(holder) if item is old] if is_container else []
        )
        found += [("var", name) for name, item in objects.variables(holder).items() if item is old]
        found += [("attr", name) for name in objects.slots(type(holder)) if _get(holder, ("attr", name)) is old]
        for step in found:
            _set(holder, step, new)


def _get(obj: Any, step: Step) -> Any:
    how, key = step
    if how == "var" and key == VIRTUAL_SUBCLASSES:
        return virtual_subclasses(obj)
    if how == "var":
        return objects.variables(obj).get(key, Deleted)
    if how == "item":
        return dict.get(obj, key, Deleted)
    if how == "member":
        return members(obj)[key]
    if how == "attr":
        with contextlib.suppress(AttributeError, ValueError):
            return object.__getattribute__(obj, key)
        return Deleted
    if step == CONTENTS:
        return members(obj)
    if step == DEVICE:
        return obj.device
    if step == STATE and not array_data.is_plain_array(obj):
        return reducer(PickleOptions(relocating=True, comparing=True))(obj)[2]
    if step == DATA:
        return obj.view() if array_data.is_plain_array(obj) else obj.detach()
    return obj


def _set(obj: Any, step: Step, value: Any) -> None:
    how, key = step
    # The built-in's own methods, as the edit is what a subclass's have already done in the kernel.
    base = objects.container_type(obj)
    if step == STATE:
        obj.__setstate__(value)
    elif step == CONTENTS:
        base.clear(obj)
        if issubclass(base, dict):
            for name, item in zip(value[::2], value[1::2], strict=True):
                base.__setitem__(obj, name, item)
        else:
            (base.update if base is set else base.extend)(obj, value)
    elif key == VIRTUAL_SUBCLASSES:
        for subclass in value:
            obj.register(subclass)
    elif how == "item" or (how == "var" and not issubclass(type(obj), type)):
        base, table = (base, obj) if how == "item" else (dict, cast(Any, objects.variables(obj)))
        with contextlib.suppress(KeyError):
            base.__delitem__(table, key) if value is Deleted else base.__setitem__(table, key, value)
    elif value is Deleted:
        with contextlib.suppress(AttributeError):
            (type if how == "var" else object).__delattr__(obj, key)
    elif how == "var":
        type.__setattr__(obj, key, value)
    elif key != "__closure__":
        object.__setattr__(obj, key, value)
