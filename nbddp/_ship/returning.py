"""Values on their way back, from a rank or a child to the process that started it.

No global travels this way, and no class that the receiver defined, so loading changes nothing that
the receiver already has.
"""

from __future__ import annotations

from typing import Any

from . import classes, explain
from .parcel import Entry, Parcel, pack_inline, unpack
from .pickler import Needs, Style, Survey, survey


def survey_returning(value: object, name: str, shared_names: frozenset[str] = frozenset()) -> Survey:
    try:
        return survey(value, Style(returning=True, shared_names=shared_names))
    except explain.Unpicklable as problem:
        raise explain.send_error(problem, name, to="kernel") from None


def pack_returning(found: Survey, shared_names: frozenset[str] = frozenset()) -> tuple[Parcel, set[str]]:
    """A parcel of the value and of the classes that were defined here, and the names that their code uses."""
    entries: list[Entry] = []
    needs: list[Needs] = []
    seen: set[str] = set()

    def add(key: str, item: Survey) -> None:
        for inner, cls in item.needs.classes.items():
            if inner not in seen and classes.defined_here(inner):
                seen.add(inner)
                add(inner, survey_returning(classes.Contents(cls), cls.__qualname__, shared_names))
        entries.append(pack_inline(key, "", item))
        needs.append(item.needs)

    add("", found)
    return Parcel.of(entries, needs), {name for each in needs for name in (*each.reads, *each.names)}


def unpack_returned(parcel: Parcel) -> tuple[Any, list[Any]]:
    """The value and its anchors."""
    parcel.prepare()
    *definitions, value = parcel.entries
    for entry in definitions:
        if not classes.defined_here(entry.key):
            unpack(entry)
    return unpack(value)
