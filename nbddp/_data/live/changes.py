"""Notice what changed in a dataset since its workers were last updated.

Nothing is hooked. The parts are compared with a shallow snapshot, which also sees what a method assigns.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash

from ..._fail_soft import raise_if_from_handler
from ..._introspect import objects
from ..._introspect.notebook import MISSING
from ..._introspect.objects import are_atoms, is_atom
from ..._serialization import blobs
from ..._serialization.explain import Unpicklable
from ..._serialization.pickler import Hasher, serialize
from . import graph
from .graph import Holder, HolderKind
from .patches import Patch

# What is compared before each batch, and before each epoch. The rest is compared only on refresh().
_SMALL_ARRAY_BYTES, _MOST_SMALL_ARRAYS = 2**16, 32
_EPOCH_BYTES, _EPOCH_ITEMS = 2**25, 2**20
_HUGE_ARRAY_BYTES = 2**28

# A holder that differs from the snapshot, with its contents then and now.
Difference = tuple[Holder, Any, Any]


class Depth(enum.IntEnum):
    """How far to look: at what the dataset holds, also at code and globals, also at larger things, or at everything."""

    BATCH = 0
    FETCH = 1
    EPOCH = 2
    REFRESH = 3


class DatasetSnapshot:
    """The shallow snapshot alone, which is all that a loader without workers needs."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._walk()

    def follow(self) -> None:
        """Keep `graph` up to date."""
        if not self.looks_same():
            self._settle(self.differences())

    def differences(self) -> list[Difference]:
        now = ((holder, old, holder.read()) for holder, old in self._seen.items())
        return [(holder, old, new) for holder, old, new in now if not _is_unchanged(old, new)]

    def _walk(self) -> None:
        self.graph = graph.walk(self._root)
        live = [holder for holder in self.graph.holders if holder.live]
        views = [holder.views() for holder in live]
        self._sized = [each[0] for each in views if each]
        self._sized += [holder.views()[0] for holder in self.graph.long if holder.live]
        # A torch module has a dozen empty dicts, for which the length says all.
        self._views = [view for each in views for view in each if len(view)]
        # An object that is given a new `__dict__` leaves the view of its old one behind.
        self._dicts = [(holder.obj, objects.variables(holder.obj)) for holder in live if holder.how is HolderKind.VARS]
        fields = [(holder.obj, name) for holder in live for name in holder.names]
        fields += [(obj, "__dict__") for obj, _ in self._dicts]
        self._owners, self._names = [obj for obj, _ in fields], [name for _, name in fields]
        self._seen: dict[Holder, Any] = {}
        self._snapshot(self.graph.holders)

    def _snapshot(self, changed: list[Holder]) -> None:
        self._seen.update({holder: holder.read() for holder in changed})
        self._lengths, self._flat = list(map(len, self._sized)), self._flatten()

    def _flatten(self) -> list[Any]:
        flat = list(itertools.chain.from_iterable(self._views))
        try:
            flat += map(getattr, self._owners, self._names, itertools.repeat(MISSING))
        except Exception as error:  # An unbound variable of a closure, or an object's own __getattr__.
            raise_if_from_handler(error)
            flat.append(object())
        return flat

    def looks_same(self) -> bool:
        # This runs before each batch, so all of its loops are in C.
        return list(map(len, self._sized)) == self._lengths and _identical(self._flatten(), self._flat)

    def _settle(self, differences: list[Difference], *, refilled: bool = False) -> None:
        has_new_dict = any(objects.variables(obj) is not own for obj, own in self._dicts)
        if refilled or has_new_dict or any(_is_reshaped(old, new) for _, old, new in differences):
            self._walk()
        else:
            self._snapshot([holder for holder, _, _ in differences])


