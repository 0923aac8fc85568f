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
from . import reading
from .epoch_plans import Share
from .epochs import Turn
from .live.changes import Depth
from .pinning import Pinner
from .prefetcher import Local, Prefetcher
from .workers import worker_errors
from .workers import worker_messages as p
from .workers.pool import Task

if TYPE_CHECKING:
    from .loader import DataLoader

# Makes a pass's jobs from the start, each with the number of its samples that are padding.
Jobs = Callable[[], Iterator[tuple[reading.Read, int]]]


@dataclass
class Tally:
    """What a pass has handed over, for those who watch it."""

    total: int | None
    share: Share
    # The indices and the worker of the last batch.
    latest: tuple[Any, int | None] = (None, None)
    # Samples that were repeated to even out the ranks.
    padded: int = 0
    workers: Callable[[], list[tuple[int | None, str, float | None]]] = list


class Pass(Iterator[Any]):
    """One pass. It keeps its loader, and so the workers, alive."""

    def __init__(self, loader: DataLoader[Any], turn: Turn, tally: Tally, engine: Local | Prefetcher) -> None:
        self._loader, self._turn, self._engine = loader, turn, engine
        self._pinner: Pinner | None = loader._pinner
        self.tally = tally
        if isinstance(engine, Prefetcher):
            feeder = weakref.ref(engine)
            self.tally.workers = lambda: alive.pool.workers() if (alive := feeder()) else []
        self._asked = 0

    def __next__(self) -> Any:
        self._asked += 1
        if self._asked == 1:
            self._loader._epochs.note_first_batch(self._turn)
        elif not self._turn.counted:
            self._loader._epochs.count(self._turn)
        self._loader._note_functions()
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

    def _pinned(self, batch: Any) -> Any:
        return self._pinner.pin(batch) if self._pinner else batch

    def _note(self, repeats: int, worker: int | None = None, indices: Any = None) -> None:
        self.tally.padded += repeats
        self.tally.latest = (indices, worker)


@dataclass(eq=False)
class _Slot:
    number: int
    job: reading.Read
    repeats: int
    task: Task | None = None


@dataclass
class Plan:
    """A map-style pass's jobs. `following` makes those that the next pass is expected to start with."""

    jobs: Jobs
    repeatable: bool
    total: int | None
    share: Share
    following: Callable[[int], list[reading.Read]] | None = None


class MapPass(Pass):
    def __init__(self, loader: DataLoader[Any], turn: Turn, plan: Plan, engine: Local | Prefetcher) -> None:
        super().__init__(loader, turn, Tally(plan.total, plan.share), engine)
        self._plan = plan
        self._jobs: Iterator[tuple[reading.Read, int]] | None = plan.jobs()
        self._slots: collections.deque[_Slot] = collections.deque()
        self._drawn = 0
        self._drawing = False
        self._sampler_error: Exception | None = None
        self._following: list[reading.Read] | None = None
        self._window = 1
        if isinstance(engine, Prefetcher):
            self._window = engine.settings.workers * (loader.prefetch_factor or 2)
            weakref.finalize(self, _abandon, weakref.ref(engine), self._slots).atexit = False
            self._fill(engine)
            ahead, engine.ahead = engine.ahead, {}
            engine.cancel(list(ahead.values()))

    def _next(self) -> Any:
        engine = self._engine
        self._draw(self._window)
        if not self._slots:
            error, self._sampler_error = self._sampler_error, None
            raise error or StopIteration
        if isinstance(engine, Local):
            slot = self._slots[0]
            return self._hand_over(slot, lambda: self._pinned(engine.do(slot.job)))
        task = None
        while task is None:
            engine.sync(Depth.BATCH)
            self._fill(engine)
            wanted = itertools.islice(self._slots, 1 if self._loader.in_order else self._window)
            by_task = {slot.task: slot for slot in wanted if slot.task}
            task = engine.wait(list(by_task), self._loader.timeout)
        done = task
        # Before the batch leaves its slot, so that an interrupt in here loses nothing.
        self._fill(engine, extra=1)
        return self._hand_over(by_task[done], lambda: engine.result(done))

    def _hand_over(self, slot: _Slot, get: Callable[[], Any]) -> Any:
        try:
            batch = get()
        except Exception:
            # As with the stock loader, the pass goes on with the batch after it.
            self._slots.remove(slot)
            raise
        self._note(slot.repeats, slot.task.worker if slot.task else None, slot.job.indices)
        self._slots.remove(slot)
        return batch

    def _draw(self, window: int) -> None:
        if self._drawing:
            self._draw_again()
        while self._jobs is not None and len(self._slots) < window:
            self._drawing = True
            try:
                self._slots.append(_Slot(self._drawn, *next(self._jobs)))
                self._drawn += 1
            except StopIteration:
                self._jobs = None
            except Exception as error:
                self._jobs, self._sampler_error = None, error
            self._drawing = False

    def _draw_again(self) -> None:
        """An interrupt ends the generators that it passes through, and the pass would seem to be over."""
        if not self._plan.repeatable:
            raise RuntimeError("This pass was interrupted inside its sampler, and cannot go on. Start a new one.")
        if self._slots and self._slots[-1].number == self._drawn:
            self._slots.pop()
        self._jobs = itertools.islice(self._plan.jobs(), self._drawn, None)
        self._drawing = False

    def _fill(self, feeder: Prefetcher, extra: int = 0) -> None:
        self._draw(self._window + extra)
        stale = [slot for slot in self._slots if slot.task is None or slot.task.version != feeder.version]
        feeder.cancel([slot.task for slot in stale if slot.task])
        for slot in stale:
            early = feeder.ahead.pop(slot.job.seed, None)
            if early and not early.is_for(slot.job):
                feeder.cancel([early])
                early = None
            slot.task = early or feeder.submit(slot.job)
        if extra and self._jobs is None and self._plan.following and not feeder.watch.graph.volatile:
            if self._following is None:
                self._following = self._plan.following(self._window)
            for job in self._following[: self._window + extra - len(self._slots)]:
                if job.seed not in feeder.ahead:
                    feeder.ahead[job.seed] = feeder.submit(job)


