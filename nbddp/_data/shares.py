"""Find which samples a rank has read from a loader, and from all ranks' shares the dataset's order."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils import data

from .._compat import torch_loader
from . import epoch_records, lengths, samplers
from .epoch_plans import Batch
from .epoch_records import MapRecord, UnknownOrder
from .loader import DataLoader

Indices = NDArray[np.int64]


class Splitter(enum.Enum):
    NONE = enum.auto()
    LOADER = enum.auto()  # nbddp's, which marks its padding.
    SAMPLER = enum.auto()


class Level(NamedTuple):
    """The loader's dataset, or one that it is a Subset of: its length and a digest, and the samples' indices in it."""

    looks: tuple[int, int]
    indices: Indices


@dataclass(frozen=True)
class Share:
    """The samples that one rank got in one epoch, in that order."""

    # Outermost first.
    levels: list[Level]
    is_padding: NDArray[np.bool_]
    # Of the batches. None if the loader yields single samples.
    sizes: list[int] | None
    splitter: Splitter
    # Equal on ranks that have shuffled alike.
    shuffle: object

    @property
    def indices(self) -> Indices:
        return self.levels[0].indices


class DatasetOrder(NamedTuple):
    """Rows of all ranks' samples, counted through in rank order."""

    kept: Indices
    # Rows that are left out on the assumption that they are the same samples as those others.
    copies: Indices
    originals: Indices


def of_loader(loader: Any) -> list[Share]:
    """One for each epoch that values may have come from, the latest last."""
    if not isinstance(loader, data.DataLoader):
        raise UnknownOrder(f"it is a {type(loader).__name__}, and not the DataLoader itself.")
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe):
        return [_recorded(loader, record) for record in loader._process_state().epochs.records]
    return [_drawn_again(loader)]


def dataset_order(shares: Mapping[int, Share]) -> DatasetOrder:
    """`shares` is by rank, in order."""
    splitters = {share.splitter for share in shares.values()}
    depth = _common_depth(shares)
    indices = np.concatenate([share.levels[depth].indices for share in shares.values()])
    ranks = np.repeat(list(shares), [len(share.indices) for share in shares.values()])
    rows = np.flatnonzero(~np.concatenate([share.is_padding for share in shares.values()]))
    rows = rows[np.argsort(indices[rows], kind="stable")]
    _, first, inverse = np.unique(indices[rows], return_index=True, return_inverse=True)
    originals = rows[first][inverse]
    is_copy = ranks[rows] != ranks[originals]
    is_split = splitters != {Splitter.NONE}
    if depth and (is_split or is_copy.any()):
        raise ValueError(
            "the ranks' datasets are different Subsets, and not parts of one that each reads in full. "
            "Make the Subset in an ordinary cell, or give random_split a seeded generator."
        )
    if is_split and is_copy.any() and len({share.shuffle for share in shares.values()}) > 1:
        raise ValueError(
            "the ranks have shuffled differently, so they read some samples twice and missed others. "
            "Give all of them the same seed and the same epoch."
        )
    if Splitter.LOADER in splitters:
        # An index that still comes twice was drawn twice.
        return DatasetOrder(rows, rows[:0], rows[:0])
    is_assumed = is_copy & (not is_split)
    return DatasetOrder(rows[~is_copy], rows[is_assumed], originals[is_assumed])


def covers(shares: Mapping[int, Share], other: Share) -> bool:
    """Whether a rank with that share has nothing to add, as with a loader that only some ranks loop over."""
    alike = [share.indices for share in shares.values() if share.levels[0].looks == other.levels[0].looks]
    return other.splitter is Splitter.NONE and bool(alike) and bool(np.isin(other.indices, np.concatenate(alike)).all())


