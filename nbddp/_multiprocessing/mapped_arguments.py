"""Large arrays and tensors among the arguments of a new child, sent as mapped files rather than as copies."""

from __future__ import annotations

import bisect
import weakref
from typing import Any

from .._serialization import blobs
from .._serialization.functions import CallOnLoad, Reduction
from . import temp_modules

# An array's file stays for as long as the array does, so that all workers of all epochs share it.
_kept: dict[int, blobs.Blob] = {}


class Mapper:
    """Reduces the arrays and storages of one pickle. Those that share a mapping here do so in the child too."""

    def __init__(self) -> None:
        self._files = blobs.mappings()
        self._starts = sorted(self._files)
        self._unchanged: dict[int, CallOnLoad | None] = {}

    def reduce_storage(self, storage: Any) -> Reduction | None:
        """One that is not mapped is left to torch, which moves it to shared memory. Some programs rely on that."""
        place = self._place(storage.data_ptr()) if storage.device.type == "cpu" and storage.nbytes() else None
        return place and (_storage, (*place, storage.nbytes()))

    def reduce_array(self, array: Any) -> Reduction | None:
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
            owner, array = array, arrays.contiguous(array)
            memory = blobs.view_at(array.ctypes.data, array.nbytes)
            if id(owner) not in _kept:
                weakref.finalize(owner, _kept.pop, id(owner), None)
            blob = _kept[id(owner)] = blobs.store([memory], blobs.digest_of([memory]))
            place = _mapping_of(blob), 0
        return np.ndarray, (array.shape, array.dtype, *place, array.strides)

    def _place(self, address: int) -> tuple[CallOnLoad, int] | None:
        """The file that this memory is mapped from and the offset in it, unless the mapping was written to."""
        index = bisect.bisect_right(self._starts, address) - 1
        if index < 0 or address >= (start := self._starts[index]) + (file := self._files[start]).size:
            return None
        if start not in self._unchanged:
            memory = blobs.view_at(start, file.size)
            same = start in blobs.mappings() and blobs.digest_of([memory]) == file.digest
            self._unchanged[start] = _mapping_of(blobs.store([memory], file.digest)) if same else None
        mapping = self._unchanged[start]
        return (mapping, address - start) if mapping else None


def _mapping_of(blob: blobs.Blob) -> CallOnLoad:
    return CallOnLoad(_load, (blob.file, temp_modules.lend(blob)))


def _load(file: blobs.File, receipt: str) -> memoryview:
    memory = blobs.load(file)
    temp_modules.acknowledge(receipt)
    return memory


def _storage(memory: memoryview, start: int, size: int) -> Any:
    from .._serialization.tensors import storage_from

    return storage_from(memory[start : start + size])
