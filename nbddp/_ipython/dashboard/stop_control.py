"""The stop button of a background run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import run_html

_BUSY = "A cell is running, so a click waits until that has ended or been stopped."


class StopControl:
    """Made in a running cell. `widget` has the button, and beside it a line on when it cannot work."""

    def __init__(self, shell: Any, on_stop: Callable[[], None]) -> None:
        import ipywidgets

        self._shell, self._on_stop = shell, on_stop
        self._button = ipywidgets.Button(description="■ Stop", tooltip="As %ddp interrupt does")
        self._button.on_click(self._on_click)
        self._line = ipywidgets.HTML(run_html.remark(_BUSY))
        self.widget = ipywidgets.HBox([self._button, self._line], layout={"align_items": "center"})
        self._events = {"pre_run_cell": self._on_cell, "post_run_cell": self._on_cell_end}
        for event, callback in self._events.items():
            shell.events.register(event, callback)

    def close(self) -> None:
        self._button.on_click(self._on_click, remove=True)
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)

    def _on_click(self, _: object) -> None:
        self._button.description = "■ Stopping…"
        self._on_stop()

    def _on_cell(self, _: object) -> None:
        self._line.value = run_html.remark(_BUSY)

    def _on_cell_end(self, _: object) -> None:
        self._line.value = ""
