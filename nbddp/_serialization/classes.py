"""Classes by value, each with one identity in all processes.

A class is serialized in two parts. Its skeleton (a key, the name, the bases) is part of every value that
uses it, and loads as the class that already has that key, if there is one. Its attributes are sent once,
as an entry of their own, and are never applied in the process where the class was defined.
"""

from __future__ import annotations

import abc
import contextlib
import copyreg
import enum
import itertools
import types
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._compat import stdlib_objects
from .._introspect import notebook
from . import singletons
from .functions import CallOnLoad, Reduction

_KEY_PREFIX = "class "
# Needed while the class is being made.
_IN_SKELETON = ("__module__", "__slots__", "__orig_bases__", "__dict__")
# Caches that appear with use, and 3.14's lazy annotations, which are sent evaluated.
_LEFT_OUT = frozenset({"__slotnames__", "_abc_impl", "__annotate_func__", "__annotations_cache__"})

_by_key: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
# By id, since hashing a class runs its metaclass's code.
_keys: dict[int, str] = {}
# A sender relies on a class staying known once it has been received.
_received: dict[str, type] = {}
_scope: str | None = None


def set_scope(scope: str) -> None:
    """Name the cell that runs now. A class that one cell defines on many ranks counts as one class."""
    global _scope
    _scope = scope


def key_of(cls: type) -> str:
    """What all processes know the class by. It is also the key of the entry with its attributes."""
    if (key := known_key(cls)) is None:
        name = vars(type)["__qualname__"].__get__(cls)
        key = f"{_KEY_PREFIX}{name} {_scope}"
        if _scope is None or key in _by_key or not notebook.own_name(cls):
            key = f"{_KEY_PREFIX}{name} {uuid.uuid4().hex}"
        _by_key[key], _keys[id(cls)] = cls, key
    return key


def known_key(obj: object) -> str | None:
    """None for anything but a class that has been given a key."""
    key = _keys.get(id(obj), "")
    return key if key and _by_key.get(key) is obj else None


def is_key(key: str) -> bool:
    return key.startswith(_KEY_PREFIX)


def name_in(key: str) -> str:
    """What the user calls the class or variable with this key."""
    return key.split(" ")[1] if is_key(key) else key


def find(key: str) -> type | None:
    return _by_key.get(key)


def value_of(key: str) -> Any:
    """What an entry with this key holds in this process: a variable's value or a class's attributes."""
    if not is_key(key):
        return notebook.lookup(key)
    cls = find(key)
    return notebook.MISSING if cls is None else Contents(cls)


def defined_here(key: str) -> bool:
    return key in _by_key and key not in _received


def adopt(key: str) -> None:
    """From now on it counts as defined here, since this process has taken the place of the one that defined it."""
    _received.pop(key, None)


def was_received(obj: object) -> bool:
    """Whether it is a class from another process."""
    return known_key(obj) in _received


def travels_by_value(cls: type) -> bool:
    # Types written in C cannot be rebuilt, and some of them, such as NoneType, have no importable name.
    heap_type, immutable_type = 1 << 9, 1 << 8
    return cls.__flags__ & (heap_type | immutable_type) == heap_type and not notebook.importable(cls)


def reduce_skeleton(cls: type) -> Reduction:
    namespace = {name: vars(cls)[name] for name in _IN_SKELETON if name in vars(cls)}
    namespace = {name: value for name, value in namespace.items() if type(value) is not types.GetSetDescriptorType}
    namespace["__qualname__"] = cls.__qualname__
    # A metaclass written in C may have no importable name, so one that a base has is taken from there.
    meta = next((at for at, base in enumerate(cls.__bases__) if type(base) is type(cls)), type(cls))
    return _skeleton, (key_of(cls), meta, cls.__name__, cls.__bases__, namespace)