class ChangeTracker(DatasetSnapshot):
    """A snapshot of the workers' copy. `look` returns the patches that they lack, and takes those as sent.

    Unless it is `thorough`, it does not read the huge arrays that are there at first, which few ever change.
    """

    def __init__(self, root: object, *, thorough: bool) -> None:
        self._thorough = thorough
        # By id. Each holds its object, so that no other can come to have that id.
        self._fingerprints: dict[int, tuple[Any, object]] = {}
        self._copies: dict[int, tuple[Any, int, list[Any] | None]] = {}
        self._digests: dict[int, tuple[Any, str]] = {}
        super().__init__(root)
        self._thorough = True

    def can_refresh(self) -> bool:
        return all(known is not None for _, known in self._fingerprints.values())

    def is_quiet(self) -> bool:
        """The quick test before a batch."""
        known = self._fingerprints
        return self.looks_same() and all(fingerprint(each) == known[id(each)][1] for each in self._each_batch)

    def look(self, depth: Depth) -> list[Patch] | None:
        """None if a change cannot be made by a patch."""
        differences = self.differences()
        patches = [patch for patch in itertools.starmap(_patch_of, differences) if patch]
        arrays = self._each_batch if depth < Depth.EPOCH else self._each_epoch
        for array in [each for each, _ in self.graph.arrays] if depth is Depth.REFRESH else arrays:
            if (now := fingerprint(array)) != self._fingerprints[id(array)][1]:
                self._fingerprints[id(array)] = (array, now)
                patches.append(Patch(array, None, _contents(array)))
        refilled = [holder.obj for holder in self.graph.long if self._differs(holder, depth)]
        if depth is Depth.REFRESH:
            sent = {id(obj) for obj in refilled}
            refilled += [obj for obj in self.graph.closed if self._digest_changed(obj) and id(obj) not in sent]
        for obj in refilled:
            self._copies.pop(id(obj), None)
            if not (replacing := self._replacing(obj)):
                return None
            patches += replacing
        self._settle(differences, refilled=bool(refilled))
        return None if any(patch.is_reload() for patch in patches) else patches

    def _walk(self) -> None:
        super()._walk()
        arrays = [array for array, _ in self.graph.arrays]
        self._fingerprints = {
            id(array): self._fingerprints.get(id(array))
            or (array, fingerprint(array) if self._thorough or array.nbytes < _HUGE_ARRAY_BYTES else None)
            for array in arrays
        }
        small = [array for array, live in self.graph.arrays if live and array.nbytes <= _SMALL_ARRAY_BYTES]
        self._each_batch = small[:_MOST_SMALL_ARRAYS]
        self._each_epoch = _smallest(arrays, operator.attrgetter("nbytes"), _EPOCH_BYTES)
        copied = set(_smallest(self.graph.long, _length, _EPOCH_ITEMS))
        self._copies = {
            id(each.obj): self._copies.get(id(each.obj))
            or (each.obj, _length(each), _shallow(each) if each in copied else None)
            for each in self.graph.long
        }
        self._digests = {at: known for at, known in self._digests.items() if at in self.graph.places}

    def _differs(self, long: Holder, depth: Depth) -> bool:
        _, length, copy = self._copies[id(long.obj)]
        if _length(long) != length or depth < Depth.EPOCH:
            return _length(long) != length
        return depth is Depth.REFRESH if copy is None else not _identical(_shallow(long), copy)

    def _digest_changed(self, obj: Any) -> bool:
        """Pickling is slow, so only refresh() does it. The first refresh() has no digest yet, and assumes a change."""
        if isinstance(obj, dict | list | tuple) and _is_flat(obj.values() if isinstance(obj, dict) else obj):
            return False
        try:
            digest = Hasher().of_serialized(serialize(obj))
        except Unpicklable:
            return True
        before, self._digests[id(obj)] = self._digests.get(id(obj)), (obj, digest)
        return before is None or before[1] != digest

    def _replacing(self, obj: Any) -> list[Patch]:
        """Empty if it is inside a tuple, where it cannot be replaced."""
        if isinstance(obj, dict | list | set):
            return [Patch(obj, None, dict(obj.items()) if isinstance(obj, dict) else list(obj))]
        # Without a place it is copied, even though the workers have an older state of it.
        self.graph.places.pop(id(obj), None)
        patches = []
        for holder, seen in self._seen.items():
            if holder.how is HolderKind.ITEMS and any(item is obj for item in seen):
                patches.append(Patch(holder.obj, None, holder.read()))
            elif holder.how is not HolderKind.ITEMS and (
                keys := [key for key, item in holder.read().items() if item is obj]
            ):
                patches.append(Patch(holder.obj, holder.how, dict.fromkeys(keys, obj)))
        return patches


