"""Outputs that can be replaced later, and the widget that lies over them."""

from __future__ import annotations

import contextvars
import uuid
from typing import Any, cast

from IPython import get_ipython
from IPython.display import publish_display_data

WIDGET = "application/vnd.jupyter.widget-view+json"
# By which a cell's recorded output leaves out the dashboards.
ID_PREFIX = "nbddp-"


class Slot:
    """An output that can be replaced, from any thread and during any later cell."""

    def __init__(self, data: dict[str, Any] | None = None) -> None:
        self._id, self._data = ID_PREFIX + uuid.uuid4().hex, data or {}
        self._metadata: dict[str, Any] = {}
        # The present one, since a later cell under %%capture puts its own in place.
        self._publisher = cast(Any, get_ipython()).display_pub
        self.show()

    def show(self) -> None:
        """Under the present cell. Every place where it has been shown gets the later updates."""
        publish(self._data, self._metadata, self._id)

    def put(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        if data != self._data:
            self._data, self._metadata = data, metadata or {}
            self.send_again()

    def send_again(self) -> None:
        # In an empty context ipykernel sends it in the name of the cell that runs now, and nbclient reads no others.
        where = {"display_id": self._id}
        contextvars.Context().run(self._publisher.publish, self._data, self._metadata, transient=where, update=True)


def publish(data: dict[str, Any], metadata: dict[str, Any], display_id: str | None, update: bool = False) -> None:
    transient = {"display_id": display_id} if display_id else None
    publish_display_data(data, metadata, transient=transient, update=update)


def html_widget(markup: str = "") -> Any:
    import ipywidgets

    return ipywidgets.HTML(markup, layout={"width": "100%", "margin": "0"})


def view_of(widget: Any) -> dict[str, Any]:
    return {WIDGET: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}


def close(widget: Any) -> None:
    """With all its parts, each of which the kernel and the front end would keep for good."""
    for child in getattr(widget, "children", ()):
        close(child)
    for part in filter(None, (widget.layout, getattr(widget, "style", None), widget)):
        part.close()
