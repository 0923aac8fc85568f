"""Record which indices an epoch reads, in memory that depends on the dataset's size and not on the epoch's length."""

from __future__ import annotations

import functools
import operator
import zlib
from typing import Any

import numpy as np
import torch

from ..doctor.evidence import IndexSets

# Of a larger dataset, every so many indices are followed.
MOST_FOLLOWED = 2**21
_HEAD = 64
_MOST_PENDING = 2**14


class IndexRecorder:
    """`subsets` has the indices of each Subset on the way to the root, and `confined` a SubsetRandomSampler's."""

    def __init__(self, size: int, subsets: list[Any], confined: Any) -> None:
        # The size becomes 0 if the indices turn out not to be numbers.
        self._size, self._subsets, self._confined = size, subsets, confined
        # Odd, since an even one would fall on the same ranks' indices each time.
        self._stride = -(-size // MOST_FOLLOWED) | 1
        self._pending: list[Any] = []
        self._once, self._twice = np.zeros((2, -(-size // self._stride)), bool)
        self.head: tuple[int, ...] = ()

    def add(self, indices: Any) -> None:
        items = indices if type(indices) is list else _as_items(indices)
        # Reading an index on the GPU would make the loop wait for it.
        if items and type(items[0]) is not int and _is_on_gpu(items[0]):
            self._size = 0
        if self._size:
            self._pending.extend(items)
            if len(self._pending) >= _MOST_PENDING:
                self._record_pending()

    def sets(self) -> IndexSets | None:
        self._record_pending()
        if not (self._size and self.head):
            return None
        return IndexSets(self._stride, self._subset, pack(self._once), pack(self._twice))

    def _record_pending(self) -> None:
        pending, self._pending = self._pending, []
        if not (pending and self._size):
            return
        try:
            indices = self._in_root(_as_array(pending))
        except (TypeError, IndexError, OverflowError):  # Its keys are strings, pairs or whatever else.
            self._size = 0
            return
        self.head += tuple(indices[: _HEAD - len(self.head)].tolist())
        followed, counts = np.unique(self._followed(indices), return_counts=True)
        self._twice[followed[self._once[followed] | (counts > 1)]] = True
        self._once[followed] = True

    def _in_root(self, indices: Any) -> Any:
        self._subsets = [_as_array(each) for each in self._subsets]
        for subset in self._subsets:
            indices = subset[indices]
        if indices.size and not (-self._size <= indices.min() and indices.max() < self._size):
            raise IndexError
        return indices % self._size

    def _followed(self, indices: Any) -> Any:
        return indices if self._stride == 1 else indices[indices % self._stride == 0] // self._stride

    @functools.cached_property
    def _subset(self) -> bytes | None:
        if self._confined is None and not self._subsets:
            return None
        held = np.arange(len(self._subsets[0])) if self._confined is None else _as_array(self._confined)
        bits = np.zeros_like(self._once)
        bits[self._followed(self._in_root(held))] = True
        return pack(bits)


def pack(bits: Any) -> bytes:
    return zlib.compress(np.packbits(bits, bitorder="little").tobytes(), 1)


def _as_items(indices: Any) -> Any:
    if isinstance(indices, np.ndarray | torch.Tensor) and not _is_on_gpu(indices):
        return indices.reshape(-1).tolist()
    return indices if isinstance(indices, list | range) else [indices]


def _as_array(indices: Any) -> Any:
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu().numpy()
    if isinstance(indices, np.ndarray):
        return indices.astype(np.int64, casting="same_kind", copy=False)
    return np.fromiter(map(operator.index, indices), np.int64)


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu
