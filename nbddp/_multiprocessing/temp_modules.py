"""Notebook definitions as importable modules, for the children that multiprocessing starts.

    parent: class or function ── Publisher ──> a module for it, and one for each class and global that it needs
    pickle: Manifest (the modules' paths, in order)
    child:  load(manifest) imports those whose content it has not seen, and binds them in its `__main__`

A module is named by a hash of its content. So a child follows what changed in the parent since the
last send, and keeps what it has itself made of the rest, such as a global that an initializer set.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import xxhash

from .._introspect import bytecode, notebook, objects
from .._process import temp_folders
from .._process.fork_hooks import in_each_fork
from .._serialization import blobs, classes, explain
from .._serialization.payload import Payload, pack, unpack
from .._serialization.pickler import Dependencies, Hasher, PickleOptions, Serialized, made_by_multiprocessing, serialize
from ..errors import SendError

_TEXT = '''"""Written by nbddp. PAYLOAD is a pickle of one notebook definition or value."""

PAYLOAD = {!r}
'''


@dataclass(frozen=True)
class Manifest:
    """What a child must load before it can use a definition."""

    sender: int
    # The key, version and path of each module.
    modules: tuple[tuple[str, str, str], ...]
    # Cells and submodules.
    context: Payload
    # Locks, queues and the like among the globals. Only multiprocessing's own pickler can send them.
    inherited: tuple[Any, ...]
    receipt: str | None


# --- In the parent ---


class _Module:
    """Keeps a module's file and its blobs in existence."""

    def __init__(self, key: str, version: str, serialized: Serialized, cache: Hasher) -> None:
        entry, self._blobs = pack(key, version, serialized, cache)
        self.version = version
        self.path = _own_folder() / f"nbddp_{version}.py"
        try:
            self.path.write_text(_TEXT.format(pickle.dumps(entry)))
        except OSError as error:
            self.path.unlink(missing_ok=True)
            raise SendError(f"`{classes.name_in(key)}` cannot be written to {self.path.parent}: {error}") from None
        self._file = blobs.Blob(blobs.File(str(self.path), 0, version))


_lock = threading.RLock()
_by_version: weakref.WeakValueDictionary[str, _Module] = weakref.WeakValueDictionary()
_latest: dict[str, _Module] = {}
_lent: dict[str, object] = {}
_sweep_at = 0


def lend(held: object) -> str:
    """Keep `held` alive until a receiver deletes the file whose path is returned."""
    receipt = _own_folder() / f"{uuid.uuid4().hex}.receipt"
    receipt.touch()
    with _lock:
        if len(_lent) >= _sweep_at:
            sweep()
        _lent[str(receipt)] = held
    return str(receipt)


def acknowledge(receipt: str | None) -> None:
    if receipt:
        with contextlib.suppress(OSError):
            os.unlink(receipt)


def sweep() -> None:
    """Delete the files that no child has yet to load, and that the next send would not use again."""
    global _sweep_at
    with _lock:
        for receipt in [receipt for receipt in _lent if not os.path.exists(receipt)]:
            del _lent[receipt]
        for key in [key for key in _latest if classes.value_of(key) is notebook.MISSING]:
            del _latest[key]
        _sweep_at = 2 * len(_lent)


