"""The widget of a run that is under way."""

from __future__ import annotations

from collections.abc import Sequence

from ..._monitor.reports import LabelledRun, RunSnapshot
from . import charts


class LiveWidget:
    def __init__(self) -> None:
        import ipywidgets

        self._widget = ipywidgets.HTML(layout={"width": "100%", "margin": "0"})
        self.model_id: str = self._widget.model_id

    def show(self, top: str, snapshot: RunSnapshot, earlier: Sequence[LabelledRun] = ()) -> None:
        """`top` is the HTML above the charts."""
        self._widget.value = top + "".join(charts.chart(curve, as_image=False) for curve in snapshot.curves)

    def close(self) -> None:
        for widget in (self._widget.layout, self._widget.style, self._widget):
            widget.close()
