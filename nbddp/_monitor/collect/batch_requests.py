"""Tell the step boundaries of each request for a batch.

The stop button depends on this, so it shares no state and no guard with the rest of the watching.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ..._fail_soft import fail_soft
from .. import current

_T = TypeVar("_T")


def begin_epoch(loader: Any, iterator: Any, own: bool) -> None:
    """Note on the iterator what it reads, how many batches it has given, and how many it is sure to have."""
    if current.boundaries:
        with fail_soft("find the length of a loader"):
            from . import stock_loader

            vars(iterator)["_nbddp_source"] = source_of(loader)
            length = iterator.stats.total if own else stock_loader.length(loader)
            vars(iterator)["_nbddp_count"] = 0, 0 if stock_loader.is_iterable(loader.dataset) else length or 0


def unless_paused(loader: Any, own: bool) -> Any:
    """Or else a copy, since another epoch would reset the paused loop's workers, and change its order and position."""
    if not (current.boundaries and current.boundaries.paused_sources):
        return loader
    if source_of(loader) not in current.boundaries.paused_sources:
        return loader
    spare = copy.copy(loader)
    with fail_soft("copy the sampler of the run's loader, so the run's order may change"):
        order = {name: vars(loader).get(name) for name in ("sampler", "batch_sampler", "generator")}
        vars(spare).update(copy.deepcopy(order, {id(loader.dataset): loader.dataset}))
    vars(spare).update(persistent_workers=False, **{"_epochs": type(loader._epochs)("copy")} if own else {})
    return spare


def source_of(loader: Any) -> int:
    """The same for a loader that is made anew in each epoch."""
    return id(loader.dataset)


def with_requests(stock: Any) -> Any:
    """Wrap the `__next__` of a loader's iterator."""

    @functools.wraps(stock)
    def __next__(iterator: Any) -> Any:
        __tracebackhide__ = True
        if (counter := current.boundaries) is None:
            return stock(iterator)
        taken, length = vars(iterator).get("_nbddp_count", (0, 0))
        source = vars(iterator).get("_nbddp_source")
        # Before the batch if it is sure to come, so that a stop loses none. Not for the first, which can take long.
        if is_sure := 0 < taken < length:
            counter.request(source)
        try:
            batch = stock(iterator)
        except StopIteration:
            counter.finish(source)
            raise
        iterator._nbddp_count = taken + 1, length
        if not is_sure:
            with getattr(iterator, "holding_back", contextlib.nullcontext)():
                counter.request(source)
        return batch

    return __next__


def requesting(iterable: Iterable[_T]) -> Iterator[_T]:
    """Its items, each as a request for a batch, unless a loader inside it has made that request already."""
    __tracebackhide__ = True
    if (counter := current.boundaries) is None:
        yield from iterable
        return
    before = counter.requests
    for item in iterable:
        if counter.requests == before:
            counter.request(None)
        yield item
        before = counter.requests
    counter.finish(None)
