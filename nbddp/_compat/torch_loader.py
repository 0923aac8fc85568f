"""Private names of torch's, for the stock DataLoader."""

from __future__ import annotations

import signal
import sys
from types import FrameType
from typing import Any

# Of the function that a stock worker runs: its queue of jobs, its queue of results, and collate_fn.
WORKER_ARGUMENTS = ("index_queue", "data_queue", "collate_fn")


def loader_hooks() -> dict[str, tuple[Any, str]]:
    """The owner and the name of each function that we wrap in order to watch a loader."""
    from torch.utils.data import dataloader
    from torch.utils.data._utils import signal_handling, worker

    return {
        "next": (dataloader._BaseDataLoaderIter, "__next__"),
        "draw": (dataloader._BaseDataLoaderIter, "_next_index"),
        "deliver": (dataloader._MultiProcessingDataLoaderIter, "_process_data"),
        "worker": (worker, "_worker_loop"),
        "worker_signals": (signal_handling, "_set_worker_signal_handlers"),
    }


def delivering_worker(iterator: Any) -> int | None:
    """For the "deliver" hook, which torch 2.6 does not tell. Its caller knows, unless batches come out of order."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_next_data":
        frame = frame.f_back
    return frame.f_locals["worker_id"] if frame and iterator._in_order else None


def persistent_iterator(loader: Any) -> Any:
    return getattr(loader, "_iterator", None)


def fetcher_parts(iterator: Any) -> tuple[Any, Any]:
    """Its dataset and its collate_fn."""
    return iterator._dataset, iterator._collate_fn


def install_child_handler() -> Any:
    """Have torch set its SIGCHLD handler now, rather than with the first workers, and return it."""
    from torch.utils.data._utils import signal_handling

    signal_handling._set_SIGCHLD_handler()
    return signal.getsignal(signal.SIGCHLD)


def loader_workers(iterator: Any) -> list[Any]:
    """Each worker's Process."""
    return list(getattr(iterator, "_workers", ()))


def running_workers(iterator: Any) -> set[int]:
    """Those that have not come to the end of an iterable dataset, nor been told to stop."""
    return {number for number, running in enumerate(getattr(iterator, "_workers_status", ())) if running}


def drop_persistent_workers(loader: Any) -> None:
    """Have the loader start new workers at its next pass."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        _kill_workers(iterator)
        iterator._shutdown_workers()


def hurry_closing_loader(frame: FrameType | None) -> None:
    """If this stack is closing a loader, which waits 5 s for each busy worker, end those workers."""
    while frame and frame.f_code.co_name != "_shutdown_workers":
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == "torch.utils.data.dataloader":
        _kill_workers(frame.f_locals.get("self"))


def _kill_workers(iterator: Any) -> None:
    from torch.utils.data._utils import signal_handling

    # Or torch would raise over each worker that we end.
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        signal_handling._remove_worker_pids(id(iterator))
    for process in loader_workers(iterator):
        process.kill()
