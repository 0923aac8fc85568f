"""A logged metric as a small chart. Pure."""

from __future__ import annotations

import base64
import functools
import itertools
import math
from collections.abc import Iterable
from html import escape

from ..._monitor.aggregate import text
from ..._monitor.aggregate.curves import CurveSnapshot, Point

# These stand out from both a light and a dark page.
BLUE, GREEN, AMBER, RED, GREY = "#2f81f7", "#2da44e", "#d9822b", "#e5534b", "#8b949e"
_WIDTH, _HEIGHT, _MARGIN = 200, 60, 3
_SIZE = f'width="{_WIDTH}" height="{_HEIGHT}" style="flex:none;margin:0"'


def chart(curve: CurveSnapshot, as_image: bool) -> str:
    """The line is the mean over ranks, and the band their range. A sanitiser lets only an image through."""
    finite = [point for point in curve.points if not math.isnan(point.mean)]
    low, high = min((each.low for each in finite), default=0), max((each.high for each in finite), default=0)
    drawing = _svg(curve.points, low, high)
    if as_image:
        source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"
        drawing = f'<img alt="{escape(text.curve(curve))}" {_SIZE} src="{source}">'
    scale = "".join(f"<div>{text.number(end) if finite else ''}</div>" for end in (high, low))
    small = "font-size:11px;line-height:14px;"
    foot = f'<span style="opacity:0.75">to step {text.number(curve.step)}</span>'
    if curve.broken_at is not None:
        foot += f'&ensp;<b style="color:{RED}">✕ NaN or inf at {text.number(curve.broken_at)}</b>'
    latest = text.number(curve.latest)
    return (
        '<div class="nbddp-curve" style="width:270px;margin:0 12px 6px 0">'
        '<div style="overflow:hidden;text-overflow:ellipsis;white-space:nowrap">'
        f'<b>{escape(text.short(curve.name)[:24])}</b> {latest}</div><div style="display:flex">{drawing}'
        f'<div style="{small}opacity:0.75;margin-left:4px;display:flex;flex-direction:column;'
        f'justify-content:space-between">{scale}</div></div><div style="{small}">{foot}</div></div>'
    )


def _svg(points: tuple[Point, ...], low: float, high: float) -> str:
    first, last = points[0].step, points[-1].step

    @functools.cache
    def x(step: float) -> str:
        return f"{_MARGIN + (_WIDTH - 2 * _MARGIN) * ((step - first) / (last - first) if last > first else 0.5):.1f}"

    def y(value: float) -> str:
        # Halves, since the difference of two large numbers may be infinite.
        share = (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
        return f"{_HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * share:.1f}"

    def path(pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in pairs)

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="3" fill="{GREY}" fill-opacity=".12"/>']
    # The line has a gap where there is no finite value.
    for is_gap, group in itertools.groupby(points, lambda point: math.isnan(point.mean)):
        stretch = [] if is_gap else list(group)
        if len(stretch) == 1:
            shapes.append(f'<circle cx="{x(stretch[0].step)}" cy="{y(stretch[0].mean)}" r="2" fill="{BLUE}"/>')
        elif stretch:
            band = [(each.step, each.high) for each in stretch] + [(each.step, each.low) for each in stretch[::-1]]
            line = path((each.step, each.mean) for each in stretch)
            shapes.append(f'<polygon points="{path(band)}" fill="{BLUE}" fill-opacity=".2"/>')
            shapes.append(f'<polyline points="{line}" fill="none" stroke="{BLUE}" stroke-width="1.5"/>')
    if marks := "".join(f"M{x(point.step)} 0v{_HEIGHT}" for point in points if point.broken):
        shapes.append(f'<path d="{marks}" stroke="{RED}" stroke-opacity=".6" stroke-dasharray="3 2"/>')
    return f'<svg xmlns="http://www.w3.org/2000/svg" {_SIZE}>{"".join(shapes)}</svg>'
