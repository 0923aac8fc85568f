"""Which of the user's own modules another machine needs, and which files they consist of.

They are the modules beside the notebook, all that the kernel has imported, and the packages that an import
statement names: in a cell, or in one of these files. Any other folder may be a dataset, and is not looked into.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..._introspect import user_modules
from ..._introspect.user_modules import is_own_file
from . import kernel_state

_IMPORT = re.compile(
    r"""\bfrom[ \t]+(?:(\w+)|\.)[\w.]*[ \t]+import\b|\bimport[ \t]+([\w., \t]+)|import(?:_module|__)\(\s*["'](\w+)"""
)
# What packages commonly read from beside their code.
_SETTINGS = (".cfg", ".ini", ".j2", ".jinja", ".json", ".toml", ".txt", ".yaml", ".yml")
_COMPILED = (".so", ".pyd")
_LARGEST_SETTINGS = 2**20
_MOST_SETTINGS_IN_A_FOLDER = 100
_MOST_ENTRIES_IN_A_FOLDER = 2000
_MOST_LEVELS_WITHOUT_CODE = 2
_MOST_FILES = 5000
_MOST_BYTES = 2**26


@dataclass(frozen=True)
class ModuleFile:
    """A file's path in the kernel, and in a mirror."""

    path: str
    relative: str
    size: int
    stamp: int


# The files of one top-level module or package.
ModuleFiles = tuple[ModuleFile, ...]


class _NotCopyable(Exception):
    """A package must be installed rather than copied. The message says why."""


def imported_by(text: str) -> set[str]:
    """The top-level names in the import statements of source code, which need not be valid Python."""
    parts = (part.split() for found in _IMPORT.findall(text) for part in "".join(found).split(","))
    return {name for words in parts if words and (name := words[0].partition(".")[0]).isidentifier()}


def own_folders() -> list[str]:
    """The entries of `sys.path` that are the user's."""
    folders = (os.path.abspath(entry) for entry in map(str, sys.path) if entry or kernel_state.working_folder())
    return list(dict.fromkeys(folder for folder in folders if is_own_file(folder) and os.path.isdir(folder)))


class Collector:
    """Remembers the names that cells have imported."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        # Packages that are not copied, with the reason.
        self.unfit: dict[str, str] = {}

    def hear(self, texts: Iterable[str]) -> bool:
        """Note what this code imports. Returns whether any of that is new."""
        before = len(self._named)
        self._named.update(*map(imported_by, texts))
        return len(self._named) > before

    def collect(self) -> dict[str, ModuleFiles]:
        wanted = self._named | {name.partition(".")[0] for name in user_modules.imported_files()}
        for folder in own_folders():
            wanted.update(entry.name[:-3] for entry in _entries(folder) if entry.name.endswith(".py"))
        found: dict[str, ModuleFiles] = {}
        seen = {"__main__", "nbddp", *self.unfit}
        while wanted := wanted - seen:
            seen.add(name := wanted.pop())
            try:
                files = _files_of(name)
            except _NotCopyable as reason:
                self.unfit[name] = str(reason)
                continue
            found.update({name: files} if files else {})
            wanted.update(*(_imports_of(file) for file in files if file.path.endswith(".py")))
        return found


@functools.lru_cache(10 * _MOST_FILES)
def _imports_of(file: ModuleFile) -> set[str]:
    return imported_by(Path(file.path).read_text(errors="replace"))


def _files_of(name: str) -> ModuleFiles:
    files: dict[str, ModuleFile] = {}
    for file in _candidates(name):
        files.setdefault(file.relative, file)
        if file.path.endswith(_COMPILED):
            raise _NotCopyable("it has compiled parts")
        if len(files) > _MOST_FILES:
            raise _NotCopyable(f"it has more than {_MOST_FILES:,} files")
    if sum(file.size for file in files.values()) > _MOST_BYTES:
        raise _NotCopyable(f"it is larger than {_MOST_BYTES >> 20} MiB")
    return tuple(files.values()) if any(path.endswith(".py") for path in files) else ()


def _candidates(name: str) -> Iterable[ModuleFile]:
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except (ImportError, ValueError):
        return ()
    if spec and spec.submodule_search_locations is not None:
        folders = filter(is_own_file, spec.submodule_search_locations)
        return (file for folder in folders for file in _walk(folder, name, 0))
    path = spec.origin if spec and spec.has_location else None
    # A module that was loaded by hand need not have its file's name.
    return _file(path, name + os.path.splitext(path)[1]) if path and is_own_file(path) else ()


def _walk(folder: str, relative: str, levels_without_code: int) -> Iterator[ModuleFile]:
    entries = _entries(folder)
    code = [entry for entry in entries if entry.name.endswith((".py", *_COMPILED))]
    settings = [entry for entry in entries if entry.name.endswith(_SETTINGS)]
    for entry in code + (settings if len(settings) <= _MOST_SETTINGS_IN_A_FOLDER else []):
        for file in _file(entry.path, f"{relative}/{entry.name}"):
            if file.size <= _LARGEST_SETTINGS or not file.path.endswith(_SETTINGS):
                yield file
    levels_without_code = 0 if code else levels_without_code + 1
    for entry in entries if levels_without_code < _MOST_LEVELS_WITHOUT_CODE else ():
        if entry.name.isidentifier() and entry.name != "__pycache__" and os.path.isdir(entry.path):
            yield from _walk(entry.path, f"{relative}/{entry.name}", levels_without_code)


def _file(path: str, relative: str) -> list[ModuleFile]:
    """Empty if it has gone, or is a broken link."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            return [ModuleFile(os.path.abspath(path), relative, status.st_size, status.st_mtime_ns)]
    return []


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(itertools.islice(entries, _MOST_ENTRIES_IN_A_FOLDER), key=lambda entry: entry.name)
    except OSError:
        return []
