"""Snapshots as text. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from .._words import counted
from .snapshots import LoaderSnapshot


def counts(loader: LoaderSnapshot) -> str:
    """As in "3/10 batches"."""
    if loader.total is None:
        return counted(loader.batches, "batch", "batches")
    return f"{loader.batches:,}/{counted(loader.total, 'batch', 'batches')}"


def pace(loader: LoaderSnapshot) -> str:
    """As in "12.5 batches/s, 0:42 left", or the time taken once the pass is over."""
    if not loader.batches or not loader.seconds:
        return ""
    rate = loader.batches / loader.seconds
    if loader.finished or loader.total is None or loader.batches >= loader.total:
        return f"{rate:,.1f} batches/s, {_clock(loader.seconds)}"
    return f"{rate:,.1f} batches/s, {_clock((loader.total - loader.batches) / rate)} left"


def loader_lines(loaders: Mapping[int, tuple[LoaderSnapshot, ...]]) -> list[str]:
    """A line for each rank's loaders, with counts but no times."""
    lines = []
    for rank, own in sorted(loaders.items()):
        for loader in own:
            shares = ", ".join(f"{worker.batches:,}" for worker in loader.workers)
            workers = f" (by worker: {shares})" if shares else ""
            lines.append(f"rank {rank}: {loader.label}, epoch {loader.epoch}, {counts(loader)}{workers}")
    return lines


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
