"""Count what loaders and their workers do, by wrapping a few of their methods in a rank."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .. import _torch_private
from .._loader import loader as own_loader
from .._loader import passes
from .._ship import notebook
from . import workers
from .snapshots import LoaderSnapshot, WorkerSnapshot

_MOST_SHOWN = 4


class _Pass:
    """One pass over a loader. It keeps neither the loader nor its workers alive."""

    def __init__(self, loader: Any, iterator: Any, label: str, epoch: int, started: float) -> None:
        self.loader = weakref.ref(loader)
        self.iterator = weakref.ref(iterator)
        self.label, self.epoch = label, epoch
        # nbddp.DataLoader keeps count itself.
        self.tally = iterator.tally if isinstance(iterator, passes.Pass) else None
        self.total = self.tally.total if self.tally else _length(loader)
        self.started = self.latest = started
        self.batches = 0
        self.finished = False
        self.by_worker = [0] * len(_torch_private.loader_workers(iterator))
        self.dead: set[int] = set()

    def snapshot(self) -> LoaderSnapshot:
        rows = self._own_workers(self.tally) if self.tally else self._stock_workers()
        seconds = self.latest - self.started
        return LoaderSnapshot(self.label, self.epoch, self.batches, self.total, seconds, self.finished, tuple(rows))

    def _own_workers(self, tally: passes.Tally) -> list[WorkerSnapshot]:
        states = dict(enumerate(tally.states()))
        over = self.finished or self.iterator() is None
        return [
            WorkerSnapshot(batches, "done" if over and states.get(worker) != "dead" else states.get(worker, "starting"))
            for worker, batches in enumerate(tally.by_worker)
        ]

    def _stock_workers(self) -> list[WorkerSnapshot]:
        asked = [] if self.finished else [tasks for _, tasks in _torch_private.loader_workers(self.iterator())]
        rows = []
        for worker, batches in enumerate(self.by_worker):
            if worker in self.dead or not asked:
                state = "dead" if worker in self.dead else "done"
            else:
                state = "idle" if not asked[worker] else "working" if batches else "starting"
            rows.append(WorkerSnapshot(batches, state))
        return rows


class LoaderWatch:
    """Watches every loader in this process. `on_first` is called when a request first uses one."""

    def __init__(self, on_first: Callable[[], None]) -> None:
        self._on_first = on_first
        self._shown: dict[str, _Pass] = {}
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        DataLoader.__iter__ = self._watch_iter(DataLoader.__iter__)  # type: ignore[method-assign]
        own_loader.DataLoader.__iter__ = self._watch_iter(own_loader.DataLoader.__iter__)  # type: ignore[method-assign]
        passes.Pass.__next__ = self._watch_next(passes.Pass.__next__)  # type: ignore[method-assign]
        _torch_private.wrap_loader_hook("next", self._watch_next)
        _torch_private.wrap_loader_hook("deliver", self._watch_deliver)
        workers.install()

    def reset(self) -> None:
        self._shown = {}

    def snapshot(self) -> tuple[LoaderSnapshot, ...]:
        return tuple(each.snapshot() for each in list(self._shown.values()))

    def mend(self) -> None:
        """After a fault, let loaders whose persistent workers died start new ones."""
        for iterator, each in list(self._passes.items()):
            if workers.dead(iterator) and (loader := each.loader()) is not None:
                _torch_private.drop_persistent_workers(loader)

    def _show(self, each: _Pass) -> None:
        first = not self._shown
        self._shown[each.label] = each
        if len(self._shown) > _MOST_SHOWN:
            del self._shown[min(self._shown.values(), key=lambda other: other.latest).label]
        if first:
            self._on_first()

    def _watch_iter(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def __iter__(loader: Any) -> Any:
            started = time.monotonic()
            iterator = stock(loader)
            if isinstance(loader, own_loader.DataLoader) and (stock.__module__ == DataLoader.__module__):
                return iterator  # It has asked the stock loader for this one, and will be back here with it.
            label = _label(loader)
            epoch = self._shown[label].epoch + 1 if label in self._shown else 1
            with contextlib.suppress(TypeError):  # A subclass's iterator may allow no weak reference.
                self._passes[iterator] = _Pass(loader, iterator, label, epoch, started)
                self._show(self._passes[iterator])
            return iterator

        return __iter__

    def _watch_next(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def __next__(iterator: Any) -> Any:
            each = self._passes.get(iterator)
            if each is None:
                return stock(iterator)
            if each.label not in self._shown:
                self._show(each)
            try:
                batch = stock(iterator)
            except StopIteration:
                each.finished = True
                raise
            except (RuntimeError, ConnectionError, EOFError) as error:
                each.dead = set(workers.dead(iterator))
                if not each.tally:
                    workers.explain(error, iterator, each.loader(), each.label)
                raise
            each.batches += 1
            each.latest = time.monotonic()
            return batch

        return __next__

    def _watch_deliver(self, stock: Any) -> Any:
        @functools.wraps(stock)
        def deliver(iterator: Any, data: Any, *worker: int) -> Any:
            if worker and (each := self._passes.get(iterator)):
                each.by_worker[worker[0]] += 1
            return stock(iterator, data, *worker)

        return deliver


def _label(loader: Any) -> str:
    """The variable that holds the loader, or else the class of its dataset."""
    names = [name for name, value in list(notebook.namespace().items()) if value is loader and name[:1] != "_"]
    caller = sys._getframe(2)
    # Reading f_locals makes the frame keep a copy of every local until it returns, so it is left alone.
    used = [name for name in names if name in caller.f_code.co_names]
    return (used or names or [type(loader.dataset).__name__])[0]


def _length(loader: Any) -> int | None:
    try:
        if not isinstance(loader.dataset, IterableDataset):
            return len(loader)
        # len(loader) would make torch warn if the dataset then yields more.
        batches = len(loader.dataset) / (loader.batch_size or 1)  # type: ignore[arg-type]
        return math.floor(batches) if loader.drop_last else math.ceil(batches)
    except Exception:
        return None
