"""One pass over a loader: count and time it, and note what the loop does between its batches."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import data

from ..._compat import torch_training
from ..._data import lengths
from ..._fail_soft import raise_if_from_handler
from ..._introspect import notebook
from ..doctor.evidence import Key, Totals
from ..reports import LoopSnapshot, WorkerSnapshot
from . import digests, labels
from .audits import Auditor
from .loader_sources import OwnSource, Source
from .stock_loader import StockSource
from .vitals import Gauge

if TYPE_CHECKING:
    from .bars import Bar
    from .observation import Observation

_ALWAYS_AUDITED = 4
_GAPS_NOTED = 8
# Between a pass's start and its end, the doctor hears of it after these batches and each eighth, unless it just has.
_AUDITED_AT = frozenset(4**power for power in range(2, 32))
_AUDIT_SECONDS = 0.5
_SEVERAL = (list, range, np.ndarray, torch.Tensor)
# A batch that is followed by more steps than this was not what they trained on.
_MOST_STEPS_FOR_A_BATCH = 8


class Ledger:
    """All passes over one loader in one run."""

    def __init__(self, key: Key, may_audit: bool) -> None:
        self.totals, self._may_audit = Totals(key), may_audit
        self.serial = 0
        # Those begun since the last complete one.
        self.unfinished = 0
        self.batches = self.current = 0
        self.waited = 0.0

    def is_due_for_audit(self) -> bool:
        """Later passes are audited ever more seldom."""
        laps = self.totals.laps
        is_its_turn = laps < _ALWAYS_AUDITED or not laps & (laps - 1)
        return self._may_audit and is_its_turn and self.unfinished < _ALWAYS_AUDITED

    def is_peeked_at_often(self) -> bool:
        """Some loops take each batch with `next(iter(loader))`."""
        return self.serial - self.totals.begun >= _ALWAYS_AUDITED

    def add(self, **amounts: float) -> None:
        self.note(**{name: getattr(self.totals, name) + amount for name, amount in amounts.items()})

    def note(self, **facts: Any) -> None:
        self.totals = dataclasses.replace(self.totals, **facts)

    def snapshot(self) -> Totals:
        return dataclasses.replace(self.totals, batches=self.batches, current=self.current, waited=self.waited)


def begin(seen: Observation, loader: Any, stock_iter: Any, own: bool) -> Any:
    """Call `stock_iter(loader)`, and watch what it returns."""
    __tracebackhide__ = True
    if own and isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe):
        return stock_iter(loader)  # It asks the stock loader, and so comes here again.
    size = 0 if isinstance(loader.dataset, data.IterableDataset) else lengths.of_map(loader.dataset)
    batch_size = loader.batch_size if isinstance(loader.batch_size, int) else 0
    ledger = seen.ledger(Key(labels.of_loader(loader), size, batch_size, type(loader.sampler).__name__))
    started, wall = time.monotonic(), time.time()
    source: Source | None
    if own:
        iterator = stock_iter(loader)
        source = OwnSource(iterator)
    else:
        probe = seen.doctor and ledger.is_due_for_audit() and not ledger.is_peeked_at_often()
        iterator, source = StockSource.begin(loader, stock_iter, doctor=seen.doctor, probe=probe)
    if source:
        source.watched = Watched(seen, ledger, loader, source, started, wall)
    return iterator


class Watched:
    """It keeps neither the loader nor its workers alive."""

    def __init__(self, seen: Observation, ledger: Ledger, loader: Any, source: Source, started: float, wall: float):
        self.key = ledger.totals.key
        self._source = weakref.ref(source)
        self._bar: Bar | None = seen.claim_bar(loader)
        self._total = source.total if self._bar is None or self._bar.total is None else self._bar.total
        self._length, self._iterable = source.total, isinstance(loader.dataset, data.IterableDataset)
        self._batched = loader.batch_sampler is not None
        self._started = self._ended = self._audited = started
        self._wall = wall
        self._state = "running"
        self._batches = self._samples = 0
        self._waited = time.monotonic() - started
        self._asked_at: float | None = None
        self._workers = [WorkerSnapshot(0, "starting")] * loader.num_workers
        self._by_worker = [0] * loader.num_workers
        self._gauges = [Gauge() for _ in self._by_worker]
        # What had happened by the time that the last batch was handed over, and what the loop has done since.
        self._mark: tuple[int, int] | None = None
        self._trainee: int | None = None
        self._with_gradients: tuple[bool, ...] = ()
        self._evaluating = self._told_of_training = self._is_complete = False
        self._seen: Observation | None = None
        self._auditor: Auditor | None = None
        self._enter(seen, ledger)
        ledger.note(workers=loader.num_workers, own=source.own, persistent=loader.persistent_workers and not source.own)
        if seen.doctor and ledger.is_due_for_audit():
            ledger.serial += 1
            with self._harmless():
                self._auditor = Auditor(ledger.totals, ledger.serial, loader, source, seen.has_peers)
                if not ledger.is_peeked_at_often():
                    self._auditor.look_at_dataset()

    @property
    def is_orphaned(self) -> bool:
        return self._source() is None

    @property
    def has_more(self) -> bool:
        """Whether another batch is sure to come. The first is not counted on, since it can take the longest."""
        return not self._iterable and 0 < self._batches < (self._length or 0)

    # --- In the loop's thread ---

    def ask(self, seen: Observation) -> None:
        if self._is_complete:
            return
        if seen is not self._seen:
            # A pass from an earlier run shows again, and is not audited.
            self._state, self._mark = "running", None
            self._enter(seen, seen.ledger(self.key))
        if seen.doctor and (source := self._source()):
            self._account()
            source.asking()
        self._asked_at = seen.waiting_since = time.monotonic()

    def took(self, batch: Any) -> None:
        seen, source = self._seen, self._source()
        if seen is None or source is None:
            return
        waited = self._stop_waiting(seen)
        # Each worker's first batch includes its start, which is another matter.
        self._ledger.waited += waited if self._batches >= len(self._by_worker) else 0
        indices, worker = source.taken()
        self._batches += 1
        self._ledger.batches += 1
        self._ledger.current = self._batches
        self._samples += self._count(indices, batch)
        if self._batches == 2:
            self._count_as_begun()
        if worker is not None:
            self._by_worker[worker] += 1
        if seen.doctor:
            self._examine(seen, source, indices, worker, batch)
            self._mark = (seen.training.steps, torch_training.autograd_nodes())

    def failed(self, error: BaseException) -> None:
        if self._seen:
            self._stop_waiting(self._seen)
        # Its coverage would count the batch that was lost against the sampler.
        self._auditor = None
        if source := self._source():
            source.failed(error, self.key.label)

    def close(self, exhausted: bool = False, late: bool = False) -> None:
        """It is `late` if the loop may have ended long ago."""
        seen = self._seen
        if seen is None:
            return
        self._stop_waiting(seen)
        if seen.doctor and (not late or self._batches == 1):
            self._account()
        self._ended = self._ended if late else time.monotonic()
        complete = self._is_complete = exhausted or (not self._iterable and self._batches == self._length)
        self._state = "finished" if complete or self._batches == self._total else "left"
        self._look_at_workers()
        if complete and self._batches < 2:
            self._count_as_begun()
        if complete or self._batches > 1:
            self._send_audit(seen, complete)
            startup = max((each.startup or 0.0 for each in self._workers), default=0.0)
            self._ledger.add(laps=complete, starts=bool(startup), starting=startup)
            self._ledger.note(slowest_start=max(startup, self._ledger.totals.slowest_start))
            self._ledger.unfinished *= not complete
        has_news = self._auditor is not None
        self._seen = self._auditor = None
        seen.closed(self)
        if exhausted and has_news:
            seen.consult()

    def _enter(self, seen: Observation, ledger: Ledger) -> None:
        self._seen, self._ledger, self._auditor = seen, ledger, None
        self._epoch = ledger.totals.begun + 1
        seen.opened(self, shown=seen.shows_all or self._bar is not None)

    def _count_as_begun(self) -> None:
        self._ledger.add(begun=1)
        self._ledger.unfinished += 1

    def _stop_waiting(self, seen: Observation) -> float:
        asked_at, self._asked_at, seen.waiting_since = self._asked_at, None, None
        if asked_at is None:
            return 0.0
        self._ended = time.monotonic()
        self._waited += self._ended - asked_at
        return self._ended - asked_at

    def _count(self, indices: Any, batch: Any) -> int:
        if self._iterable:
            # Its last batch may be short.
            found = [lengths.of_map(part) for part in digests.parts_of(batch)[:1]] if self._batched else [1]
            most = self.key.batch_size or 1
            return found[0] if found and 0 < found[0] <= most else most
        return lengths.of_map(indices) or 1 if isinstance(indices, _SEVERAL) else 1

    def _examine(self, seen: Observation, source: Source, indices: Any, worker: int | None, batch: Any) -> None:
        news = bool(source.stale) and self._ledger.totals.stale is None
        if news:
            self._ledger.note(stale=source.stale)
        # Ranks that are about to hang or to crash must have said so first.
        urgent = self._trainee is not None and not self._told_of_training and self._ledger.totals.begun == 1
        self._told_of_training |= urgent
        if auditor := self._auditor:
            count = self._batches
            try:  # As _harmless(), which is too slow for every batch.
                auditor.took(indices, worker, batch)
                if count <= auditor.settles_at:
                    auditor.draws += source.draws(worker)
            except Exception as error:
                self._give_up(error)
            if urgent or count == auditor.settles_at or self._is_audit_due(count):
                self._send_audit(seen, complete=False)
                news = True
        if news or urgent or seen.is_due_for_consultation():
            seen.consult(urgent)

    def _is_audit_due(self, count: int) -> bool:
        if count == 2:
            return self._epoch == 1
        eighth = self._length is not None and self._length > 64 and count % (self._length // 8) == 0
        return (eighth or count in _AUDITED_AT) and self._ended - self._audited > _AUDIT_SECONDS

    def _account(self) -> None:
        """For the time since the last batch."""
        mark, self._mark = self._mark, None
        if mark is None or self._trainee is not None or (seen := self._seen) is None:
            return
        with_gradients = torch_training.autograd_nodes() != mark[1]
        self._with_gradients += (with_gradients,) * (len(self._with_gradients) < _GAPS_NOTED)
        if not torch.is_grad_enabled():
            self._evaluating = True
        elif 0 < seen.training.steps - mark[0] <= _MOST_STEPS_FOR_A_BATCH:
            self._trainee = seen.training.latest
        elif with_gradients and self._auditor and self._batches <= 2:
            with self._harmless():
                self._trainee = seen.training.trained_by_hand(first=self._batches == 1)
        elif self._auditor and self._batches == 1:
            values = list(notebook.namespace().values())
            self._evaluating = any(issubclass(type(each), torch.nn.Module) and not each.training for each in values)

    def _send_audit(self, seen: Observation, complete: bool) -> None:
        source, self._audited = self._source(), self._ended
        with self._harmless():
            if self._auditor:
                audit = self._auditor.audit(
                    lap=self._ledger.totals.laps,
                    complete=complete,
                    batches=self._batches,
                    samples=self._samples,
                    padding=source.padding if source else 0,
                    trainee=self._trainee,
                    with_gradients=self._with_gradients,
                    evaluating=self._evaluating,
                )
                seen.audits[self.key, audit.serial] = audit

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """Users' datasets and samplers can be anything, and what we fail to make of one must not stop training."""
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._auditor = None
        raise_if_from_handler(error)
        if self._seen:
            self._seen.blind[self.key] = f"`{self.key.label}` was not examined: {type(error).__name__}: {error}"

    # --- From any thread ---

    def snapshot(self) -> LoopSnapshot:
        running, now, asked_at = self._state == "running", time.monotonic(), self._asked_at
        if running:
            self._look_at_workers()
        # A loop that counts its batches never asks for the one after the last.
        spent = running and self._batches == self._total and asked_at is None
        return LoopSnapshot(
            key=self.key,
            done=self._batches,
            total=self._total,
            seconds=(now if running and not spent else self._ended) - self._started,
            state="finished" if spent else self._state,
            epoch=self._epoch,
            samples=self._samples,
            waited=self._waited + (0 if asked_at is None else now - asked_at),
            workers=tuple(self._workers),
            caption=self._bar.caption if self._bar else "",
            note=self._bar.note if self._bar else "",
        )

    def _look_at_workers(self) -> None:
        source = self._source()
        found = dict(enumerate(source.workers())) if source else {}
        rows = []
        for number, old in enumerate(self._workers):
            pid, state, ready_at = found.get(number, (None, old.state, None))
            # A worker that was ready before this pass began cost it nothing.
            startup = old.startup if ready_at is None else max(0.0, ready_at - self._wall)
            cpu, memory = self._gauges[number].read(pid)
            state = state if self._state == "running" or state == "dead" else "done"
            rows.append(WorkerSnapshot(self._by_worker[number], state, startup, cpu, memory))
        self._workers = rows
