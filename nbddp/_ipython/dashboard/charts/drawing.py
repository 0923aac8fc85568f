"""One drawing of a chart, as SVG. Pure."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._monitor.aggregate import text
from ...._monitor.aggregate.curves import CurveSnapshot
from ..colours import RED
from . import trends
from .axes import Axis

WIDTH, HEIGHT = 410, 172
TOP, BOTTOM, RIGHT = 16, HEIGHT - 20, WIDTH - 14
# Paths have whole numbers, which are short, in this fraction of a pixel.
_FINE = 4
_MOST_DOTS = 24
_Y_TICKS = 6


class Series(NamedTuple):
    """One run's curve in a chart. The present run has no `label`."""

    curve: CurveSnapshot
    label: str
    colour: str
    is_earlier: bool = False
    is_dashed: bool = False


class Frame(NamedTuple):
    """What all drawings of a chart share: the axis of steps, and the pixel at which it begins."""

    steps: Axis
    left: int

    def x(self, steps: Any) -> Any:
        return self.left + (RIGHT - self.left) * self.steps.shares(steps)

    def shows(self, steps: Any) -> Any:
        return (self.steps.low <= steps) & (steps <= self.steps.high)


def margin(axis: Axis) -> int:
    """The pixels that its labels need."""
    return 8 + 7 * max([4, *(len(label) for _, label in _ticks(axis))])


def svg(series: Sequence[Series], frame: Frame, axis: Axis, attributes: str) -> str:
    shapes = "".join(shape for each in reversed(series) for shape in _shapes(each, frame, axis))
    whole_steps = all(each.curve.step % 1 == 0 for each in series)
    has_values = any(trends.of(each.curve) for each in series)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-size="11" {attributes}>'
        f"{_grid(frame, axis, whole_steps, has_values)}{_remarks(series, frame, axis)}"
        f'<g transform="scale({1 / _FINE})" fill="none" stroke-linejoin="round" stroke-linecap="round">{shapes}</g>'
        "</svg>"
    )


@functools.lru_cache(maxsize=8)
def _ticks(axis: Axis) -> list[tuple[float, str]]:
    return axis.ticks(_Y_TICKS)


def _y(axis: Axis, values: Any) -> Any:
    return BOTTOM - (BOTTOM - TOP) * np.clip(axis.shares(values), 0, 1)


def _grid(frame: Frame, axis: Axis, whole_steps: bool, has_values: bool) -> str:
    across = _ticks(axis) if has_values else []
    along = frame.steps.ticks(6 if frame.steps.low < frame.steps.high / 2 else 4, whole_steps)
    ys = _y(axis, np.array([value for value, _ in across])).round().astype(int).tolist()
    xs = frame.x(np.array([value for value, _ in along])).round().astype(int).tolist()
    lines = "".join(f"M{frame.left} {y}.5H{RIGHT}" for y in ys) + "".join(f"M{x}.5 {TOP}V{BOTTOM + 4}" for x in xs)
    left = "".join(f'<text x="{frame.left - 5}" y="{y + 4}">{n}</text>' for y, (_, n) in zip(ys, across, strict=True))
    below = "".join(f'<text x="{x}" y="{HEIGHT - 5}">{n}</text>' for x, (_, n) in zip(xs, along, strict=True))
    return (
        f'<path d="{lines}" stroke="#888" opacity=".2"/>'
        f'<path d="M{frame.left} {BOTTOM}.5H{RIGHT}" stroke="#888" opacity=".7"/>'
        f'<g text-anchor="end">{left}</g><g text-anchor="middle">{below}</g>'
    )


def _remarks(series: Sequence[Series], frame: Frame, axis: Axis) -> str:
    """The scale, and how far what is off it goes."""
    shown = [(each.curve.points, frame.shows(each.curve.points.step)) for each in series]
    highest = np.fmax.reduce(np.concatenate([points.high[inside] for points, inside in shown]))
    lowest = np.fmin.reduce(np.concatenate([points.low[inside] for points, inside in shown]))
    above, below = axis.shares(np.array([highest, lowest]))
    words = [f"▲ up to {text.number(highest)}"] * bool(above > 1) + [f"▼ down to {text.number(lowest)}"] * bool(
        below < 0
    )
    scale = f'<text x="{frame.left}" y="10">log scale</text>' * axis.is_log
    return scale + f'<text x="{RIGHT}" y="10" text-anchor="end">{" ".join(words)}</text>' * bool(words)


