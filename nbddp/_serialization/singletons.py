"""Objects that pickle as a name: members of enums, and those whose `__reduce__` returns one.

Pickle would look the name up in the receiver, where it may not exist yet. Here the first value that holds such an
object makes it, and all later ones find it.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

from .._compat import stdlib_objects
from .._introspect import notebook, objects
from .functions import CallOnLoad, Reduction

# By the id of the class, which the object keeps in existence, and the name.
_received: dict[tuple[int, str], Any] = {}


def reduce_member(member: enum.Enum) -> Reduction | None:
    """Without its attributes, which come with those of its class. None for a combination of flags that has no name."""
    kind = type(member)
    parts = stdlib_objects.enum_member_parts(member) if kind.__members__.get(member._name_) is member else None
    return parts and (_member, (kind, member._name_, parts[0]))


def member_states(cls: type[enum.Enum]) -> Iterator[CallOnLoad]:
    """Loading them gives each member its attributes."""
    for member in cls.__members__.values():
        if parts := stdlib_objects.enum_member_parts(member):
            yield CallOnLoad(_fill, (member, parts[1]))


def may_be_named(obj: object) -> bool:
    """Whether pickle would look for it in the notebook, if it has a `__reduce__` that returns a name."""
    kind = type(obj)
    is_custom = types.FunctionType in (type(kind.__reduce__), type(kind.__reduce_ex__))
    return is_custom and notebook.module_of(obj) == "__main__"


def named_ids() -> set[int]:
    """Of all that has a name in the notebook or in one of its classes, or that came here by name."""
    values = list(notebook.namespace().values())
    own = [value for value in values if issubclass(type(value), type) and notebook.own_name(value)]
    return set(map(id, [*values, *_received.values(), *(each for cls in own for each in vars(cls).values())]))


def reduce_named(obj: Any) -> Reduction | None:
    """None unless its `__reduce__` returns a name."""
    if not isinstance(name := obj.__reduce_ex__(5), str):
        return None
    state = dict(objects.variables(obj))
    for field, slot in objects.slots(type(obj)).items():
        with contextlib.suppress(AttributeError):
            state[field] = slot.__get__(obj)
    native = _native_base(type(obj))
    arguments = native.__getnewargs__(obj) if hasattr(native, "__getnewargs__") else ()
    return _named, (type(obj), name, arguments), state, None, None, _fill_named


def _member(cls: Any, name: str, arguments: tuple[Any, ...]) -> Any:
    if name in (members := getattr(cls, "__members__", {})):
        return members[name]
    member = _made_once(cls, name, (arguments,) if issubclass(cls, tuple) and hasattr(cls, "_fields") else arguments)
    # Members hash by name, and may become keys before their state is set.
    vars(member)["_name_"] = name
    return member


def _named(cls: type, name: str, arguments: tuple[Any, ...]) -> Any:
    first, *rest = name.split(".")
    found = functools.reduce(lambda owner, part: objects.variables(owner).get(part), rest, notebook.lookup(first))
    return found if type(found) is cls else _made_once(cls, name, arguments)


def _made_once(cls: type, name: str, arguments: tuple[Any, ...]) -> Any:
    if (id(cls), name) not in _received:
        _received[id(cls), name] = _native_base(cls).__new__(cls, *arguments)
    return _received[id(cls), name]


def _native_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))


def _fill(member: object, state: dict[str, Any]) -> None:
    vars(member).update(state)


def _fill_named(obj: object, state: dict[str, Any]) -> None:
    # One that this process made is not changed by coming back.
    if any(obj is each for each in _received.values()):
        slots = objects.slots(type(obj))
        for name, value in state.items():
            slots[name].__set__(obj, value) if name in slots else _fill(obj, {name: value})
