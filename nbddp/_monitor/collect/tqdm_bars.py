"""In ranks, tqdm's meters draw nothing, and each moves a bar of the dashboard instead."""

from __future__ import annotations

import functools
import io
import math
import re
import sys
from typing import Any

from ... import _settings
from .. import current
from . import hooks
from .bars import Bar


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
    hooks.wrap(module.tqdm, "__iter__", _requesting)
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


def _requesting(stock: Any) -> Any:
    @functools.wraps(stock)
    def __iter__(meter: Any) -> Any:
        return current.requesting(stock(meter))

    return __iter__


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
