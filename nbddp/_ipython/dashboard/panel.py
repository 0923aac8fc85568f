"""A run's place under a cell: a plain copy, and over it a live widget.

The plain copy is HTML and text, updated now and then, and becomes the summary. The widget's style hides it for as
long as the widget is on the page. So a front end that cannot show widgets still shows progress, and nothing need
know which kind it is.

A page that is reloaded forgets its outputs' ids, so from then on only the widget reaches it. That is why the widget
outlives the run, with the output and the error in it: other pages have had it taken away by then.
"""

from __future__ import annotations

import collections
import functools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from ..._monitor.aggregate import text
from ..._monitor.aggregate.kept_runs import KeptRun, store
from ..._monitor.reports import RunSnapshot
from . import displays, render, run_html
from .displays import Slot
from .live_widget import LiveWidget

_WIDGET_SECONDS, _TEXT_SECONDS, _HIDDEN_SECONDS = 0.3, 0.5, 2.0
# While no core is idle, redrawing takes time from the ranks, and the pauses are so many times as long.
_SLOWER_IF_BUSY = 3
TAIL_CHARACTERS, TAIL_DISPLAYS = 12_000, 4
# The widgets of the latest runs that are over.
_ended: collections.deque[Any] = collections.deque()
_MOST_ENDED = 10


class Panel:
    """`above` and `below` are widgets around the dashboard. With `text_only` there is neither HTML nor a widget."""

    def __init__(self, *, text_only: bool, above: Sequence[Any] = (), below: Sequence[Any] = ()) -> None:
        self._text_only, self._above, self._below = text_only, above, below
        self._plain: Slot | None = None
        self._live: Slot | None = None
        self._board: LiveWidget | None = None
        self._box: Any = None
        self._drawn_at = self._plain_at = 0.0
        self._ending = ""

    @functools.cached_property
    def mark(self) -> str:
        """The class by which the widget hides the plain copy."""
        return f"nbddp-{uuid.uuid4().hex}"

    @property
    def is_shown(self) -> bool:
        return self._plain is not None

    @property
    def is_due(self) -> bool:
        return self._has_passed(_TEXT_SECONDS if self._text_only else _WIDGET_SECONDS, self._drawn_at)

    @property
    def slots(self) -> list[Slot]:
        return list(filter(None, (self._plain, self._live)))

    def open(self, first: dict[str, Any] | None = None) -> None:
        """Take a place under the present cell."""
        self._plain = Slot(first)
        if not self._text_only:
            import ipywidgets

            if self._board is None:
                self._board = LiveWidget()
                self._box = ipywidgets.VBox([*self._above, self._board.widget, *self._below], layout={"width": "100%"})
            self._live = Slot(displays.view_of(self._box))

    def forget_place(self) -> None:
        """The cell's outputs were cleared."""
        self._plain = self._live = None
        self.hurry()

    def hurry(self) -> None:
        self._drawn_at = self._plain_at = 0.0

    def draw(self, kept: KeptRun, snapshot: RunSnapshot, status: str) -> None:
        # The first bar or value does not wait.
        self._drawn_at = 0.0 if snapshot.is_empty and not self._text_only else time.monotonic()
        if self._text_only or self._has_passed(_HIDDEN_SECONDS, self._plain_at):
            self._plain_at = time.monotonic()
            html = "" if self._text_only else run_html.expiring(kept, dashboard(kept, snapshot, status))
            # Not in the first state, which nbval compares.
            age = f"As of {run_html.now()}." if self._plain else ""
            data = bundle(snapshot, text.joined([status, age], "\n"), html and run_html.marked(self.mark, html))
            self._plain.put(data) if self._plain else self.open(data)
        if self._board:
            top = run_html.expiring(kept, run_html.heading(kept) + render.progress(snapshot, status))
            self._board.show(run_html.hiding(self.mark, top), snapshot, store.earlier(kept, snapshot))

    def summarize(self, kept: KeptRun) -> None:
        """Put a static copy in the widget's place, which a saved notebook keeps."""
        html = "" if self._text_only else dashboard(kept, kept.snapshot(), "")
        mark = f"{self.mark}-ended"
        summary = bundle(kept.snapshot(), "", html and html + run_html.superseding(mark))
        self._plain = self._plain or Slot(summary)
        self._plain.put(summary)
        if self._box:
            items, is_all = kept.transcript.tail(TAIL_CHARACTERS, TAIL_DISPLAYS)
            advice = (
                f"This page was loaded during the run, so the notebook cannot save how it ended. "
                f"`%ddp show {kept.number}` shows {'that' if is_all else 'all of the output'} in a form that is saved."
            )
            parts = (run_html.remark(advice), html, run_html.outputs(items), run_html.error(kept.error))
            self._ending = run_html.marked(mark, "".join(parts))

    def close(self) -> None:
        if self._live:
            self._live.put({})
        box, board, self._box, self._board = self._box, self._board, None, None
        if board:
            box.children = [displays.html_widget(run_html.hiding(self.mark, self._ending))] * bool(self._ending)
            board.close()
            for widget in (*self._above, *self._below):
                displays.close(widget)
            _ended.append(box)
        while len(_ended) > _MOST_ENDED:
            displays.close(_ended.popleft())

    def _has_passed(self, seconds: float, since: float) -> bool:
        is_busy = self._board and self._board.budget.is_machine_busy
        return time.monotonic() - since >= seconds * (_SLOWER_IF_BUSY if is_busy else 1)


def dashboard(kept: KeptRun, snapshot: RunSnapshot, status: str) -> str:
    return run_html.heading(kept) + render.html(snapshot, status, store.earlier(kept, snapshot))


def bundle(snapshot: RunSnapshot, status: str, html: str) -> dict[str, Any]:
    warnings = [f"nbddp doctor, {finding}" for finding in snapshot.findings]
    plain = "\n".join([*text.lines(snapshot), *warnings, *status.splitlines()])
    return {kind: value for kind, value in (("text/plain", plain), ("text/html", html)) if value}
