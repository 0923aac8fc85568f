"""Reduce a metric's values, however many, to a fixed number of points."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

MOST_POINTS = 120


class Point(NamedTuple):
    """A stretch of steps on all ranks. `mean` is NaN if it has no finite value, and `broken` if it has any other."""

    step: float
    mean: float
    low: float
    high: float
    broken: bool


class CurveSnapshot(NamedTuple):
    name: str
    points: tuple[Point, ...]
    # The last step, and the mean of the ranks' last values.
    step: float
    latest: float
    # The first step with a NaN or an infinity.
    broken_at: float | None = None


class Curve:
    def __init__(self, name: str) -> None:
        self._name = name
        # Steps need not be whole numbers.
        self._width = 2.0**-20
        # Columns for each stretch: its number, then sums of steps, of rows, of finite values and of their count,
        # then the least and the greatest.
        self._table: Any = ()
        self._latest: dict[int, tuple[float, float]] = {}
        self._broken_at = math.inf

    def add(self, rank: int, steps: Any, values: Any) -> None:
        import numpy as np  # Only now, since loading the extension must not import it.

        steps, values = np.asarray(steps), np.asarray(values)
        finite = np.isfinite(values)
        self._broken_at = min(self._broken_at, steps[~finite].min(initial=math.inf))
        self._latest[rank] = (float(steps[-1]), float(values[-1]))
        bounds = (np.where(finite, values, np.inf), np.where(finite, values, -np.inf))
        sums = (steps, np.ones(len(steps)), np.where(finite, values, 0), finite)
        rows = np.column_stack([np.floor(steps / self._width), *sums, *bounds])
        table = np.vstack([np.reshape(self._table, (-1, 7)), rows])
        while np.ptp(table[:, 0]) >= MOST_POINTS:
            doublings = max(1, int(math.log2(np.ptp(table[:, 0]) / MOST_POINTS)))
            self._width *= 2**doublings
            table[:, 0] = np.floor(table[:, 0] / 2**doublings)
        table = table[np.argsort(table[:, 0], kind="stable")]
        stretches, starts = np.unique(table[:, 0], return_index=True)
        with np.errstate(over="ignore", invalid="ignore"):
            merged = np.add.reduceat(table[:, 1:5], starts)
        lows, highs = np.minimum.reduceat(table[:, 5], starts), np.maximum.reduceat(table[:, 6], starts)
        self._table = np.column_stack([stretches, merged, lows, highs])

    def snapshot(self) -> CurveSnapshot:
        points = tuple(
            Point(steps / rows, min(high, max(low, total / count)) if count else math.nan, low, high, count < rows)
            for _, steps, rows, total, count, low, high in self._table.tolist()
        )
        steps, values = zip(*self._latest.values(), strict=True)
        broken_at = None if self._broken_at == math.inf else float(self._broken_at)
        return CurveSnapshot(self._name, points, max(steps), sum(values) / len(values), broken_at)
