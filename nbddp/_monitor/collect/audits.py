"""Follow which samples one pass reads, in memory that depends on the dataset's size and not on the pass's length."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import numpy as np
import torch

from ..._data import lengths
from ..doctor.coverage import pack
from ..doctor.evidence import Audit, Data, Draw, Marks, Totals
from . import digests, loader_profiles
from .loader_sources import Source

# Of a larger dataset, every so many indices are followed.
MOST_FOLLOWED = 2**21
_HEAD = 64
_FOLD_AT = 2**14
_LEAST_CONTENTS = 4


class Auditor:
    """`compare` says that there are other ranks."""

    def __init__(self, totals: Totals, serial: int, loader: Any, source: Source, compare: bool) -> None:
        root, self._chain = loader_profiles.unwrap(loader.dataset)
        order, self._confined = loader_profiles.describe_order(loader, totals.key.size, source.share, source.own)
        self._data: Data | None = None
        self._audit = Audit(totals.key, serial, 0, False, Data(), order, source.total, 0, 0)
        iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._size = totals.key.size if root is loader.dataset else lengths.of_map(root)
        self._parts = (loader.dataset, loader.worker_init_fn, root, self._size, compare)
        self._has_indices = self._size > 0
        # Odd, since an even one would fall on the same ranks' indices each time.
        self._stride = -(-self._size // MOST_FOLLOWED) | 1
        self._pending: list[Any] = []
        self._head: tuple[int, ...] = ()
        self._once: Any = None
        self._twice: Any = None
        self._contents: list[tuple[int, tuple[int, ...]]] = []
        self._most_contents = max(_LEAST_CONTENTS, 2 * loader.num_workers) if compare or iterable else 0
        self._checksum = 0 if compare and iterable and not totals.laps else None
        self.draws: tuple[Draw, ...] = ()
        # By then it has seen all that the start of a pass can show.
        self.settles_at = max(_LEAST_CONTENTS, 2 * loader.num_workers)

    def look_at_dataset(self) -> Data:
        """Best done before any sample is read, since reading may fill a cache, and differently on each rank."""
        self._data = self._data or loader_profiles.describe_data(*self._parts)
        return self._data

    def took(self, indices: Any, worker: int | None, batch: Any) -> None:
        if self._has_indices:
            self._note(indices)
        if len(self._contents) < self._most_contents:
            self._contents.append((worker or 0, digests.of_batch(batch)))
        if self._checksum is not None:
            more = digests.checksum(batch)
            self._checksum = None if more is None else (self._checksum + more) % 2**64

    def audit(self, **facts: Any) -> Audit:
        self._fold()
        marks = None
        if self._has_indices and self._once is not None:
            marks = Marks(self._stride, self._pool, pack(self._once), pack(self._twice))
        contents = tuple(self._contents) if all(parts for _, parts in self._contents) else ()
        known: dict[str, Any] = {"head": self._head, "contents": contents, "marks": marks, "draws": self.draws}
        return dataclasses.replace(self._audit, data=self.look_at_dataset(), checksum=self._checksum, **known, **facts)

    def _note(self, indices: Any) -> None:
        items = indices if type(indices) is list else _as_items(indices)
        if items and type(items[0]) is not int and _is_on_gpu(items[0]):
            self._has_indices = False
            return
        self._pending.extend(items)
        if len(self._pending) >= _FOLD_AT:
            self._fold()

    def _fold(self) -> None:
        pending, self._pending = self._pending, []
        if not (pending and self._has_indices):
            return
        try:
            indices = self._in_root(_as_array(pending))
        except (TypeError, IndexError, OverflowError):  # Its keys are strings, pairs or whatever else.
            self._has_indices = False
            return
        if self._once is None:
            self._once, self._twice = (np.zeros(-(-self._size // self._stride), bool) for _ in range(2))
        self._head += tuple(indices[: _HEAD - len(self._head)].tolist())
        followed, counts = np.unique(self._followed(indices), return_counts=True)
        self._twice[followed[self._once[followed] | (counts > 1)]] = True
        self._once[followed] = True

    def _in_root(self, indices: Any) -> Any:
        for step in self._steps:
            indices = step[indices]
        size = self._size
        if indices.size and not (-size <= indices.min() and indices.max() < size):
            raise IndexError
        return indices % size

    def _followed(self, indices: Any) -> Any:
        return indices if self._stride == 1 else indices[indices % self._stride == 0] // self._stride

    @functools.cached_property
    def _steps(self) -> list[Any]:
        return [_as_array(indices) for indices in self._chain]

    @functools.cached_property
    def _pool(self) -> bytes | None:
        if self._confined is None and not self._chain:
            return None
        held = np.arange(len(self._chain[0])) if self._confined is None else _as_array(self._confined)
        bits = np.zeros_like(self._once)
        bits[self._followed(self._in_root(held))] = True
        return pack(bits)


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
