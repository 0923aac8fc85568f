"""Objects of the standard library that neither pickle nor cloudpickle sends correctly."""

from __future__ import annotations

import dataclasses
import functools
import typing
import weakref
from types import FunctionType
from typing import Any

from .functions import Reduction

# Compared by identity, so a copy would make `fields()` and `replace()` see defaults where there are none.
_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}
# These pickle as a name in the module that made them.
_NAMED_TYPING = ("NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType")


def reduce_oddity(obj: Any) -> Reduction | None:
    kind: Any = type(obj)
    if id(obj) in _SENTINELS:
        return getattr, (dataclasses, _SENTINELS[id(obj)])
    if issubclass(kind, functools.cached_property):
        state = {name: value for name, value in vars(obj).items() if name != "lock"}
        return _descriptor, (kind, functools.cached_property, obj.func), state
    if issubclass(kind, property) and kind is not property:
        return _descriptor, (kind, property, obj.fget, obj.fset, obj.fdel), getattr(obj, "__dict__", None)
    if kind is weakref.ref:
        return _weak_reference, (obj(),)
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (), None, None, iter(list(obj.items()))
    if kind is functools.singledispatchmethod:
        return kind, (obj.func,), {"dispatcher": obj.dispatcher}
    if kind.__module__ == "typing" and kind.__name__ in _NAMED_TYPING and obj.__module__ == "__main__":
        inner = [getattr(obj, name) for name in ("__supertype__", "__value__") if hasattr(obj, name)]
        return _typing_object, (kind.__name__, obj.__name__, *inner)
    if (
        isinstance(obj, BaseException)
        and isinstance(kind.__init__, FunctionType)
        and kind.__reduce__ is BaseException.__reduce__
    ):
        # Pickle would call __init__ with `args`, which are seldom its arguments.
        return _exception, (kind, obj.args), vars(obj)
    return None


def _descriptor(kind: Any, base: Any, *functions: object) -> object:
    descriptor = base.__new__(kind)
    base.__init__(descriptor, *functions)
    return descriptor


def _weak_reference(target: object) -> object:
    # A new set is gone at once, which makes a dead reference.
    return weakref.ref(set() if target is None else target)


def _typing_object(kind: str, *arguments: object) -> object:
    return eval("make(*arguments)", {"__name__": "__main__", "make": getattr(typing, kind), "arguments": arguments})


def _exception(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
