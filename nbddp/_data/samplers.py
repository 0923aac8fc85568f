"""Draw an epoch's order from the loader's sampler, the same on every rank, and split it into batches."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._fail_soft import ignoring_own_errors
from . import epoch_plans, lengths, random_streams, splitting
from .cell_state import derive
from .epoch_plans import Batch, Shard
from .epochs import Epoch
from .live import graph
from .reading import ReadBatch

FIXED = (data.SequentialSampler, list, tuple, range, np.ndarray, torch.Tensor)
RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
# The attributes by which a sampler shows that it yields one rank's part: torch's, others', and accelerate's.
_PART_NAMES = ("rank", "process_index")
_PARTS_NAMES = ("num_replicas", "world_size", "num_processes")
# RandomSampler(num_samples=10**12) is how people write an endless sampler.
_MOST_DRAWN_AT_ONCE = 2**22
_BLOCK = 4096


class AssignedEpoch(int):
    """An epoch that the loader gave the sampler. Any other was set by the user, even if it is equal."""

    # Users' checkpoints hold this name, so it does not depend on the package's layout.
    __module__, __qualname__ = "nbddp", "DataLoader._AssignedEpoch"


@dataclass(frozen=True)
class Batching:
    """How a loader makes batches of indices. `source` yields whole batches if there is no `batch_size`."""

    source: Any
    batch_size: int | None
    drop_last: bool
    shard: Shard
    # Whether the dataset is given each batch's indices one by one. If not, it gets one key: with `single` an index,
    # and else a list of them.
    batched: bool
    single: bool = False

    @classmethod
    def of(cls, loader: Any, shard: Shard) -> Batching:
        outer, batched = outermost(loader), loader.batch_sampler is not None
        if shard.world_size > 1 and splits_itself(outer):
            shard = Shard()
        if type(outer) is data.BatchSampler:
            return cls(outer.sampler, outer.batch_size, outer.drop_last, shard, batched)
        return cls(outer, None if batched else 1, False, shard, batched, single=not batched)

    def count(self, length: int) -> int:
        """The number of batches, if the source has that length."""
        return epoch_plans.count(length, self.batch_size or 1, self.drop_last, self.shard)

    @property
    def is_pure(self) -> bool:
        """Whether drawing has no effect but on generators, so that it may be done early, or twice."""
        return type(self.source) in (*FIXED, *RANDOM, data.DistributedSampler)

    def generators(self) -> random_streams.Held:
        if not self.is_pure:
            return graph.walk(self.source, skip_datasets=True).generators
        generator = getattr(self.source, "generator", None)
        return [] if generator is None else [("generator", generator)]


def take_users_epoch(loader: Any, *, any_given: bool = False) -> int | None:
    """The epoch that the user has given the sampler since the last call, if any. With `any_given`, whoever gave it."""
    found = None
    for sampler in _with_epochs(loader):
        if any_given or not isinstance(sampler.epoch, AssignedEpoch):
            found = int(sampler.epoch)
            sampler.epoch = AssignedEpoch(found)
    return found


def give_epoch(loader: Any, epoch: int, *, asked: bool = False) -> None:
    """Unless the user `asked`, a sampler that does not show its epoch is left alone, as it may have been given one."""
    showing = _with_epochs(loader)
    for sampler in nested(outermost(loader)):
        shows = any(sampler is each for each in showing)
        if (shows and sampler.epoch != epoch) or (asked and hasattr(sampler, "set_epoch")):
            sampler.set_epoch(epoch)
    for sampler in showing:
        sampler.epoch = AssignedEpoch(sampler.epoch)


class EpochOrder:
    """One epoch's batches."""

    def __init__(self, batching: Batching, epoch: Epoch) -> None:
        self.batching, self.epoch = batching, epoch
        seed, self.own_seed = epoch.seeds(batching.shard.world_size)
        source, held = batching.source, batching.generators()
        # Whether the sampler's own generators follow the seed too.
        reseed = epoch.is_seeded or batching.shard.world_size > 1
        self._stream = random_streams.RandomStream(seed, held if reseed else ())
        self._shuffles = bool(held) or type(source) in RANDOM or getattr(source, "shuffle", False) is True
        # Equal on ranks that have drawn the same order.
        self.shuffle = seed if self._shuffles and batching.shard.world_size > 1 else own_shuffle(source)
        length = lengths.if_harmless(source)
        self.total = None if length is None else batching.count(length)
        self._order: Iterable[Any]
        self._keys: Any = None
        self._following: list[ReadBatch] | None = None
        # Whether `jobs` can be called again.
        self.repeatable = batching.is_pure and (
            type(source) is not data.RandomSampler or len(source) <= max(len(source.data_source), _MOST_DRAWN_AT_ONCE)
        )
        if type(source) is data.SequentialSampler:
            self._order = range(len(source))
        elif type(source) is data.SubsetRandomSampler:
            # Its indices are often a tensor, which is too slow to take apart before the first batch.
            self._order = self._stream.run(lambda: list(type(source)(range(len(source)), source.generator)))
            self._keys = list(source.indices) if isinstance(source.indices, list) else source.indices
        elif self.repeatable:
            self._order = self._stream.run(lambda: list(source))
        else:
            self._order = self._lazily(self._stream.run(lambda: iter(source)))

    def jobs(self) -> Iterator[ReadBatch]:
        """From the start."""
        batching = self.batching
        order = self._order if self._keys is None else map(self._keys.__getitem__, self._order)
        if batching.batch_size is None:
            dealt = epoch_plans.deal_batches(order, batching.shard)
        else:
            dealt = epoch_plans.deal(order, batching.batch_size, batching.drop_last, batching.shard)
        for step, (indices, repeats) in enumerate(self._shifted(dealt) if self.epoch.shift else dealt):
            key = indices[0] if batching.single else indices
            yield ReadBatch(key, derive(self.own_seed, step), batching.batched, step, repeats)

    def next_epochs_jobs(self, count: int) -> list[ReadBatch]:
        """The jobs that the next epoch is expected to start with, if they can be drawn without side effects."""

        def draw() -> list[ReadBatch]:
            epoch, source = replace(self.epoch, number=self.epoch.number + 1, shift=0), self.batching.source
            if type(source) is data.DistributedSampler:
                source = copy.copy(source)
                source.set_epoch(epoch.number)
            return list(itertools.islice(EpochOrder(replace(self.batching, source=source), epoch).jobs(), count))

        if self._following is None and self.batching.is_pure:
            self._following = []
            held = [*self.batching.generators(), *([("", self.epoch.generator)] if self.epoch.generator else [])]
            with ignoring_own_errors():  # If the sampler still fails when that epoch begins, it raises then.
                self._following = random_streams.isolated(held, draw)
        return self._following or []

    def _shifted(self, dealt: Iterator[Batch]) -> Iterator[Batch]:
        head = list(itertools.islice(dealt, self.epoch.shift % self.total if self.total else self.epoch.shift))
        moves = self._shuffles or self._stream.was_used()
        yield from itertools.chain(dealt, head) if moves else itertools.chain(head, dealt)

    def _lazily(self, items: Iterator[Any]) -> Iterator[Any]:
        # A step at a time, since a user's sampler may look at how training goes.
        batching = self.batching
        block = _BLOCK if batching.is_pure else (batching.batch_size or 1) * batching.shard.world_size
        if batching.batch_size is None:
            # Some batch samplers yield one list again and again, refilled.
            items = map(list, items)
        return _blocks(self._stream, items, block)


