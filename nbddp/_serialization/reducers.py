"""The one chain of reducers, which the picklers for ranks, for multiprocessing and for batches share."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import sys
import types
import typing
import weakref
import zipfile
from collections import OrderedDict
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle

from .._compat import pydantic
from .._introspect import notebook, objects
from . import classes, functions, open_files, singletons
from .functions import Reduction
from .object_ids import has_default_reduce

# Compared by identity, so a copy would make `fields()` and `replace()` see defaults where there are none.
_SENTINELS = {
    id(value): name for name, value in vars(dataclasses).items() if type(value).__module__ == dataclasses.__name__
}
# Pickle would look for these in `builtins`, which lacks them.
_IN_TYPES = {id(kind): name for name, kind in vars(types).items() if getattr(kind, "__module__", "") == "builtins"}
# These pickle as a name in the module that made them.
_NAMED_TYPING = ("NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType")
_VIEWS = [type(getattr(kind(), view)()) for kind in (dict, OrderedDict) for view in ("keys", "values", "items")]
_IN_CLOUDPICKLE = (*_VIEWS, MappingProxyType, memoryview, property, classmethod, staticmethod)
# By the id of the type, which stock pickling refuses.
_REFUSED = {
    **{id(kind): cloudpickle.Pickler.dispatch_table[kind] for kind in _IN_CLOUDPICKLE},
    **dict.fromkeys(map(id, open_files.STREAMS), open_files.reduce_stream),
    id(zipfile.ZipFile): open_files.reduce_zip,
}


class Reducers:
    """A pickler overrides the steps that it takes in its own way. None leaves an object to stock pickling."""

    # When pickling fails, it is over the last object that was offered here.
    latest: object = None

    def reducer_override(self, obj: Any) -> Any:
        return self.reduce(obj) or NotImplemented

    def reduce(self, obj: Any) -> Reduction | None:
        self.latest = obj
        kind = type(obj)
        if kind in copyreg.dispatch_table and (registered := _reduce_registered(obj)):
            return registered
        if kind is type and id(obj) in _IN_TYPES:
            return getattr, (types, _IN_TYPES[id(obj)])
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
        if id(kind) in _REFUSED:
            return _REFUSED[id(kind)](obj)  # type: ignore[no-any-return]
        if numpy and kind is numpy.lib.npyio.NpzFile:
            return open_files.reduce_npz(obj)
        if pydantic.is_resolver(kind):
            return pydantic.notebook_resolver, ()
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
        if kind is typing.TypeVar:
            return cloudpickle.Pickler.dispatch_table[kind](obj)  # type: ignore[no-any-return]
        if kind.__module__ == "typing" and kind.__name__ in _NAMED_TYPING and obj.__module__ == "__main__":
            inner = [getattr(obj, name) for name in ("__supertype__", "__value__") if hasattr(obj, name)]
            return _typing_object, (kind.__name__, obj.__name__, *inner)
        is_plain_error = issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__
        if is_plain_error and isinstance(kind.__init__, FunctionType):
            # Pickle would call __init__ with `args`, which are seldom its arguments.
            return _exception, (kind, obj.args), vars(obj)
        if issubclass(kind, enum.Enum):
            return singletons.reduce_member(obj) if classes.travels_by_value(kind) else None
        if hasattr(kind, "__getattr__") and has_default_reduce(kind) and not hasattr(kind, "__setstate__"):
            return _reduce_forwarding(obj)
        return singletons.reduce_named(obj) if singletons.may_be_named(obj) and id(obj) in self._named else None

    @functools.cached_property
    def _named(self) -> set[int]:
        return singletons.named_ids()


def _reduce_registered(obj: Any) -> Reduction | None:
    """With its reducer from `copyreg`, where pickle alone would pass that over or leave the receiver without it."""
    kind = type(obj)
    reducer = copyreg.dispatch_table[kind]
    # A class that travels by value brings its own.
    is_notebooks = notebook.module_of(reducer) == "__main__" and not classes.travels_by_value(kind)
    reduction = reducer(obj) if is_notebooks or issubclass(kind, type | BaseException) else None
    if not isinstance(reduction, tuple):
        return None
    if is_notebooks:
        return _register_and_make, (reducer, kind.__qualname__, *reduction[:2]), *reduction[2:]
    return reduction


def _register_and_make(reducer: Any, name: str, make: Any, arguments: tuple[Any, ...]) -> object:
    # By way of the object, since many types that need a reducer cannot be imported.
    if type(obj := make(*arguments)).__qualname__ == name:
        copyreg.dispatch_table.setdefault(type(obj), reducer)
    return obj


def _reduce_forwarding(obj: Any) -> Reduction | None:
    """Pickle would ask the empty object for `__setstate__`, and a wrapper's `__getattr__` then recurses for ever."""
    if type(obj) in copyreg.dispatch_table:
        return None
    make, arguments, state, *items = obj.__reduce_ex__(4)
    return make, arguments, state, *items, _set_state


def _set_state(obj: Any, state: Any) -> None:
    own, slots = state if isinstance(state, tuple) else (state, {})
    for name, value in (own or {}).items():
        objects.variables(obj)[name] = value  # type: ignore[index]
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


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
