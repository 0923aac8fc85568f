"""A rank's variables: take them in, give them back, and know what became of them."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from .._compat import torch_training
from .._introspect import assignments, notebook
from .._introspect.notebook import MISSING
from .._protocol.messages import CALL, Deliver, Fetch, Fetched, Inspect, Inspection
from .._serialization import blobs, classes, in_place_update, object_ids, results
from .._serialization.explain import Unpicklable
from .._serialization.host_copies import HostCopies
from .._serialization.object_ids import Handle, ObjectTable
from .._serialization.payload import unpack
from .._serialization.pickler import Hasher, Serialized, Style, serialize
from .._serialization.tensors import unwrapped
from .orphaned_optimizers import find_orphans


@dataclass(frozen=True)
class _Contents:
    # None for a value that is missing, or that was not hashed.
    digest: str | None = None
    gpu_bytes: int = 0


class Variables:
    def __init__(self) -> None:
        self._anchors = ObjectTable()
        # Each value as it arrived. The kernel's own digest would differ, in the order of sets for one.
        self._arrived_as: dict[str, _Contents] = {}
        self._undo: dict[str, Any] = {}
        self._pending: dict[str, _Contents] = {}
        # Objects that the kernel has been told exist, until its delivery refers to them.
        self._promised: list[Any] = []
        self.call: Any = None

    def inspect(self, job: Inspect) -> Inspection:
        hasher, copies = Hasher(), HostCopies()
        arrived = {key: self._arrived_as.get(key, _Contents()) for key in job.keys}
        # With more on the GPU than it came with, a value has changed. A small one may yet equal the kernel's new one.
        now = {key: _contents(key, hasher, copies, max(arrived[key].gpu_bytes, blobs.LARGE)) for key in job.keys}
        digests = {key: contents.digest for key, contents in now.items() if contents.digest}
        changed = {key for key in job.keys if key not in digests or digests[key] != arrived[key].digest}
        found = {token: self._anchors.get(token) for token in job.tokens}
        self._promised += found.values()
        missing = {token for token, obj in found.items() if obj is MISSING}
        return Inspection(frozenset(changed), digests, frozenset(missing))

    def deliver(self, job: Deliver) -> list[str]:
        """Returns lines for the user."""
        importlib.invalidate_caches()
        job.payload.prepare()
        for name in job.drop:
            self._bind(name, MISSING)
        # Storages are anchors only within one delivery.
        loaded: dict[str, list[Any]] = {}
        copies = HostCopies()

        def resolve(token: object_ids.ObjectId) -> Any:
            return loaded[token[0]][token[1]] if token[0] in loaded else self._anchors.get(token)

        for entry in job.payload.entries:
            if classes.defined_here(entry.key):
                continue
            with copies.noting_arrivals():
                value, loaded[entry.version] = unpack(entry, resolve)
            self._anchors.add(entry.version, loaded[entry.version])
            for obj in loaded[entry.version]:
                if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
                    torch_training.link_scheduler(obj)
            if entry.key == CALL:
                self.call = value
            elif not classes.is_key(entry.key):
                # At once, since loading the next value may run code that reads this one.
                self._bind(entry.key, value)
        hasher = Hasher(trust_mappings=True)
        keys = [entry.key for entry in job.payload.entries if entry.key != CALL]
        self._pending = {key: _contents(key, hasher, copies) for key in keys}
        return find_orphans(job.needed, set(keys))

    def settle(self, keep: bool) -> None:
        in_place_update.settle(keep)
        if keep:
            self._arrived_as.update(self._pending)
        else:
            self.call = None
            for name, value in self._undo.items():
                _assign(name, value)
        self._undo, self._pending = {}, {}
        self.tidy()

    def tidy(self) -> None:
        self._promised = []
        self._anchors.prune()

    def fetch(self, job: Fetch) -> Fetched:
        values = {name: value for name in job.names if (value := notebook.lookup(name)) is not MISSING}
        absent = frozenset(job.names) - values.keys()
        found = results.serialize_result(values, "", job.shared_names, with_data=job.carry)
        kept = {at: (position, obj) for at, (position, obj) in found.anchors.items() if unwrapped(obj) is obj}
        found = Serialized(found.value, found.pickled, found.buffers, kept, found.needs)
        if job.version:
            self._anchors.add(job.version, (obj for _, obj in kept.values()))
        shape = xxhash.xxh3_64_hexdigest(" ".join(type(obj).__name__ for _, obj in kept.values()).encode())
        payload, reads = results.pack_result(found, job.shared_names) if job.carry else (None, set())
        return Fetched(payload, absent, frozenset(reads), shape)

    @contextlib.contextmanager
    def noting_assignments(self, assigned: dict[str, bool]) -> Iterator[None]:
        """Add to `assigned` the names that are bound, rebound or deleted meanwhile."""
        before = {name: _identity(value) for name, value in list(notebook.namespace().items())}
        assignments.take()
        try:
            yield
        finally:
            after = dict(notebook.namespace())
            names = before.keys() ^ after.keys()
            names |= {name for name in before.keys() & after.keys() if not _is_same(before[name], after[name])}
            names |= {name for name in assignments.take() if object_ids.is_immutable(after.get(name))}
            for name in names:
                assigned[name] = object_ids.may_hold_code(value := after.get(name))
                if isinstance(value, type) and notebook.own_name(value):
                    classes.key_of(value)

    def _bind(self, name: str, value: Any) -> None:
        self._undo.setdefault(name, notebook.namespace().get(name, MISSING))
        _assign(name, value)


def _assign(name: str, value: Any) -> None:
    if value is MISSING:
        notebook.namespace().pop(name, None)
    else:
        notebook.namespace()[name] = value


def _contents(key: str, hasher: Hasher, copies: HostCopies, most_gpu_bytes: float = math.inf) -> _Contents:
    gpu_bytes = 0

    def to_host(storage: Any) -> Any:
        nonlocal gpu_bytes
        gpu_bytes += storage.nbytes()
        if gpu_bytes > most_gpu_bytes:
            raise OverflowError("too much to copy to the host")
        return copies.of(storage)

    if (value := classes.value_of(key)) is MISSING:
        return _Contents()
    try:
        digest = hasher.of_serialized(serialize(value, Style(to_host=to_host)))
    except Unpicklable:
        return _Contents()
    return _Contents(digest, gpu_bytes)


def _identity(value: object) -> Handle | int:
    # Holding a list would keep its tensors alive past `del`. If a new list then takes the old one's
    # address, the name still counts as changed by its digest.
    return id(value) if type(value) in (list, dict, set, tuple) else Handle(value)


def _is_same(identity: Handle | int, value: object) -> bool:
    return identity == id(value) if isinstance(identity, int) else identity.refers_to(value)
