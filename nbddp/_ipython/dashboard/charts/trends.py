"""What a curve does apart from its noise and its spikes. Pure."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._monitor.aggregate.curves import CurveSnapshot

# Differences of such values do not overflow.
LARGEST = 1e300
# The first change may be this many times the next two.
_STEEPEST_START = 8
_FEWEST_FOR_SPIKES, _FEWEST_FOR_SMOOTHING = 5, 16
# A curve wants a log scale if it spans this factor, and spends half of its time in this share of a linear one.
_LOG_FACTOR, _LOG_SHARE = 30, 0.1


class Trend(NamedTuple):
    # The least and the greatest value that is no spike, and the least such value above 0 (or NaN).
    low: float
    high: float
    least_positive: float
    wants_log: bool
    # The smoothed means, or None for a curve that is too short or has no noise, such as a schedule.
    smoothed: Any


@functools.lru_cache(maxsize=256)
def of(curve: CurveSnapshot) -> Trend | None:
    """None if it has no finite value."""
    points = curve.points
    known = ~np.isnan(points.mean)
    if not known.any():
        return None
    rows = np.clip([points.low[known], points.mean[known], points.high[known]], -LARGEST, LARGEST)
    usual = _without_spikes(rows)
    means, top = usual[1], max(usual[1].max(), rows[1, 0])
    wants_log = bool(0 < _LOG_FACTOR * means.min() < top and np.sort(means)[len(means) // 2] < _LOG_SHARE * top)
    smoothed = None
    if _is_noisy(rows[1]):
        smoothed = np.full(len(known), np.nan)
        if wants_log:
            logs = np.log(np.maximum(rows[1], means.min()))
            smoothed[known] = np.exp(_smoothed(logs, np.log(means)))
        else:
            smoothed[known] = _smoothed(rows[1], means)
    positive = usual[usual > 0]
    least_positive = float(positive.min()) if len(positive) else np.nan
    return Trend(float(usual.min()), float(usual.max()), least_positive, wants_log, smoothed)


def _without_spikes(rows: Any) -> Any:
    """The running median of each row, over a tenth of the curve."""
    count = rows.shape[1]
    if count < _FEWEST_FOR_SPIKES:
        return rows
    reach = max(2, count // 20)
    # Mirrored at both ends.
    windows = count - 1 - abs(count - 1 - abs(np.arange(count)[:, None] + np.arange(-reach, reach + 1)))
    usual = np.sort(rows[:, windows])[:, :, reach]
    # A steep start is what training looks like. Only the very first point can be a spike then, if it is out of line.
    slopes = np.diff(rows[1, :4])
    if len(set(np.sign(slopes))) == 1:
        is_in_line = abs(slopes[0]) / _STEEPEST_START <= abs(slopes[1:].sum())
        usual[1, :reach] = rows[1, np.maximum(not is_in_line, np.arange(reach))]
    return usual


def _is_noisy(means: Any) -> bool:
    slopes = np.sign(np.diff(means))
    turns = int(np.count_nonzero(slopes[1:] * slopes[:-1] < 0))
    return len(means) >= _FEWEST_FOR_SMOOTHING and turns > len(means) / 5


def _smoothed(values: Any, usual: Any) -> Any:
    """A straight line fitted around each point. Unlike a moving average it does not lag, even at the ends."""
    off = abs(values - usual)
    values = np.where(off > max(np.ptp(usual), 8 * np.sort(off)[len(off) // 2]), usual, values)
    width = max(1.5, len(values) / 40)
    offsets = np.arange(-int(3 * width), int(3 * width) + 1)
    kernels = np.exp(-0.5 * (offsets / width) ** 2) * offsets ** np.arange(3)[:, None]
    weight, moment, spread = (np.correlate(np.ones(len(values)), each, "same") for each in kernels)
    level, tilt = (np.correlate(values, each, "same") for each in kernels[:2])
    return np.clip((spread * level - moment * tilt) / (weight * spread - moment**2), values.min(), values.max())
