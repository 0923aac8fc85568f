"""`progress`, `log`, `history`, `findings` and `ignore`."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

from .. import distributed
from ..errors import OptionError
from . import current, ignoring, in_process, metric_log
from .aggregate.kept_runs import store
from .collect import batch_requests
from .collect.bars import Bar
from .doctor.case import Finding
from .doctor.doctor import CODES
from .reports import LoopState

_T = TypeVar("_T")


def progress(iterable: Iterable[_T], desc: str | None = None, total: int | None = None) -> Iterable[_T]:
    """A bar for a loop over `iterable`, under the words `desc`. Over a loader, it shows each worker too.

    `total` is for an iterable that has no length.
    """
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        hint = f" For a count, write progress(range({iterable}))." if isinstance(iterable, int) else ""
        raise TypeError(f"progress() takes something to loop over, not {iterable!r:.40}.{hint}")
    if total is not None and not (isinstance(total, numbers.Integral) and int(total) >= 0):
        raise ValueError(f"total must be a whole number, 0 or more, but is {total!r}.")
    return _Progress(iterable, "" if desc is None else str(desc), None if total is None else int(total))


def log(*, step: float | None = None, **metrics: Any) -> None:
    """Record numbers or one-element tensors, and draw a live curve for each name. It never waits for the GPU.

    Without `step`, steps count from 0, and a new one begins when a name comes again.
    """
    if metrics and (seen := in_process.observation()):
        seen.metrics.add(step, metrics)
        seen.appear()


def history(run: int | str | None = None) -> list[dict[str, Any]]:
    """A dict with `rank`, `step` and the metrics for each `log` call of a run, in order of step.

    `run` is a name or a number from `%ddp runs`. By default it is the run in the background, so far, or else the last
    one that logged. In a rank, it has that rank's calls in this cell.
    """
    if isinstance(run, bool) or not isinstance(run, str | numbers.Integral | None):
        raise TypeError(f"history() takes a run's name or number, not a {type(run).__name__}.")
    in_process.catch_up()
    if (seen := current.observation()) and seen.shows_all:
        if run is not None:
            raise OptionError("Runs are kept in the kernel. Call history(run=...) in an ordinary cell.")
        return metric_log.records({distributed.rank(): seen.metrics.tables})
    kept = store.latest_logged() if run is None else store.find(run)
    return kept.records() if kept else []


def findings() -> list[Finding]:
    """What the doctor found in the last run. Each has `code`, `message` and `ranks`."""
    in_process.catch_up()
    return list(kept.run.examine()) if (kept := store.latest_examined()) else []


def ignore(*codes: str) -> contextlib.AbstractContextManager[None]:
    """Silence these of the doctor's codes from now on or, in a `with` statement, for that block.

    In the kernel, it holds for the ranks' runs too.
    """
    for code in codes:
        if not isinstance(code, str):
            raise TypeError(f'ignore() takes codes, as in ignore("padded", "unsynced"), not a {type(code).__name__}.')
        if code not in CODES:
            raise ValueError(f"The doctor has no code {code!r}. Its codes are: {', '.join(sorted(CODES))}.")
    return ignoring.Ignored(frozenset(codes))


class _Progress(Generic[_T]):
    def __init__(self, iterable: Iterable[_T], desc: str, total: int | None) -> None:
        self._iterable, self._desc, self._total = iterable, desc, total

    def __len__(self) -> int:
        if self._total is None and not isinstance(self._iterable, Sized):
            raise TypeError(f"A {type(self._iterable).__name__} has no length. Give progress() a `total`.")
        return len(self._iterable) if self._total is None else self._total  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[_T]:
        __tracebackhide__ = True
        seen, items = in_process.observation(), batch_requests.requesting(self._iterable)
        if not seen or not (bar := seen.bar_guard(Bar, seen, self._iterable, self._desc, self._total)):
            yield from items
            return
        bar.guard(bar.measure, self._iterable)
        with in_process.looping(seen):
            try:
                bar.guard(bar.show)
                for item in items:
                    yield item
                    bar.progress.done += 1
                    bar.guard(bar.show)
                bar.progress.state = LoopState.FINISHED
            finally:
                bar.guard(bar.close)
