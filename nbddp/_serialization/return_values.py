"""Values that a rank or a child sends back to the process that started it.

No global is sent this way, and no class that the receiver defined, so loading changes nothing that
the receiver already has.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

from . import classes, explain
from .functions import Reduction
from .payload import Payload, pack_inline, unpack
from .pickler import PickleOptions, Serialized, serialize


def serialize_result(
    value: object, name: str, shared_names: frozenset[str] = frozenset(), *, with_data: bool = True
) -> Serialized:
    try:
        options = PickleOptions(returning=True, relocating=True, shared_names=shared_names, with_data=with_data)
        return serialize(value, options)
    except explain.Unpicklable as problem:
        raise explain.send_error(problem, name, to="kernel") from None


def pack_result(result: Serialized, shared_names: frozenset[str] = frozenset()) -> tuple[Payload, set[str]]:
    """A payload of the value and of the classes that were defined here, and the names that their code uses."""
    values = dict(_with_classes("", result, shared_names, set()))
    dependencies = [each.dependencies for each in values.values()]
    payload = Payload.of(map(pack_inline, values, values.values()), dependencies)
    return payload, {name for each in dependencies for name in (*each.reads, *each.names)}


def _with_classes(
    key: str, value: Serialized, shared_names: frozenset[str], seen: set[str]
) -> Iterator[tuple[str, Serialized]]:
    for class_key, cls in value.dependencies.classes.items():
        if class_key not in seen and classes.defined_here(class_key):
            seen.add(class_key)
            attributes = serialize_result(classes.Contents(cls), cls.__qualname__, shared_names)
            yield from _with_classes(class_key, attributes, shared_names, seen)
    yield key, value


def reduce_class(cls: type) -> Reduction:
    """A class that was defined here, whole, for a pickle that is loaded without a payload around it."""
    payload, _ = pack_result(serialize_result(cls, cls.__qualname__))
    return _load_class, (pickle.dumps(payload, protocol=5),)


def _load_class(payload: bytes) -> Any:
    return unpack_result(pickle.loads(payload))[0]


def unpack_result(payload: Payload) -> tuple[Any, list[Any]]:
    """The value, and its objects in the order of their ids."""
    payload.prepare()
    *definitions, value = payload.entries
    for entry in definitions:
        if not classes.defined_here(entry.key):
            unpack(entry)
    return unpack(value)
