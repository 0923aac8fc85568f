"""Bars for loops that are not loaders: those of `progress`, and in ranks those of tqdm."""

from __future__ import annotations

import sys
import time
import weakref
from typing import TYPE_CHECKING, Any

from .. import current
from ..doctor.evidence import Key
from ..reports import LoopSnapshot
from . import labels

if TYPE_CHECKING:
    from .observation import Observation


class Bar:
    """Over a loader, it only lends its words to the loader's own bar, and then `is_claimed`."""

    def __init__(self, iterable: object, caption: str, total: int | None) -> None:
        # By its line, so that each epoch's bar takes the place of the last, whatever its words.
        frame = labels.users_frame()
        self.key = Key(f"{frame.f_code.co_name}, line {frame.f_lineno}" if frame else "loop")
        self.caption, self.note, self.unit, self.total = caption, "", "", total
        self.done = self._initial = 0
        self.is_claimed = False
        self._started = time.monotonic()
        self._ended: float | None = None
        self._exhausted = False
        self._seen: Any = lambda: None
        self._loader = id(labels.inner_loader(iterable)) if _is_loader(iterable) else None
        if self._loader and (seen := current.observation()):
            seen.bars[self._loader] = self

    @property
    def is_for_a_loader(self) -> bool:
        return self._loader is not None

    def show(self, seen: Observation) -> None:
        # A loader that cannot be watched never claims it, which shows by its first batch.
        if self._seen() is not seen and not self.is_claimed and (self.done or not self._loader):
            self._seen = weakref.ref(seen)
            seen.show(self)

    def restart(self, initial: int) -> None:
        self._started, self._initial, self._ended = time.monotonic(), initial, None

    def close(self, exhausted: bool = False, leave: bool = True) -> None:
        self._ended = self._ended or time.monotonic()
        self._exhausted |= exhausted
        if self._loader and (now := current.observation()) and now.bars.get(self._loader) is self:
            del now.bars[self._loader]
        if not leave and (seen := self._seen()):
            seen.hide(self)

    def snapshot(self) -> LoopSnapshot:
        whole = self._exhausted or self.total is None or self.done >= self.total
        return LoopSnapshot(
            key=self.key,
            done=self.done,
            total=self.total,
            seconds=(self._ended or time.monotonic()) - self._started,
            state="running" if self._ended is None else "finished" if whole else "left",
            caption=self.caption,
            note=self.note,
            unit=self.unit,
            initial=self._initial,
        )


def _is_loader(value: object) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(value, data.DataLoader)
