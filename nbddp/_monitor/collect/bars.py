"""Bars for loops that are not loaders: those of `progress`, and in ranks those of tqdm."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
import weakref
from typing import Any

from ..._fail_soft import fail_soft
from .. import current
from ..doctor.evidence import LoopKey
from ..reports import LoopSnapshot, LoopState
from . import labels
from .observation import Observation, ShownLoop


class Bar(ShownLoop):
    """Over a loader, it only supplies the caption and the total of the loader's own bar."""

    def __init__(self, seen: Observation, iterable: object, caption: str, total: int | None) -> None:
        # By its line, so that each epoch's bar takes the place of the last, whatever its caption.
        frame = labels.users_frame()
        key = LoopKey(f"{frame.f_code.co_name}, line {frame.f_lineno}" if frame else "loop")
        self.progress, self.guard = LoopSnapshot(key, 0, total, caption=caption), seen.bar_guard
        self._started = time.monotonic()
        self._shown_in: Any = lambda: None
        loader, data = labels.inner_loader(iterable), sys.modules.get("torch.utils.data")
        self._loader = id(loader) if data and issubclass(type(loader), data.DataLoader) else None
        if self._loader:
            seen.bars[self._loader] = self

    def measure(self, iterable: Any) -> None:
        if self.progress.total is None and not self._loader:
            with fail_soft("find the length of a loop"), contextlib.suppress(TypeError, NotImplementedError):
                self.progress.total = len(iterable)

    def show(self) -> None:
        # That a loader is not watched, and so needs this bar after all, is known by its first batch.
        if not self.is_replaced and (self.progress.done or not self._loader):
            seen = current.observation()
            if seen and self._shown_in() is not seen:
                self._shown_in = weakref.ref(seen)
                seen.show(self)

    def restart(self, initial: int) -> None:
        self._started, self.progress.initial = time.monotonic(), initial

    def close(self, leave: bool = True) -> None:
        progress = self.progress
        progress.seconds = time.monotonic() - self._started
        if progress.state is LoopState.RUNNING:
            # With no total, only the error that is under way tells. A `break` raises one in the loop's generator.
            is_complete = progress.done >= progress.total if progress.total else sys.exc_info()[0] is None
            progress.state = LoopState.FINISHED if is_complete else LoopState.LEFT
        if self._loader and (seen := current.observation()) and seen.bars.get(self._loader) is self:
            del seen.bars[self._loader]
        if not leave and (seen := self._shown_in()) and seen.shown.get(progress.key) is self:
            del seen.shown[progress.key]

    def snapshot(self) -> LoopSnapshot:
        return dataclasses.replace(self.progress, seconds=self.progress.seconds or time.monotonic() - self._started)
