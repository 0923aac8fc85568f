"""The class that users see."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from .. import _log, distributed
from .._compat import lightning_resuming, torch_loader, torch_workers
from . import epoch_plans, fetching, lengths, loader_state, random_streams, samplers, splitting
from .cell_state import derive
from .epoch_records import RecentEpochs, StreamRecord
from .epochs import Epoch, EpochCounter
from .executors import Executor, WorkerExecutor
from .iterators import IterableIterator, MapIterator
from .live.changes import Depth
from .loader_state import CopyPosition, LatestProgress, LoaderState
from .stream_cursor import ReadNext
from .vectorized import fast_path
from .workers.pool import PoolSettings

_T_co = TypeVar("_T_co", covariant=True)

_cursors = itertools.count()


@dataclass
class _ProcessState:
    """What belongs to one process, and is no part of a copy of the loader."""

    pid: int = field(default_factory=os.getpid)
    executor: Executor | None = None
    # The seed of the latest epoch, and the fetches since it began.
    seed: int | None = None
    fetches: int = 0
    epochs: RecentEpochs = field(default_factory=RecentEpochs)
    # An iterable dataset's length, as len(loader) last got it.
    reported: int | None = None


class DataLoader(data.DataLoader[_T_co]):
    """A `torch.utils.data.DataLoader` that shards exactly, keeps its workers warm and follows changes to its dataset.

    It takes the stock arguments, and:

    seed: decides the order and all randomness in the dataset. Without one, ranks use a common seed.
    shard: "exact" gives each sample to one rank, and every rank as many batches. "pad" repeats samples as
        DistributedSampler does, and False gives each rank everything. An iterable dataset is split only with True.
    reseed: whether generators that the dataset holds get their own streams. By default they do, unless an
        iterable dataset is split, by the loader or by itself.
    """

    __module__ = "nbddp"
    # Pickles find these classes here.
    _EpochCounter, _AssignedEpoch = EpochCounter, samplers.AssignedEpoch

    def __init__(
        self,
        dataset: data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shard: Literal["exact", "pad"] | bool = "exact",
        reseed: bool | None = None,
    ) -> None:
        if not isinstance(shard, bool) and shard not in ("exact", "pad"):
            raise ValueError(f"shard must be 'exact', 'pad', True or False, but is {shard!r}.")
        if shard == "pad" and isinstance(dataset, data.IterableDataset):
            raise ValueError("shard='pad' is for map-style datasets. To split an iterable dataset, use shard=True.")
        if reseed is not None and not isinstance(reseed, bool):
            raise TypeError(f"reseed must be True, False or None, but is {reseed!r}.")
        if prefetch_factor == 0:
            raise ValueError("prefetch_factor must be at least 1.")
        self.seed = None if seed is None else _integer(seed, "seed")
        self.shard, self.reseed = shard, reseed
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last),
            *(timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        size = None
        with contextlib.suppress(TypeError, NotImplementedError):
            size = None if self._is_iterable else len(dataset)  # type: ignore[arg-type]
        order = type(self.sampler if batch_sampler is None else batch_sampler).__name__
        self._epochs = EpochCounter(repr((size, batch_size, order, self.seed, shard)))
        self._running = _ProcessState()
        if epoch := samplers.take_users_epoch(self, any_given=True):
            self._epochs.set(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make that the next epoch, counted from 0, as when resuming. Later epochs go on from there."""
        epoch = _integer(epoch, "epoch")
        if epoch < 0:
            raise ValueError(f"epoch must be 0 or more, but is {epoch}.")
        self._epochs.set(epoch)
        samplers.give_epoch(self, epoch, asked=True)
        self._process_state().epochs.progress = LatestProgress()

    @property
    def epoch(self) -> int:
        """That of the batch after the last one that was handed out, counted from 0."""
        # Subclasses and scripts have long kept an `epoch` of their own on loaders.
        return vars(self)["epoch"] if "epoch" in vars(self) else self._position().epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        vars(self)["epoch"] = value

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain data. Any rank's serves all ranks."""
        return loader_state.as_dict(self._position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop start at that position, and later epochs follow from it. Every rank must load it."""
        loaded = loader_state.from_dict(state)
        if loaded.is_stream != self._is_iterable:
            kinds = ("a map-style", "an iterable")
            raise ValueError(
                f"This state is of a loader over {kinds[loaded.is_stream]} dataset, "
                f"but this loader has {kinds[self._is_iterable]} one."
            )
        if loaded.read and loaded.samples != self._samples():
            raise ValueError(
                f"This state is in the middle of an epoch over {loaded.samples} samples, but the dataset has "
                f'{self._samples()}. To begin that epoch again with this dataset, load `{{**state, "read": []}}`.'
            )
        self.set_epoch(loaded.epoch)
        self._epochs.load(loaded)

    def fetch(self, indices: Any) -> Any:
        """One collated batch of these samples, in this order, read by the workers ahead of their other work.

        `indices` is a list, array or tensor of any shape, and is read in row order. A running loop is not disturbed.
        """
        if self._is_iterable:
            raise TypeError("fetch() needs a map-style dataset, but this one is an IterableDataset.")
        flat = fetching.checked(indices, self.dataset)
        running = self._process_state()
        if running.seed is None:
            epoch = self._epochs.upcoming(self.seed, self.generator)
            running.seed = derive(epoch.seed, epoch.number, "no pass yet")  # Other words would give other batches.
            fast_path.check_anew(self.dataset)
        executor, _ = self._choose(running.seed, Depth.FETCH)
        running.fetches += 1
        seed = derive(running.seed, distributed.rank(), "fetch", running.fetches)
        return executor.pinned(fetching.batch_of(flat, seed, executor, self))

    def refresh(self) -> None:
        """Have the next batch show changes made inside large arrays and containers, which are not looked for."""
        if executor := self._process_state().executor:
            executor.sync(self, Depth.REFRESH)

    def __iter__(self) -> Any:
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            # These shard and seed themselves through the stock iterators.
            return super().__iter__()
        if torch_loader.is_tqdm_setting_up():
            # It then loops with another iterator, and every other epoch would go unread.
            return itertools.chain.from_iterable([self])
        if (number := samplers.take_users_epoch(self)) is not None:
            self._epochs.set(number)
        epoch = self._epochs.take(self.seed, self.generator)
        if self._is_iterable:
            return self._iterable_iterator(epoch)
        samplers.give_epoch(self, epoch.number)
        order = samplers.EpochOrder(samplers.Batching.of(self, self._own_shard(), bool(epoch.resumes)), epoch)
        running = self._process_state()
        running.seed, running.fetches = order.own_seed, epoch.resumes.fetches if epoch.resumes else 0
        fast_path.check_anew(self.dataset)
        return MapIterator(self, functools.partial(self._choose, order.own_seed, Depth.EPOCH), order, running.epochs)

    def __len__(self) -> int:
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            return super().__len__()
        if not self._is_iterable:
            batching = samplers.Batching.of(self, self._own_shard())
            return batching.count(len(batching.source))
        length = self._process_state().reported = len(self.dataset)  # type: ignore[arg-type]
        return epoch_plans.count(length, self.batch_size or 1, self.drop_last, self._own_shard())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_running"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _running=_ProcessState())

    @property
    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    def _samples(self) -> int | None:
        return None if self._is_iterable else lengths.of_map(self.dataset)

    def _position(self) -> LoaderState:
        running = self._process_state()
        progress = running.epochs.progress.get()
        if state := progress and progress.state():
            return replace(state, samples=self._samples(), fetches=running.fetches)
        epoch = self._epochs.upcoming(self.seed, self.generator)
        if epoch.resumes and (epoch.resumes.read or epoch.resumes.generators):
            return epoch.resumes
        batching = None if self._is_iterable else samplers.Batching.of(self, self._own_shard())
        world_size = (batching.shard if batching else self._own_shard()).world_size
        states = [random_streams.state_of(each) for _, each in samplers.free_generators(batching, epoch, world_size)]
        # In a rank, an epoch of one batch counts only once the loop has asked for a second.
        number = max(epoch.number, progress.epoch + 1 if progress else 0)
        return LoaderState(number, epoch.seed, epoch.is_seeded, self._is_iterable, self._samples(), states)

    def _own_shard(self) -> epoch_plans.Shard:
        if self.shard is False or (self._is_iterable and self.shard is not True):
            return epoch_plans.Shard()
        return epoch_plans.Shard(distributed.rank(), distributed.world_size(), self.shard == "pad")

    def _process_state(self) -> _ProcessState:
        if self._running.pid != os.getpid():
            self._running = _ProcessState()
        return self._running

    def _choose(self, seed: int, depth: Depth, needs_workers: bool = False) -> tuple[Executor, fast_path.Assessment]:
        """The executor for a map-style dataset, and how its batches are read."""
        if self.batch_sampler is None:
            found = fast_path.Assessment("`batch_size=None`")
        else:
            size = self.batch_sampler.batch_size if type(self.batch_sampler) is data.BatchSampler else None
            found = fast_path.assess(self.dataset, self.collate_fn, size)
        # The last two would have no effect without workers.
        needs_workers = needs_workers or not found.is_light or self.worker_init_fn is not None or bool(self.timeout)
        return self._executor(seed, depth, needs_workers=needs_workers), found

    def _executor(self, seed: int, depth: Depth, *, needs_workers: bool = True) -> Executor:
        """One that has the loader's present settings, and has caught up with the dataset."""
        if self.timeout and not self.num_workers:
            raise ValueError("timeout needs num_workers > 0, since only a worker can be given up on.")
        executor = self._process_state().executor
        if executor and depth is Depth.FETCH:
            pin_device = executor.settings.pin_device
        else:
            pin_device = _pin_device() if self.pin_memory else None
        settings = PoolSettings(
            self.num_workers, self.multiprocessing_context, self.reseed is not False, pin_device, self.worker_init_fn
        )
        # Without workers each epoch has its own, which ends the iteration over an iterable dataset when it goes.
        if not executor or executor.settings != settings or (depth is Depth.EPOCH and not self.num_workers):
            executor = Executor(settings, derive(seed, distributed.rank()) >> 1)
        if needs_workers and executor.workers < self.num_workers:
            executor = WorkerExecutor(settings, executor.seed)
        self._running.executor = executor
        executor.sync(self, depth)
        return executor

    def _iterable_iterator(self, epoch: Epoch) -> IterableIterator:
        # Without get_worker_info(), each copy of a dataset that splits itself would yield everything.
        shard, copies = self._own_shard(), max(1, self.num_workers) if torch_workers.worker_info(0, 1, 0, None) else 1
        queries = splitting.queries(self.dataset, self.worker_init_fn)
        if queries.world_size and shard.world_size > 1:
            raise ValueError(
                f"{type(self.dataset).__name__} asks for the world size, so it seems to split itself among the ranks, "
                "and shard=True would split it again and lose samples. Leave shard=True out."
            )
        is_common = self.shard is True and not queries.worker
        start = self._stream_start(epoch, 1 if is_common else copies, is_common)
        world_size = start.read[0].world_size if self.shard is True else 1
        start = replace(start, generators=samplers.rewind_generators(None, epoch, world_size))
        common, own = epoch.seeds(world_size)
        splits_itself = any(queries) or self.worker_init_fn is not None
        cursor, jobs = next(_cursors), []
        for copy in range(copies):
            # As with the stock loader, the workers' seeds are consecutive.
            own_seed = (own >> 1) + copy
            seed = common >> 1 if self.shard is True else own_seed
            first, stride = (copy, copies) if is_common else (0, 1)
            held_seed = own_seed if self.reseed else None if splits_itself and self.shard is not True else seed
            held = None if self.reseed is False else held_seed
            job = ReadNext(cursor, self.batch_size, self.drop_last, shard, first, stride, seed, held, own_seed)
            batches, snapshot = start.copies[0 if is_common else copy]
            read = start.read if is_common else (start.read[0]._replace(batches=batches),)
            jobs.append(replace(job, read=read, snapshot=snapshot))
        length = lengths.if_harmless(self.dataset)
        total = None if length is None else epoch_plans.count(length, self.batch_size or 1, self.drop_last, shard)
        total = None if total is None or len(start.read) > 1 else max(0, total - start.batches)
        record = StreamRecord(shard, self.batch_size is not None)
        if copies > jobs[0].stride:
            record.unknown = "each of its workers reads a stream of its own, and these have no common order."
        elif (queries.rank or queries.world_size) and distributed.world_size() > 1:
            record.unknown = "each rank reads a stream of its own, and these have no common order."
        executor = self._executor(own, Depth.EPOCH)
        running = self._running
        return IterableIterator(self, epoch, executor, jobs, total, running.epochs, record, start, running.reported)

    def _stream_start(self, epoch: Epoch, streams: int, is_common: bool) -> LoaderState:
        """With `is_common`, all workers and ranks read one stream, and take their batches from it."""
        state = epoch.resumes or LoaderState(epoch.number, epoch.seed, epoch.is_seeded)
        world_size = 1 if self.shard is False else distributed.world_size()
        read = state.continued(epoch_plans.Stretch(world_size, self.batch_size or 1, self.drop_last))
        copies = state.copies if state.read else (CopyPosition(),) * streams
        if len(copies) != streams or (len(read) > 1 and not is_common):
            raise state.cannot_resume(
                "each rank or worker reads a stream of its own, so it needs the same batches, and as many ranks "
                f"({state.read[-1].world_size}) and workers ({len(copies)}) as before."
            )
        rank = None if self.shard is True and not self.reseed else distributed.rank()
        if state.rank not in (None, rank) and any(each.snapshot for each in copies):
            _log.warn_once(
                f"The loader's state is that of rank {state.rank}'s stream, so other ranks read theirs from the start "
                "of the epoch, and skip as many batches. To save that time, give each rank its own state."
            )
            copies = tuple(CopyPosition(each.batches) for each in copies)
        if state.read and is_common and self.num_workers > 1 and not self.in_order:
            _log.warn_once(
                "With in_order=False, a stream's state does not tell which batches had come early. So in the rest "
                "of this epoch a few may come again, and as many be left out. in_order=True resumes exactly."
            )
        turn = state.batches if is_common else state.turn
        rank = rank if world_size > 1 else None
        return replace(state, is_stream=True, read=read, shift=epoch.shift, copies=copies, rank=rank, turn=turn)


def _load_at_next_epoch(loader: Any, state: Any) -> None:
    if (
        isinstance(loader, DataLoader)
        and type(loader).load_state_dict is DataLoader.load_state_dict
        and "read" in state
    ):
        rest = {"epoch": state["epoch"] + 1, "read": [], "generators": []} if state["read"] else {}
        loader.load_state_dict(state | rest)


lightning_resuming.install(_load_at_next_epoch)


def _pin_device() -> int | None:
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if kind is None or kind.type == "mps":
        warnings.warn("pin_memory=True has no effect, as there is no accelerator that can use it.", stacklevel=4)
        return None
    return torch.accelerator.current_device_index()


def _integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    return int(value)