def _identical(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(operator.is_, new, old))


def is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and is_atom(new) and new == old)


def _is_unchanged(old: Any, new: Any) -> bool:
    if type(old) is list:
        return _identical(new, old)
    return list(new) == list(old) and _identical(list(new.values()), list(old.values()))


def _is_reshaped(old: Any, new: Any) -> bool:
    """Whether more than numbers and strings were replaced."""
    if type(old) is list:
        return len(new) != len(old) or not are_atoms(new + old)
    return list(new) != list(old) or not all(new[key] is old[key] or are_atoms((new[key], old[key])) for key in new)


def _patch_of(holder: Holder, old: Any, new: Any) -> Patch | None:
    if holder.how is HolderKind.ITEMS:
        return None if len(new) == len(old) and all(map(is_same, new, old)) else Patch(holder.obj, None, new)
    kept = [key for key in old if key in new]
    if holder.how is HolderKind.MAPPING and list(new)[: len(kept)] != kept:
        return Patch(holder.obj, None, new)
    values = {key: value for key, value in new.items() if not is_same(value, old.get(key, MISSING))}
    deleted = tuple(key for key in old if key not in new)
    return Patch(holder.obj, holder.how, values, deleted) if values or deleted else None


def _is_flat(items: Iterable[Any]) -> bool:
    """Whether no item can change, as with labels, or pairs of a path and a label."""
    return all(are_atoms(item) if type(item) is tuple else is_atom(item) for item in items)


def _length(container: Holder) -> int:
    return len(container.views()[0])


def _shallow(container: Holder) -> list[Any]:
    return functools.reduce(operator.iadd, container.views(), [])


def _smallest(items: list[Any], size: Any, budget: int) -> list[Any]:
    """As many as fit in the budget together."""
    ordered = sorted(items, key=size)
    return [
        obj for obj, total in zip(ordered, itertools.accumulate(map(size, ordered)), strict=True) if total <= budget
    ]


def fingerprint(array: Any) -> object:
    """A fingerprint, which changes when the array does."""
    if isinstance(array, torch.Tensor):
        if not array.is_cpu or not array.nbytes:
            return array.shape, array.device
        size = array.nbytes
        if not array.is_contiguous():
            # An expanded tensor spans less memory than its elements take, and a column spans more.
            last = sum((length - 1) * stride for length, stride in zip(array.shape, array.stride(), strict=True))
            if (last + 1) * array.itemsize > size:
                return fingerprint(array.detach().contiguous())
            size = (last + 1) * array.itemsize
        return array.shape, array.stride(), array.dtype, xxhash.xxh3_64_intdigest(blobs.view_at(array.data_ptr(), size))
    if array.nbytes <= _SMALL_ARRAY_BYTES:
        return array.shape, array.dtype, xxhash.xxh3_64_intdigest(array.tobytes())
    plain = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    plain = plain if plain.flags.forc else np.ascontiguousarray(plain)
    return array.shape, array.dtype, xxhash.xxh3_64_intdigest(blobs.view_at(plain.ctypes.data, plain.nbytes))


def _contents(array: Any) -> Any:
    if not isinstance(array, torch.Tensor):
        return array.view()
    # A view would bring all of its storage along.
    return array.detach().clone() if array.untyped_storage().nbytes() > array.nbytes else array.detach()
