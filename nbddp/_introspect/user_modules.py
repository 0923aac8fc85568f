"""The user's own modules: notice that the kernel has reloaded one, and reload it in a rank.

`sys.modules` can hold anything, and a lazy module imports or raises for any attribute. So only their `vars` are read.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import _log
from .._compat import ipython_autoreload
from .._fail_soft import fail_soft
from . import bytecode, installed, notebook, objects

# The path and modification time of modules, by name.
Files = dict[str, tuple[str, int | None]]


@dataclass(frozen=True)
class Reloads:
    """Modules to reload, and whether existing objects get the new code, as under %autoreload."""

    names: tuple[str, ...]
    upgrade: bool


@dataclass(frozen=True)
class _Version:
    spec: object
    mtime: int | None
    code: list[object]


class Watcher:
    """Finds the modules that this process has reloaded since the last look."""

    def __init__(self) -> None:
        self._seen: dict[str, _Version] = {}
        self._edited: dict[str, int | None] = {}
        self.look()

    def look(self) -> list[str]:
        reloaded = []
        for name, (_, mtime) in imported_files().items():
            with fail_soft(f"tell whether `{name}` was reloaded"):
                contents = objects.variables(sys.modules.get(name))
                old, spec = self._seen.get(name), contents.get("__spec__")
                if old and old.spec is spec and old.mtime == mtime:
                    continue
                new = _Version(spec, mtime, _code_in(name, list(contents.values())))
                # importlib.reload makes a new spec. %autoreload may instead patch functions where they are.
                if old and (old.spec is spec or spec is None) and list(map(id, old.code)) == list(map(id, new.code)):
                    continue
                self._seen[name] = new
                if old:
                    reloaded.append(name)
        return reloaded

    def edited(self, files: Files) -> list[str]:
        """Those of the ranks' modules that were edited, if %autoreload would have reloaded them here."""
        found = []
        for name, (path, mtime) in files.items() if ipython_autoreload.reloads_all(notebook.shell()) else ():
            if name not in sys.modules and (now := _mtime(path)) not in (None, self._edited.get(name, mtime)):
                self._edited[name] = now
                found.append(name)
        return found


def is_own_file(path: str) -> bool:
    """Whether the file is the user's, rather than Python's, nbddp's or an installed package's."""
    path = str(path)  # A package can put a Path in its `__path__`.
    return not (path.startswith("<") or installed.is_installed(path))


def own_file(module: object) -> str | None:
    """The file of a module of the user's, else None."""
    contents = vars(module) if type(module) is ModuleType else objects.variables(module)
    path, spec = contents.get("__file__"), contents.get("__spec__")
    if type(path) is not str and type(spec) is ModuleSpec and spec.has_location:
        path = spec.origin
    return path if type(path) is str and is_own_file(path) else None


def reloads(names: list[str]) -> Reloads | None:
    return Reloads(tuple(names), ipython_autoreload.is_loaded(notebook.shell())) if names else None


def own_modules() -> dict[str, ModuleType]:
    """The user's modules and namespace packages in this process."""
    found = ((name, sys.modules.get(name)) for name in _own_names(len(sys.modules)))
    return {name: module for name, module in found if type(module) is ModuleType}


def imported_files() -> Files:
    """Those of the user's modules in this process."""
    with fail_soft("list your imported modules"):
        paths = {name: own_file(sys.modules.get(name)) for name in _own_names(len(sys.modules))}
        return {name: (path, _mtime(path)) for name, path in paths.items() if path}
    return {}


def reload(request: Reloads) -> None:
    importlib.invalidate_caches()
    for name in request.names:
        if issubclass(type(module := sys.modules.get(name, notebook.MISSING)), ModuleType):
            _log.debug("reloading %s", name)
            try:
                (ipython_autoreload.superreload if request.upgrade else importlib.reload)(module)
            except ModuleNotFoundError as error:
                if error.name != name:
                    raise
                _log.warn_once(f"Could not reload `{name}`, whose file is gone. Its earlier code stays in use.")


def relocate(mirror: str) -> None:
    """Point imported packages at their copies in `mirror`. A node makes one when its own files are out of date."""
    importlib.invalidate_caches()
    for name, module in _plain_modules().items():
        if "__path__" in vars(module) and os.path.isdir(copy := os.path.join(mirror, *name.split("."))):
            module.__path__ = [copy]


def _plain_modules() -> dict[str, ModuleType]:
    return {name: each for name, each in sys.modules.copy().items() if type(each) is ModuleType and type(name) is str}


@functools.lru_cache(maxsize=1)
def _own_names(modules_imported: int) -> list[str]:
    """The argument is only the cache's key: looking at thousands of modules is too slow to do for each cell."""
    modules = _plain_modules().items()
    return [name for name, each in modules if not name.endswith("main__") and (own_file(each) or _is_own_folder(each))]


def _is_own_folder(module: ModuleType) -> bool:
    """Whether it is a namespace package, with a folder of the user's."""
    spec = vars(module).get("__spec__")
    if type(spec) is ModuleSpec and spec.origin is None:
        with contextlib.suppress(KeyError, AttributeError):  # Its path asks its parent, which may be gone.
            return any(map(is_own_file, spec.submodule_search_locations or ()))
    return False


def _mtime(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except (OSError, ValueError):
        return None


def _code_in(module: str, values: list[Any]) -> list[object]:
    classes = [value for value in values if issubclass(type(value), type) and notebook.module_of(value) == module]
    members = [member for cls in classes for member in objects.variables(cls).values()]
    return [function.__code__ for function in map(bytecode.function_behind, (*values, *members)) if function]
