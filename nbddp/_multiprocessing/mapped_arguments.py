"""Large arrays and tensors among the arguments of a new child, sent as mapped files rather than as copies."""

from __future__ import annotations

import bisect
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from .._serialization import blobs
from .._serialization.functions import Reduction
from . import temp_modules

# An array's file stays for as long as the array does, so that all workers of all epochs share it.
_kept: dict[int, blobs.Blob] = {}


@dataclass(frozen=True)
class _Mapping:
    """Loads as a private mapping of the blob. Arrays that lay in one mapping here do so there too."""

    blob: blobs.Blob

    def __reduce__(self) -> Reduction:
        return _load, (self.blob.file, temp_modules.lend(self.blob))


class Mapper:
    """Reduces the arrays and storages of one pickle."""

    def __init__(self) -> None:
        self._files = blobs.mappings()
        self._starts = sorted(self._files)
        self._unchanged: dict[int, _Mapping | None] = {}

    def reduce(self, obj: Any) -> Reduction | None:
        if (numpy := sys.modules.get("numpy")) and isinstance(obj, numpy.ndarray):
            return self._reduce_array(obj)
        # Other tensors are left to torch, which moves them to shared memory; some programs rely on that.
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.UntypedStorage):
            place = self._place(obj.data_ptr()) if obj.device.type == "cpu" and obj.nbytes() else None
            return place and (_storage, (*place, obj.nbytes()))
        return None

    def _reduce_array(self, array: Any) -> Reduction | None:
        import numpy as np

        from .._serialization import arrays

        if reopened := arrays.reduce_memmap(array):
            return reopened
        if type(array) is not np.ndarray or array.dtype.hasobject or not array.size:
            return None
        place = self._place(array.ctypes.data) if self._starts else None
        if place is None:
            if array.nbytes < blobs.LARGE:
                return None
            owner, array = array, array if array.flags.forc else np.ascontiguousarray(array)
            memory = blobs.view_at(array.ctypes.data, array.nbytes)
            blob = blobs.store([memory], blobs.digest_of([memory]))
            if id(owner) not in _kept:
                weakref.finalize(owner, _kept.pop, id(owner), None)
            _kept[id(owner)] = blob
            place = (_Mapping(blob), 0)
        return arrays.from_memory, (*place, array.shape, array.dtype, array.strides)

    def _place(self, address: int) -> tuple[_Mapping, int] | None:
        """The file that this memory is mapped from and the offset in it, unless the mapping was written to."""
        index = bisect.bisect_right(self._starts, address) - 1
        if index < 0 or address >= (start := self._starts[index]) + (file := self._files[start]).size:
            return None
        if start not in self._unchanged:
            memory = blobs.view_at(start, file.size)
            same = start in blobs.mappings() and blobs.digest_of([memory]) == file.digest
            self._unchanged[start] = _Mapping(blobs.store([memory], file.digest)) if same else None
        mapping = self._unchanged[start]
        return (mapping, address - start) if mapping else None


def _load(file: blobs.File, receipt: str) -> memoryview:
    memory = blobs.load(file)
    temp_modules.acknowledge(receipt)
    return memory


def _storage(memory: memoryview, start: int, size: int) -> Any:
    from .._serialization.tensors import storage_from

    return storage_from(memory[start : start + size])
