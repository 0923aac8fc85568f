"""The iterators. An interrupt may hit anywhere in them, and `next` must then go on without losing a batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._compat import torch_workers
from .epoch_plans import Shard
from .epoch_records import EpochRecord, MapRecord, RecentEpochs, StreamRecord
from .epochs import Epoch
from .executors import Executor, WorkerExecutor
from .live.changes import Depth
from .loader_state import CopyPosition, EpochProgress, LoaderState, with_more
from .reading import ReadBatch
from .samplers import EpochOrder
from .stream_cursor import ReadNext
from .vectorized.fast_path import Assessment
from .workers import worker_errors
from .workers.pool import Task, cancel


@dataclass
class EpochStats:
    """What an iterator has yielded, for the monitor."""

    # In a resumed epoch, the batches that are left.
    total: int | None
    shard: Shard
    is_resumed: bool = False
    # The indices and the worker of the last batch.
    latest: tuple[Any, int | None] = (None, None)
    # Samples that were repeated to even out the ranks.
    padded: int = 0
    workers: Callable[[], list[tuple[int | None, str, float | None]]] = list
    # The workers that are in use, which can be fewer than the loader was given.
    worker_count: int = 0
    assessment: Assessment = field(default_factory=Assessment)


class EpochIterator(Iterator[Any]):
    """The iterator of one epoch. It keeps its loader, and so the workers, alive."""

    _record: EpochRecord
    progress: EpochProgress
    # What `progress` has as its mark, unless a batch is held back.
    _mark: Any

    def __init__(
        self, loader: DataLoader[Any], epoch: Epoch, executor: Executor, stats: EpochStats, recent: RecentEpochs
    ) -> None:
        stats.is_resumed = bool(epoch.resumes and epoch.resumes.read)
        self._loader, self._epoch, self.stats, self._recent = loader, epoch, stats, recent
        # In the epoch's order. A task stays here until its batch is returned, so that an interrupt loses nothing.
        self._pending: list[Task] = []
        self._use(executor)

    def _use(self, executor: Executor) -> None:
        self._window = executor.workers * (self._loader.prefetch_factor or 2)
        if isinstance(executor, WorkerExecutor):
            reference = weakref.ref(executor)
            self.stats.workers = lambda: alive.pool.workers() if (alive := reference()) else []
            self.stats.worker_count = executor.workers
        self._executor = executor

    def __next__(self) -> Any:
        self._epoch.note_batch()
        self._recent.note_request(self._record)
        self._recent.progress.note_request(self.progress)
        self._mark_before = self.progress.mark = self._mark
        try:
            if not torch_workers.is_profiling():
                return self._next()
            with torch.profiler.record_function("enumerate(DataLoader)#nbddp.__next__"):
                return self._next()
        except Exception as error:
            if isinstance(error, StopIteration):
                self.progress.is_over = True
                self._count_if_resumed()
            worker_errors.trimmed(error)
            raise

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[None]:
        """The last batch has not reached the loop yet, and never does if this block raises."""
        self.progress.mark = self._mark_before
        yield
        self.progress.mark = self._mark

    def __len__(self) -> int:
        if self.stats.total is not None:
            return self.stats.total
        try:
            return len(self._loader)
        except NotImplementedError as error:
            # list() asks for the length, and goes on only after a TypeError.
            raise TypeError("This pass has no length, since its sampler or its iterable dataset has none.") from error

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle a DataLoader's iterator")

    def _next(self) -> Any:
        raise NotImplementedError

    def _wait(self) -> Task:
        """The task whose batch comes next."""
        self._executor.sync(self._loader, Depth.BATCH)
        return self._executor.wait(self._pending, self._loader.timeout, in_order=self._loader.in_order)

    def _result(self, task: Task) -> Any:
        try:
            return self._executor.result(task)
        except Exception:
            # As with the stock loader, the epoch goes on with the batch after it.
            self._pass(task)
            raise

    def _mark_after(self, task: Task) -> Any:
        raise NotImplementedError

    def _pass(self, task: Task) -> None:
        mark = self._mark_after(task)
        # Python looks for an interrupt at calls and loops, so none gets between these two.
        self._mark = self.progress.mark = mark
        self._pending.remove(task)

    def _deliver(self, task: Task, batch: Any, repeats: int, indices: Any = None) -> Any:
        self.stats.padded += repeats
        self.stats.latest = (indices, task.worker)
        self._pass(task)
        # A loop that counts its batches asks for no second one, and would get this one in every epoch.
        if self.stats.total == 1:
            self._count_if_resumed()
        return batch

    def _count_if_resumed(self) -> None:
        """What is left of an epoch can be so short that it looks like a peek."""
        if self.stats.is_resumed and not self._epoch.counted:
            self._epoch.counter.count(self._epoch)


class MapIterator(EpochIterator):
    """`choose` gives an executor, and how batches are read. Its argument says that workers are not to be skipped."""

    _record: MapRecord

    def __init__(
        self,
        loader: DataLoader[Any],
        choose: Callable[[bool], tuple[Executor, Assessment]],
        order: EpochOrder,
        recent: RecentEpochs,
    ) -> None:
        stats, self._choose = EpochStats(order.total, order.batching.shard), choose
        executor, stats.assessment = choose(False)
        super().__init__(loader, order.epoch, executor, stats, recent)
        self._order, self._record = order, MapRecord(order, loader.dataset)
        self._jobs: Iterator[ReadBatch] | None = self._record.noting(order.jobs())
        self._mark = 0, frozenset[int]()
        self.progress = EpochProgress(self, order.epoch.number, order.describer(), self._mark)
        self._drawn = 0
        self._drawing = False
        self._sampler_error: Exception | None = None
        if executor.settings.workers:
            weakref.finalize(self, cancel, self._pending).atexit = False
        if isinstance(executor, WorkerExecutor):
            self._draw(self._window)
            executor.begin_epoch(self._pending)

    def _next(self) -> Any:
        self._draw(self._window or 1)
        if not self._pending:
            error, self._sampler_error = self._sampler_error, None
            raise error or StopIteration
        task, executor, batch = self._pending[0], self._executor, None
        if not executor.workers:
            executor.sync(self._loader, Depth.BATCH)
            batch = executor.whole_batch(task.job)
            if batch is None and executor.settings.workers:
                # They were skipped, and the dataset has changed, or the indices are not plain ones.
                executor, self.stats.assessment = self._choose(True)
                self._use(executor)
        if batch is None:
            task, batch = self._next_by_executor()
        self._record.note(task.job)
        return self._deliver(task, batch, task.job.repeats, task.job.indices)

    def _next_by_executor(self) -> tuple[Task, Any]:
        task, executor = self._wait(), self._executor
        if isinstance(executor, WorkerExecutor):
            self._draw(self._window + 1)
            executor.submit(self._pending)
            if self._jobs is None and not executor.tracker.graph.volatile:
                executor.read_ahead(self._order.next_epochs_jobs(self._window)[: self._window + 1 - len(self._pending)])
        return task, self._result(task)

    def _mark_after(self, task: Task) -> tuple[int, frozenset[int]]:
        first, later = self._mark
        if task.job.step == first and not later:
            return first + 1, later
        later |= {task.job.step}
        while first in later:
            first += 1
        return first, frozenset(step for step in later if step > first)

    def _draw(self, count: int) -> None:
        if self._drawing:
            # An interrupt ends the generators that it passes through, and the epoch would seem to be over.
            if not self._order.repeatable:
                raise RuntimeError("This pass was interrupted inside its sampler, and cannot go on. Start a new one.")
            self._pending[:] = [task for task in self._pending if task.job.step < self._drawn]
            self._jobs = itertools.islice(self._order.jobs(), self._drawn, None)
        self._drawing = self._jobs is not None and len(self._pending) < count
        try:
            while self._jobs is not None and len(self._pending) < count:
                self._pending.append(Task(next(self._jobs)))
                self._drawn += 1
        except Exception as error:
            self._jobs, self._sampler_error = None, None if isinstance(error, StopIteration) else error
        self._drawing = False


class IterableIterator(EpochIterator):
    """Takes batches from the dataset's copies in rotation, as the stock loader does. `jobs` has one for each copy."""

    _record: StreamRecord

    def __init__(
        self,
        loader: DataLoader[Any],
        epoch: Epoch,
        executor: Executor,
        jobs: list[ReadNext],
        total: int | None,
        recent: RecentEpochs,
        record: StreamRecord,
        start: LoaderState,
        reported: int | None,
    ) -> None:
        super().__init__(loader, epoch, executor, EpochStats(total, jobs[0].shard), recent)
        self._record = record
        # The dataset's length, if len(loader) has asked for it, and the samples so far.
        self._reported, self._samples = reported, 0
        self._per_copy = (loader.prefetch_factor or 2) if self._window else 1
        turns = [(start.turn + at) % len(jobs) for at in range(len(jobs))]
        self._pending += [Task(jobs[worker], only=worker) for _ in range(self._per_copy) for worker in turns]
        self._mark, self._snapshot = (0, start.copies, start.turn), None
        # With several streams, the dataset's length does not tell the number of batches.
        describe = functools.partial(_stream_state, start, total if len(start.copies) == 1 else None)
        self.progress = EpochProgress(self, epoch.number, describe, self._mark)
        if isinstance(executor, WorkerExecutor):
            closing = [Task(replace(job, close=True), only=worker) for worker, job in enumerate(jobs)]
            weakref.finalize(self, executor.pool.submit, closing).atexit = False
            executor.submit(self._pending)

    def _next(self) -> Any:
        pending = self._pending
        while pending:
            task = self._wait()
            # They are counted, since an interrupt may make this run twice for one task.
            if sum(each.only == task.only for each in pending) <= self._per_copy:
                pending.append(Task(task.job, only=task.only))
            if batch := self._result(task):
                self._executor.submit(pending)
                self._record.note(batch)
                self._warn_if_too_long(batch.size - batch.repeats)
                self._snapshot = batch.snapshot
                return self._deliver(task, batch.collated, batch.repeats)
            # That copy is at its end.
            at = pending.index(task)
            pending[at:] = [each for each in pending[at:] if each.only != task.only]
        raise StopIteration

    def _warn_if_too_long(self, samples: int) -> None:
        before, self._samples = self._samples, self._samples + samples
        if self._reported is None:
            return
        ranks = self.stats.shard.world_size
        share = -(-self._reported // ranks)
        # At the first sample too many, and also whenever torch would, which counts batches.
        # The dataset may have grown since, and its length with it.
        is_first = before <= share < self._samples and operator.length_hint(self._loader.dataset) <= self._reported
        if is_first or self._mark[0] >= self._reported:
            hint = " Each worker runs through all of it, unless it splits itself by get_worker_info()."
            # At the user's loop, however many of our wrappers lie between.
            modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
            level = next((n for n, module in enumerate(modules, 1) if not module.startswith("nbddp.")), 1)
            warnings.warn(
                f"Length of IterableDataset {type(self._loader.dataset).__name__} was reported to be {self._reported} "
                f"(when accessing len(dataloader)), but {self._samples} samples have been fetched"
                f"{f' on one of {ranks} ranks' * (ranks > 1)}.{hint * (len(self._mark[1]) > 1)}",
                stacklevel=level,
            )

    def _mark_after(self, task: Task) -> tuple[int, tuple[CopyPosition, ...], int]:
        assert task.only is not None
        (count, copies, _), snapshot, self._snapshot = self._mark, self._snapshot, None
        at = task.only % len(copies)
        # Out of order, the snapshot of a common stream may be beyond batches that are still to come.
        snapshot = snapshot if snapshot and snapshot.steps <= copies[at].batches + 1 else None
        moved = CopyPosition(copies[at].batches + 1, snapshot or copies[at].snapshot)
        return count + 1, (*copies[:at], moved, *copies[at + 1 :]), task.only + 1

    def _result(self, task: Task) -> Any:
        try:
            return super()._result(task)
        except Exception:
            self._record.unknown = "its stream has raised an error, and may have lost any number of samples."
            raise


def _stream_state(start: LoaderState, total: int | None, mark: Any) -> LoaderState | None:
    count, copies, turn = mark
    if count == total:
        return None
    return replace(start, read=with_more(start.read, count), copies=copies, turn=turn % len(copies))
