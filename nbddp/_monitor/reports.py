"""What a process is doing at one moment, and the kernel's snapshot of all of them."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .aggregate.curves import CurveSnapshot
from .doctor.case import Finding
from .doctor.evidence import Evidence, LoopKey
from .metric_log import Tables


class LoopState(enum.Enum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    LEFT = enum.auto()  # Before its end. A later cell may go on with its iterator.


class WorkerSnapshot(NamedTuple):
    """One of a loader's workers, in the present epoch."""

    batches: int
    # "starting", "working" or "idle"; then "done", "stopped" or "dead".
    state: str
    # The seconds that it took to start.
    startup: float | None = None
    # In cores.
    cpu: float | None = None
    memory: int | None = None

    def ended(self, complete: bool) -> WorkerSnapshot:
        """Once the epoch is over. It is done only if that was `complete`."""
        return self._replace(state="dead" if self.state == "dead" else "done" if complete else "stopped", cpu=None)


@dataclass
class LoopSnapshot:
    """A loader or a bar, on one rank. The loop counts in one of these, and reports copies."""

    key: LoopKey
    done: int
    total: int | None
    seconds: float = 0.0
    state: LoopState = LoopState.RUNNING
    # A loader's epoch in this run, from 1. A bar has none.
    epoch: int | None = None
    samples: int = 0
    # The seconds spent waiting for the loader.
    waited: float = 0.0
    workers: tuple[WorkerSnapshot, ...] = ()
    # The user's own words.
    caption: str = ""
    note: str = ""
    unit: str = ""
    # What `done` was when `seconds` was 0.
    initial: int = 0

    def ended(self) -> LoopSnapshot:
        """Once its rank's part of the run is over. One that died, or was given up on, last reported it as running."""
        complete = self.state is LoopState.FINISHED
        workers = tuple(worker.ended(complete) for worker in self.workers)
        return replace(self, state=self.state if complete else LoopState.LEFT, workers=workers)


class Vitals(NamedTuple):
    # "running", "waits for data" or "waits for ranks".
    state: str = "running"
    memory: int | None = None
    gpu_memory: int | None = None
    # The share of the last seconds spent in backward passes and collectives, where a rank waits for the others.
    syncing: float | None = None


@dataclass(frozen=True)
class Report:
    """All that one process has to say of the run so far. `tables` has only what was logged since the last one."""

    loops: tuple[LoopSnapshot, ...] = ()
    vitals: Vitals = field(default_factory=Vitals)
    tables: Tables = field(default_factory=dict)
    evidence: Evidence | None = None


class RankSnapshot(NamedTuple):
    host: str = ""
    vitals: Vitals = Vitals()
    # Once its part of the run is over: "done", "failed", "stopped" or "dead".
    ending: str | None = None
    line: str = ""
    straggles: bool = False

    @property
    def state(self) -> str:
        return self.ending or self.vitals.state


class Section(NamedTuple):
    """One loop, on all ranks that run it."""

    title: str
    loops: Mapping[int, LoopSnapshot]
    coverage: str = ""


@dataclass(frozen=True)
class RunSnapshot:
    """What there is to show. Without `ranked`, the only process is the kernel."""

    ranks: Mapping[int, RankSnapshot] = field(default_factory=dict)
    sections: tuple[Section, ...] = ()
    curves: tuple[CurveSnapshot, ...] = ()
    findings: tuple[Finding, ...] = ()
    ranked: bool = True
    over: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.sections or self.curves)


LabelledRun = tuple[str, RunSnapshot]
