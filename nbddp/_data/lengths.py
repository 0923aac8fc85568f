"""Ask for a length only where asking does nothing else.

A stock loop never asks a sampler or an iterable dataset for its length, and some find theirs by
shuffling, or by reading the whole stream. A progress bar's total is not worth that.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
from types import CodeType
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from .._fail_soft import ignoring_own_errors, raise_if_from_handler
from .._introspect import bytecode

_HARMLESS = frozenset(
    {"abs", "bool", "ceil", "float", "floor", "getattr", "hasattr", "int", "isinstance", "len", "max", "min", "numel"}
    | {"round", "size", "super", "__len__"}
)
_DEPTH = 8


def of_map(dataset: Any) -> int:
    """A map-style dataset's length, which samplers ask for too. 0 if it has none."""
    try:
        return len(dataset)
    except Exception as error:
        raise_if_from_handler(error)
        return 0


def if_harmless(sized: Any) -> int | None:
    with ignoring_own_errors():
        return len(sized) if _is_harmless(sized, _DEPTH) else None
    return None


def _is_harmless(sized: Any, depth: int) -> bool:
    if issubclass(type(sized), Dataset) and not issubclass(type(sized), IterableDataset):
        return True
    return _only_reads(sized, "__len__", depth)


def _only_reads(owner: Any, name: str, depth: int) -> bool:
    """Whether that method or property, in each class that has it, does no more than add up what is there."""
    for function in bytecode.definitions(type(owner), name):
        steps = _steps(function.__code__)
        if steps is None or not depth:
            return False
        for is_global, is_call, word in steps:
            if word in _HARMLESS:
                continue
            if is_global:
                value = function.__globals__.get(word, vars(builtins).get(word))
                harmless = not callable(value) or (isinstance(value, type) and issubclass(value, BaseException))
            else:
                value = inspect.getattr_static(owner, word, None)
                is_code = inspect.isdatadescriptor(value) or inspect.isfunction(value)
                harmless = _only_reads(owner, word, depth - 1) if is_code else not is_call
            if not harmless or not _is_harmless(value, depth - 1):
                return False
    return True


@functools.lru_cache(maxsize=256)
def _steps(code: CodeType) -> tuple[tuple[bool, bool, str], ...] | None:
    """The names that it loads, each with whether it is a global and whether a method. None if it loops or assigns."""
    steps = []
    for step in dis.get_instructions(code):
        if step.opname in ("GET_ITER", "STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "LIST_EXTEND"):
            return None
        if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            # From Python 3.12 on, a method is an attribute with a flag.
            is_call = step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr
            steps.append((step.opname == "LOAD_GLOBAL", is_call, step.argval))
    return tuple(steps)
