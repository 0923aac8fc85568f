"""Functions by value.

cloudpickle gives each function a private copy of its globals and of its closure's cells, and drops
its file name. Here a function keeps the globals of its module (`__main__`, for notebook code), shares
cells with its siblings, and keeps its code whole.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import marshal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from .._compat import torch_compile

Reduction = tuple[Any, ...]

CACHED_FUNCTION = type(functools.lru_cache(print))
_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
_SIGNATURE = ("__defaults__", "__kwdefaults__", "__type_params__")


@dataclass(frozen=True)
class CallOnLoad:
    """Loads as the result of `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Reduction:
        return self.function, self.arguments


def home_module(function: FunctionType) -> str | None:
    """The module whose namespace is the function's globals, if there is one."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return name if getattr(module, "__dict__", None) is function.__globals__ else None


def names_in_annotations(function: FunctionType) -> set[str]:
    """Those in its annotations that are text, which `get_type_hints` looks up in its globals."""
    names: set[str] = set()
    with contextlib.suppress(Exception):  # Text that is no expression, or a lazy annotation that fails.
        for text in (each for each in function.__annotations__.values() if type(each) is str):
            names |= {node.id for node in ast.walk(ast.parse(text, mode="eval")) if isinstance(node, ast.Name)}
    return names


def reduce_callable(obj: Any) -> Reduction | None:
    """Reduce a function or a cached function. None if its globals belong to no module."""
    if isinstance(obj, CACHED_FUNCTION):
        own = {name: value for name, value in vars(obj).items() if name != "cache_parameters"}
        return _cached, (obj.__wrapped__, obj.cache_parameters()), own
    if compiled := torch_compile.compiled_function_parts(obj):
        return compiled[0], compiled[1:]
    if obj.__code__.co_filename == functools.__file__ and hasattr(obj, "dispatch"):
        return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register
    module = home_module(obj)
    if module is None:
        return None
    state = {name: getattr(obj, name) for name in (*_NAMES, *_SIGNATURE) if hasattr(obj, name)}
    try:
        state |= {"__annotations__": dict(obj.__annotations__)} if obj.__annotations__ else {}
    except Exception:  # From Python 3.14 on they are evaluated only now, and may name what does not exist yet.
        state["__annotate__"] = obj.__annotate__
    # Pickle puts the first part of such a state in `__dict__`, and assigns the second.
    return _function, (obj.__code__, module, obj.__closure__), (vars(obj), state)


def reduce_code(code: CodeType) -> Reduction:
    # From version 3 on, marshal's bytes depend on reference counts, so that equal code would hash differently.
    # Version 2 lacks the newer kinds of constant, which pickle knows.
    without_constants = code.replace(co_consts=(None,) * len(code.co_consts))
    return _code, (marshal.dumps(without_constants, 2), code.co_consts)


def reduce_cell(cell: CellType) -> Reduction:
    try:
        contents = cell.cell_contents
    except ValueError:
        return _cell, ()
    # Filled after it is made, since it may hold the function that it belongs to.
    return _cell, (), (contents,), None, None, _fill_cell


def _code(marshalled: bytes, constants: tuple[object, ...]) -> Any:
    return marshal.loads(marshalled).replace(co_consts=constants)


def _function(code: CodeType, module: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)
