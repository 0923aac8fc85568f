"""`DataLoader.fetch`: check its indices, and read those samples ahead of the workers' other jobs."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from . import epoch_plans, reading
from .cell_state import derive
from .executors import Executor
from .vectorized import fast_path
from .workers.pool import Task, cancel

_TASKS_PER_WORKER = 2


def checked(indices: Any, dataset: object) -> list[Any]:
    """The indices as a flat list, in row order, with negative ones counted from the end."""
    if isinstance(indices, str | bytes) or not (isinstance(indices, Iterable) or hasattr(indices, "tolist")):
        raise TypeError(f"fetch() takes a list, array or tensor of indices, not {indices!r}. For one, write [index].")
    flat = _flat(indices if hasattr(indices, "tolist") else list(indices))
    if not flat:
        raise ValueError("fetch() needs at least one index, since an empty batch has no shape.")
    if isinstance(dataset, Mapping):
        return flat
    size = len(dataset) if isinstance(dataset, Sized) else None
    for at, index in enumerate(flat):
        if isinstance(index, bool):
            raise TypeError("fetch() takes indices, not a mask. Use mask.nonzero().")
        if isinstance(index, float):
            raise TypeError(f"fetch() takes whole numbers, but got {index!r}. Are these scores rather than indices?")
        if isinstance(index, numbers.Integral) and size is not None:
            if not -size <= int(index) < size:
                raise IndexError(f"fetch() got index {index}, but the dataset has {size:,} samples.")
            flat[at] = int(index) % size
    return flat


def batch_of(indices: list[Any], seed: int, executor: Executor, loader: DataLoader[Any]) -> Any:
    pieces = [(piece, derive(seed, number)) for number, piece in enumerate(epoch_plans.pieces(indices))]
    # Only worker_init_fn can make the workers' copies differ from this one.
    if loader.batch_sampler is not None and loader.worker_init_fn is None and not loader.timeout:
        batch = fast_path.whole_batch(loader.dataset, loader.collate_fn, pieces)
        if batch is not None:
            return batch
    parts = _read(pieces, executor, loader.timeout)
    if all(type(part) is list and len(part) == len(piece) for part, (piece, _) in zip(parts, pieces, strict=True)):
        samples = [sample for part in parts for sample in part]
    else:
        # This `__getitems__` returns a whole batch, and only it knows how to put one together.
        (samples,) = _read([(indices, seed)], executor, loader.timeout)
    if loader.batch_sampler is not None:
        return executor.run_here(reading.Collate(samples, indices, seed))
    # Without a batch size, collate_fn converts single samples.
    pairs = enumerate(zip(samples, indices, strict=True))
    return default_collate(
        [executor.run_here(reading.Collate(one, [key], derive(seed, at))) for at, (one, key) in pairs]
    )


def _read(pieces: list[tuple[list[Any], int]], executor: Executor, timeout: float) -> list[Any]:
    groups = epoch_plans.split(pieces, min(len(pieces), executor.workers * _TASKS_PER_WORKER or 1))
    tasks, parts = [Task(reading.ReadSamples(tuple(group)), urgent=True) for group in groups], []
    try:
        while tasks:
            parts += executor.result(executor.wait(tasks, timeout))
            del tasks[0]
    finally:
        cancel(tasks)
    return parts


def _flat(indices: Any) -> list[Any]:
    if isinstance(indices, torch.Tensor | np.ndarray):
        return list(indices.reshape(-1).tolist())
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    return [index for item in indices for index in _flat(item)] if isinstance(indices, list | range) else [indices]
