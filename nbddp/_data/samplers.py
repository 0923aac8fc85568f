"""Draw an epoch's order from the loader's sampler, the same on every rank, and split it into batches."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .. import _log, distributed
from .._fail_soft import ignoring_own_errors
from . import epoch_plans, lengths, random_streams, splitting
from .cell_state import derive
from .epoch_plans import Batch, Shard, Stretch
from .epochs import Epoch
from .live import graph
from .loader_state import LoaderState, with_more
from .reading import ReadBatch
from .vectorized import shuffling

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
    # The number of ranks, if a sampler of an unknown kind splits the order among them.
    parts: int | None = None

    @classmethod
    def of(cls, loader: Any, shard: Shard, is_resumed: bool = False) -> Batching:
        outer, batched = outermost(loader), loader.batch_sampler is not None
        source, parts = outer.sampler if type(outer) is data.BatchSampler else outer, None
        if (shard.world_size > 1 or is_resumed) and splits_itself(outer):
            shard, parts = Shard(), None if type(source) is data.DistributedSampler else distributed.world_size()
        if type(outer) is data.BatchSampler:
            return cls(source, outer.batch_size, outer.drop_last, shard, batched, parts=parts)
        return cls(source, None if batched else 1, False, shard, batched, not batched, parts)

    def unsplit(self) -> Batching:
        """With the order that its DistributedSampler takes a part of, which the loader then deals."""
        own = self.source
        whole: Any = data.DistributedSampler(own.dataset, 1, 0, own.shuffle, own.seed)
        whole.set_epoch(own.epoch)
        return replace(self, source=whole, shard=Shard(own.rank, own.num_replicas))

    def count(self, length: int) -> int:
        """The number of batches, if the source has that length."""
        return epoch_plans.count(length, self.batch_size or 1, self.drop_last, self.shard)

    @property
    def layout(self) -> Stretch:
        """How the ranks get their batches, whether from the loader or from a sampler that splits."""
        world, pad = self.shard.world_size, self.shard.pad
        if type(self.source) is data.DistributedSampler and world == 1:
            world, pad = self.source.num_replicas, True
        return Stretch(self.parts or world, self.batch_size, self.drop_last, pad)

    @property
    def is_pure(self) -> bool:
        """Whether drawing has no effect but on generators, so that it may be done early, or twice."""
        return type(self.source) in (*FIXED, *RANDOM, data.DistributedSampler)

    def generators(self) -> random_streams.Held:
        if not self.is_pure:
            return graph.walk(self.source, skip_datasets=True).generators
        generator = getattr(self.source, "generator", None)
        return [] if generator is None else [("generator", generator)]


def free_generators(batching: Batching | None, epoch: Epoch, world_size: int) -> random_streams.Held:
    """Those whose states decide the order, if it is drawn for so many ranks. Otherwise the seed does."""
    if epoch.is_seeded or world_size > 1:
        return []
    return [*(batching.generators() if batching else ()), *([("", epoch.generator)] if epoch.generator else [])]


def rewind_generators(batching: Batching | None, epoch: Epoch, world_size: int) -> list[Any]:
    """Give those the states that were loaded for this epoch, if any were. Returns the states that it begins with."""
    free = free_generators(batching, epoch, world_size)
    if free and epoch.resumes and epoch.resumes.generators:
        if len(free) != len(epoch.resumes.generators):
            raise ValueError("The loaded state is of a loader with other generators. Make this one as that was made.")
        random_streams.set_states(free, epoch.resumes.generators)
    return [random_streams.state_of(each) for _, each in free]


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
    """One epoch's batches, or those that are left of it."""

    def __init__(self, batching: Batching, epoch: Epoch) -> None:
        self._whole_epochs, self.epoch = batching, epoch
        state = epoch.resumes or LoaderState(epoch.number, epoch.seed, epoch.is_seeded)
        self._read = state.continued(batching.layout)
        if len(self._read) > 1:
            batching = _dealt_anew(batching, state)
            self._read = state.continued(batching.layout)
        self.batching, self.resumed_at = batching, state.batches
        self._ahead = _own_ahead(state, self._read)
        # The order is drawn as it was when the epoch began.
        splits = batching.parts or type(batching.source) is data.DistributedSampler
        world_size = 1 if splits else self._read[0].world_size
        self._generators = rewind_generators(batching, epoch, world_size)
        seed, self.own_seed = epoch.seeds(world_size)
        source, held = batching.source, batching.generators()
        # Whether the sampler's own generators follow the seed too.
        reseed = epoch.is_seeded or world_size > 1
        self._stream = random_streams.RandomStream(seed, held if reseed else ())
        self._shuffles = bool(held) or type(source) in RANDOM or getattr(source, "shuffle", False) is True
        # Equal on ranks that have drawn the same order.
        self.shuffle = seed if self._shuffles and batching.shard.world_size > 1 else own_shuffle(source)
        length = lengths.if_harmless(source)
        self.total = None if length is None or len(self._read) > 1 else batching.count(length)
        self._whole_total = self.total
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
        elif self.repeatable and shuffling.is_plain(source):
            self._order = self._stream.run(lambda: shuffling.Permutation(len(source)))
        elif self.repeatable:
            self._order = self._stream.run(lambda: list(source))
        else:
            self._order = self._lazily(self._stream.run(lambda: iter(source)))
        for at, stretch in enumerate(self._read[:-1]):
            items = iter(self._order)
            head = list(itertools.islice(items, 1))  # Only a draw shows whether the order is random.
            shift = epoch.shift if self._moves and not at else 0
            self._order = epoch_plans.remaining(itertools.chain(head, items), stretch, shift)
        if len(self._read) > 1 and self.repeatable:
            self._order = list(self._order)
            self.total = batching.count(len(self._order))
        if self.total is not None:
            self.total = max(0, self.total - self._read[-1].batches)

    def jobs(self) -> Iterator[ReadBatch]:
        """From where the iterator starts."""
        batching, shift = self.batching, self.epoch.shift if len(self._read) == 1 else 0
        start = self._read[-1].batches - len(self._ahead)
        skip = 0 if shift else max(0, start - 1)
        if batching.batch_size is None:
            dealt = epoch_plans.deal_batches(self._order, batching.shard, skip)
        else:
            dealt = epoch_plans.deal(self._order, batching.batch_size, batching.drop_last, batching.shard, skip)
        left = enumerate(itertools.islice(self._shifted(dealt) if shift else dealt, start - skip, None), start)
        before = self.resumed_at - self._read[-1].batches
        for step, (number, (indices, repeats)) in enumerate(each for each in left if each[0] not in self._ahead):
            indices = indices if self._keys is None else [self._keys[at] for at in indices]
            key = indices[0] if batching.single else indices
            yield ReadBatch(key, derive(self.own_seed, before + number), batching.batched, step, repeats)

    def describer(self) -> Callable[[tuple[int, frozenset[int]]], LoaderState | None]:
        """For an EpochProgress, which must not keep the sampler's iterator alive."""
        epoch, ahead = self.epoch, tuple(sorted(self._ahead))
        start = LoaderState(epoch.number, epoch.seed, epoch.is_seeded, generators=self._generators, shift=epoch.shift)
        return functools.partial(_state_after, replace(start, read=self._read, ahead=ahead), self.total)

    def next_epochs_jobs(self, count: int) -> list[ReadBatch]:
        """The jobs that the next epoch is expected to start with, if they can be drawn without side effects."""

        def draw() -> list[ReadBatch]:
            epoch = replace(self.epoch, number=self.epoch.number + 1, shift=0, resumes=None)
            source = self._whole_epochs.source
            if type(source) is data.DistributedSampler:
                source = copy.copy(source)
                source.set_epoch(epoch.number)
            return list(itertools.islice(EpochOrder(replace(self._whole_epochs, source=source), epoch).jobs(), count))

        if self._following is None and self.batching.is_pure:
            self._following = []
            held = [*self.batching.generators(), *([("", self.epoch.generator)] if self.epoch.generator else [])]
            with ignoring_own_errors():  # If the sampler still fails when that epoch begins, it raises then.
                self._following = random_streams.isolated(held, draw)
        return self._following or []

    def _shifted(self, dealt: Iterator[Batch]) -> Iterator[Batch]:
        shift, total = self.epoch.shift, self._whole_total
        head = list(itertools.islice(dealt, shift % total if total else shift))
        yield from itertools.chain(dealt, head) if self._moves else itertools.chain(head, dealt)

    @property
    def _moves(self) -> bool:
        return self._shuffles or self._stream.was_used()

    def _lazily(self, items: Iterator[Any]) -> Iterator[Any]:
        # A step at a time, since a user's sampler may look at how training goes.
        batching = self.batching
        block = _BLOCK if batching.is_pure else (batching.batch_size or 1) * batching.shard.world_size
        if batching.batch_size is None:
            # Some batch samplers yield one list again and again, refilled.
            items = map(list, items)
        ranks = [1 if batching.parts else each.world_size for each in self._read]
        read = sum(each.batches * (each.batch_size or 1) * count for each, count in zip(self._read, ranks, strict=True))
        sizes = itertools.chain(itertools.repeat(_BLOCK, read // _BLOCK), itertools.repeat(block))
        return _blocks(self._stream, items, sizes)


def _blocks(stream: random_streams.RandomStream, items: Iterator[Any], sizes: Iterator[int]) -> Iterator[Any]:
    while block := stream.run(lambda: list(itertools.islice(items, next(sizes)))):
        yield from block


def _dealt_anew(batching: Batching, state: LoaderState) -> Batching:
    """For the rest of an epoch that was begun with other ranks or other batches."""
    if any((each.batch_size is None) != (batching.batch_size is None) for each in state.read):
        raise state.cannot_resume("only one of the loader that began it and this one has a batch_sampler of your own.")
    if batching.parts:
        raise state.cannot_resume(
            f"its {type(batching.source).__name__} splits the samples itself, so it needs the same batches and the "
            f"same number of ranks, which was {state.read[-1].world_size}."
        )
    return batching.unsplit() if type(batching.source) is data.DistributedSampler else batching


def _own_ahead(state: LoaderState, read: tuple[Stretch, ...]) -> frozenset[int]:
    if state.ahead and (read != state.read or state.rank != distributed.rank()):
        _log.warn_once(
            f"The loader's state was taken on rank {state.rank} with in_order=False, and does not tell which batches "
            "other ranks had got early. So in the rest of this epoch a few may come again, and as many be left out."
        )
        return frozenset()
    return frozenset(state.ahead)


def _state_after(start: LoaderState, total: int | None, mark: tuple[int, frozenset[int]]) -> LoaderState | None:
    """After the first so many jobs, and those with these later steps. None if that is all of them."""
    first, later = mark
    if first == total:
        return None
    # These count through the stretch, of which a resumed epoch's jobs leave some out.
    offset = start.read[-1].batches - len(start.ahead)
    next_one, *early = (_past(offset + step, start.ahead) for step in (first, *later))
    ahead = tuple(sorted(number for number in (*early, *start.ahead) if number > next_one))
    read = with_more(start.read, first + len(later))
    return replace(start, read=read, ahead=ahead, rank=distributed.rank() if ahead else None)


def _past(number: int, skipped: Iterable[int]) -> int:
    for each in skipped:
        number += each <= number
    return number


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
