"""One metric's chart as HTML: its title, a drawing for each scale and range, and its values on hover. Pure."""

from __future__ import annotations

import base64
import collections
import enum
import functools
import itertools
import math
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from ...._monitor.aggregate import text
from ..colours import RED
from . import axes, drawing, trends
from .axes import Axis
from .drawing import BOTTOM, HEIGHT, RIGHT, TOP, WIDTH, Frame, Series

# The first of each is the default.
SCALES, RANGES = ("auto", "linear", "log"), ("fit", "full")
# An earlier run is cut off where it has gone this many times as far as the present one.
_LONGEST_EARLIER = 5
# Spikes are cut off only if the rest of the curve gets this many times as tall.
_LEAST_GAIN = 1.5
# An image cannot take the page's colour. This grey has the same contrast on white and on black.
_IN_IMAGE = 'fill="#777" font-family="system-ui,sans-serif"'
_SMALL = "font-size:12px;line-height:17px"


class Form(enum.Flag):
    # Drawings for the controls to choose from, which a sanitiser removes.
    INTERACTIVE = enum.auto()
    # The default drawing, which shows where those do not.
    IMAGE = enum.auto()


def html(series: Sequence[Series], form: Form) -> str:
    """The first of `series` is no earlier run."""
    steps = _steps(series)
    series = [each for each in series if Frame(steps, 0).shows(each.curve.points.step).any()]
    modes = list(itertools.product(SCALES, RANGES))[: None if Form.INTERACTIVE in form else 1]
    by_axis = _value_axes(series, steps, modes)
    frame, plot = Frame(steps, max(map(drawing.margin, by_axis))), ""
    if Form.IMAGE in form:
        source = base64.b64encode(drawing.svg(series, frame, next(iter(by_axis)), _IN_IMAGE).encode()).decode()
        words = escape(text.curve(series[0].curve))
        plot += (
            f'<img alt="{words}" style="display:block;width:100%;margin:0" src="data:image/svg+xml;base64,{source}">'
        )
    if Form.INTERACTIVE in form:
        drawn = (drawing.svg(series, frame, axis, f'class="{" ".join(own)}"') for axis, own in by_axis.items())
        plot += f'<div class="drawings" hidden="hidden">{"".join(drawn)}</div>'
    return (
        f'<div class="nbddp-curve" style="width:{WIDTH}px;max-width:100%;margin:4px 14px 4px 0">{title(series)}'
        f'<div style="position:relative">{plot}{_hover(series, frame)}</div></div>'
    )


def _latest(each: Series) -> str:
    """Its last value, and its first that was not finite."""
    curve = each.curve
    words = f'{text.number(curve.latest)} <span style="opacity:0.75">at step {text.number(curve.step)}</span>'
    if curve.broken_at is not None:
        words += f'&ensp;<b style="color:{RED};white-space:nowrap">✕ NaN or inf at {text.number(curve.broken_at)}</b>'
    return words


def key(each: Series) -> str:
    """A piece of its line, and its label."""
    line = f"border-top:2px {'dashed' if each.is_dashed else 'solid'} {each.colour}"
    piece = f'<span style="display:inline-block;width:18px;vertical-align:middle;{line}"></span>'
    return f"{piece}&nbsp;{escape(text.short(each.label or 'this run'))}"


def title(series: Sequence[Series]) -> str:
    """The name and the latest value. Where runs are compared, that of each."""
    name = f'<b style="word-wrap:break-word">{escape(text.whole(series[0].curve.name))}</b>'
    heading = f"<div>{name}</div>" if series[0].label else f"<div>{name}&ensp;{_latest(series[0])}</div>"
    # An earlier run's single value would be easy to miss in a drawing, and may have none.
    others = [each for each in series if each.label and (not each.is_earlier or each.curve.is_one_step)]
    return heading + "".join(f'<div style="{_SMALL}">{key(each)}&ensp;{_latest(each)}</div>' for each in others)


def _steps(series: Sequence[Series]) -> Axis:
    spans = [(float(each.curve.points.first[0]), float(each.curve.points.last[-1]), each.is_earlier) for each in series]
    first = min(first for first, _, is_earlier in spans if not is_earlier)
    last = max(last for _, last, is_earlier in spans if not is_earlier)
    room = (_LONGEST_EARLIER - 1) * (last - first) or math.inf
    near = [(low, high) for low, high, _ in spans if low <= last + room and high >= first - room]
    first, last = max(first - room, min(low for low, _ in near)), min(last + room, max(high for _, high in near))
    if last - first <= 1e-6 * abs(last):
        room = max(1, 1e-6 * abs(last))
        return Axis(first - room * (first != 0), last + room)
    return Axis(first, last)


