"""What nbddp patches in tqdm, in ranks only."""

from __future__ import annotations

from .registry import Feature

INIT, ITER, REFRESH, CLOSE = (f"tqdm.std:tqdm.{name}" for name in ("__init__", "__iter__", "refresh", "close"))
NOTEBOOK_INIT = "tqdm.notebook:tqdm.__init__"


class _NotebookFeature(Feature):
    # Its probe imports ipywidgets, so it must wait until the user has imported this module.
    library = "tqdm.notebook"


BARS = Feature(
    "tqdm bars",
    "In ranks, tqdm prints its own bars, and they are not in the dashboard.",
    needs=["tqdm.std:tqdm.pos"],
    patches=[INIT, ITER, REFRESH, CLOSE],
)
WIDGETS = _NotebookFeature("tqdm widgets", "In ranks, its bars also show as still text.", patches=[NOTEBOOK_INIT])
