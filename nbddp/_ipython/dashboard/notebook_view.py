"""The view of a run in a notebook: the ranks' output, and one live widget for all progress.

A run with something to show has two outputs. The first is plain HTML and text, updated now and then, which
becomes the summary. The second is the widget, whose style hides the first for as long as it is on the page. So
a front end that cannot show widgets still shows progress, and nothing need know which kind it is.
"""

from __future__ import annotations

import time
import uuid
from typing import Any

from IPython.display import clear_output, publish_display_data

from ..._controller.view import View
from ..._monitor.aggregate import text
from ..._monitor.aggregate.run import Run
from ..._monitor.reports import RunSnapshot
from ..._protocol.messages import Clear, Display, Output
from . import render

_WIDGET = "application/vnd.jupyter.widget-view+json"
# The server drops a kernel's output beyond 1,000 messages a second.
_OUTPUT_SECONDS = 0.003
_WIDGET_SECONDS, _TEXT_SECONDS, _HIDDEN_SECONDS = 0.3, 0.5, 2.0


class _Display:
    """An output that can be replaced."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.id, self._data = uuid.uuid4().hex, data
        _publish(data, {}, self.id, update=False)

    def put(self, data: dict[str, Any]) -> None:
        if data != self._data:
            self._data = data
            _publish(data, {}, self.id, update=True)


class NotebookView(View):
    def __init__(self) -> None:
        super().__init__()
        self._status_line: _Display | None = None
        self._plain: _Display | None = None
        self._live: _Display | None = None
        self._widget: Any = None
        # The class by which the widget hides the plain output.
        self._mark = f"nbddp-{uuid.uuid4().hex}"
        self._drawn_at = self._plain_at = 0.0

    def output(self, item: Output) -> None:
        if isinstance(item, Display):
            _publish(item.data, item.metadata, item.display_id, item.update)
            time.sleep(_OUTPUT_SECONDS)
        elif isinstance(item, Clear):
            clear_output(wait=item.wait)
            self._status_line = self._plain = self._live = None
            time.sleep(_OUTPUT_SECONDS)
        else:
            super().output(item)

    def status(self, text: str) -> None:
        if text == self._status or self._mode == "off":
            return
        self._status = text
        if self._plain and not self._guard.failure:
            self._drawn_at = self._plain_at = 0.0
            self.refresh()
            return
        # Whether a status shows depends on timing, so it goes in updates only, which nbval ignores.
        self._status_line = self._status_line or _Display({})
        self._status_line.put({"text/plain": text} if text else {})

    def close(self) -> None:
        super().close()
        self._status = ""
        for display in filter(None, (self._status_line, self._live)):
            display.put({})
        if self._widget:
            for widget in (self._widget.layout, self._widget.style, self._widget):
                widget.close()
        self._status_line = self._plain = self._live = self._widget = None

    def _draw(self, run: Run) -> None:
        now = time.monotonic()
        pause = _TEXT_SECONDS if self._mode == "text" else _WIDGET_SECONDS
        if self._mode == "off" or (self._plain and now - self._drawn_at < pause):
            return
        snapshot = run.snapshot()
        if snapshot.is_empty and self._plain is None:
            return
        self._drawn_at = now
        html = "" if self._mode == "text" else render.html(snapshot, self._status)
        if self._plain is None or not html or now - self._plain_at >= _HIDDEN_SECONDS:
            self._plain_at = now
            self._put_plain(snapshot, render.marked(html, self._mark))
        if self._mode != "text":
            self._put_live(render.hiding(self._mark, html))

    def _summarize(self, run: Run) -> None:
        """Put a static copy in the widget's place, which a saved notebook keeps."""
        self._status, snapshot = "", run.snapshot()
        if self._plain or not snapshot.is_empty:
            self._put_plain(snapshot, "" if self._mode == "text" else render.html(snapshot, ""))

    def _put_plain(self, snapshot: RunSnapshot, html: str) -> None:
        warnings = [] if snapshot.over else [f"nbddp doctor, {finding}" for finding in snapshot.findings]
        plain = "\n".join([*text.lines(snapshot), *warnings, *self._status.splitlines()])
        bundle = {kind: value for kind, value in (("text/plain", plain), ("text/html", html)) if value}
        if self._status_line:
            self._status_line.put({})
        self._plain = self._plain or _Display(bundle)
        self._plain.put(bundle)

    def _put_live(self, html: str) -> None:
        import ipywidgets

        self._widget = self._widget or ipywidgets.HTML(layout={"width": "100%", "margin": "0"})
        view = {_WIDGET: {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}}
        self._live = self._live or _Display(view)
        self._widget.value = html


def _publish(data: dict[str, Any], metadata: dict[str, Any], display_id: str | None, update: bool) -> None:
    transient = {"display_id": display_id} if display_id else None
    publish_display_data(data, metadata, transient=transient, update=update)
