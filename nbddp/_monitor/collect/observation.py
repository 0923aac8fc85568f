"""What one process records of one run."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ... import distributed
from .. import ignoring
from ..doctor.evidence import ALWAYS_AUDITED, Audit, Evidence, LoaderTotals, LoopKey
from ..guard import Guard
from ..metric_log import MetricLog
from ..reports import LoopSnapshot, LoopState, Report, Vitals
from . import vitals

if TYPE_CHECKING:
    from .training import StepTracker

MOST_SHOWN = 6
_MOST_AUDITED, _MOST_LOADERS = 16, 32
_CONSULT_SECONDS = 5.0


class RunListener(Protocol):
    """Both are called in the thread that runs the user's code."""

    def appeared(self) -> None:
        """The run has its first bar or logged value."""

    def consult(self, urgent: bool) -> None:
        """There is news for the doctor. It is `urgent` if the process may not live to its next report."""


class ShownLoop:
    """A bar, or an epoch of a loader."""

    progress: LoopSnapshot
    guard: Guard
    # Whether it is a bar around a loader, whose epoch shows in its place.
    is_replaced = False

    def snapshot(self) -> LoopSnapshot:
        raise NotImplementedError


class LoaderRecord:
    """All epochs of one loader in one run. `guard` is for what the doctor does with it."""

    def __init__(self, key: LoopKey, may_audit: bool) -> None:
        self.totals, self._may_audit = LoaderTotals(key), may_audit
        self.guard = Guard(f"examine `{key.label}`")
        # The epochs that were audited, and those that were begun since the last complete one.
        self.audited = self.unfinished = 0
        # That of the last audit.
        self.sampler: Callable[[], object] = lambda: None
        # The codes that were silenced during all epochs that have ended, and during the one that is under way.
        self._ignored: frozenset[str] | None = None
        self.ignoring: ignoring.CodesInForce | None = None

    @property
    def ignored(self) -> frozenset[str]:
        now = self.ignoring
        known = [codes for codes in (self._ignored, now.codes if now else None) if codes is not None]
        return frozenset.intersection(*known) if known else frozenset()

    def count_end(self, complete: bool, startup: float) -> None:
        """`startup` is the time that the epoch's workers took to start."""
        totals = self.totals
        self._ignored = self.ignored
        totals.completed += complete
        totals.starts += bool(startup)
        totals.starting += startup
        totals.slowest_start = max(startup, totals.slowest_start)
        self.unfinished *= not complete

    def is_due_for_audit(self) -> bool:
        """After the first epochs, only those whose number is a power of two are."""
        count = self.totals.completed
        is_due = count < ALWAYS_AUDITED or not count & (count - 1)
        return self._may_audit and is_due and self.unfinished < ALWAYS_AUDITED

    def is_due_for_costly_checks(self) -> bool:
        """Not in a loop that takes each batch with `next(iter(loader))`."""
        return self.is_due_for_audit() and self.audited - self.totals.begun < ALWAYS_AUDITED