def _value_axes(series: Sequence[Series], steps: Axis, modes: Sequence[tuple[str, str]]) -> dict[Axis, list[str]]:
    """The axis of values for each scale and range. Many of them are the same, and so share a drawing."""
    shown, usual, positive, wanted, wants_log = [], [], [], [], False
    has_own = any(trends.of(each.curve) and not each.is_earlier for each in series)
    for each in series:
        if not (trend := trends.of(each.curve)):
            continue
        points = each.curve.points
        inside = Frame(steps, 0).shows(points.step)
        shown += [points.low[inside], points.high[inside], points.mean[inside]]
        # Where a curve began is worth some room, and so is an earlier run. But neither may flatten the present one.
        if each.is_earlier and has_own:
            wanted += np.clip(points.mean[inside], trend.low, trend.high).tolist()
        else:
            usual += [trend.low, trend.high]
            positive += [trend.least_positive] if trend.high > 0 else []
            wants_log |= trend.wants_log
        wanted += [points.low[0], points.high[0]] if inside[0] else []
    values = np.concatenate([*shown, usual])
    values = values[~np.isnan(values)]

    @functools.cache
    def axis(is_log: bool, extent: str) -> Axis:
        if not usual:
            return Axis(0, 1)
        if extent == "full":
            return axes.around(values[(values > 0) | (not is_log)].min(), values.max(), is_log)
        full = axis(is_log, "full")
        fit = axes.without_spikes(values, (min(positive if is_log else usual), max(usual)), wanted, is_log)
        return fit if (fit.high - fit.low) * _LEAST_GAIN < full.high - full.low else full

    by_axis = collections.defaultdict(list)
    for scale, extent in modes:
        is_log = bool(positive) and (scale == "log" or (scale == "auto" and wants_log))
        by_axis[axis(is_log, extent)].append(f"{scale}-{extent}")
    return by_axis


def _hover(series: Sequence[Series], frame: Frame) -> str:
    """A column over each point, with its values as the title. The child's empty title hides the browser's tooltip."""
    anchors: Any = np.empty(0)
    for each in series:
        steps = each.curve.points.step
        new = frame.shows(steps) & ((steps < anchors.min(initial=math.inf)) | (steps > anchors.max(initial=-math.inf)))
        anchors = np.sort(np.concatenate([anchors, steps[new]]))
    if len(series) > 1 or series[0].label:
        tips = list(map(_side_by_side, zip(*(_nearest(each, anchors) for each in series), strict=True)))
    else:
        tips = [f"{when}\n{value}" for when, value in _readings(series[0], False)]
    places = 1000 * frame.steps.shares(anchors)
    widths = np.diff(np.r_[0, (places[1:] + places[:-1]) / 2, 1000].round()).astype(int).tolist()
    spans = "".join(
        f'<i style="flex-grow:{width};--x:{place}" title="{tip}"><b title=""></b></i>'
        for width, place, tip in zip(widths, places.round().astype(int).tolist(), tips, strict=True)
    )
    sides = f"left:{frame.left / WIDTH:.2%};right:{1 - RIGHT / WIDTH:.2%}"
    ends = f"top:{TOP / HEIGHT:.2%};bottom:{1 - BOTTOM / HEIGHT:.2%}"
    return f'<div class="values" style="position:absolute;display:flex;{sides};{ends}">{spans}</div>'


def _nearest(each: Series, anchors: Any) -> list[tuple[bool, str, str] | None]:
    """For each step that the curve reaches: whether its nearest point takes that step in, and that point's words."""
    points, readings = each.curve.points, _readings(each, True)
    nearest = np.searchsorted(points.step[1:] / 2 + points.step[:-1] / 2, anchors)
    is_within = (points.first[nearest] <= anchors) & (anchors <= points.last[nearest])
    is_reached = (points.first[0] <= anchors) & (anchors <= points.last[-1])
    rows = zip(nearest.tolist(), is_within.tolist(), is_reached.tolist(), strict=True)
    return [(within, *readings[at]) if reached else None for at, within, reached in rows]


def _side_by_side(readings: Sequence[tuple[bool, str, str] | None]) -> str:
    known = list(filter(None, readings))
    heading = next((when for is_within, when, _ in known if is_within), "")
    return "\n".join([heading, *(value if is_within else f"{value} at {when}" for is_within, when, value in known)])


# Those of earlier runs are needed for every redraw.
@functools.lru_cache(maxsize=256)
def _readings(each: Series, labelled: bool) -> list[tuple[str, str]]:
    """Each point's steps and its value, in words."""
    points, trend, number = each.curve.points, trends.of(each.curve), text.number
    smoothed = trend.smoothed if trend and trend.smoothed is not None else np.full(len(points.mean), np.nan)
    label, found = escape(text.short(each.label or "this run")), []
    for first, last, mean, low, high, broken, smooth in np.array([*points, smoothed]).T.tolist():
        value = "NaN or inf" if math.isnan(mean) else number(mean)
        value += f" ({number(low)} to {number(high)})" if low < high and not each.is_earlier else ""
        value += ", and NaN or inf" if broken and not math.isnan(mean) else ""
        if labelled:
            value = f"{label}: {value}"
        else:
            value = "mean " * (low < high) + value + ("" if math.isnan(smooth) else f"\nsmoothed {number(smooth)}")
        found.append((f"step {number(first)}" if first == last else f"steps {number(first)} to {number(last)}", value))
    return found
