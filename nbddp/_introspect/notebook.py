"""The namespace that all notebook code in a process shares: that of `__main__`."""

from __future__ import annotations
import __future__

import functools
import sys
from typing import Any

from .._fail_soft import ignoring_own_errors, raise_if_from_handler

MISSING: Any = object()

# Each IPython shell defines these itself, so they are not the user's.
_SHELL_NAMES = frozenset({"In", "Out", "exit", "get_ipython", "open", "quit"})
_MODULE_NAMES = frozenset(
    {"__annotations__", "__builtin__", "__builtins__", "__doc__", "__loader__", "__name__", "__spec__"}
)


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def lookup(name: str) -> Any:
    """The user's value of `name`, or MISSING."""
    value = namespace().get(name, MISSING)
    is_ipythons = name in _SHELL_NAMES and value is getattr(shell(), "user_ns_hidden", {}).get(name, MISSING)
    return MISSING if is_ipythons or name in _MODULE_NAMES else value


def own_name(obj: object) -> str | None:
    """The name under which pickle would look for `obj` in `__main__`, if it would find it there."""
    name = _text(obj, "__qualname__")
    return name if module_of(obj) == "__main__" and lookup(name) is obj else None


def module_of(obj: object) -> str:
    """The name of a class's or function's module, or "". Some have None there, and Cython's types a descriptor."""
    return _text(obj, "__module__")


def found_by_name(obj: object) -> bool:
    """Whether stock pickle can refer to this class or function in this process."""
    found: Any = sys.modules.get(module_of(obj))
    # As pickle does, this asks the module, and a lazy one may then raise anything.
    with ignoring_own_errors():
        return functools.reduce(getattr, _text(obj, "__qualname__").split("."), found) is obj
    return False


def importable(obj: object) -> bool:
    """Whether a fresh interpreter could import this class or function."""
    return module_of(obj) != "__main__" and found_by_name(obj)


def shell() -> Any:
    """This process's IPython shell, or None. Never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def futures() -> int:
    """The compiler flags that a `from __future__` import in a cell has left in force."""
    return int(shell().compile.flags & __future__.annotations.compiler_flag) if shell() else 0


def _text(obj: object, name: str) -> str:
    try:
        text = vars(type)[name].__get__(obj) if issubclass(type(obj), type) else getattr(obj, name, "")
    except Exception as error:
        raise_if_from_handler(error)
        return ""
    return text if issubclass(type(text), str) else ""
