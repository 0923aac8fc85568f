"""A chart's axes: their scales, ranges and ticks. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .trends import LARGEST

# How far beyond a curve's usual range a value may be and still be shown, in lengths of that range.
_REACH, _FAR_REACH = 1.5, 4
_PADDING = 0.05
_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


class Axis(NamedTuple):
    """On a log scale, `low` and `high` are powers of ten."""

    low: float
    high: float
    is_log: bool = False

    def shares(self, values: Any) -> Any:
        """Where they lie, from 0 to 1. What is off the scale is a little outside, and NaN stays."""
        span = self.high - self.low
        return (np.clip(_scaled(values, self.is_log), self.low - span, self.high + span) - self.low) / span

    def ticks(self, most: int, whole: bool = False) -> list[tuple[float, str]]:
        """Round values with their labels. With `whole`, none is a fraction."""
        if not self.is_log:
            return _even_ticks(self.low, self.high, most, whole)
        span = self.high - self.low
        if span < 0.8:
            return _even_ticks(10**self.low, 10**self.high, most, False)
        stride = math.ceil(span / most)
        leads = (1, 2, 5) if 3 * span <= most else (1, 3) if 2 * span <= most else (1,)
        powers = (power for power in range(math.floor(self.low), math.ceil(self.high)) if power % stride == 0)
        inside = [
            (lead, power) for power in powers for lead in leads if self.low <= power + math.log10(lead) <= self.high
        ]
        return [
            (value := float(f"{lead}e{power}"), _label(value, value, 1)) for lead, power in inside if abs(power) <= 300
        ]


def around(low: float, high: float, is_log: bool = False, padding: float = _PADDING) -> Axis:
    """For values from `low` to `high`, which may be the same."""
    low, high = _scaled(np.array([low, high]), is_log).tolist()
    if high - low <= 1e-6 * max(abs(low), abs(high), 1 if is_log else 1e-290):
        room = 0.5 if is_log else max(abs(low) / 10, 1e-290) if low else 1
    else:
        room = (high - low) * padding
    return Axis(low - room, high + room, is_log)


def without_spikes(values: Any, usual: tuple[float, float], wanted: Sequence[float], is_log: bool) -> Axis:
    """For those of `values` that are near their `usual` range. It goes further out of its way for the `wanted` ones."""
    low, high = _scaled(np.array(usual), is_log).tolist()
    kept = list(usual)
    for candidates, reach in ((values, _REACH), (np.array(wanted), _FAR_REACH)):
        scaled, room = _scaled(candidates, is_log), reach * (high - low) or math.inf
        # In a curve that is otherwise constant, the spikes are all that there is to see.
        near = candidates[(low - room <= scaled) & (scaled <= high + room) & ((candidates > 0) | (not is_log))]
        kept += [near.min(), near.max()] if len(near) else []
    return around(min(kept), max(kept), is_log)


def _scaled(values: Any, is_log: bool) -> Any:
    if not is_log:
        return np.clip(values, -LARGEST, LARGEST)
    # Zero and less are below any range.
    return np.log10(np.clip(values, 1 / LARGEST, LARGEST)) - 1000 * (values <= 0)


def _even_ticks(low: float, high: float, most: int, whole: bool) -> list[tuple[float, str]]:
    least = max((high - low) / most, whole)
    power = math.floor(math.log10(least))
    step = next(lead * 10.0**power for lead in (1, 2, 5, 10) if lead * 10.0**power >= least)
    largest = max(abs(low), abs(high))
    digits = math.floor(math.log10(largest)) - power + 1
    values = (count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1))
    return [(value, _label(value, largest, max(1, digits))) for value in values]


def _label(value: float, largest: float, digits: int) -> str:
    """As in "0.25", "20k" or "3e-5". The `largest` value on the axis decides which, so that all look alike."""
    if not value:
        return "0"
    if not 1e-3 <= largest < 1e15:
        lead, power = f"{value:.{digits - 1}e}".split("e")
        return f"{float(lead):.12g}e{int(power)}"
    unit, suffix = next((each for each in _SUFFIXES if largest >= max(each[0], 1e4)), (1, ""))
    return f"{value / unit:.12g}{suffix}"
