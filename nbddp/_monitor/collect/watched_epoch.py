"""Count and time one epoch of a loader."""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ... import _log
from ..._compat import torch_loader
from ..._data import lengths
from .. import ignoring
from ..doctor.evidence import LoopKey
from ..reports import LoopSnapshot, LoopState
from . import digests, labels, stock_loader
from .audits import Auditor
from .observation import LoaderRecord, Observation, ShownLoop
from .stock_loader import StockStats
from .vitals import WorkerMeters

_INDEX_LISTS = (list, range, np.ndarray, torch.Tensor)


def prepare(seen: Observation, loader: Any, own: bool) -> Callable[[Any], None]:
    """Before the loader makes its iterator. Returns the function that then begins to watch that."""
    size = 0 if stock_loader.is_iterable(loader.dataset) else lengths.of_map(loader.dataset)
    batch_size = loader.batch_size if type(loader.batch_size) is int else 0
    record = seen.record(LoopKey(labels.of_loader(loader), size, batch_size, type(loader.sampler).__name__))
    if previous := getattr(torch_loader.persistent_iterator(loader), "_nbddp_epoch", None):
        previous.abandon()
    started = time.monotonic()
    begin_stats = None if own else stock_loader.prepare(loader, record, seen.doctor)

    def attach(iterator: Any) -> None:
        stats = begin_stats(iterator) if begin_stats else iterator.stats
        totals = record.totals
        # nbddp.DataLoader starts none where they would only add cost.
        totals.workers, totals.own = int(getattr(stats, "worker_count", loader.num_workers)), own
        totals.obstacle, totals.is_light = getattr(stats, "assessment", (None, False))
        totals.persistent = bool(loader.persistent_workers) and not own
        epoch = iterator._nbddp_epoch = WatchedEpoch(seen, record, loader, stats, started)
        # A loop that is left early shows only by the release of its iterator.
        epoch.on_release = weakref.ref(iterator, lambda _: epoch.guard(epoch.close))

    return attach


