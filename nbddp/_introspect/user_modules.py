"""The user's own modules: notice that the kernel has reloaded one, and reload it in a rank."""

from __future__ import annotations

import functools
import importlib
import os
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from . import notebook


@dataclass(frozen=True)
class Reloads:
    """Modules to reload, and whether existing objects get the new code, as under %autoreload."""

    names: tuple[str, ...]
    upgrade: bool


@dataclass(frozen=True)
class _Seen:
    spec: object
    stamp: int | None
    code: list[object]


class Watcher:
    """Finds the modules that this process has reloaded since the last look."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._edited: dict[str, int | None] = {}
        self.look()

    def look(self) -> list[str]:
        reloaded = []
        for name, module in _own_modules().items():
            old, stamp = self._seen.get(name), _stamp(module.__file__)
            if old and old.spec is module.__spec__ and old.stamp == stamp:
                continue
            new = _Seen(module.__spec__, stamp, _code_in(module))
            # importlib.reload makes a new spec. %autoreload may instead patch functions where they are.
            if old and old.spec is new.spec and list(map(id, old.code)) == list(map(id, new.code)):
                continue
            self._seen[name] = new
            if old:
                reloaded.append(name)
        return reloaded

    def edited(self, files: dict[str, tuple[str, int | None]]) -> list[str]:
        """Those of the ranks' modules that were edited, if %autoreload would have reloaded them here."""
        if not getattr(_autoreloader(), "check_all", False):
            return []
        found = []
        for name, (path, stamp) in files.items():
            now = _stamp(path)
            if name not in sys.modules and now != self._edited.get(name, stamp):
                self._edited[name] = now
                found.append(name)
        return found


def is_own_file(path: str) -> bool:
    """Whether the file is the user's, rather than Python's, nbddp's or an installed package's."""
    return not path.startswith((*_installed(), "<"))


def reloads(names: list[str]) -> Reloads | None:
    return Reloads(tuple(names), _autoreload_magics() is not None) if names else None


def imported_files() -> dict[str, tuple[str, int | None]]:
    """The path and modification time of each of the user's modules in this process."""
    return {name: (str(module.__file__), _stamp(module.__file__)) for name, module in _own_modules().items()}


def reload(request: Reloads) -> None:
    importlib.invalidate_caches()
    for name in request.names:
        if name not in sys.modules:
            continue
        if request.upgrade:
            _superreload()(sys.modules[name], importlib.reload, _old_objects)
        else:
            importlib.reload(sys.modules[name])


def relocate(mirror: str) -> None:
    """Point imported packages at their copies in `mirror`. A node makes one when its own files fall behind."""
    importlib.invalidate_caches()
    for name, module in list(sys.modules.items()):
        is_package = type(module) is ModuleType and "__path__" in vars(module)
        if is_package and os.path.isdir(copy := os.path.join(mirror, *name.split("."))):
            module.__path__ = [copy]


_old_objects: dict[Any, Any] = {}
_own_names: list[str] = []
_modules_when_listed = 0


def _own_modules() -> dict[str, ModuleType]:
    global _own_names, _modules_when_listed
    if len(sys.modules) != _modules_when_listed:
        _modules_when_listed = len(sys.modules)
        _own_names = [name for name, module in list(sys.modules.items()) if _is_own(name, module)]
    return {name: sys.modules[name] for name in _own_names if name in sys.modules}


def _is_own(name: str, module: object) -> bool:
    # Not getattr: lazy modules import something for any attribute that they lack.
    path = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(path, str) and is_own_file(path) and not name.endswith("main__")


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # An environment can borrow another's packages, through a .pth file or PYTHONPATH.
    folders += [folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")]
    return tuple(os.path.join(folder, "") for folder in (*folders, str(Path(__file__).parents[1])))


def _stamp(path: str | None) -> int | None:
    try:
        return os.stat(path or "").st_mtime_ns
    except OSError:
        return None


def _code_in(module: ModuleType) -> list[object]:
    values = list(vars(module).values())
    for value in values[:]:
        if isinstance(value, type) and value.__module__ == module.__name__:
            values += vars(value).values()
    values += [value.__func__ for value in values if type(value) in (classmethod, staticmethod)]
    values += [value.fget for value in values if type(value) is property]
    return [value.__code__ for value in values if type(value) is FunctionType]


def _superreload() -> Any:
    # IPython 7 takes `reload` from `imp`, which Python 3.12 dropped. Whoever has %autoreload there has a stand-in
    # for it in the kernel, and perhaps only there.
    imp = sys.modules.setdefault("imp", importlib)
    try:
        from IPython.extensions.autoreload import superreload
    finally:
        if imp is importlib:
            del sys.modules["imp"]
    return superreload


def _autoreload_magics() -> Any:
    shell = notebook.shell()
    return shell.magics_manager.registry.get("AutoreloadMagics") if shell else None


def _autoreloader() -> Any:
    reloader = getattr(_autoreload_magics(), "_reloader", None)
    return reloader if getattr(reloader, "enabled", False) else None
