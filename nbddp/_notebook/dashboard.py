"""The view of a request in a notebook: the ranks' output, and one live widget for all progress."""

from __future__ import annotations

import time
import uuid
from typing import Any

from IPython.display import clear_output, publish_display_data

from .._group.view import Loaders, View
from .._watch.text import loader_lines
from .._wire.messages import Clear, Display, Output
from . import render

_WIDGET = "application/vnd.jupyter.widget-view+json"
# The server drops a kernel's output beyond 1,000 messages a second.
_OUTPUT_SECONDS = 0.003
_TEXT_SECONDS = 0.5


class NotebookView(View):
    def __init__(self) -> None:
        super().__init__()
        self._display_id: str | None = None
        self._widget: Any = None
        self._html = self._text = ""
        self._published = 0.0

    def output(self, item: Output) -> None:
        if isinstance(item, Display):
            _publish(item.data, item.metadata, item.display_id, item.update)
            time.sleep(_OUTPUT_SECONDS)
        elif isinstance(item, Clear):
            clear_output(wait=item.wait)
            self._display_id = None
            time.sleep(_OUTPUT_SECONDS)
        else:
            super().output(item)

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._refresh()

    def progress(self, loaders: Loaders) -> None:
        if self._display_id and not self._loaders:
            # The bars are the same output in every run, whether or not a status came before them.
            _publish({}, {}, self._display_id, update=True)
            self._display_id = None
        self._loaders = loaders
        self._refresh()

    def close(self) -> None:
        """Put a static copy in the widget's place, which a saved notebook keeps."""
        self._status = ""
        if self._display_id or (self._loaders and self._mode != "off"):
            self._html, self._text = self._render()
            _publish(self._bundle(live=False), {}, self._display_id, update=bool(self._display_id))
        if self._widget:
            for widget in (self._widget.layout, self._widget.style, self._widget):
                widget.close()

    def _render(self) -> tuple[str, str]:
        text = "\n".join([*loader_lines(self._loaders), *self._status.splitlines()])
        return render.html(self._loaders, self._status), text

    def _refresh(self) -> None:
        if self._mode == "off":
            return
        self._html, text = self._render()
        changed, self._text = text != self._text, text
        # A line of status alone is not worth a widget.
        if self._loaders and self._mode != "text" and self._widget is None:
            import ipywidgets

            self._widget = ipywidgets.HTML()
        if self._widget:
            self._widget.value = self._html
        now = time.monotonic()
        due = changed and not self._widget and (not self._loaders or now - self._published > _TEXT_SECONDS)
        if self._display_id is None and not self._loaders:
            # Whether a status shows depends on timing, so it goes in updates only, which nbval ignores.
            self._display_id = uuid.uuid4().hex
            _publish({}, {}, self._display_id, update=False)
        if self._display_id is None or due:
            update, self._display_id = bool(self._display_id), self._display_id or uuid.uuid4().hex
            _publish(self._bundle(live=True), {}, self._display_id, update)
            self._published = now

    def _bundle(self, live: bool) -> dict[str, Any]:
        bundle: dict[str, Any] = {"text/plain": self._text} if self._text else {}
        if self._loaders and self._mode != "text":
            bundle["text/html"] = self._html
        if live and self._widget:
            bundle[_WIDGET] = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        return bundle


def _publish(data: dict[str, Any], metadata: dict[str, Any], display_id: str | None, update: bool) -> None:
    transient = {"display_id": display_id} if display_id else None
    publish_display_data(data, metadata, transient=transient, update=update)