class WatchedEpoch(ShownLoop):
    """It lives on the iterator, and keeps neither the loader nor its workers alive.

    `stats` is an nbddp.DataLoader's EpochStats, or a StockStats. Only `snapshot` may be called from other threads.
    """

    def __init__(self, seen: Observation, record: LoaderRecord, loader: Any, stats: Any, started: float) -> None:
        self.on_release: object = None
        self._stats = weakref.ref(stats)
        self._bar = seen.bars.get(id(loader))
        self.progress = LoopSnapshot(record.totals.key, 0, stats.total, waited=time.monotonic() - started)
        if bar := self._bar:
            bar.is_replaced = True
            self.progress.total = stats.total if bar.progress.total is None else bar.progress.total
        self._iterable = stock_loader.is_iterable(loader.dataset)
        self._length = None if self._iterable else stats.total
        self._started = self._ended = started
        self._asked_at: float | None = None
        self._workers = WorkerMeters(record.totals.workers, started)
        self._auditor: Auditor | None = None
        self._seen: Observation | None = None
        # What was read before the state was loaded would count as missed.
        self._is_resumed = type(stats) is not StockStats and stats.is_resumed
        self._enter(seen)
        if record.is_due_for_audit() and not self._is_resumed:
            self._auditor = record.guard(Auditor, seen, record, loader, stats)

    def before_batch(self, seen: Observation) -> None:
        if self.progress.state is LoopState.FINISHED:
            return
        if seen is not self._seen:
            self._is_resumed = True
            # The time between the two cells was not spent on this epoch.
            self._started, self._ended = self._started + time.monotonic() - self._ended, time.monotonic()
            self._enter(seen)
        if self._auditor and self._auditor.counts:
            self._record.guard(self._auditor.note_loop_body)
        self._asked_at = seen.waiting_since = time.monotonic()

    def after_batch(self, batch: Any) -> None:
        if (seen := self._seen) is None or (stats := self._stats()) is None:
            return
        progress, totals, waited = self.progress, self._record.totals, self._stop_waiting(seen)
        # Each worker's first batch includes its start, which is counted by itself.
        totals.waited += waited if progress.done >= totals.workers else 0
        indices, worker = stats.take() if type(stats) is StockStats else stats.latest
        progress.done = totals.current = progress.done + 1
        is_list = type(indices) is list and not self._iterable
        progress.samples += len(indices) if is_list else self._count_samples(indices, batch)
        totals.batches += 1
        if progress.done == 2:
            self._count_as_begun()
        if worker is not None and not self._workers.batches:
            # After a change to the dataset, they have started in mid-epoch.
            totals.workers, (totals.obstacle, totals.is_light) = stats.worker_count, stats.assessment
            self._workers = WorkerMeters(totals.workers, self._ended - waited)
        if worker is not None:
            self._workers.batches[worker] += 1
        if seen.doctor:
            self._record.guard(self._examine, seen, stats, indices, worker, batch)

    def failed(self, error: BaseException) -> Exception | None:
        """Returns a clearer error to raise in its place, if there is one."""
        if self._seen:
            self._stop_waiting(self._seen)
        self.drop_audit()
        if type(stats := self._stats()) is not StockStats:
            return None
        # Bytes that were meant for another worker often make the very first batch fail.
        if self._seen and isinstance(error, Exception):
            self._record.guard(self._check_files, stats)
        return stats.failed(error, self.progress.key.label)

    def drop_audit(self) -> None:
        """After an error or an interrupt. Its coverage would count what was not recorded against the sampler."""
        self._auditor = None

    def close(self, exhausted: bool = False, late: bool = False) -> None:
        """It is `late` if the loop may have ended long ago. So it is if the iterator was collected in a cycle."""
        if (seen := self._seen) is None:
            return
        record, progress, auditor, late = self._record, self.progress, self._auditor, late or self._stats() is None
        # An interrupt in here makes this run again.
        self.drop_audit()
        self._stop_waiting(seen)
        if auditor and (not late or progress.done == 1):
            record.guard(auditor.note_loop_body)
        self._ended = self._ended if late else time.monotonic()
        complete = exhausted or progress.done == self._length
        progress.state = LoopState.FINISHED if complete else LoopState.LEFT
        progress.workers = tuple(worker.ended(complete) for worker in self._workers.read(self._stats()))
        if complete and progress.done < 2:
            self._count_as_begun()
        if complete or progress.done > 1:
            if auditor:
                record.guard(auditor.finish, complete)
            startup = max((each.startup or 0.0 for each in progress.workers), default=0.0)
            record.count_end(complete and not self._is_resumed, startup)
        _log.debug("epoch of %s: %s after %d batches", progress.key.label, progress.state.name, progress.done)
        self._seen = record.ignoring = None
        seen.running.discard(self.abandon)
        if exhausted and auditor:
            seen.consult()

    def abandon(self) -> None:
        self.guard(self.close, False, True)

    def snapshot(self) -> LoopSnapshot:
        now, asked_at, found = time.monotonic(), self._asked_at, dataclasses.replace(self.progress)
        if found.state is LoopState.RUNNING:
            found.workers = self._workers.read(self._stats())
        # A loop that counts its batches never asks for the one after the last.
        if found.done == found.total and asked_at is None:
            found.state = LoopState.FINISHED
        found.seconds = (now if found.state is LoopState.RUNNING else self._ended) - self._started
        found.waited += 0 if asked_at is None else now - asked_at
        if self._bar:
            found.caption, found.note = self._bar.progress.caption, self._bar.progress.note
        return found

    def _enter(self, seen: Observation) -> None:
        """An epoch from an earlier run shows again. It is neither audited nor counted: some ranks may be past it."""
        self._seen, self._record, self._auditor = seen, seen.record(self.progress.key), None
        self.guard, self._record.ignoring = seen.loader_guard, ignoring.CodesInForce()
        self.progress.state, self.progress.epoch = LoopState.RUNNING, self._record.totals.begun + 1
        seen.running.add(self.abandon)
        if seen.shows_all or self._bar:
            seen.show(self)

    def _examine(self, seen: Observation, stats: Any, indices: Any, worker: int | None, batch: Any) -> None:
        totals, has_news = self._record.totals, False
        if type(stats) is StockStats and stats.staleness and not totals.stale:
            totals.stale = stats.staleness.find(thoroughly=totals.persistent and self.progress.done == 1)
            has_news = bool(totals.stale)
        if type(stats) is StockStats and stats.files:
            has_news |= self._check_files(stats)
        if self._auditor:
            self._auditor.note_batch(stats, self.progress, indices, worker, batch)
        if has_news or self._ended > seen.consult_at:
            seen.consult()

    def _check_files(self, stats: StockStats) -> bool:
        if name := stats.shared_file():
            self._record.totals.shared_file = name
        return bool(name)

    def _count_as_begun(self) -> None:
        if not self._is_resumed:
            self._record.totals.begun += 1
            self._record.unfinished += 1

    def _stop_waiting(self, seen: Observation) -> float:
        asked_at, self._asked_at, seen.waiting_since = self._asked_at, None, None
        if asked_at is None:
            return 0.0
        self._ended = time.monotonic()
        self.progress.waited += self._ended - asked_at
        return self._ended - asked_at

    def _count_samples(self, indices: Any, batch: Any) -> int:
        if not self._iterable:
            return lengths.of_map(indices) or 1 if issubclass(type(indices), _INDEX_LISTS) else 1
        # The last batch may be short.
        most = self.progress.key.batch_size or 1
        return min(most, lengths.of_map(next(digests.parts_of(batch), ())) or most) if most > 1 else 1
