"""The patches of multiprocessing's `Process`."""

from __future__ import annotations

from .registry import Feature

START, REDUCE = (f"multiprocessing.process:BaseProcess.{name}" for name in ("start", "__reduce_ex__"))

CHILDREN = Feature(
    "the notebook's surroundings in child processes",
    "Child processes that are not forks lack the settings on modules, and hash strings each in its own way.",
    patches=[START, REDUCE],
)