def _shapes(each: Series, frame: Frame, axis: Axis) -> Iterator[str]:
    points, trend = each.curve.points, trends.of(each.curve)
    inside = frame.shows(points.step)
    x = (_FINE * frame.x(points.step[inside])).round().astype(int)
    smoothed = trend.smoothed if trend else None
    values = np.array([points.low, points.high, points.mean, points.mean if smoothed is None else smoothed])[:, inside]
    shares = axis.shares(values)
    low, high, mean, smooth = (_FINE * np.nan_to_num(_y(axis, values))).round().astype(int)
    known = ~np.isnan(values[2])
    look = 'class="earlier" opacity=".7"' if each.is_earlier else ""
    yield f'<g stroke="{each.colour}" stroke-width="{5 if each.is_earlier else 7}" {look}>'
    if not each.is_earlier and (low != high).any():
        band = "".join(_path(np.r_[x[at], x[at][::-1]], np.r_[high[at], low[at][::-1]]) for at in _stretches(known))
        yield f'<path d="{band}" stroke="none" fill="{each.colour}" opacity=".14"/>'
    dashes = ' stroke-dasharray="14 14"' * each.is_dashed
    if smoothed is None:
        yield f'<path d="{_line(x, mean, shares[2])}"{dashes}/>'
    else:
        faint = 0 if each.is_earlier else 0.35
        yield f'<path class="raw" d="{_line(x, mean, shares[2])}" stroke-width="4" opacity="{faint}"{dashes}/>'
        yield f'<path class="smooth" d="{_line(x, smooth, shares[3])}"{dashes}/>'
    # A line alone would hide a point between two gaps, and how few points there are.
    beside = np.r_[False, known[:-1]] | np.r_[known[1:], False]
    dots = (shares[2] >= 0) & (shares[2] <= 1) & (~beside | (len(x) <= _MOST_DOTS and smoothed is None))
    if dots.any():
        marks = "".join(f"M{a} {b}h0" for a, b in zip(x[dots].tolist(), mean[dots].tolist(), strict=True))
        yield f'<path d="{marks}" stroke-width="20"/>'
    off = [f"M{at} {_FINE * TOP}l14 24h-28z" for at in x[shares[1] > 1].tolist()]
    off += [f"M{at} {_FINE * BOTTOM}l14-24h-28z" for at in x[shares[0] < 0].tolist()]
    yield f'<path d="{"".join(off)}" stroke="none" fill="{each.colour}"/>' * bool(off)
    if not each.is_earlier and (broken := x[points.broken[inside]].tolist()):
        first = f"M{broken[0]} {_FINE * TOP}V{_FINE * BOTTOM}"
        yield f'<path d="{first}" stroke="{RED}" stroke-width="4" stroke-dasharray="12"/>'
        yield f'<path d="{"".join(f"M{at} {_FINE * BOTTOM}v-20" for at in broken)}" stroke="{RED}"/>'
    yield "</g>"


def _line(x: Any, y: Any, shares: Any) -> str:
    """It has a gap where there is no finite value, and where it stays off the scale."""
    on = (shares >= 0) & (shares <= 1)
    if on.all():
        return _path(x, y)
    drawn = ~np.isnan(shares) & (on | np.r_[False, on[:-1]] | np.r_[on[1:], False])
    return "".join(_path(x[at], y[at]) for at in _stretches(drawn))


def _stretches(flags: Any) -> list[slice]:
    """Where they are true."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))


def _path(x: Any, y: Any) -> str:
    if len(x) < 2:
        return ""
    moves = np.diff([x, y]).T.ravel().tolist()
    return f"M{x[0]} {y[0]}l{' '.join(map(str, moves)).replace(' -', '-')}"
