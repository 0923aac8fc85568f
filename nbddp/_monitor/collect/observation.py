"""All that one process sees of one run."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING, Any, Protocol

from ... import distributed
from ..._fail_soft import raise_if_from_handler
from ..doctor.evidence import Audit, Evidence, Key, Replica
from ..metric_log import MetricLog
from ..reports import LoopSnapshot, Report, Vitals
from . import labels, vitals

if TYPE_CHECKING:
    from .bars import Bar
    from .training import Training
    from .watched_epoch import Ledger, Watched

MOST_SHOWN = 6
_MOST_AUDITED, _MOST_LEDGERS = 16, 32
_CONSULT_SECONDS = 5.0


class Loop(Protocol):
    key: Key

    def snapshot(self) -> LoopSnapshot: ...


class Listener(Protocol):
    """Both are called in the thread that runs the user's code."""

    def appeared(self) -> None:
        """The run has its first thing to show."""

    def consult(self, urgent: bool) -> None:
        """There is news for the doctor. It is `urgent` if the process may not live to its next report."""


class Observation:
    """With `shows_all`, every loader gets a bar, and else only those that were given to `progress`."""

    def __init__(self, listener: Listener, *, doctor: bool, shows_all: bool, has_peers: bool) -> None:
        self._listener = listener
        self.doctor, self.shows_all, self.has_peers = doctor, shows_all, has_peers
        self._started = self._consulted = time.monotonic()
        self.journal = MetricLog()
        self._training: Training | None = None
        self._ledgers: dict[Key, Ledger] = {}
        self._shown: dict[Key, Loop] = {}
        self._open: set[Watched] = set()
        self._has_appeared = self._is_ending = False
        self._gauge = vitals.Gauge()
        self._replicas: tuple[Replica, ...] = ()
        self._model_gpus: frozenset[int] = frozenset()
        # Bars whose iterable is a loader, by its id. Its passes take their words. (tqdm.auto begins two.)
        self.bars: dict[int, Bar] = {}
        # Those that were not yet reported, by loader and serial.
        self.audits: dict[tuple[Key, int], Audit] = {}
        self.blind: dict[object, str] = {}
        self.waiting_since: float | None = None

    @property
    def training(self) -> Training:
        if self._training is None:
            from .training import Training

            self._training = Training(self.has_peers)
        return self._training

    @property
    def has_news(self) -> bool:
        return bool(self._has_appeared or self._ledgers or self._replicas or self._model_gpus or self._has_stepped)

    @property
    def is_more_than_a_look(self) -> bool:
        begun = any(each.totals.begun for each in list(self._ledgers.values()))
        return begun or self._has_appeared or self._has_stepped

    def ledger(self, key: Key) -> Ledger:
        from .watched_epoch import Ledger

        if key not in self._ledgers:
            # Some cells make a loader for each document. Only the first are audited, and only the last counted too.
            if len(self._ledgers) >= _MOST_LEDGERS:
                self._ledgers.pop(list(self._ledgers)[_MOST_AUDITED], None)
            self._ledgers[key] = Ledger(key, may_audit=len(self._ledgers) < _MOST_AUDITED)
        return self._ledgers[key]

    def claim_bar(self, loader: Any) -> Bar | None:
        bar = self.bars.get(id(loader))
        if bar:
            bar.is_claimed = True
        return bar

    def opened(self, watched: Watched, shown: bool) -> None:
        # An iterator that is collected as part of a cycle goes without a word.
        for gone in [each for each in list(self._open) if each.is_orphaned]:
            gone.close(late=True)
        self._open.add(watched)
        if shown:
            self.show(watched)

    def closed(self, watched: Watched) -> None:
        self._open.discard(watched)

    def show(self, loop: Loop) -> None:
        """In the place of the last loop with its key. Outer loops begin first, and so stay on top."""
        if loop.key not in self._shown and len(self._shown) >= MOST_SHOWN:
            over = [key for key, each in list(self._shown.items()) if each.snapshot().state != "running"]
            del self._shown[(over or list(self._shown))[0]]
        self._shown[loop.key] = loop
        self.appear()

    def hide(self, loop: Loop) -> None:
        if self._shown.get(loop.key) is loop:
            del self._shown[loop.key]

    def hide_all(self) -> None:
        self._shown = {}

    def appear(self) -> None:
        if not self._has_appeared:
            self._has_appeared = True
            self._listener.appeared()

    def stepped(self, optimizer: Any, finished: bool) -> None:
        if not self.doctor:
            return
        try:
            news = self.training.stepped(optimizer, finished)
        except Exception as error:
            raise_if_from_handler(error)
            self.blind["optimizer"] = f"An optimizer was not examined: {type(error).__name__}: {error}"
        else:
            if news:
                self.consult()

    def is_due_for_consultation(self) -> bool:
        return time.monotonic() - self._consulted > _CONSULT_SECONDS

    def consult(self, urgent: bool = False) -> None:
        self._consulted = time.monotonic()
        if self.doctor and not self._is_ending:
            self._listener.consult(urgent)

    def end(self, ok: bool) -> None:
        """In the thread that ran the user's code, before the last report."""
        self._is_ending = True
        for watched in list(self._open):
            watched.close(late=True)
        self.bars.clear()
        with contextlib.suppress(RuntimeError):  # After a CUDA error.
            self.journal.settle(wait=ok)
        if not (self.doctor and self.has_peers):
            return
        from . import wrapped_models

        try:
            if ok:
                self.training.conclude()
                self._replicas, self._model_gpus = wrapped_models.replicas(), _gpus_of_models()
        except Exception as error:
            self.blind["models"] = f"The models were not examined: {type(error).__name__}: {error}"
        finally:
            wrapped_models.forget_run()

    def report(self, state: str = "running", syncing: float | None = None) -> Report:
        """From any thread, but from one at a time."""
        loops = tuple(loop.snapshot() for loop in list(self._shown.values()))
        own = Vitals(state, self._gauge.read(os.getpid())[1], vitals.gpu_memory(), syncing) if loops else Vitals()
        return Report(loops, own, self.journal.news(), self._evidence() if self.doctor else None)

    def _evidence(self) -> Evidence:
        training = self._training
        return Evidence(
            seconds=time.monotonic() - self._started,
            audits=tuple(self.audits.pop(place) for place in list(self.audits)),
            # After the audits, so that no audit arrives before what it refers to.
            totals=tuple(ledger.snapshot() for ledger in list(self._ledgers.values())),
            trainees=training.trainees() if training else (),
            may_have_synced=training.may_have_synced() if training else True,
            replicas=self._replicas,
            own_gpu=distributed.device().index if self.has_peers else None,
            model_gpus=self._model_gpus | (training.gpus() if training else frozenset()),
            blind=tuple(self.blind.values()),
        )

    @property
    def _has_stepped(self) -> bool:
        return bool(self._training and self._training.steps)


def _gpus_of_models() -> frozenset[int]:
    """Also of those that are not trained."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return frozenset()
    gpus: set[int] = set()

    def note(value: Any) -> None:
        if issubclass(type(value), torch.nn.Module):
            gpus.update(weight.device.index for weight in value.parameters() if weight.is_cuda)

    labels.variables(note)
    return frozenset(gpus)
