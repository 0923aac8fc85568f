"""Bars for loops that are not loaders: those of `progress`, and in ranks those of tqdm."""

from __future__ import annotations

import functools
import io
import math
import re
import sys
import time
import weakref
from typing import TYPE_CHECKING, Any

from .. import _settings
from .._doctor.evidence import Key
from . import current, hooks, labels
from .snapshots import LoopSnapshot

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


# --- tqdm ---


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)

    def isatty(self) -> bool:
        return True


def adopt_tqdm() -> None:
    """After `hooks.install()`."""
    hooks.on_import("tqdm.std", _watch_tqdm)
    hooks.on_import("tqdm.notebook", lambda module: hooks.wrap(module.tqdm, "__init__", _without_widget))


def _watch_tqdm(module: Any) -> None:
    hooks.wrap(module.tqdm, "__init__", _adopting)
    hooks.wrap(module.tqdm, "refresh", _followed)
    hooks.wrap(module.tqdm, "close", _closing)


def _is_wanted() -> bool:
    return current.observation() is not None and _settings.progress_mode() != "off"


def _adopting(stock: Any) -> Any:
    @functools.wraps(stock)
    def __init__(meter: Any, *arguments: Any, **options: Any) -> None:
        # A bar for a file of the user's is theirs. `file` is the fifth argument.
        ours = _is_wanted() and len(arguments) < 5 and options.get("file") in (None, sys.stdout, sys.stderr)
        stock(meter, *arguments, **(options | {"file": _Nowhere()} if ours else options))
        if ours and not meter.disable:
            bar = vars(meter)["_nbddp"] = Bar(meter.iterable, "", None)
            # Bars that one line or one library makes side by side.
            bar.key = bar.key._replace(label=f"{bar.key.label}{f' #{abs(meter.pos) + 1}' if meter.pos else ''}")
            bar.restart(meter.n)
            _follow(meter)

    return __init__


def _without_widget(stock: Any) -> Any:
    @functools.wraps(stock)
    def __init__(meter: Any, *arguments: Any, **options: Any) -> None:
        wanted = _is_wanted()
        stock(meter, *arguments, **(options | {"display": False} if wanted else options))
        if wanted:
            meter.displayed = True

    return __init__


def _followed(stock: Any) -> Any:
    @functools.wraps(stock)
    def refresh(meter: Any, *arguments: Any, **options: Any) -> Any:
        if not meter.disable:
            _follow(meter)
        return stock(meter, *arguments, **options)

    return refresh


def _closing(stock: Any) -> Any:
    @functools.wraps(stock)
    def close(meter: Any) -> None:
        if (bar := vars(meter).pop("_nbddp", None)) is not None:
            _copy(meter, bar)
            bar.close(leave=bool(meter.leave) or (meter.leave is None and not meter.pos))
        stock(meter)

    return close


def _follow(meter: Any) -> None:
    if (bar := vars(meter).get("_nbddp")) is not None:
        _copy(meter, bar)
        if seen := current.observation():
            bar.show(seen)


def _copy(meter: Any, bar: Bar) -> None:
    if meter.n < bar.done:
        bar.restart(meter.n)
    bar.done, bar.total = round(meter.n), round(meter.total) if meter.total and math.isfinite(meter.total) else None
    bar.caption = re.sub(r"[:\s]+$", "", str(meter.desc or ""))
    bar.note = meter.postfix if isinstance(meter.postfix, str) else ""
    bar.unit = "" if meter.unit == "it" else str(meter.unit).strip()
