"""Notebook definitions as importable modules, for the children that multiprocessing starts.

    parent: class or function ── Publisher ──> a module for it, and one for each class and global that it needs
    pickle: Manifest (the modules' paths, in order)
    child:  load(manifest) imports those whose content it has not seen, and binds them in its `__main__`

A module is named by a hash of its content. So a child follows what changed in the parent since the
last send, and keeps what it has itself made of the rest, such as a global that an initializer set.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import threading
import types
import uuid
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from .._introspect import bytecode, notebook
from .._process import temp_folders
from .._process.fork_hooks import in_each_fork
from .._serialization import blobs, classes, explain
from .._serialization.payload import Payload, pack, unpack
from .._serialization.pickler import Hasher, Needs, Serialized, Style, made_by_multiprocessing, serialize
from ..errors import SendError

_TEXT = '''"""Written by nbddp. PARCEL is a pickle of one notebook definition or value."""

PARCEL = {!r}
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

    def __init__(self, key: str, version: str, found: Serialized, hasher: Hasher) -> None:
        entry, self._blobs = pack(key, version, found, hasher)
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
        self._hasher = Hasher()
        self._modules: dict[str, _Module] = {}
        self._needs: list[Needs] = []
        self._seen: set[str] = set()
        self._references: dict[int, tuple[object, object]] = {}
        self._inherited: list[Any] = []

    def manifest(self, keys: Iterable[str], needs: Needs | None = None) -> Manifest:
        with _lock:
            for key in keys:
                self._add(key, None)
            if needs:
                self._follow(needs)
            modules = tuple((key, module.version, str(module.path)) for key, module in self._modules.items())
            receipt = lend(list(self._modules.values()))
        return Manifest(os.getpid(), modules, Payload.of((), self._needs), tuple(self._inherited), receipt)

    def _follow(self, needs: Needs) -> None:
        self._needs.append(needs)
        for key in needs.classes:
            self._add(key, None)
        for name, reader in needs.reads.items():
            self._add(name, reader)
        # Sent now, or a later send would look like a change and undo what an initializer assigned.
        for name in sorted(needs.writes):
            self._add(name, None, optional=True)
        for name in sorted(needs.names):
            self._add(name, None)

    def _add(self, key: str, reader: str | None, optional: bool = False) -> None:
        value = classes.value_of(key)
        if key in self._seen or value is notebook.MISSING:
            return
        self._seen.add(key)
        try:
            found = self._survey(value)
        except explain.Unpicklable as problem:
            if optional or (reader and _child_makes_its_own(key)):
                return
            raise explain.send_error(problem, classes.name_in(key), to="child", reader=reader) from None
        self._follow(found.needs)
        if not self._references.keys().isdisjoint(found.anchors):
            found = serialize(value, Style(refer=self._refer))
        version = xxhash.xxh3_128_hexdigest((key + self._hasher.of_serialized(found)).encode())
        module = _by_version.get(version)
        if module is None or not module.path.exists():
            sweep()
            module = _by_version[version] = _Module(key, version, found, self._hasher)
        self._modules[key] = _latest[key] = module
        for position, (identity, (_, obj)) in enumerate(found.anchors.items()):
            self._references.setdefault(identity, ((key, position), obj))

    def _survey(self, value: object) -> Serialized:
        try:
            return serialize(value)
        except explain.Unpicklable as problem:
            if self._starting_child and made_by_multiprocessing(problem.culprit):
                return serialize(value, Style(refer=self._refer_inherited))
            raise

    def _refer(self, obj: object) -> object:
        known = self._references.get(id(obj))
        return known[0] if known else self._refer_inherited(obj)

    def _refer_inherited(self, obj: object) -> object:
        if not self._starting_child or not made_by_multiprocessing(obj):
            return None
        if not any(known is obj for known in self._inherited):
            self._inherited.append(obj)
        return next(index for index, known in enumerate(self._inherited) if known is obj)


def _child_makes_its_own(name: str) -> bool:
    """Whether a child sets this global itself: by running the script again, or in an initializer."""
    if "__file__" in notebook.namespace():
        return True
    values = list(notebook.namespace().values())
    values += [item for value in values if isinstance(value, type) for item in vars(value).values()]
    return any(type(value) is types.FunctionType and name in bytecode.uses(value.__code__).writes for value in values)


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

_loaded: dict[str, tuple[str, list[Any]]] = {}
_came_with: dict[str, Manifest] = {}


def load(manifest: Manifest, *, replace_names: bool) -> None:
    """Bring this process up to date. Without `replace_names`, only add what it lacks."""

    def resolve(reference: Any) -> object:
        if isinstance(reference, int):
            return manifest.inherited[reference]
        return _loaded[reference[0]][1][reference[1]]

    manifest.context.prepare()
    onward = replace(manifest, inherited=(), receipt=None)
    # Before any is loaded: a value can bring its class's skeleton, which would then pass for the class.
    had = {key for key, _, _ in manifest.modules if classes.value_of(key) is not notebook.MISSING}
    kept = set() if replace_names else had
    for key, version, path in manifest.modules:
        if key in kept or classes.defined_here(key) or (key in _loaded and _loaded[key][0] == version):
            continue
        value, anchors = unpack(pickle.loads(_import(path).PARCEL), resolve)
        if not classes.is_key(key):
            notebook.namespace()[key] = value
        _loaded[key] = (version, anchors)
        _came_with[key] = onward


def came_with(key: str) -> Manifest | None:
    """The manifest that brought this key here, with which a sibling can load it too."""
    return _came_with.get(key)


def _import(path: str) -> Any:
    # By path, since the child may have started before the folder existed.
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    # Not exec_module, which would leave a .pyc behind.
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return module