def _abandon(feeder: weakref.ref[Prefetcher], slots: collections.deque[_Slot]) -> None:
    if alive := feeder():
        alive.cancel([slot.task for slot in slots if slot.task])


@dataclass(eq=False)
class _Copy:
    """One worker's copy of an iterable dataset."""

    job: reading.Pull
    worker: int
    tasks: collections.deque[Task] = field(default_factory=collections.deque)


class IterablePass(Pass):
    """Takes batches from the copies in turn, as the stock loader does. `jobs` has one for each copy."""

    def __init__(
        self,
        loader: DataLoader[Any],
        turn: Turn,
        jobs: list[reading.Pull],
        total: int | None,
        engine: Local | Prefetcher,
    ) -> None:
        super().__init__(loader, turn, Tally(total, jobs[0].share), engine)
        self._copies = collections.deque(_Copy(job, worker) for worker, job in enumerate(jobs))
        self._reading = False
        if isinstance(engine, Prefetcher):
            self._pool = engine.pool
            weakref.finalize(self, engine.pool.post, p.Forget(jobs[0].cursor)).atexit = False
            self._fill(engine)

    def _next(self) -> Any:
        engine = self._engine
        while self._copies:
            pulled = self._from_here(engine) if isinstance(engine, Local) else self._from_workers(engine)
            if pulled:
                return pulled.batch
        raise StopIteration

    def _from_here(self, local: Local) -> reading.Pulled | None:
        if self._reading:
            raise RuntimeError("This pass was interrupted inside its dataset, and cannot go on. Start a new one.")
        self._reading = True
        try:
            pulled: reading.Pulled | None = self._pinned(local.do(self._copies[0].job))
        except Exception:
            self._reading = False
            raise
        if pulled:
            self._note(pulled.repeats)
        else:
            self._copies.clear()
        self._reading = False
        return pulled

    def _from_workers(self, feeder: Prefetcher) -> reading.Pulled | None:
        feeder.sync(Depth.BATCH, may_restart=False)
        if feeder.pool is not self._pool or not self._pool.is_sound:
            raise RuntimeError("The workers of this pass over an iterable dataset are gone. Start a new pass.")
        self._fill(feeder)
        by_task = {copy.tasks[0]: copy for copy in self._copies}
        task = feeder.wait(list(by_task)[: 1 if self._loader.in_order else None], self._loader.timeout)
        if task is None:
            return None
        copy = by_task[task]
        try:
            pulled: reading.Pulled | None = feeder.result(task)
        except Exception:
            self._pass_turn(copy)
            raise
        if pulled is None:
            self._copies.remove(copy)
            return None
        self._fill(feeder, copy)
        self._note(pulled.repeats, copy.worker)
        self._pass_turn(copy)
        return pulled

    def _pass_turn(self, copy: _Copy) -> None:
        self._copies.rotate(-1 - self._copies.index(copy))
        copy.tasks.popleft()

    def _fill(self, feeder: Prefetcher, emptying: _Copy | None = None) -> None:
        for copy in self._copies:
            while len(copy.tasks) < (self._loader.prefetch_factor or 2) + (copy is emptying):
                copy.tasks.append(Task(copy.job, feeder.version, only=copy.worker))
            # Posting a task twice does no harm, so an interrupt between the two steps does none.
            if unposted := [task for task in copy.tasks if not task.taken]:
                feeder.pool.post(*unposted)
