"""Private names of abc, enum, io and logging, without which their objects cannot be rebuilt in another process."""

from __future__ import annotations

import abc
import gc
import io
import logging
from typing import Any

from .registry import Feature

CLASSES = Feature(
    "sending enums and abstract classes",
    "An Enum or an ABC from a cell may arrive incomplete. Define it in a module.",
    needs=["abc:_get_dump", "enum:Enum._member_type_", "enum:Enum._member_map_", "enum:Enum._value2member_map_"],
)
NEWLINES = Feature(
    "sending text files",
    "A text file that is sent reads its line ends as by default, whatever `newline` it was opened with.",
    needs=["_io:TextIOWrapper"],
)
LOG_FORMATS = Feature(
    "sending log formats",
    "Ranks log in the default format.",
    needs=["logging:Formatter._fmt", "logging:Formatter._style"],
)


@CLASSES.or_else([])
def virtual_subclasses(cls: abc.ABCMeta) -> list[type]:
    return sorted(filter(None, (ref() for ref in abc._get_dump(cls)[0])), key=repr)  # type: ignore[attr-defined]


@CLASSES.or_else(None)
def enum_member_parts(member: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments for its data type's `__new__`, and its attributes without caches."""
    base = member._member_type_
    arguments = base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else ()
    return arguments, {name: value for name, value in vars(member).items() if name != "_inverted_"}


@CLASSES.or_else({})
def attributes_of_new_flag(cls: Any) -> dict[str, Any]:
    """An enum.Flag caches combinations of its members as they are used. These attributes are without them."""
    named = set(map(id, cls.__members__.values()))
    return {"_value2member_map_": {value: each for value, each in cls._value2member_map_.items() if id(each) in named}}


@NEWLINES.or_else(None)
def newline_argument(file: io.TextIOWrapper) -> str | None:
    """The `newline` that it was opened with, which only the garbage collector is shown."""
    # This drops the text that it has read ahead, which could be taken for that.
    file.seek(file.tell())
    return next((each for each in gc.get_referents(file) if type(each) is str and each in "\r\n"), None)


@LOG_FORMATS.or_else(())
def formatter_arguments(formatter: logging.Formatter) -> tuple[Any, ...]:
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(type(formatter._style), "%")
    return formatter._fmt, formatter.datefmt, style
