"""Reduce a metric's values, however many, to a fixed number of points.

Values are only collected until there are many, or until someone draws them. So a metric that is not being drawn costs
next to nothing, and drawing one takes the same time however long the run has been.
"""

from __future__ import annotations

import functools
import math
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MOST_POINTS = 120
_MOST_PENDING = 1024


class Points(NamedTuple):
    """Arrays with an item for each stretch of steps, from `first` to `last`, on all ranks.

    `mean`, `low` and `high` are those of its finite values, or NaN if it has none. It is `broken` if it has any other.
    """

    first: Any
    last: Any
    mean: Any
    low: Any
    high: Any
    broken: Any

    @property
    def step(self) -> Any:
        return self.first / 2 + self.last / 2


@dataclass(frozen=True, eq=False)
class CurveSnapshot:
    """A curve gives the same one until it has more values, so that what is drawn from it can be kept."""

    name: str
    is_one_step: bool
    # The last step, and the mean of the ranks that logged it.
    step: float
    latest: float
    # The first step with a NaN or an infinity.
    broken_at: float | None
    # The arguments of `_merged`.
    parts: tuple[Any, array[float], array[float]] = field(repr=False)

    @functools.cached_property
    def points(self) -> Points:
        import numpy as np

        first, low, last, high, total, finite, count = _merged(*self.parts)
        low, high = np.where(finite, (low, high), np.nan)
        with np.errstate(invalid="ignore"):
            # Rounding, or a sum that has overflowed, could put it outside.
            mean = np.fmin(high, np.fmax(low, total / finite))
        return Points(first, last, np.where(finite, mean, np.nan), low, high, finite < count)


class Curve:
    def __init__(self, name: str) -> None:
        self._name = name
        self._stretches: Any = None
        self._steps, self._values = array("d"), array("d")
        self._latest: dict[int, tuple[float, float]] = {}
        self._broken_at: float | None = None
        self._snapshot: CurveSnapshot | None = None

    @property
    def nbytes(self) -> int:
        """At most, with its snapshot and its points."""
        points = min(MOST_POINTS, len(self._steps)) if self._stretches is None else MOST_POINTS
        return 8 * (4 * len(self._steps) + 13 * points)

    def add(self, rank: int, steps: array[float], values: array[float], all_finite: bool = False) -> None:
        """The caller may know that they are `all_finite`, which saves looking."""
        if not all_finite:
            import numpy as np  # Only now, since loading the extension must not import it.

            if len(broken := np.asarray(steps)[~np.isfinite(values)]):
                self._broken_at = float(broken.min(initial=math.inf if self._broken_at is None else self._broken_at))
        self._latest[rank], self._snapshot = (steps[-1], values[-1]), None
        self._steps += steps
        self._values += values
        if len(self._steps) > _MOST_PENDING:
            self._stretches = _merged(self._stretches, self._steps, self._values)
            self._steps, self._values = array("d"), array("d")

    def snapshot(self) -> CurveSnapshot:
        if self._snapshot is None:
            step = max(step for step, _ in self._latest.values())
            values = [value for own, value in self._latest.values() if own == step]
            parts = self._stretches, self._steps[:], self._values[:]
            is_one_step = self._stretches is None and all(each == step for each in self._steps)
            latest = sum(value / len(values) for value in values)
            self._snapshot = CurveSnapshot(self._name, is_one_step, step, latest, self._broken_at, parts)
        return self._snapshot


def _merged(stretches: Any, steps: array[float], values: array[float]) -> Any:
    """The `stretches` with these values added.

    The rows are the least step and value, the greatest of each, the sum and the count of finite values, and the count.
    """
    import numpy as np

    finite = np.isfinite(values)
    known = np.where(finite, values, np.nan)
    table = np.array([steps, known, steps, known, np.where(finite, values, 0), finite, np.ones(len(steps))])
    table = table if stretches is None else np.hstack([stretches, table])
    # A power of two, so that stretches are merged whole as the run grows.
    first, last = float(table[0].min()), float(table[2].max())
    width = 2.0 ** (math.frexp(max(last / MOST_POINTS - first / MOST_POINTS, abs(last) * 2.0**-52, 1e-9))[1] - 1)
    while last // width - first // width >= MOST_POINTS:
        width *= 2
    numbers = (np.floor(table[0] / width) - first // width).astype(np.uint8)
    order = np.argsort(numbers, kind="stable")
    table, starts = table.take(order, axis=1), np.flatnonzero(np.diff(numbers[order].astype(int), prepend=-1))
    with np.errstate(over="ignore", invalid="ignore"):
        rules = ((np.fmin, table[:2]), (np.fmax, table[2:4]), (np.add, table[4:]))
        return np.vstack([rule.reduceat(rows, starts, axis=1) for rule, rows in rules])
