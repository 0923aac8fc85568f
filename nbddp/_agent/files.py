"""A node's copies of the kernel's files: large values, and the user's own modules."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import sys
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

import xxhash

from .._process import temp_folders
from .._serialization import blobs
from .._serialization.environment.module_mirror import ModuleFiles


@dataclass
class _Copy:
    path: Path
    size: int = 0
    hasher: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)


class BlobCopies:
    """The kernel's blobs, which all ranks of the node map."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}

    def add(self, path: str, size: int, digest: str, data: bytes) -> str | None:
        """Append the next bytes of the kernel's file at `path`. Returns the path of the copy, once that is whole."""
        if path not in self._copies:
            if (place := next(blobs.places_for(size), None)) is None:
                raise OSError(blobs.no_room(size))
            self._copies[path] = _Copy(place)
        copy = self._copies[path]
        with open(copy.path, "ab") as file:
            copy.size += file.write(data)
        copy.hasher.update(data)
        if copy.size < size:
            return None
        # TCP's own checksum lets one in some thousands of damaged packets through.
        if copy.hasher.hexdigest() != digest:
            raise OSError("It was damaged on the way")
        return str(copy.path)

    def discard(self, path: str) -> None:
        """Delete the copy of the kernel's file, whole or not."""
        if copy := self._copies.pop(path, None):
            copy.path.unlink(missing_ok=True)


class ModuleMirror:
    """A folder that ranks, and so their spawned workers, have first on `sys.path`."""

    def __init__(self) -> None:
        self.folder = temp_folders.current().disk / "mirror"
        self.folder.mkdir()
        self._contents: dict[str, bytes] = {}
        self._sources: dict[str, ModuleFiles] = {}
        self._copied: set[str] = set()

    def update(
        self, modules: dict[str, ModuleFiles | None], contents: dict[str, bytes], folders: list[str]
    ) -> set[str]:
        """None removes a module. `contents` has the files that changed, and `folders` is the kernel's own path.

        Returns the names of all the modules that it has copied so far.
        """
        importlib.invalidate_caches()
        self._contents |= contents
        for name, source in modules.items():
            old = set(self._sources.pop(name, ())) if name in self._copied else set()
            # Code often finds its data and its checkpoints from `__file__`, so the original is better than a copy.
            if source and name not in self._copied and self._is_here(name, source, [*sys.path, *folders]):
                continue
            for gone in old.difference(source or ()):
                (self.folder / gone.relative).unlink(missing_ok=True)
            if not source:
                shutil.rmtree(self.folder / name, ignore_errors=True)
                continue
            self._copied.add(name)
            for file in set(source) - old:
                path = self.folder / file.relative
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._contents[file.path])
                os.utime(path, ns=(file.stamp, file.stamp))
                # Python would take compiled code for current after an edit within the same second.
                for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                    compiled.unlink(missing_ok=True)
            self._sources[name] = source
        return self._copied

    def _is_here(self, name: str, source: ModuleFiles, path: list[str]) -> bool:
        """Whether an import finds files with the same paths and contents as in the kernel."""
        with contextlib.suppress(OSError, KeyError):
            spec = PathFinder.find_spec(name, path)
            first = source[0]
            top = first.path.removesuffix(first.relative) + first.relative.partition("/")[0]
            found = spec and top in (spec.submodule_search_locations or [str(spec.origin)])
            return bool(found) and all(Path(file.path).read_bytes() == self._contents[file.path] for file in source)
        return False
