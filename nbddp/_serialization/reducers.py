"""The one chain of reducers, which the picklers for ranks, for multiprocessing and for batches share."""

from __future__ import annotations

import dataclasses
import functools
import sys
import typing
import weakref
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from . import classes, functions
from .functions import Reduction

# Compared by identity, so a copy would make `fields()` and `replace()` see defaults where there are none.
_SENTINELS = {
    id(value): name for name, value in vars(dataclasses).items() if type(value).__module__ == dataclasses.__name__
}
# These pickle as a name in the module that made them.
_NAMED_TYPING = ("NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType")


class Reducers:
    """A pickler overrides the steps that it takes in its own way. None leaves an object to stock pickling."""

    # When pickling fails, it is over the last object that was offered here.
    latest: object = None

    def reducer_override(self, obj: Any) -> Any:
        return self.reduce(obj) or NotImplemented

    def reduce(self, obj: Any) -> Reduction | None:
        self.latest = obj
        kind = type(obj)
        if issubclass(kind, type):
            return self.reduce_class(obj) if classes.travels_by_value(obj) else None
        if kind is FunctionType or kind is functions.CACHED_FUNCTION:
            return self.reduce_function(obj)
        if kind is CodeType or kind is CellType:
            return functions.reduce_code(obj) if kind is CodeType else functions.reduce_cell(obj)
        if issubclass(kind, ModuleType):
            return self.reduce_module(obj)
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray):
            return self.reduce_array(obj)
        return ("torch" in sys.modules and self.reduce_torch(obj)) or self.reduce_stdlib(obj)

    def reduce_class(self, cls: type) -> Reduction | None:
        """For one that the receiver cannot import."""

    def reduce_function(self, function: Any) -> Reduction | None:
        """For a function, or one under `functools.lru_cache`."""

    def reduce_module(self, module: ModuleType) -> Reduction | None:
        # cloudpickle knows only the exact type, and lazily loading packages have their own.
        return cloudpickle.Pickler.dispatch_table[ModuleType](module)  # type: ignore[no-any-return]

    def reduce_array(self, array: Any) -> Reduction | None:
        """For a NumPy array."""

    def reduce_torch(self, obj: Any) -> Reduction | None:
        """For any other object, once torch is imported."""

    def reduce_stdlib(self, obj: Any) -> Reduction | None:
        """For the objects of the standard library that neither pickle nor cloudpickle sends correctly."""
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
        if kind is weakref.WeakKeyDictionary or kind is weakref.WeakValueDictionary:
            return kind, (), None, None, iter(list(obj.items()))
        if kind is functools.singledispatchmethod:
            return kind, (obj.func,), {"dispatcher": obj.dispatcher}
        if kind.__module__ == "typing" and kind.__name__ in _NAMED_TYPING and obj.__module__ == "__main__":
            inner = [getattr(obj, name) for name in ("__supertype__", "__value__") if hasattr(obj, name)]
            return _typing_object, (kind.__name__, obj.__name__, *inner)
        is_plain_error = issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__
        if is_plain_error and isinstance(kind.__init__, FunctionType):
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
