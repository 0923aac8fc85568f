"""The view of a run in a notebook: the ranks' output as the cell's own, and one panel for all progress."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from IPython.display import clear_output

from ..._controller.view import View
from ..._monitor.aggregate import run_table, text
from ..._monitor.aggregate.kept_runs import KeptRun, store
from ..._protocol.output_messages import Clear, Display, Output
from . import displays, panel, render
from .background_view import BackgroundView
from .displays import Slot
from .panel import Panel

# The server drops a kernel's output beyond 1,000 messages a second.
_OUTPUT_SECONDS = 0.003


class NotebookView(View):
    def __init__(self) -> None:
        super().__init__()
        self._status_line: Slot | None = None
        self._panel = Panel(text_only=self._mode == "text")

    def detached(self, on_stop: Callable[[], None]) -> View:
        return BackgroundView(on_stop)

    def status(self, text: str) -> None:
        if text == self._status or self._mode == "off":
            return
        self._status = text
        if self._panel.is_shown and not self._guard.failure:
            self._panel.hurry()
            self.refresh()
            return
        # Whether a status shows depends on timing, so it goes in updates only, which nbval ignores.
        self._status_line = self._status_line or Slot()
        self._status_line.put({"text/plain": text} if text else {})

    def close(self) -> None:
        super().close()
        self._clear_status_line()
        self._panel.close()
        self._status, self._status_line, self._panel = "", None, Panel(text_only=self._mode == "text")

    def _show(self, item: Output) -> None:
        if isinstance(item, Display):
            displays.publish(item.data, item.metadata, item.display_id, item.update)
            time.sleep(_OUTPUT_SECONDS)
        elif isinstance(item, Clear):
            clear_output(wait=item.wait)
            self._status_line = None
            self._panel.forget_place()
            time.sleep(_OUTPUT_SECONDS)
        else:
            super()._show(item)

    def _draw(self, kept: KeptRun) -> None:
        if self._mode == "off" or not self._panel.is_due:
            return
        snapshot = kept.snapshot()
        if self._panel.is_shown or not snapshot.is_empty:
            store.notice(kept)
            self._clear_status_line()
            self._panel.draw(kept, snapshot, self._status)

    def _summarize(self, kept: KeptRun) -> None:
        if self._panel.is_shown or not kept.snapshot().is_empty or kept.run.findings:
            self._panel.summarize(kept)
            self._mark_as_said(kept)

    def _clear_status_line(self) -> None:
        if self._status_line:
            self._status_line.put({})

    def _show_again(self, kept: KeptRun) -> None:
        show_live = kept.show_live
        show_live() if show_live else super()._show_again(kept)

    def _show_dashboard(self, kept: KeptRun) -> None:
        snapshot = kept.snapshot()
        data = panel.bundle(snapshot, "", "" if self._mode == "text" else panel.dashboard(kept, snapshot, ""))
        Slot(data | {"text/plain": text.joined([run_table.heading(kept), data.get("text/plain", "")], "\n")})
        self._mark_as_said(kept)

    def _compare(self, runs: Sequence[KeptRun]) -> None:
        labelled = [(kept.label, kept.snapshot()) for kept in runs]
        html = "" if self._mode == "text" else render.comparison(labelled)
        Slot({"text/plain": "\n".join(text.comparison(labelled))} | ({"text/html": html} if html else {}))

    def _show_error(self, error: str) -> None:
        # Not as an error, which would stop "Run All" at a cell that has worked.
        self.write("stderr", f"{error}\n")
