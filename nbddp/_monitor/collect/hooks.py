"""Wrap the few methods through which loaders and optimizers can be watched. Imports neither torch nor much else."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from ..._compat import torch_compile, torch_loader
from .. import current

_undo: contextlib.ExitStack | None = None


def install() -> None:
    """Each library is wrapped now if it is imported, and else when it is."""
    global _undo
    if _undo is None:
        _undo = contextlib.ExitStack()
        on_import("torch", _watch_torch)
        on_import("nbddp._data.loader", _watch_own_loader)
        hide_from_compiler()


@functools.cache
def hide_from_compiler() -> None:
    """A compiled function that loops over a loader, or logs, would have it trace all that we do for that."""
    here = Path(__file__)
    # Not this file: a compiled optimizer step must be able to pass through our hook.
    paths = [path for path in here.parents[1].rglob("*.py") if path != here]
    paths += [here.parents[2] / name for name in ("_compat", "_data", "_introspect", "_serialization")]
    paths += [here.parents[2] / "_rank" / name for name in ("step_boundaries.py", "gpu.py")]
    wrapt.register_post_import_hook(
        lambda rules: torch_compile.hide_from_compiler(rules, (path.as_posix() for path in paths)),
        torch_compile.TRACE_RULES,
    )


def uninstall() -> None:
    global _undo
    undo, _undo = _undo, None
    if undo:
        undo.close()


def on_import(name: str, watch: Callable[[Any], None]) -> None:
    installation = _undo
    wrapt.register_post_import_hook(lambda module: watch(module) if _undo is installation else None, name)


def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Put `wrapper(the old one)` in its place. What another version of the library lacks is not watched."""
    assert _undo
    if (stock := vars(owner).get(name)) is None:
        return
    # tqdm's is a partialmethod, which only the class can make callable.
    ours = wrapper(getattr(owner, name))
    setattr(owner, name, ours)
    # If someone has wrapped ours in turn, it stays, and only passes calls on.
    _undo.callback(lambda: setattr(owner, name, stock) if vars(owner).get(name) is ours else None)


def _watch_torch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    def on_step(finished: bool, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and (seen := current.observation()):
            seen.stepped(optimizer, finished)

    assert _undo
    _undo.callback(register_optimizer_step_pre_hook(functools.partial(on_step, False)).remove)
    _undo.callback(register_optimizer_step_post_hook(functools.partial(on_step, True)).remove)
    places = torch_loader.loader_hooks()
    wrap(torch.utils.data.DataLoader, "__iter__", functools.partial(_iter, own=False))
    wrap(*places["next"], _next)
    wrap(*places["draw"], _draw)
    wrap(*places["deliver"], _deliver)
    wrap(*places["worker"], _worker)


def _watch_own_loader(module: Any) -> None:
    from ..._data import iterators

    wrap(module.DataLoader, "__iter__", functools.partial(_iter, own=True))
    wrap(iterators.Pass, "__next__", _next)


def _iter(stock: Any, own: bool) -> Any:
    @functools.wraps(stock)
    def __iter__(loader: Any) -> Any:
        __tracebackhide__ = True
        if not (seen := current.observation()):
            return stock(loader)
        from . import watched_epoch

        return watched_epoch.begin(seen, loader, stock, own)

    return __iter__


def _next(stock: Any) -> Any:
    @functools.wraps(stock)
    def __next__(iterator: Any) -> Any:
        __tracebackhide__ = True
        source = vars(iterator).get("_nbddp")
        if source is None or source.watched is None or not (seen := current.observation()):
            return stock(iterator)
        watched = source.watched
        # Before the batch is taken if it is sure to come, so that a stop loses none.
        is_sure = watched.has_more
        if is_sure and current.boundaries:
            current.boundaries.request()
        watched.ask(seen)
        try:
            batch = stock(iterator)
        except StopIteration:
            watched.close(exhausted=True)
            raise
        except BaseException as error:
            watched.failed(error)
            raise
        watched.took(batch)
        if not is_sure and current.boundaries:
            current.boundaries.request()
        return batch

    return __next__


def _draw(stock: Any) -> Any:
    @functools.wraps(stock)
    def draw(iterator: Any) -> Any:
        __tracebackhide__ = True
        indices = stock(iterator)
        if current.host:
            from .stock_loader import StockSource

            StockSource.of(iterator).drew(indices)
        return indices

    return draw


def _deliver(stock: Any) -> Any:
    @functools.wraps(stock)
    def deliver(iterator: Any, data: Any, *worker: int) -> Any:
        __tracebackhide__ = True
        if source := vars(iterator).get("_nbddp"):
            source.worker = worker[0] if worker else torch_loader.delivering_worker(iterator)
        return stock(iterator, data, *worker)

    return deliver


def _worker(stock: Any) -> Any:
    from .stock_workers import WorkerLoop

    return WorkerLoop(stock)
