"""The widget of a run that is under way: a box of HTML widgets, each of which is sent only when it has changed.

The controls and the groups' headings are never redrawn, so they keep their state. They act through CSS alone, since a
kernel that runs a cell hears nothing from widgets.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..._monitor.reports import LabelledRun, RunSnapshot
from . import render
from .time_budget import TimeBudget

if TYPE_CHECKING:
    from .charts.layout import Metric

# In one redraw, which bounds the bytes that are sent.
_MOST_DRAWN = 5
# The first metric, usually the loss, is redrawn this many times as often as each of the others.
_FIRST_WEIGHT = 3
# The list of the metrics that have no chart is redrawn the less often, the longer it is.
_SECONDS_EACH_LISTED = 0.03


class LiveWidget:
    def __init__(self) -> None:
        import ipywidgets

        self._library = ipywidgets
        wrapping = {"flex_flow": "row wrap", "align_items": "flex-end", "overflow": "visible"}
        self._layouts = {
            kind: ipywidgets.Layout(max_width="100%", margin="0", **more)
            for kind, more in {
                "line": {"width": "100%"},
                "chart": {},
                "group": {"flex_flow": "column", "overflow": "visible"},
                "row": {"width": "100%", **wrapping},
            }.items()
        }
        self._top = ipywidgets.HTML(layout=self._layouts["line"])
        self.widget = ipywidgets.Box([self._top], layout=self._layouts["row"], _dom_classes=["nbddp-charts"])
        # The others, by their kind and name.
        self._parts: dict[tuple[str, str], Any] = {}
        # By name, what each chart shows and since when.
        self._drawn: dict[str, tuple[Metric, float]] = {}
        self.budget = TimeBudget()
        self._opened_at = self._list_at = time.monotonic()
        self._listed: list[str] = []

    def show(self, top: str, snapshot: RunSnapshot, earlier: Sequence[LabelledRun] = ()) -> None:
        """`top` is the HTML above the charts."""
        self.budget.refill()
        if snapshot.curves:
            self._show_charts(snapshot, earlier)
        self._top.value = top

    def close(self) -> None:
        for widget in (self.widget, *self._parts.values(), self._top, self._top.style, *self._layouts.values()):
            widget.close()

    def _show_charts(self, snapshot: RunSnapshot, earlier: Sequence[LabelledRun]) -> None:
        from .charts import layout

        metrics = layout.of_run(snapshot, earlier)
        groups, rest = layout.split(metrics)
        charted = [metric for own in groups.values() for metric in own]
        self._draw_some(charted)
        rows = [self._top]
        if groups:
            rows.append(self._part("controls", "", layout.controls(metrics)))
            rows.append(self._part("legend", "", layout.legend(metrics)))
        for prefix, own in groups.items():
            if charts := [self._parts["chart", _name(metric)] for metric in own if _name(metric) in self._drawn]:
                heading = [self._part("heading", prefix, layout.group(prefix))] if prefix else []
                rows.append(self._container("group", prefix, [*heading, self._container("row", prefix, charts)]))
        rest = [metric for metric in charted if _name(metric) not in self._drawn] + rest
        names, now = list(map(_name, rest)), time.monotonic()
        if rest and (now >= self._list_at or names != self._listed):
            self._list_at, self._listed = now + len(rest) * _SECONDS_EACH_LISTED, names
            self._part("list", "", layout.listed(rest, is_final=False))
        self.widget.children = (*rows, *([self._parts["list", ""]] if rest else []))

    def _draw_some(self, metrics: Sequence[Metric]) -> None:
        """Those that have waited longest, as far as their time allows. The very first, and a first NaN, do not wait."""
        from .charts import layout

        now, waiting = time.monotonic(), []
        for place, metric in enumerate(metrics):
            old, since = self._drawn.get(_name(metric), ((), self._opened_at))
            if metric != old:
                is_urgent = not (old or place) or layout.is_broken(metric) != layout.is_broken(old)
                waiting.append((is_urgent, (now - since) * (1 if place else _FIRST_WEIGHT), metric))
        for is_urgent, _, metric in sorted(waiting, key=lambda each: each[:2], reverse=True)[:_MOST_DRAWN]:
            if is_urgent or self.budget.has_time:
                with self.budget.spending():
                    self._draw(metric)

    def _draw(self, metric: Metric) -> None:
        from .charts import chart

        self._part("chart", _name(metric), chart.html(metric, chart.Form.INTERACTIVE))
        self._drawn[_name(metric)] = metric, time.monotonic()

    def _part(self, kind: str, name: str, markup: str) -> Any:
        if (kind, name) not in self._parts:
            layout = self._layouts.get(kind, self._layouts["line"])
            self._parts[kind, name] = self._library.HTML(layout=layout, style=self._top.style)
        self._parts[kind, name].value = render.framed(markup)
        return self._parts[kind, name]

    def _container(self, kind: str, name: str, children: list[Any]) -> Any:
        if (kind, name) not in self._parts:
            self._parts[kind, name] = self._library.Box(layout=self._layouts[kind], _dom_classes=[f"nbddp-{kind}"])
        self._parts[kind, name].children = tuple(children)
        return self._parts[kind, name]


def _name(metric: Metric) -> str:
    return metric[0].curve.name
