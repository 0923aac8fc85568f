"""The namespace that all notebook code in a process shares: that of `__main__`."""

from __future__ import annotations

import sys
import tokenize
from types import SimpleNamespace
from typing import Any

from .._fail_soft import raise_if_from_handler

MISSING: Any = object()

# IPython gives each of its shells its own.
_SHELL_NAMES = frozenset({"In", "Out", "exit", "get_ipython", "open", "quit"})
_MODULE_NAMES = frozenset(
    {"__annotations__", "__builtin__", "__builtins__", "__doc__", "__loader__", "__name__", "__spec__"}
)


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def lookup(name: str) -> Any:
    """The user's value of `name`, or MISSING."""
    value = namespace().get(name, MISSING)
    if name in _MODULE_NAMES or (name in _SHELL_NAMES and value is _hidden().get(name, MISSING)):
        return MISSING
    return value


def own_name(obj: object) -> str | None:
    """The name under which pickle would look for `obj` in `__main__`, if it would find it there."""
    name = getattr(obj, "__qualname__", None)
    if isinstance(name, str) and getattr(obj, "__module__", None) == "__main__" and lookup(name) is obj:
        return name
    return None


def module_of(obj: object) -> str:
    """The name of a class's or function's module, or "". Some have None there, and Cython's types a descriptor."""
    try:
        name = vars(type)["__module__"].__get__(obj) if issubclass(type(obj), type) else obj.__module__
    except Exception as error:
        raise_if_from_handler(error)
        return ""
    return name if issubclass(type(name), str) else ""


def found_by_name(obj: object) -> bool:
    """Whether stock pickle can refer to this class or function in this process."""
    found: Any = sys.modules.get(module_of(obj))
    for part in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is obj


def importable(obj: object) -> bool:
    """Whether a fresh interpreter could import this class or function."""
    return getattr(obj, "__module__", None) != "__main__" and found_by_name(obj)


def shell() -> Any:
    """This process's IPython shell, or None. Never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if hasattr(ipython, "get_ipython") and ipython else None


def mended(manager: Any) -> Any:
    """This TransformerManager of IPython's, which now knows `files = !ls` whatever the version of Python."""
    stock: Any = next(each for each in manager.token_transformers if each.__name__ == "SystemAssign")

    # An IPython that is older than Python 3.12 expects `!` to be an error token, and it has since become an operator.
    def find(lines: list[list[tokenize.TokenInfo]]) -> Any:
        error = tokenize.ERRORTOKEN
        return stock.find([[t._replace(type=error) if t.string == "!" else t for t in line] for line in lines])

    manager.token_transformers.append(SimpleNamespace(find=find))
    return manager


def _hidden() -> dict[str, Any]:
    return getattr(shell(), "user_ns_hidden", {})
