"""Functions by value.

cloudpickle gives each function a private copy of its globals and of its closure's cells, and drops
its file name. Here a function keeps the globals of its module (`__main__`, for notebook code), shares
cells with its siblings, and keeps its code whole.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle

from .._compat import torch_compile

Reduction = tuple[Any, ...]

CACHED_FUNCTION = type(functools.lru_cache(print))
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__type_params__",
)


def home_module(function: FunctionType) -> str | None:
    """The module whose namespace is the function's globals, if there is one."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return name if getattr(module, "__dict__", None) is function.__globals__ else None


def reduce_callable(obj: Any) -> Reduction | None:
    """Reduce a function or a cached function. None if its globals belong to no module."""
    if isinstance(obj, CACHED_FUNCTION):
        own = {name: value for name, value in vars(obj).items() if name != "cache_parameters"}
        return _cached, (obj.__wrapped__, obj.cache_parameters()), own
    if compiled := torch_compile.compiled_function_parts(obj):
        return _apply, compiled
    if obj.__code__.co_filename == functools.__file__ and hasattr(obj, "dispatch"):
        return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
    module = home_module(obj)
    if module is None:
        return None
    state = {name: getattr(obj, name) for name in _ATTRIBUTES if hasattr(type(obj), name)}
    return _function, (obj.__code__, module, obj.__closure__), (state, vars(obj)), None, None, _fill_function


def _reduce_code(code: CodeType) -> Reduction:
    # Not marshal, whose bytes depend on reference counts, so that equal code would hash differently.
    _, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return _code, (arguments, code.co_filename)


def _reduce_cell(cell: CellType) -> Reduction:
    try:
        contents = cell.cell_contents
    except ValueError:
        return _cell, ()
    # Filled after it is made, since it may hold the function that it belongs to.
    return _cell, (), (contents,), None, None, _fill_cell


# Reducers for what functions are made of.
PARTS: dict[type, Callable[[Any], Reduction]] = {CodeType: _reduce_code, CellType: _reduce_cell}


def _code(arguments: tuple[Any, ...], filename: str) -> CodeType:
    return CodeType(*arguments).replace(co_filename=filename)


def _function(code: CodeType, module: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    vars(function).update(state[1])


def _cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _apply(decorator: Callable[[Any], Any], function: Any) -> Any:
    return decorator(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)
