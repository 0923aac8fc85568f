"""In ranks, tqdm's meters draw nothing, and each moves a bar of the dashboard instead."""

from __future__ import annotations

import functools
import io
import math
import re
import sys
from collections.abc import Callable
from typing import Any

from ... import _settings
from ..._compat import tqdm
from .. import current
from . import batch_requests, hooks
from .bars import Bar
from .observation import Observation


class _NullTerminal(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)

    def isatty(self) -> bool:
        return True


def adopt_tqdm() -> None:
    hooks.on_import("tqdm.std", _watch_tqdm)
    hooks.on_import("tqdm.notebook", lambda _: tqdm.WIDGETS.patch(tqdm.NOTEBOOK_INIT, _without_widget))


def _watch_tqdm(_: object) -> None:
    tqdm.BARS.patch(tqdm.INIT, _adopting)
    tqdm.BARS.patch(
        tqdm.ITER, lambda stock: functools.wraps(stock)(lambda each: batch_requests.requesting(stock(each)))
    )
    tqdm.BARS.patch(tqdm.REFRESH, functools.partial(_preceded, by=_follow))
    tqdm.BARS.patch(tqdm.CLOSE, functools.partial(_preceded, by=_close))


def _observation_for_bars() -> Observation | None:
    seen = current.observation()
    return seen if seen and tqdm.BARS.is_on and seen.bar_guard(_settings.progress_mode) not in (None, "off") else None


def _adopting(stock: Any) -> Any:
    @functools.wraps(stock)
    def __init__(meter: Any, *arguments: Any, **options: Any) -> None:
        # A bar for a file of the user's is theirs. `file` is the fifth argument.
        to_screen = len(arguments) < 5 and id(options.get("file")) in map(id, (None, sys.stdout, sys.stderr))
        seen = _observation_for_bars() if to_screen else None
        stock(meter, *arguments, **(options | {"file": _NullTerminal()} if seen else options))
        if seen:
            seen.bar_guard(_adopt, seen, meter)

    return __init__


def _without_widget(stock: Any) -> Any:
    @functools.wraps(stock)
    def __init__(meter: Any, *arguments: Any, **options: Any) -> None:
        seen = _observation_for_bars()
        stock(meter, *arguments, **(options | {"display": False} if seen else options))
        if seen:
            meter.displayed = True

    return __init__


def _preceded(stock: Any, by: Callable[[Any, Bar], None]) -> Any:
    @functools.wraps(stock)
    def method(meter: Any, *arguments: Any, **options: Any) -> Any:
        if bar := vars(meter).get("_nbddp_bar"):
            bar.guard(by, meter, bar)
        return stock(meter, *arguments, **options)

    return method


def _adopt(seen: Observation, meter: Any) -> None:
    if not meter.disable:
        bar = meter._nbddp_bar = Bar(seen, meter.iterable, "", None)
        if meter.pos:  # Bars that one line or one library makes side by side.
            bar.progress.key = bar.progress.key._replace(label=f"{bar.progress.key.label} #{abs(meter.pos) + 1}")
        bar.restart(round(meter.n))
        _follow(meter, bar)
        bar.show()


def _follow(meter: Any, bar: Bar) -> None:
    progress, done = bar.progress, round(meter.n)
    has_moved = done != progress.done
    if done < progress.done:
        bar.restart(done)
    progress.done, progress.total = done, round(meter.total) if meter.total and math.isfinite(meter.total) else None
    progress.caption = re.sub(r"[:\s]+$", "", str(meter.desc or ""))
    progress.note = meter.postfix if type(meter.postfix) is str else ""
    progress.unit = "" if meter.unit == "it" else str(meter.unit).strip()
    # tqdm also redraws a bar that an earlier cell has left open.
    if has_moved:
        bar.show()


def _close(meter: Any, bar: Bar) -> None:
    del meter._nbddp_bar
    _follow(meter, bar)
    bar.close(leave=bool(meter.leave) or (meter.leave is None and not meter.pos))
