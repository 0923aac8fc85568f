"""The text of cells, which exists only in `linecache` and has to be sent along with their code."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass

from . import notebook, user_modules


@dataclass(frozen=True)
class CellSource:
    """A cell's text, the file name that its code carries, and what the user calls it."""

    filename: str
    label: str
    lines: tuple[str, ...]


_known: dict[str, CellSource] = {}


def collect(filenames: Iterable[str]) -> tuple[CellSource, ...]:
    """The sources of those files that are cells."""
    return tuple(filter(None, map(_find, sorted(filenames))))


def install(source: CellSource) -> None:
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
    return filename in _known or filename.startswith("<ipython-input-") or user_modules.is_own_file(filename)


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


def _find(filename: str) -> CellSource | None:
    if filename in _known:
        return _known[filename]
    entry: tuple[object, ...] = linecache.cache.get(filename, ())
    # What has no file has no modification time, except that IPython 7 gives its cells one and lists them.
    if len(entry) < 4 or (entry[1] is not None and filename not in getattr(linecache, "_ipython_cache", ())):
        return None
    lines = tuple(linecache.getlines(filename))
    return CellSource(filename, _cell_label(filename, lines) or filename, lines)


def _cell_label(filename: str, lines: tuple[str, ...]) -> str | None:
    shell = notebook.shell()
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        return " ".join(shell.compile.format_code_name(filename) or ())
    # IPython 7 does not note which cell has which file name, but its history has the same text.
    text, history = "".join(lines).rstrip("\n"), shell.history_manager.input_hist_parsed
    return next((f"Cell In[{n}]" for n in range(len(history) - 1, 0, -1) if history[n] == text), None)