class Publisher:
    """Writes the modules for one pickle."""

    def __init__(self, starting_child: bool) -> None:
        self._starting_child = starting_child
        self._cache = Hasher()
        self._modules: dict[str, _Module] = {}
        self._needs: list[Dependencies] = []
        self._seen: set[str] = set()
        # By id: how later modules refer to an object of an earlier one, and the object.
        self._references: dict[int, tuple[object, object]] = {}
        self._inherited: dict[int, Any] = {}

    def manifest(self, keys: Iterable[str], dependencies: Dependencies | None = None) -> Manifest:
        with _lock:
            for key in keys:
                self._add(key, None)
            if dependencies:
                self._follow(dependencies)
            modules = tuple((key, module.version, str(module.path)) for key, module in self._modules.items())
            receipt = lend(list(self._modules.values()))
        return Manifest(os.getpid(), modules, Payload.of((), self._needs), tuple(self._inherited.values()), receipt)

    def _follow(self, dependencies: Dependencies) -> None:
        self._needs.append(dependencies)
        for key in dependencies.classes:
            self._add(key, None)
        for name, reader in dependencies.reads.items():
            self._add(name, reader)
        # Sent now, or a later send would look like a change and undo what an initializer assigned.
        for name in sorted(dependencies.writes):
            self._add(name, None, optional=True)
        for name in sorted(dependencies.names):
            self._add(name, None)

    def _add(self, key: str, reader: str | None, optional: bool = False) -> None:
        value = classes.value_of(key)
        if key in self._seen or value is notebook.MISSING:
            return
        self._seen.add(key)
        try:
            serialized = self._serialize(value)
        except explain.Unpicklable as problem:
            if optional or (reader and _child_makes_its_own(key)):
                return
            raise explain.send_error(problem, classes.name_in(key), to="child", reader=reader) from None
        self._follow(serialized.dependencies)
        if not self._references.keys().isdisjoint(serialized.shareable):
            serialized = serialize(value, PickleOptions(refer=self._refer))
        version = xxhash.xxh3_128_hexdigest((key + self._cache.of_serialized(serialized)).encode())
        module = _by_version.get(version)
        if module is None or not module.path.exists():
            sweep()
            module = _by_version[version] = _Module(key, version, serialized, self._cache)
        self._modules[key] = _latest[key] = module
        for position, (_, obj) in enumerate(serialized.shareable.values()):
            self._references.setdefault(id(obj), ((key, position), obj))

    def _serialize(self, value: object) -> Serialized:
        try:
            return serialize(value)
        except explain.Unpicklable as problem:
            if self._starting_child and made_by_multiprocessing(problem.culprit):
                return serialize(value, PickleOptions(refer=self._refer_inherited))
            raise

    def _refer(self, obj: object) -> object:
        known = self._references.get(id(obj))
        return known[0] if known else self._refer_inherited(obj)

    def _refer_inherited(self, obj: object) -> object:
        if not self._starting_child or not made_by_multiprocessing(obj):
            return None
        self._inherited[id(obj)] = obj
        return list(self._inherited).index(id(obj))


def _child_makes_its_own(name: str) -> bool:
    """Whether a child sets this global itself: by running the script again, or in an initializer."""
    values = list(notebook.namespace().values())
    values += [item for value in values if issubclass(type(value), type) for item in objects.variables(value).values()]
    writes = (bytecode.uses(value.__code__).writes for value in values if type(value) is FunctionType)
    return "__file__" in notebook.namespace() or any(name in each for each in writes)


def _own_folder() -> Path:
    folder = temp_folders.current().disk / f"modules{os.getpid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _by_version.clear()


in_each_fork(_after_fork)

# --- In the child ---


class _Loaded(NamedTuple):
    version: str
    objects: list[Any]
    manifest: Manifest


_loaded: dict[str, _Loaded] = {}


def load(manifest: Manifest, *, replace_names: bool) -> None:
    """Bring this process up to date. Without `replace_names`, only add what it lacks."""

    def resolve(reference: Any) -> object:
        return manifest.inherited[reference] if type(reference) is int else _loaded[reference[0]].objects[reference[1]]

    manifest.context.prepare()
    # Before any is loaded: a value can bring its class's skeleton, which would then pass for the class.
    had = {key for key, _, _ in manifest.modules if classes.value_of(key) is not notebook.MISSING}
    kept = set() if replace_names else had
    for key, version, path in manifest.modules:
        if key in kept or classes.defined_here(key) or (key in _loaded and _loaded[key].version == version):
            continue
        # Not an import: the child may have started before the folder existed, and a .pyc would be left behind.
        module: dict[str, Any] = {}
        exec(Path(path).read_bytes(), module)
        value, loaded = unpack(pickle.loads(module["PAYLOAD"]), resolve)
        if not classes.is_key(key):
            notebook.namespace()[key] = value
        _loaded[key] = _Loaded(version, loaded, replace(manifest, inherited=(), receipt=None))


def came_with(key: str) -> Manifest | None:
    """The manifest that brought this key here, with which a sibling can load it too."""
    return _loaded[key].manifest if key in _loaded else None
