"""Values on their way back, from a rank or a child to the process that started it.

No global travels this way, and no class that the receiver defined, so loading changes nothing that
the receiver already has.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import classes, explain, host_copies
from .payload import Payload, pack_inline, unpack
from .pickler import Serialized, Style, serialize


def serialize_result(
    value: object, name: str, shared_names: frozenset[str] = frozenset(), *, with_data: bool = True
) -> Serialized:
    to_host = host_copies.copy_to_host if with_data else None
    try:
        return serialize(value, Style(returning=True, shared_names=shared_names, to_host=to_host))
    except explain.Unpicklable as problem:
        raise explain.send_error(problem, name, to="kernel") from None


def pack_result(found: Serialized, shared_names: frozenset[str] = frozenset()) -> tuple[Payload, set[str]]:
    """A parcel of the value and of the classes that were defined here, and the names that their code uses."""
    surveys = [*_definitions(found, shared_names, set()), ("", found)]
    needs = [each.needs for _, each in surveys]
    payload = Payload.of((pack_inline(key, "", each) for key, each in surveys), needs)
    return payload, {name for each in needs for name in (*each.reads, *each.names)}


def _definitions(found: Serialized, shared_names: frozenset[str], seen: set[str]) -> Iterator[tuple[str, Serialized]]:
    for key, cls in found.needs.classes.items():
        if key not in seen and classes.defined_here(key):
            seen.add(key)
            contents = serialize_result(classes.Contents(cls), cls.__qualname__, shared_names)
            yield from _definitions(contents, shared_names, seen)
            yield key, contents


def unpack_result(payload: Payload) -> tuple[Any, list[Any]]:
    """The value and its anchors."""
    payload.prepare()
    *definitions, value = payload.entries
    for entry in definitions:
        if not classes.defined_here(entry.key):
            unpack(entry)
    return unpack(value)
