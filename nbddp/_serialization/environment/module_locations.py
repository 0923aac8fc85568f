"""Where the user's modules were imported from, so that other processes import the same files.

`sys.path` may no longer lead there, as after `%cd`, and never did for one from `spec_from_file_location`.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from ..._fail_soft import fail_soft
from ..._introspect import user_modules

_LOADERS = (SourceFileLoader, SourcelessFileLoader, ExtensionFileLoader)


class Location(NamedTuple):
    """A namespace package has only `folders`, and a module that is no package has none."""

    loader: Any
    file: str | None
    folders: tuple[str, ...] | None


Locations = Mapping[str, Location]

_followed: dict[str, Location] = {}
# Those of this process's modules, with the specs and paths that they were read from.
_own: tuple[list[object], dict[str, Location]] = ([], {})


def capture() -> Locations:
    """Of the modules that this process has imported, or would import as its parent did."""
    global _own
    with fail_soft("note where your modules are"):
        modules = user_modules.own_modules()
        sources = [vars(module).get(name) for module in modules.values() for name in ("__spec__", "__path__")]
        if list(map(id, sources)) != list(map(id, _own[0])):
            _own = sources, _locations(modules)
    return _followed | _own[1] if _followed else _own[1]


def follow(locations: Locations) -> None:
    _followed.clear()
    _followed.update(locations)
    if locations and _LocationFinder not in sys.meta_path:
        # After the finders that only wrap the others. Before the path, which may now lead to another of that name.
        sys.meta_path.insert(sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0, _LocationFinder)


def _locations(modules: Mapping[str, ModuleType]) -> dict[str, Location]:
    found = {}
    for name, module in modules.items():
        spec, path = map(vars(module).get, ("__spec__", "__path__"))
        if type(spec) is ModuleSpec and spec.name == name:
            folders = None if path is None else tuple(map(str, path))
            if type(spec.loader) in _LOADERS and spec.origin:
                found[name] = Location(type(spec.loader), spec.origin, folders)
            elif spec.origin is None and folders:
                found[name] = Location(None, None, folders)
    # A module that was loaded by hand can have a dotted name, and no package.
    for name in list(found):
        while (name := name.rpartition(".")[0]) and name not in sys.modules:
            found[name] = Location(None, None, ())
    return found


class _LocationFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in _followed:
            return None
        loader, file, folders = _followed[name]
        spec: ModuleSpec | None = None
        if file and os.path.isfile(file):
            spec = importlib.util.spec_from_file_location(name, file, loader=loader(name, file))
        elif not file:
            # A namespace package that the path still leads to is better, since it grows with the path.
            usual = PathFinder.find_spec(name, path)
            if not (usual and set(folders or ()) <= set(usual.submodule_search_locations or ())):
                spec = ModuleSpec(name, None)
        if spec:
            spec.submodule_search_locations = None if folders is None else list(folders)
        return spec
