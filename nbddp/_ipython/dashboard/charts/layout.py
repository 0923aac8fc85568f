"""Which charts a run has and in which groups, with their controls and their legend. Pure."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from ...._monitor.aggregate import text
from ...._monitor.reports import LabelledRun, RunSnapshot
from ...._wording import counted
from ..colours import BLUE, OF_RUNS
from . import chart
from .chart import SCALES, Form
from .drawing import Series

# The curves of one name.
Metric = tuple[Series, ...]

# Each takes some 20 kB of the notebook.
MOST_CHARTS = 64
_MOST_EARLIER, _MOST_WHILE_RUNNING, _MOST_LISTED_WHILE_RUNNING = 3, 2, 200
_PREFIX = re.compile(r"[^/]+(?=/)|(train|val|valid|validation|eval|test)(?=_)")
_CSS = resources.files(__package__).joinpath("style.css").read_text("utf-8")
_STYLE = f"<style>{' '.join(re.sub(r'/[*].*[*]/', '', _CSS).split())}</style>"
_WRAPPING = "display:flex;flex-wrap:wrap;align-items:flex-end"


def of_run(snapshot: RunSnapshot, earlier: Sequence[LabelledRun]) -> list[Metric]:
    """Each of its curves, with those of the same name in the first few `earlier` runs that have any."""
    metrics = {curve.name: [Series(curve, "", BLUE)] for curve in snapshot.curves}
    related = (each for each in earlier if any(curve.name in metrics for curve in each[1].curves))
    for colour, (label, run) in zip(OF_RUNS[1 : _MOST_EARLIER + 1], related, strict=False):
        for curve in run.curves:
            metrics.get(curve.name, []).append(Series(curve, label, colour, is_earlier=True, is_dashed=True))
    return list(map(tuple, metrics.values()))


def of_comparison(runs: Sequence[LabelledRun]) -> list[Metric]:
    metrics = collections.defaultdict(list)
    for number, (label, run) in enumerate(runs):
        is_dashed, colour = divmod(number, len(OF_RUNS))
        for curve in run.curves:
            metrics[curve.name].append(Series(curve, label or f"#{number + 1}", OF_RUNS[colour], False, is_dashed > 0))
    return list(map(tuple, metrics.values()))


def is_broken(metric: Metric) -> bool:
    return any(each.curve.broken_at is not None and not each.is_earlier for each in metric)


def _is_number(metric: Metric) -> bool:
    """As opposed to a curve. A test's accuracy, say."""
    return all(each.curve.is_one_step for each in metric)


def split(metrics: Sequence[Metric], most: int = MOST_CHARTS) -> tuple[dict[str, list[Metric]], list[Metric]]:
    """Those that get a chart, by prefix, and the rest. The first of each prefix and broken ones are preferred."""
    numbers = [metric for metric in metrics if _is_number(metric)]
    metrics = [metric for metric in metrics if not _is_number(metric)]
    prefixes = [found[0] if (found := _PREFIX.match(metric[0].curve.name)) else "" for metric in metrics]
    leaders = {prefix: at for at, prefix in reversed(list(enumerate(prefixes)))}
    first_leaders = set(sorted(leaders.values())[: most // 2])
    order = sorted(range(len(metrics)), key=lambda at: (at not in first_leaders, not is_broken(metrics[at])))
    groups: dict[str, list[Metric]] = {"": []}
    for at in sorted(order[:most]):
        groups.setdefault(prefixes[at], []).append(metrics[at])
    return {prefix: own for prefix, own in groups.items() if own}, [metrics[at] for at in order[most:]] + numbers


def html(metrics: Sequence[Metric], is_final: bool) -> str:
    """All in one piece. During a run it is redrawn again and again, so it then has few charts and no controls."""
    groups, rest = split(metrics, MOST_CHARTS if is_final else _MOST_WHILE_RUNNING)
    form, boxes = Form.IMAGE | Form.INTERACTIVE if is_final else Form.IMAGE, ""
    for prefix, own in groups.items():
        row = f'<div style="{_WRAPPING}">{"".join(chart.html(metric, form) for metric in own)}</div>'
        boxes += f'<div style="max-width:100%">{group(prefix, row) if prefix else row}</div>'
    above, below = (controls(metrics) * is_final + legend(metrics)) * bool(groups), listed(rest, is_final)
    return f'<div class="nbddp-charts">{above}<div style="{_WRAPPING}">{boxes}</div>{below}</div>'


def controls(metrics: Sequence[Metric]) -> str:
    """With the style of all charts. The form keeps its radio buttons apart from those of other outputs."""

    def choice(kind: str, value: str, words: str, is_on: bool = True) -> str:
        return f'<label><input type="{kind}" name="{kind}" value="{value}"{" checked" * is_on}>{words}</label>'

    inputs = ["scale", *(choice("radio", scale, scale, scale == SCALES[0]) for scale in SCALES), "<span></span>"]
    inputs += [choice("checkbox", "smooth", "smooth"), choice("checkbox", "spikes", "cut off spikes")]
    if any(each.is_earlier for metric in metrics for each in metric):
        inputs.append(choice("checkbox", "earlier", "earlier runs"))
    attributes = 'class="nbddp-controls" hidden="hidden" autocomplete="off" style="font-size:12px"'
    return f"{_STYLE}<form {attributes}>{''.join(inputs)}</form>"


def legend(metrics: Iterable[Metric]) -> str:
    """Nothing for one run by itself."""
    keys = {(each.label, each.colour): each for metric in metrics for each in metric}
    if not any(label for label, _ in keys):
        return ""
    items = "".join(f'<span style="margin-right:16px">{chart.key(each)}</span>' for each in keys.values())
    return f'<div class="nbddp-legend" style="display:flex;flex-wrap:wrap;font-size:12px">{items}</div>'


def group(prefix: str, inside: str = "") -> str:
    """A click on its heading folds it."""
    style = "cursor:pointer;display:list-item;margin:4px 14px 0 0;border-bottom:1px solid rgba(128,128,128,0.25)"
    return (
        f'<details open="open"><summary style="{style}"><b>{escape(text.whole(prefix))}</b></summary>{inside}</details>'
    )


def listed(metrics: Sequence[Metric], is_final: bool) -> str:
    """The metrics that have no chart, by their latest values."""
    shown = metrics[: None if is_final else _MOST_LISTED_WHILE_RUNNING]
    cells = "".join(
        f'<div class="nbddp-curve" style="margin-right:24px;max-width:100%">{chart.title(metric)}</div>'
        for metric in shown
    )
    notes = []
    if curves := sum(not _is_number(metric) for metric in metrics):
        notes.append(f"Not drawn{'' if is_final else ' for now'}: {counted(curves, 'more curve')}. The latest values:")
    if len(shown) < len(metrics):
        notes.append(f"(Another {len(metrics) - len(shown):,} are listed when the run ends.)")
    words = f'<div style="opacity:0.75">{" ".join(notes)}</div>' * bool(notes)
    return f'<div style="margin-top:4px">{words}<div style="{_WRAPPING}">{cells}</div></div>' if metrics else ""
