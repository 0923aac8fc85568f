"""Values on their way back, from a rank or a child to the process that started it.

No global travels this way, and no class that the receiver defined, so loading changes nothing that
the receiver already has.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import classes, copies, explain
from .parcel import Parcel, pack_inline, unpack
from .pickler import Style, Survey, survey


def survey_returning(
    value: object, name: str, shared_names: frozenset[str] = frozenset(), *, with_data: bool = True
) -> Survey:
    to_host = copies.copy_to_host if with_data else None
    try:
        return survey(value, Style(returning=True, shared_names=shared_names, to_host=to_host))
    except explain.Unpicklable as problem:
        raise explain.send_error(problem, name, to="kernel") from None


def pack_returning(found: Survey, shared_names: frozenset[str] = frozenset()) -> tuple[Parcel, set[str]]:
    """A parcel of the value and of the classes that were defined here, and the names that their code uses."""
    surveys = [*_definitions(found, shared_names, set()), ("", found)]
    needs = [each.needs for _, each in surveys]
    parcel = Parcel.of((pack_inline(key, "", each) for key, each in surveys), needs)
    return parcel, {name for each in needs for name in (*each.reads, *each.names)}


def _definitions(found: Survey, shared_names: frozenset[str], seen: set[str]) -> Iterator[tuple[str, Survey]]:
    for key, cls in found.needs.classes.items():
        if key not in seen and classes.defined_here(key):
            seen.add(key)
            contents = survey_returning(classes.Contents(cls), cls.__qualname__, shared_names)
            yield from _definitions(contents, shared_names, seen)
            yield key, contents


def unpack_returned(parcel: Parcel) -> tuple[Any, list[Any]]:
    """The value and its anchors."""
    parcel.prepare()
    *definitions, value = parcel.entries
    for entry in definitions:
        if not classes.defined_here(entry.key):
            unpack(entry)
    return unpack(value)
