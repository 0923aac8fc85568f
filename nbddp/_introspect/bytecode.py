"""What compiled code refers to."""

from __future__ import annotations

import dis
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True)
class Uses:
    """The globals that code reads and assigns, its attribute names and its strings, nested code included."""

    reads: tuple[str, ...]
    writes: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]


_cache: weakref.WeakKeyDictionary[CodeType, Uses] = weakref.WeakKeyDictionary()


def uses(code: CodeType) -> Uses:
    if code in _cache:
        return _cache[code]
    reads: dict[str, None] = {}
    writes: set[str] = set()
    attributes = set(code.co_names)
    strings = {constant for constant in code.co_consts if isinstance(constant, str)}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            reads[instruction.argval] = None
        elif instruction.opname == "STORE_GLOBAL":
            writes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = uses(constant)
            reads.update(dict.fromkeys(inner.reads))
            writes |= inner.writes
            attributes |= inner.attributes
            strings |= inner.strings
    found = _cache[code] = Uses(tuple(reads), frozenset(writes), frozenset(attributes), frozenset(strings))
    return found


def submodules(packages: Iterable[str], attributes: Iterable[str]) -> tuple[str, ...]:
    """The imported submodules that code with these attribute names may reach from these packages.

    `import sklearn.metrics` binds only `sklearn`, and importing that alone would not bring `metrics`.
    """
    attributes = sorted(attributes)
    found = [name for name in sorted(packages) if hasattr(sys.modules.get(name), "__path__")]
    roots = len(found)
    for package in found:
        found += [name for attribute in attributes if (name := f"{package}.{attribute}") in sys.modules]
    return tuple(found[roots:])
