"""A rank's variables: receive them, send them back, and know which have changed."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import xxhash

from .._compat import torch_training
from .._fail_soft import fail_soft
from .._introspect import assignments, notebook
from .._introspect.notebook import MISSING
from .._protocol.messages import CALL, Deliver, Fetch, Fetched, Inspect, Inspection
from .._serialization import blobs, classes, in_place_update, object_ids, return_values, tensors
from .._serialization.explain import Unpicklable
from .._serialization.object_ids import Handle, ObjectTable
from .._serialization.payload import unpack
from .._serialization.pickler import Hasher, PickleOptions, serialize
from .orphaned_optimizers import find_orphans

_BUILTIN_CONTAINERS = frozenset(map(id, (list, dict, set, tuple)))


class _Fingerprint(NamedTuple):
    # None for a value that is missing, or that was not hashed.
    digest: str | None = None
    gpu_bytes: int = 0


class Variables:
    def __init__(self) -> None:
        self._objects = ObjectTable()
        # Each value as it arrived. The kernel's own digest would differ, in the order of sets for one.
        self._arrived_as: dict[str, _Fingerprint] = {}
        # Objects that the kernel has been told exist, until its send refers to them.
        self._promised: list[Any] = []
        self.call: Any = None

    def inspect(self, job: Inspect) -> Inspection:
        cache = Hasher()
        arrived = {key: self._arrived_as.get(key, _Fingerprint()) for key in job.keys}
        # With more on the GPU than it came with, a value has changed. A small one may yet equal the kernel's new one.
        now = {key: _fingerprint(key, cache, max(arrived[key].gpu_bytes, blobs.LARGE)) for key in job.keys}
        digests = {key: each.digest for key, each in now.items() if each.digest}
        changed = frozenset(key for key in job.keys if key not in digests or digests[key] != arrived[key].digest)
        found = {object_id: self._objects.get(object_id) for object_id in job.object_ids}
        self._promised += found.values()
        return Inspection(changed, digests, frozenset(each for each in found if found[each] is MISSING))

    def deliver(self, job: Deliver) -> list[str]:
        """Returns lines for the user."""
        importlib.invalidate_caches()
        job.payload.prepare()
        for name in job.drop:
            in_place_update.assign(notebook.namespace(), name, MISSING)
        # Storages can be referred to only within one send, while this holds them.
        alive: list[Any] = []
        cache = Hasher()
        for entry in job.payload.entries:
            if classes.defined_here(entry.key):
                continue
            with tensors.keeping_host_copies(cache.host_copies):
                value, loaded = unpack(entry, self._objects.get)
            alive += loaded
            self._objects.add(entry.version, loaded)
            for obj in loaded:
                if issubclass(type(obj), torch.optim.lr_scheduler.LRScheduler):
                    torch_training.link_scheduler(obj)
            if entry.key == CALL:
                self.call = value
            elif not classes.is_key(entry.key):
                # At once, since loading the next value may run code that reads this one.
                in_place_update.assign(notebook.namespace(), entry.key, value)
        cache.trust_mappings()
        keys = {entry.key for entry in job.payload.entries} - {CALL}
        for key in keys:
            in_place_update.assign(self._arrived_as, key, _fingerprint(key, cache))
        with fail_soft("check that optimizers still belong to their models"):
            return list(find_orphans(job.needed, keys))
        return []

    def settle(self, keep: bool) -> None:
        """The kernel has said whether the last send reached all ranks."""
        in_place_update.settle(keep)
        if not keep:
            self.call = None
        self.tidy()

    def tidy(self) -> None:
        self._promised = []
        self._objects.prune()

    def fetch(self, job: Fetch) -> Fetched:
        values = {name: value for name in job.names if (value := notebook.lookup(name)) is not MISSING}
        result = return_values.serialize_result(values, "", job.shared_names, with_data=job.carry)
        # In the kernel, a wrapper loads as the model inside it, which has an object id of its own.
        kept = {
            id(obj): (position, obj) for position, obj in result.shareable.values() if tensors.unwrapped(obj) is obj
        }
        if job.version:
            self._objects.add(job.version, (obj for _, obj in kept.values()))
        shape = xxhash.xxh3_64_hexdigest(" ".join(type(obj).__name__ for _, obj in kept.values()).encode())
        result.shareable = kept
        payload, reads = return_values.pack_result(result, job.shared_names) if job.carry else (None, set())
        return Fetched(payload, frozenset(job.names) - values.keys(), frozenset(reads), shape)

    @contextlib.contextmanager
    def noting_assignments(self, assigned: dict[str, bool]) -> Iterator[None]:
        """Add to `assigned` the names that are bound, rebound or deleted meanwhile, and whether each may hold code."""
        # Holding a list would keep its tensors alive past `del`. If a new list then takes the old one's
        # address, the name still counts as changed by its digest.
        before = {
            name: id(value) if id(type(value)) in _BUILTIN_CONTAINERS else Handle(value)
            for name, value in _variables().items()
        }
        assignments.take()
        try:
            yield
        finally:
            with fail_soft("tell which variables the ranks assigned"):
                after = _variables()
                names = before.keys() ^ after.keys()
                names |= {name for name in before.keys() & after.keys() if not _is_same(before[name], after[name])}
                names |= {name for name in assignments.take() if object_ids.is_immutable(after.get(name))}
                for name in names:
                    assigned[name] = name in after and object_ids.may_hold_code(after[name])
                    if issubclass(type(value := after.get(name, MISSING)), type) and notebook.own_name(value):
                        classes.key_of(value)  # Now, so that all ranks give it the key of this cell.


def _variables() -> dict[str, Any]:
    return {name: value for name, value in list(notebook.namespace().items()) if type(name) is str}


def _fingerprint(key: str, cache: Hasher, most_gpu_bytes: float = math.inf) -> _Fingerprint:
    gpu_bytes = 0

    def to_host(storage: Any) -> Any:
        nonlocal gpu_bytes
        gpu_bytes += storage.nbytes()
        if gpu_bytes > most_gpu_bytes:
            raise OverflowError("too much to copy to the host")
        return cache.to_host(storage)

    if (value := classes.value_of(key)) is not MISSING:
        with contextlib.suppress(Unpicklable):
            return _Fingerprint(cache.of_serialized(serialize(value, PickleOptions(to_host=to_host))), gpu_bytes)
    return _Fingerprint()


def _is_same(identity: Handle | int, value: object) -> bool:
    return identity == id(value) if isinstance(identity, int) else identity.refers_to(value)
