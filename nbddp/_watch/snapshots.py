"""What is known about a loader at one moment."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerSnapshot:
    """One of a loader's workers, in the present pass."""

    batches: int
    # "starting", "working", "idle", "done" or "dead".
    state: str


@dataclass(frozen=True)
class LoaderSnapshot:
    """One loader on one rank."""

    label: str
    # Counts the passes in this cell, from 1.
    epoch: int
    batches: int
    total: int | None
    seconds: float
    finished: bool
    workers: tuple[WorkerSnapshot, ...] = ()


@dataclass(frozen=True)
class Report:
    """All that one process has to say of the run so far."""

    loaders: tuple[LoaderSnapshot, ...]