@dataclass(frozen=True, slots=True)  # With slots, a Handle holds it strongly.
class Contents:
    """The attributes of a class. Loading them sets them on the class."""

    cls: type

    def attributes(self) -> dict[str, Any]:
        found = {name: value for name, value in vars(self.cls).items() if _is_content(self.cls, name, value)}
        if "__annotate_func__" in vars(self.cls):
            with contextlib.suppress(NameError):
                found["__annotations__"] = self.cls.__annotations__
        return found | stdlib_objects.attributes_of_new_flag(self.cls) if issubclass(self.cls, enum.Flag) else found

    def __reduce__(self) -> Reduction:
        cls = self.cls
        # Methods first and its own instances last, since those may need the rest in order to load.
        ordered = sorted(self.attributes().items(), key=lambda it: (not _is_method(it[1]), type(it[1]) is cls, it[0]))
        members = tuple(singletons.member_states(cls)) if issubclass(cls, enum.Enum) else ()
        assigned = tuple(CallOnLoad(_assign, (cls, *item)) for item in ordered)
        virtual = stdlib_objects.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else []
        reducer = next((each for kind, each in list(copyreg.dispatch_table.items()) if kind is cls), None)
        return _finish, (cls, members, assigned, tuple(virtual), reducer)


def _is_method(value: object) -> bool:
    return isinstance(value, types.FunctionType | classmethod | staticmethod | property)


def _is_content(cls: type, name: str, value: object) -> bool:
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return value.__objclass__ is not cls
    if type(value).__name__ == "CField":  # ctypes makes these from `_fields_`.
        return False
    # pydantic keeps the locals around a model. Under IPython 7 it takes the whole notebook for such locals.
    if name == "__pydantic_parent_namespace__" and isinstance(value, dict) and "get_ipython" in value:
        return False
    # Reading the annotations of a class that has none stores an empty dict.
    return name not in _LEFT_OUT and name not in _IN_SKELETON and not (name == "__annotations__" and not value)


def _skeleton(key: str, meta: type | int, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    if (known := find(key)) is not None:
        return known
    meta = type(bases[meta]) if isinstance(meta, int) else meta
    # The work of metaclasses and of the notebook's __init_subclass__ hooks is in the attributes already.
    # Libraries' hooks do run, since they may register the class with this process's copy of the library.
    ancestors = list(dict.fromkeys(itertools.chain.from_iterable(base.__mro__ for base in bases)))
    try:
        with _without_hooks([cls for cls in ancestors if known_key(cls) or cls.__module__ == "__main__"]):
            cls = _bare_class(meta, name, bases, namespace)
    except Exception:
        # A hook wanted the class's keywords or its body.
        with _without_hooks(ancestors):
            cls = _bare_class(meta, name, bases, namespace)
    _by_key[key] = _received[key] = cls
    _keys[id(cls)] = key
    return cls


def _bare_class(meta: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    # A metaclass written in C (ctypes, pybind11) lays the class out in memory, and cannot be skipped.
    native = next(m for m in meta.__mro__ if isinstance(vars(m).get("__new__"), types.BuiltinFunctionType))
    maker = abc.ABCMeta if native is type and issubclass(meta, abc.ABCMeta) else native
    cls: type = maker.__new__(meta, name, bases, dict(namespace))
    initialisers = (vars(each).get("__init__") for each in meta.__mro__)
    next(each for each in initialisers if isinstance(each, types.WrapperDescriptorType))(cls, name, bases, namespace)
    return cls


@contextlib.contextmanager
def _without_hooks(classes: list[type]) -> Iterator[None]:
    name = "__init_subclass__"
    hooks = [(cls, hook) for cls in classes if isinstance(hook := vars(cls).get(name), classmethod)]
    for cls, _ in hooks:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, hook in hooks:
            _assign(cls, name, hook)


def _assign(cls: type, name: str, value: object) -> str:
    try:
        # Enums and frozen models refuse ordinary assignment.
        type.__setattr__(cls, name, value)
    except TypeError:
        setattr(cls, name, value)
    return name


def _finish(cls: Any, members: object, assigned: tuple[str, ...], virtual: tuple[type, ...], reducer: Any) -> Contents:
    contents = Contents(cls)
    for name in contents.attributes().keys() - assigned:
        with contextlib.suppress(TypeError, AttributeError):
            type.__delattr__(cls, name)
    for subclass in virtual:
        cls.register(subclass)
    if reducer:
        copyreg.pickle(cls, reducer)
    return contents
