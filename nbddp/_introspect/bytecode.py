"""The one walker over code: the functions of a class, and the names that code uses. It runs none of that code."""

from __future__ import annotations

import dis
import itertools
import sys
import weakref
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from . import objects
from .notebook import module_of

_READS = ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")


@dataclass(frozen=True)
class Uses:
    """The globals that code reads and assigns, its attribute names and its strings, nested code included."""

    reads: tuple[str, ...]
    writes: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]


_cache: weakref.WeakKeyDictionary[CodeType, Uses] = weakref.WeakKeyDictionary()


def uses(code: CodeType) -> Uses:
    if (found := _cache.get(code)) is None:
        codes = nested(code)
        steps = [step for each in codes for step in dis.get_instructions(each)]
        found = _cache[code] = Uses(
            tuple(dict.fromkeys(step.argval for step in steps if step.opname in _READS)),
            frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL"),
            frozenset(name for each in codes for name in each.co_names),
            frozenset(constant for each in codes for constant in each.co_consts if type(constant) is str),
        )
    return found


def calls_with_text(code: CodeType, methods: Container[str]) -> Iterator[tuple[str, list[str]]]:
    """Its own calls of methods with these names, each with the constant strings that its arguments begin with."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in methods:
            constants = itertools.takewhile(lambda each: each.opname == "LOAD_CONST", steps[at + 1 :])
            yield step.argval, [each.argval for each in constants if type(each.argval) is str]


def nested(code: CodeType) -> list[CodeType]:
    """The code, and that of the functions, classes and comprehensions in it."""
    return [code, *(each for inner in code.co_consts if type(inner) is CodeType for each in nested(inner))]


def methods(cls: type, *, skip: str | tuple[str, ...] = ()) -> list[FunctionType]:
    """The plain methods of a class and its bases, unwrapped. Not of bases whose module's name starts with `skip`."""
    bases = [base for base in objects.mro(cls) if not module_of(base).startswith(skip)]
    return [
        unwrapped(each) for base in bases for each in objects.variables(base).values() if type(each) is FunctionType
    ]


def definitions(cls: type, name: str) -> list[FunctionType]:
    """The function behind that method or property, in the class and in each base that has one."""
    found = (function_behind(objects.variables(base).get(name)) for base in objects.mro(cls))
    return [function for function in found if function]


def function_behind(member: object) -> FunctionType | None:
    """A function itself, or the one that a method, property, partial or cache calls."""
    if type(member) is FunctionType:
        return member
    return next((inner for _, inner in objects.links(member) if type(inner) is FunctionType), None)


def unwrapped(function: FunctionType) -> FunctionType:
    """The innermost function under its decorators."""
    seen = [function]
    while (inner := function_behind(vars(seen[-1]).get("__wrapped__"))) and inner not in seen:
        seen.append(inner)
    return seen[-1]


def submodules(packages: Iterable[str], attributes: Iterable[str]) -> tuple[str, ...]:
    """The imported submodules that code with these attribute names may reach from these packages.

    `import sklearn.metrics` binds only `sklearn`, and importing that alone would not bring `metrics`.
    """
    attributes = sorted(attributes)
    found = [name for name in sorted(packages) if "__path__" in objects.variables(sys.modules.get(name))]
    roots = len(found)
    for package in found:
        found += [name for attribute in attributes if (name := f"{package}.{attribute}") in sys.modules]
    return tuple(found[roots:])
