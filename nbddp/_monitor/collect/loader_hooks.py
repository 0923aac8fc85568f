"""The wrappers around loaders' methods. Each calls the original outside of its guards, and exactly once.

This is imported before torch, so the modules that do the watching are imported at the first loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..._compat import torch_loader
from .. import current
from . import batch_requests, stock_workers


def watch_stock_loader() -> None:
    patch = torch_loader.WATCHING.patch
    patch(torch_loader.ITER, lambda stock: _iter(stock, torch_loader.is_stock_iterator, own=False))
    patch(torch_loader.NEXT, _next)
    patch(torch_loader.NEXT_INDICES, _next_indices)
    patch(torch_loader.DELIVER, _deliver)
    patch(torch_loader.WORKER_LOOP, stock_workers.WorkerLoop)


@functools.cache
def watch_own_loader(module: Any) -> None:
    """For good: with no one watching, the wrappers only pass calls on."""
    from ..._data import iterators

    kind: Any = iterators.EpochIterator
    module.DataLoader.__iter__ = _iter(module.DataLoader.__iter__, lambda each: isinstance(each, kind), own=True)
    kind.__next__ = _next(kind.__next__)


def _iter(stock: Any, is_known: Callable[[object], bool], own: bool) -> Any:
    def prepare(*arguments: Any) -> Callable[[Any], None]:
        from . import watched_epoch

        return watched_epoch.prepare(*arguments)

    @functools.wraps(stock)
    def __iter__(loader: Any) -> Any:
        __tracebackhide__ = True
        seen = current.observation()
        attach = seen and seen.loader_guard(prepare, seen, loader, own)
        try:
            iterator = stock(batch_requests.unless_paused(loader, own))
        finally:
            stock_workers.settings = None
        if is_known(iterator):
            batch_requests.begin_epoch(loader, iterator, own)
            if seen and attach:
                seen.loader_guard(attach, iterator)
        return iterator

    return __iter__


def _next(stock: Any) -> Any:
    @functools.wraps(stock)
    def __next__(iterator: Any) -> Any:
        __tracebackhide__ = True
        if not (epoch := vars(iterator).get("_nbddp_epoch")) or not (seen := current.observation()):
            return stock(iterator)
        epoch.guard(epoch.before_batch, seen)
        try:
            batch = stock(iterator)
        except StopIteration:
            epoch.guard(epoch.close, True)
            raise
        except BaseException as error:
            if clearer := epoch.guard(epoch.failed, error):
                raise clearer from None
            raise
        try:
            epoch.guard(epoch.after_batch, batch)
        except BaseException:
            epoch.drop_audit()
            raise
        return batch

    return batch_requests.with_requests(__next__)


def _next_indices(stock: Any) -> Any:
    def begin_stats(iterator: Any, indices: Any) -> None:
        """An iterator with workers draws its first indices before `__iter__` has returned it."""
        from .stock_loader import StockStats

        StockStats(iterator).drew(indices)

    @functools.wraps(stock)
    def next_indices(iterator: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        indices = stock(iterator, *arguments, **options)
        if stats := vars(iterator).get("_nbddp_stats"):
            stats.guard(stats.drew, indices)
        elif seen := current.observation():
            seen.loader_guard(begin_stats, iterator, indices)
        return indices

    return next_indices


def _deliver(stock: Any) -> Any:
    @functools.wraps(stock)
    def deliver(iterator: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if stats := vars(iterator).get("_nbddp_stats"):
            stats.worker = torch_loader.delivering_worker(iterator, *arguments[1:])
        return stock(iterator, *arguments, **options)

    return deliver
