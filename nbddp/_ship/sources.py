"""The text of cells, which exists only in `linecache` and has to travel with the code."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass

from . import notebook, usermodules


@dataclass(frozen=True)
class Source:
    """A cell's text, the file name that its code carries, and what the user calls it."""

    filename: str
    label: str
    lines: tuple[str, ...]


_known: dict[str, Source] = {}


def collect(filenames: Iterable[str]) -> tuple[Source, ...]:
    """The sources of those files that are cells."""
    return tuple(filter(None, map(_find, sorted(filenames))))


def install(source: Source) -> None:
    """Let tracebacks and `inspect` find the text."""
    _known[source.filename] = source
    # With no modification time, linecache never looks for the file.
    entry = (sum(map(len, source.lines)), None, list(source.lines), source.filename)
    linecache.cache[source.filename] = entry


def label(filename: str) -> str | None:
    """As in "Cell In[3]", if this file is a cell."""
    source = _find(filename)
    return source.label if source else None


def with_labels(traceback: str) -> str:
    """A traceback's text, with cells called what the user calls them."""

    def relabel(found: re.Match[str]) -> str:
        name = label(found[1])
        return name if name and name != found[1] else found[0]

    return re.sub(r'File "([^"\n]+)"', relabel, traceback)


def is_users(filename: str) -> bool:
    """Whether code in this file is a cell's or one of the user's own modules'."""
    return filename in _known or usermodules.is_own_file(filename)


def line_in_words(filename: str, number: int) -> str:
    """As in "Cell In[3], line 4: loss.backward()"."""
    text = linecache.getline(filename, number).strip()
    return f"{label(filename) or filename}, line {number}" + (f": {text}" if text else "")


def crash_line(dump: str) -> str | None:
    """The innermost line of the user's in a stack that faulthandler wrote."""
    stack = dump.partition("Current thread 0x")[2] or dump
    for filename, number in re.findall(r'File "(.*)", line (\d+) in', stack):
        if is_users(filename):
            return line_in_words(filename, int(number))
    return None


def _find(filename: str) -> Source | None:
    if filename in _known:
        return _known[filename]
    entry: tuple[object, ...] = linecache.cache.get(filename, ())
    if len(entry) < 4 or entry[1] is not None:
        return None
    shell = notebook.shell()
    words = shell.compile.format_code_name(filename) if shell else None
    return Source(filename, " ".join(words) if words else filename, tuple(linecache.getlines(filename)))
