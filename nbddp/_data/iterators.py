"""The iterators. An interrupt may hit anywhere in them, and `next` must then go on without losing a batch."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from .._compat import torch_workers
from .._fail_soft import ignoring_own_errors
from . import random_streams
from .epoch_plans import Batch, Share
from .epochs import Epoch
from .live.changes import Depth
from .prefetcher import InProcessReader, Prefetcher
from .reading import ReadBatch, ReadNext
from .samplers import EpochOrder
from .workers import worker_errors
from .workers.pool import Task
from .workers.worker_messages import CloseCursor

if TYPE_CHECKING:
    from .loader import DataLoader


@dataclass
class EpochStats:
    """What an iterator has yielded, for the monitor."""

    total: int | None
    share: Share
    # The indices and the worker of the last batch.
    latest: tuple[Any, int | None] = (None, None)
    # Samples that were repeated to even out the ranks.
    padded: int = 0
    workers: Callable[[], list[tuple[int | None, str, float | None]]] = list


class Pass(Iterator[Any]):
    """The iterator of one epoch. It keeps its loader, and so the workers, alive."""

    def __init__(
        self, loader: DataLoader[Any], epoch: Epoch, stats: EpochStats, reader: InProcessReader | Prefetcher
    ) -> None:
        self._loader, self._epoch, self.tally, self._reader = loader, epoch, stats, reader
        self._pins = loader._running.pin_device is not None
        if isinstance(reader, Prefetcher):
            prefetcher = weakref.ref(reader)
            stats.workers = lambda: alive.pool.workers() if (alive := prefetcher()) else []
        self._asked = 0

    def __next__(self) -> Any:
        self._asked += 1
        if self._asked == 1:
            self._loader._epochs.note_first_batch(self._epoch)
        elif not self._epoch.counted:
            self._loader._epochs.count(self._epoch)
        self._loader._update_root()
        try:
            if not torch_workers.is_profiling():
                return self._next()
            with torch.profiler.record_function("enumerate(DataLoader)#nbddp.__next__"):
                return self._next()
        except Exception as error:
            worker_errors.trimmed(error)
            raise

    def __len__(self) -> int:
        if self.tally.total is not None:
            return self.tally.total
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

    def _read_here(self, reader: InProcessReader, job: ReadBatch | ReadNext) -> Any:
        batch = reader.do(job)
        return torch_workers.pin_memory(batch) if self._pins else batch

    def _note(self, repeats: int, worker: int | None = None, indices: Any = None) -> None:
        self.tally.padded += repeats
        self.tally.latest = (indices, worker)


@dataclass(eq=False)
class _PendingBatch:
    number: int
    job: ReadBatch
    repeats: int
    task: Task | None = None


class MapIterator(Pass):
    def __init__(
        self, loader: DataLoader[Any], epoch: Epoch, order: EpochOrder, reader: InProcessReader | Prefetcher
    ) -> None:
        super().__init__(loader, epoch, EpochStats(order.total, order.batching.share), reader)
        self._order = order
        self._jobs: Iterator[tuple[ReadBatch, int]] | None = order.jobs()
        self._pending: collections.deque[_PendingBatch] = collections.deque()
        self._drawn = 0
        self._drawing = False
        self._sampler_error: Exception | None = None
        self._following: list[ReadBatch] | None = None
        self._window = 1
        if isinstance(reader, Prefetcher):
            self._window = reader.settings.workers * (loader.prefetch_factor or 2)
            weakref.finalize(self, _cancel, weakref.ref(reader), self._pending).atexit = False
            self._fill(reader)
            ahead, reader.ahead = reader.ahead, {}
            reader.cancel(list(ahead.values()))

    def _next(self) -> Any:
        reader = self._reader
        self._draw(self._window)
        if not self._pending:
            error, self._sampler_error = self._sampler_error, None
            raise error or StopIteration
        if isinstance(reader, InProcessReader):
            pending = self._pending[0]
            return self._take(pending, lambda: self._read_here(reader, pending.job))
        task = None
        while task is None:
            reader.sync(Depth.BATCH)
            self._fill(reader)
            wanted = itertools.islice(self._pending, 1 if self._loader.in_order else self._window)
            by_task = {pending.task: pending for pending in wanted if pending.task}
            task = reader.wait(list(by_task), self._loader.timeout)
        done = task
        # While the batch is still pending, so that an interrupt in here loses nothing.
        self._fill(reader, extra=1)
        return self._take(by_task[done], lambda: reader.result(done))

    def _take(self, pending: _PendingBatch, get: Callable[[], Any]) -> Any:
        try:
            batch = get()
        except Exception:
            # As with the stock loader, the epoch goes on with the batch after it.
            self._pending.remove(pending)
            raise
        self._note(pending.repeats, pending.task.worker if pending.task else None, pending.job.indices)
        self._pending.remove(pending)
        return batch

    def _draw(self, window: int) -> None:
        if self._drawing:
            self._draw_again()
        while self._jobs is not None and len(self._pending) < window:
            self._drawing = True
            try:
                self._pending.append(_PendingBatch(self._drawn, *next(self._jobs)))
                self._drawn += 1
            except StopIteration:
                self._jobs = None
            except Exception as error:
                self._jobs, self._sampler_error = None, error
            self._drawing = False

    def _draw_again(self) -> None:
        """An interrupt ends the generators that it passes through, and the epoch would seem to be over."""
        if not self._order.repeatable:
            raise RuntimeError("This pass was interrupted inside its sampler, and cannot go on. Start a new one.")
        if self._pending and self._pending[-1].number == self._drawn:
            self._pending.pop()
        self._jobs = itertools.islice(self._order.jobs(), self._drawn, None)
        self._drawing = False

    def _fill(self, prefetcher: Prefetcher, extra: int = 0) -> None:
        self._draw(self._window + extra)
        stale = [each for each in self._pending if each.task is None or each.task.version != prefetcher.version]
        prefetcher.cancel([each.task for each in stale if each.task])
        for pending in stale:
            early = prefetcher.ahead.pop(pending.job.seed, None)
            if early and not early.is_for(pending.job):
                prefetcher.cancel([early])
                early = None
            pending.task = early or prefetcher.submit(pending.job)
        if extra and self._jobs is None and self._order.batching.is_pure and not prefetcher.tracker.graph.volatile:
            if self._following is None:
                self._following = self._next_epochs_jobs()
            for job in self._following[: self._window + extra - len(self._pending)]:
                if job.seed not in prefetcher.ahead:
                    prefetcher.ahead[job.seed] = prefetcher.submit(job)

    def _next_epochs_jobs(self) -> list[ReadBatch]:
        """The jobs that the next epoch is expected to start with."""
        loader, batching, number = self._loader, self._order.batching, self._epoch.number + 1

        def draw() -> list[ReadBatch]:
            order = loader._order(Epoch(self._epoch.seed, number), batching.at_epoch(number))
            return [job for job, _ in itertools.islice(order.jobs(), self._window)]

        held = [*batching.generators(), *([("", loader.generator)] if loader.generator else [])]
        with ignoring_own_errors():  # If the sampler still fails when that epoch begins, it raises then.
            return random_streams.isolated(held, draw)
        return []


def _cancel(prefetcher: weakref.ref[Prefetcher], batches: collections.deque[_PendingBatch]) -> None:
    if alive := prefetcher():
        alive.cancel([pending.task for pending in batches if pending.task])


@dataclass(eq=False)
class _DatasetCopy:
    """One worker's copy of an iterable dataset."""

    job: ReadNext
    worker: int
    tasks: collections.deque[Task] = field(default_factory=collections.deque)