def _common_depth(shares: Mapping[int, Share]) -> int:
    """Of the outermost dataset that all ranks have. People give each rank a Subset of it."""
    for depth, levels in enumerate(zip(*(share.levels for share in shares.values()), strict=False)):
        if len({level.looks for level in levels}) == 1:
            return depth
    sizes = ", ".join(f"{share.levels[0].looks[0]:,} on rank {rank}" for rank, share in list(shares.items())[:4])
    raise ValueError(
        f"the ranks have different datasets (their lengths are {sizes}), so these have no common order. "
        "Without a loader, the values are joined in rank order."
    )


def _recorded(loader: Any, record: epoch_records.EpochRecord) -> Share:
    splitter = Splitter.LOADER if record.shard.world_size > 1 else _samplers_split(loader)
    shuffle = record.shuffle if isinstance(record, MapRecord) else None
    return _share(loader, record.batches(), record.is_batched, splitter, shuffle)


def _drawn_again(loader: Any) -> Share:
    """A stock loader keeps no record, so its order is known only if its sampler gives the same again."""
    use_ours = "Use nbddp.DataLoader, which keeps a record."
    if type(loader).__iter__ not in (data.DataLoader.__iter__, DataLoader.__iter__):
        advice = "Use `accelerator.gather_for_metrics`." if "accelerate" in type(loader).__module__ else use_ours
        raise UnknownOrder(f"a {type(loader).__name__} has an order of its own. {advice}")
    if isinstance(loader.dataset, data.IterableDataset | data.MapDataPipe):
        raise UnknownOrder("it is a stock loader over a stream. Use nbddp.DataLoader with shard=True.")
    if loader.num_workers > 1 and not loader.in_order:
        raise UnknownOrder(f"it is a stock loader with in_order=False. {use_ours}")
    outer = samplers.outermost(loader)
    source: Any = outer.sampler if type(outer) is data.BatchSampler else outer
    if getattr(type(source), "__iter__", None) is data.DistributedSampler.__iter__:
        # The epoch may have been set for the next loop since.
        source, epoch = copy.copy(source), torch_loader.iterated_epoch(source)
        source.epoch = epoch
    elif type(source) not in samplers.FIXED:
        raise UnknownOrder(f"it is a stock loader, whose {type(source).__name__} may not repeat its order. {use_ours}")
    keys = data.BatchSampler(source, outer.batch_size, outer.drop_last) if type(outer) is data.BatchSampler else source
    is_batched = loader.batch_sampler is not None
    batches = [epoch_records.batch_of(key, 0, is_batched) for key in keys]
    return _share(loader, batches, is_batched, _samplers_split(loader), samplers.own_shuffle(source))


def _samplers_split(loader: Any) -> Splitter:
    return Splitter.SAMPLER if samplers.splits_itself(samplers.outermost(loader)) else Splitter.NONE


def _share(loader: Any, batches: list[Batch], is_batched: bool, splitter: Splitter, shuffle: object) -> Share:
    indices = np.array(epoch_records.as_integers(batch.items for batch in batches), np.int64)
    sizes = [len(batch.items) for batch in batches]
    is_padding = np.zeros(len(indices), bool)
    for end, batch in zip(np.cumsum(sizes, dtype=int), batches, strict=True):
        is_padding[end - batch.repeats : end] = True
    has_batches = is_batched or set(sizes) - {1}
    return Share(_levels(loader.dataset, indices), is_padding, sizes if has_batches else None, splitter, shuffle)


def _levels(dataset: Any, indices: Indices) -> list[Level]:
    size = 0 if isinstance(dataset, data.IterableDataset) else lengths.of_map(dataset)
    indices = np.where(indices < 0, indices + size, indices)
    if not isinstance(dataset, data.Subset):
        return [Level((size, 0), indices)]
    chosen = np.asarray(dataset.indices.cpu() if isinstance(dataset.indices, torch.Tensor) else dataset.indices)
    if chosen.dtype.kind not in "iu" or len(chosen) != size:
        return [Level((size, 0), indices)]
    inner = _levels(dataset.dataset, chosen.astype(np.int64)[indices])
    digest = xxhash.xxh3_64_intdigest(chosen.astype(np.int64).tobytes() + repr(inner[0].looks).encode())
    return [Level((size, digest), indices), *inner]