class Observation:
    """With `shows_all`, every loader gets a bar, and else only those that were given to `progress`.

    A run that is nested in an `outer` one logs to that one's metrics.
    """

    def __init__(
        self, listener: RunListener, *, doctor: bool, shows_all: bool, has_peers: bool, outer: Observation | None = None
    ) -> None:
        self.outer = outer
        self.listener, self.doctor, self.shows_all, self.has_peers = listener, doctor, shows_all, has_peers
        self.loader_guard, self.bar_guard = Guard("watch the loaders"), Guard("follow a progress bar")
        self.step_guard, self._model_guard = Guard("examine an optimizer"), Guard("examine the models")
        self._report_guard = Guard("report on this run")
        self._started = time.monotonic()
        # By then a loop consults the doctor even without news, since some findings depend on time.
        self.consult_at = self._started + _CONSULT_SECONDS
        self._has_appeared = False
        self._ignoring = ignoring.CodesInForce()
        self._usage = vitals.UsageMeter()
        self._loaders: dict[LoopKey, LoaderRecord] = {}
        self.metrics: MetricLog = outer.metrics if outer else MetricLog()
        self.shown: dict[LoopKey, ShownLoop] = {}
        # The `abandon` of each epoch that is under way.
        self.running: set[Callable[[], None]] = set()
        # Bars whose iterable is a loader, by its id. Its epochs take their captions. (tqdm.auto begins two epochs.)
        self.bars: dict[int, ShownLoop] = {}
        # Those that were not yet reported, by loader and serial.
        self.audits: dict[tuple[LoopKey, int], Audit] = {}
        self.waiting_since: float | None = None

    @functools.cached_property
    def training(self) -> StepTracker:
        from .training import StepTracker  # It imports torch, which `log` and `progress` do without.

        return StepTracker(self.has_peers)

    @property
    def has_news(self) -> bool:
        return bool(self._has_appeared or self._loaders or vars(self).get("training"))

    @property
    def is_a_run(self) -> bool:
        """As opposed to a cell that only took a loader's first batch."""
        begun = any(each.totals.begun for each in list(self._loaders.values()))
        return begun or self._has_appeared or bool(vars(self).get("training"))

    def record(self, key: LoopKey) -> LoaderRecord:
        if key not in self._loaders:
            # Some cells make a loader for each document. Only the first are audited, and only the last counted too.
            if len(self._loaders) >= _MOST_LOADERS:
                self._loaders.pop(list(self._loaders)[_MOST_AUDITED], None)
            self._loaders[key] = LoaderRecord(key, may_audit=self.doctor and len(self._loaders) < _MOST_AUDITED)
        return self._loaders[key]

    def show(self, loop: ShownLoop) -> None:
        """In the place of the last loop with its key. Outer loops begin first, and so stay on top."""
        if loop.progress.key not in self.shown and len(self.shown) >= MOST_SHOWN:
            over = [key for key, each in list(self.shown.items()) if each.snapshot().state is not LoopState.RUNNING]
            del self.shown[(over or list(self.shown))[0]]
        self.shown[loop.progress.key] = loop
        self.appear()

    def appear(self) -> None:
        if not self._has_appeared:
            self._has_appeared = True
            Guard("show progress")(self.listener.appeared)

    def stepped(self, optimizer: Any, finished: bool) -> None:
        if self.training.stepped(optimizer, finished):
            self.consult()

    def consult(self, urgent: bool = False) -> None:
        self.consult_at = time.monotonic() + _CONSULT_SECONDS
        self.listener.consult(urgent)

    def end(self, ok: bool) -> None:
        """In the thread that ran the user's code, before the last report."""
        for abandon in list(self.running):
            abandon()
        self.bars.clear()
        self.metrics.settle(wait=ok)
        if self.doctor and self.has_peers:
            self._model_guard(lambda: self.training.conclude(ok))

    def report(self, state: str = "running", syncing: float | None = None) -> Report:
        """From any thread, but from one at a time."""
        loops = tuple(filter(None, [loop.guard(loop.snapshot) for loop in list(self.shown.values())]))
        own = self._report_guard(self._vitals, state, syncing) if loops else None
        evidence = self._report_guard(self._evidence) if self.doctor else None
        return Report(loops, own or Vitals(), {} if self.outer else self.metrics.take_new(), evidence)

    def _vitals(self, state: str, syncing: float | None) -> Vitals:
        return Vitals(state, self._usage.read(os.getpid())[1], vitals.gpu_memory(), syncing)

    def _evidence(self) -> Evidence:
        audits = tuple(self.audits.pop(place) for place in list(self.audits))
        # After the audits, so that no audit arrives before what it refers to. Counts that have stopped would mislead.
        records = [] if self.loader_guard.failure else list(self._loaders.values())
        totals = tuple(dataclasses.replace(each.totals, ignored=each.ignored) for each in records)
        evidence = Evidence(time.monotonic() - self._started, totals, audits)
        evidence.ignored, evidence.ever_ignored = ignoring.in_force(), self._ignoring.codes
        evidence.own_gpu = distributed.device().index if self.has_peers else None
        if "training" in vars(self):
            self.training.add_to(evidence)
        guards = {f"`{each.totals.key.label}` was": each.guard for each in records}
        guards |= {"The loaders were": self.loader_guard, "The models were": self._model_guard}
        guards["An optimizer was"] = self.step_guard
        evidence.failures = tuple(f"{words} not examined: {of.failure}" for words, of in guards.items() if of.failure)
        return evidence
