"""The one walker over objects: what an object holds, and the path to each part.

Nothing here runs an object's own code (`__getattr__`, `__class__`, `__iter__`, `__eq__`, `__repr__`, a property, a
metaclass) or raises because of it. Callers keep that promise by testing parts with `issubclass(type(obj), ...)`.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._fail_soft import raise_if_from_handler

# ("var", a key of `vars`), ("attr", name), ("item", key or index), ("member", index in a set), or ("cell", the name
# of a closure's variable).
Step = tuple[str, Any]
Path = tuple[Step, ...]

# Values that hold nothing and cannot change.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# What callables and descriptors hold outside of their `vars`.
LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.lru_cache(print)): ("__wrapped__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget",),
}

_CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)
# By id, since hashing a class runs its metaclass's code.
ATOM_IDS, _CONTAINER_IDS = frozenset(map(id, ATOMS)), frozenset(map(id, _CONTAINERS))
_LINKS_BY_ID = {id(kind): names for kind, names in LINKS.items()}
_class_vars = vars(type)["__dict__"].__get__
mro: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__


class Part(NamedTuple):
    """An object that a walk has reached, and how."""

    obj: Any
    step: Step = ("", None)
    parent: Part | None = None
    depth: int = 0

    def trail(self) -> list[Part]:
        """The parts from the root to this one."""
        found = [self]
        while (parent := found[-1].parent) is not None:
            found.append(parent)
        return found[::-1]

    def path(self) -> Path:
        return tuple(part.step for part in self.trail()[1:])


def parts(obj: Any) -> Iterator[tuple[Step, Any]]:
    """What `obj` holds directly, other than atoms. Classes, modules and a function's globals are not entered."""
    try:
        yield from ((step, part) for step, part in _parts(obj) if not is_atom(part))
    except Exception as error:  # Such as another thread changing a dict meanwhile.
        raise_if_from_handler(error)


def walk(
    root: object,
    inside: Callable[[Any], Iterable[tuple[Step, Any]]] = parts,
    *,
    depth: int | None = None,
    limit: int = 500_000,
) -> Iterator[Part]:
    """`root` and what it holds, nearest first and each object once, up to `limit` objects and `depth` steps.

    To leave some objects closed, or to open others, pass a function around `parts` as `inside`.
    """
    queue, seen = collections.deque([Part(root)]), {id(root): root}
    while queue:
        yield (part := queue.popleft())
        for step, inner in inside(part.obj) if part.depth != depth else ():
            if len(seen) >= limit:
                break
            if id(inner) not in seen:
                seen[id(inner)] = inner
                queue.append(Part(inner, step, part, part.depth + 1))


def in_words(path: Iterable[Step]) -> str:
    """As in ".transform.steps[0]"."""
    forms = {"item": "[{}]", "member": "{{...}}", "cell": ".<closure>.{}"}
    return "".join(
        forms.get(how, ".{}").format(key if how != "item" and type(key) is str else _key_in_words(key))
        for how, key in path
    )


def is_atom(obj: object) -> bool:
    return id(type(obj)) in ATOM_IDS


def are_atoms(values: Iterable[object]) -> bool:
    return ATOM_IDS.issuperset(map(id, map(type, values)))


def variables(obj: object) -> Mapping[str, Any]:
    """`vars(obj)` itself, not a copy. Empty if there is none."""
    for base in mro(type(obj)):
        getter = _class_vars(base).get("__dict__")
        if type(getter) is types.GetSetDescriptorType or type(getter) is types.MemberDescriptorType:
            try:
                found = getter.__get__(obj)
            except Exception as error:  # A proxy that is written in C asks what it stands for.
                raise_if_from_handler(error)
                break
            return found if issubclass(type(found), dict | types.MappingProxyType) else {}
    return {}


def slots(kind: type) -> dict[str, Any]:
    """The descriptors that `__slots__` made in this class and its bases, by name."""
    owners = [own for own in map(_class_vars, mro(kind)) if "__slots__" in own]
    return {name: each for own in owners for name, each in own.items() if type(each) is types.MemberDescriptorType}


def links(obj: object) -> list[tuple[Step, Any]]:
    """See LINKS."""
    return [(("attr", name), getattr(obj, name, None)) for name in _LINKS_BY_ID.get(id(type(obj)), ())]


def container_type(obj: object) -> Any:
    """The built-in container that it is or derives from, whose methods read it without its own code. Or None."""
    kind = type(obj)
    if id(kind) in _CONTAINER_IDS:
        return kind
    return next(base for base in _CONTAINERS if issubclass(kind, base)) if issubclass(kind, _CONTAINERS) else None


def items(obj: Any) -> Iterator[tuple[Any, Any]]:
    """A container's keys or indices, each with its value."""
    if issubclass(type(obj), dict):
        return iter(dict.items(obj))
    base = container_type(obj)
    return enumerate(base.__iter__(obj) if base else ())


def _parts(obj: Any) -> Iterator[tuple[Step, Any]]:
    kind = type(obj)
    if issubclass(kind, type | types.ModuleType):
        return
    how = "member" if issubclass(kind, set | frozenset) else "item"
    yield from (((how, key), item) for key, item in items(obj))
    yield from attributes(obj)


def attributes(obj: Any) -> Iterator[tuple[Step, Any]]:
    """What it holds other than items, atoms included. An empty slot or cell gives None."""
    kind = type(obj)
    yield from links(obj)
    if kind is types.FunctionType:
        yield from ((("attr", name), getattr(obj, name)) for name in ("__defaults__", "__kwdefaults__"))
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            yield ("cell", name), _read(vars(types.CellType)["cell_contents"], cell)
    for name, value in list(items(variables(obj))):
        # A torch module's children, which users know as its attributes.
        if type(name) is str and name == "_modules" and issubclass(type(value), dict):
            yield from ((("attr", child), module) for child, module in items(value))
        else:
            yield ("var", name), value
    yield from ((("attr", name), _read(slot, obj)) for name, slot in slots(kind).items())


def _read(descriptor: Any, obj: object) -> Any:
    try:
        return descriptor.__get__(obj)
    except (AttributeError, ValueError):  # The slot or the cell is empty.
        return None


def _key_in_words(key: Any) -> str:
    is_plain = is_atom(key) or (type(key) is tuple and all(map(is_atom, key)))
    return repr(key) if is_plain else f"<{vars(type)['__name__'].__get__(type(key))}>"
