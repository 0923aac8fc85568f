"""Private names of torch's, for the stock DataLoader."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import weakref
from types import FrameType
from typing import Any

from .registry import Feature

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_WITH_WORKERS = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
_SIGNALS = "torch.utils.data._utils.signal_handling"

ITER = "torch.utils.data:DataLoader.__iter__"
NEXT = f"{_ITERATOR}.__next__"
NEXT_INDICES = f"{_ITERATOR}._next_index"
DELIVER = f"{_WITH_WORKERS}._process_data"
WORKER_LOOP = "torch.utils.data._utils.worker:_worker_loop"
WORKER_SIGNALS = f"{_SIGNALS}:_set_worker_signal_handlers"
# Of the function that a stock worker runs: its queue of jobs, its queue of results, and collate_fn.
WORKER_ARGUMENTS = ("index_queue", "data_queue", "collate_fn")

_WORKERS = ("torch.utils.data:DataLoader._iterator", f"{_WITH_WORKERS}._workers")
WATCHING = Feature(
    "watching stock loaders",
    "Loops over torch's DataLoader run without a progress bar, and the doctor does not look at them.",
    needs=[*_WORKERS, f"{_WITH_WORKERS}._workers_status", f"{_WITH_WORKERS}._in_order"],
    patches=[ITER, NEXT, NEXT_INDICES, DELIVER, WORKER_LOOP, WORKER_SIGNALS],
)
STOPPING = Feature(
    "stopping stock workers",
    "Stopping a cell may wait for a DataLoader's busy workers, and dead persistent workers are not replaced.",
    needs=[
        *_WORKERS,
        *(f"{_WITH_WORKERS}.{name}" for name in ("_shutdown_workers", "_worker_pids_set")),
        *(f"{_SIGNALS}:{name}" for name in ("_set_SIGCHLD_handler", "_remove_worker_pids")),
    ],
)
SAMPLER_EPOCHS = Feature(
    "sampler epochs",
    "Call gather() before the next set_epoch() of a DistributedSampler.",
    patches=["torch.utils.data:DistributedSampler.__iter__"],
)

# For each DistributedSampler, its epoch when it was last iterated. The sampler is left as it is, or it would count
# as changed in place.
_iterated_epochs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@functools.cache
def note_sampler_epochs() -> None:
    """For `iterated_epoch`, from now on."""

    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def __iter__(sampler: Any) -> Any:
            with contextlib.suppress(TypeError):  # A subclass may have no hash.
                _iterated_epochs[sampler] = sampler.epoch
            return stock(sampler)

        return __iter__

    SAMPLER_EPOCHS.patch(SAMPLER_EPOCHS.patches[0], wrap)


def iterated_epoch(sampler: Any) -> Any:
    """Its present epoch, if it was not seen being iterated."""
    return next((epoch for each, epoch in _iterated_epochs.items() if each is sampler), sampler.epoch)


@WATCHING.or_else(False)
def is_stock_iterator(iterator: object) -> bool:
    return issubclass(type(iterator), sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter)


def worker_loop() -> Any:
    """For a spawned worker, whose parent has found this name."""
    from torch.utils.data._utils import worker

    return worker._worker_loop


@WATCHING.or_else(None)
def delivering_worker(iterator: Any, *told: int) -> int | None:
    """Within DELIVER, which torch 2.6 does not tell. Its caller knows, unless batches come out of order."""
    if told:
        return told[0]
    frame = _frame_of("_next_data", sys._getframe())
    return frame.f_locals["worker_id"] if frame and iterator._in_order else None


@WATCHING.or_else(None)
def persistent_iterator(loader: Any) -> Any:
    return vars(loader).get("_iterator")


@WATCHING.or_else(())
def loader_workers(iterator: Any) -> list[Any]:
    """Each worker's Process."""
    return list(getattr(iterator, "_workers", ()))


@WATCHING.or_else(())
def running_workers(iterator: Any) -> set[int]:
    """Those that have not come to the end of an iterable dataset, nor been told to stop."""
    return {number for number, running in enumerate(getattr(iterator, "_workers_status", ())) if running}


@STOPPING.or_else(lambda *_: None)
def install_child_handler() -> Any:
    """Have torch set its SIGCHLD handler now, rather than with the first workers, and return it."""
    sys.modules[_SIGNALS]._set_SIGCHLD_handler()
    return signal.getsignal(signal.SIGCHLD)


@STOPPING.or_else(None)
def drop_persistent_workers(loader: Any) -> None:
    """Have the loader start new workers at its next epoch."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        _kill_workers(iterator)
        iterator._shutdown_workers()


@STOPPING.or_else(None)
def hurry_closing_loader(frame: FrameType | None) -> None:
    """If this stack is closing a loader, which waits 5 s for each busy worker, end those workers."""
    if frame := _frame_of("_shutdown_workers", frame):
        _kill_workers(frame.f_locals.get("self"))


def _frame_of(method: str, frame: FrameType | None) -> FrameType | None:
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != (method, "torch.utils.data.dataloader"):
        frame = frame.f_back
    return frame


def _kill_workers(iterator: Any) -> None:
    # Or torch would raise over each worker that we end.
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        sys.modules[_SIGNALS]._remove_worker_pids(id(iterator))
    for process in getattr(iterator, "_workers", ()):
        process.kill()


def is_tqdm_setting_up() -> bool:
    """Whether `tqdm.auto`'s constructor has called the caller, an `__iter__`. It does so for `async for`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "__iter__":
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") == "tqdm.asyncio")