class IterableIterator(Pass):
    """Takes batches from the copies in rotation, as the stock loader does. `jobs` has one for each copy."""

    def __init__(
        self,
        loader: DataLoader[Any],
        epoch: Epoch,
        jobs: list[ReadNext],
        total: int | None,
        reader: InProcessReader | Prefetcher,
    ) -> None:
        super().__init__(loader, epoch, EpochStats(total, jobs[0].share), reader)
        self._copies = collections.deque(_DatasetCopy(job, worker) for worker, job in enumerate(jobs))
        self._reading = False
        if isinstance(reader, Prefetcher):
            self._pool = reader.pool
            weakref.finalize(self, reader.pool.post, CloseCursor(jobs[0].cursor)).atexit = False
            self._fill(reader)

    def _next(self) -> Any:
        reader = self._reader
        while self._copies:
            batch = self._from_here(reader) if isinstance(reader, InProcessReader) else self._from_workers(reader)
            if batch:
                return batch.items
        raise StopIteration

    def _from_here(self, local: InProcessReader) -> Batch | None:
        if self._reading:
            raise RuntimeError("This pass was interrupted inside its dataset, and cannot go on. Start a new one.")
        self._reading = True
        try:
            batch: Batch | None = self._read_here(local, self._copies[0].job)
        except Exception:
            self._reading = False
            raise
        if batch:
            self._note(batch.repeats)
        else:
            self._copies.clear()
        self._reading = False
        return batch

    def _from_workers(self, prefetcher: Prefetcher) -> Batch | None:
        prefetcher.sync(Depth.BATCH, may_restart=False)
        if prefetcher.pool is not self._pool or not self._pool.is_usable:
            raise RuntimeError("The workers of this pass over an iterable dataset are gone. Start a new pass.")
        self._fill(prefetcher)
        by_task = {copy.tasks[0]: copy for copy in self._copies}
        task = prefetcher.wait(list(by_task)[: 1 if self._loader.in_order else None], self._loader.timeout)
        if task is None:
            return None
        copy = by_task[task]
        try:
            batch: Batch | None = prefetcher.result(task)
        except Exception:
            self._rotate(copy)
            raise
        if batch is None:
            self._copies.remove(copy)
            return None
        self._fill(prefetcher, copy)
        self._note(batch.repeats, copy.worker)
        self._rotate(copy)
        return batch

    def _rotate(self, copy: _DatasetCopy) -> None:
        self._copies.rotate(-1 - self._copies.index(copy))
        copy.tasks.popleft()

    def _fill(self, prefetcher: Prefetcher, emptying: _DatasetCopy | None = None) -> None:
        for copy in self._copies:
            while len(copy.tasks) < (self._loader.prefetch_factor or 2) + (copy is emptying):
                copy.tasks.append(Task(copy.job, prefetcher.version, only=copy.worker))
            # Posting a task twice does no harm, so an interrupt between the two steps does none.
            if unposted := [task for task in copy.tasks if not task.taken]:
                prefetcher.pool.post(*unposted)