def _blocks(stream: random_streams.RandomStream, items: Iterator[Any], size: int) -> Iterator[Any]:
    while block := stream.run(lambda: list(itertools.islice(items, size))):
        yield from block


def outermost(loader: Any) -> Any:
    """The sampler that the loader iterates over."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def nested(sampler: object) -> list[Any]:
    """The sampler, and those that it wraps."""
    found = [sampler]
    for each in found:
        for name, inner in getattr(each, "__dict__", {}).items():
            wrapped = issubclass(type(inner), data.Sampler) or (
                name.endswith("sampler") and isinstance(inner, Iterable)
            )
            if wrapped and not any(inner is other for other in found):
                found.append(inner)
    return found


def split_marks(sampler: object) -> tuple[Any, Any] | None:
    """What it holds as its part and as the number of parts, if it has both."""
    own = {name.lstrip("_"): value for name, value in getattr(sampler, "__dict__", {}).items()}
    part, parts = ([own[name] for name in names if name in own] for names in (_PART_NAMES, _PARTS_NAMES))
    return (part[0], parts[0]) if part and parts else None


def splits_itself(sampler: object) -> bool:
    """Whether it yields one rank's part, or wraps a sampler that does."""
    return any(map(_splits_itself, nested(sampler)))


def own_shuffle(sampler: object) -> object:
    """What decides the order of a DistributedSampler that shuffles. None for any other."""
    return (sampler.seed, sampler.epoch) if type(sampler) is data.DistributedSampler and sampler.shuffle else None


def _splits_itself(sampler: object) -> bool:
    if isinstance(sampler, data.DistributedSampler) or split_marks(sampler):
        return True
    return type(sampler) not in (*FIXED, *RANDOM, data.BatchSampler) and splitting.sampler_splits(sampler)


def _with_epochs(loader: Any) -> list[Any]:
    layers = nested(outermost(loader))
    settable = [each for each in layers if hasattr(each, "set_epoch")]
    return [each for each in settable if isinstance(getattr(each, "__dict__", {}).get("epoch"), int)]
