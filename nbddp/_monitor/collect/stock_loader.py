"""Follow a stock loader's iterator and its workers from outside."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import multiprocessing.connection
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils import data

from ..._compat import torch_loader
from ..._data import lengths, samplers
from ..._data.epoch_plans import Shard
from ..._data.workers import worker_errors
from ..._fail_soft import fail_soft
from ..._process import crashes, temp_folders
from ...errors import NbddpError
from ..doctor.evidence import GeneratorUse
from ..guard import Guard
from . import shared_files, stock_workers
from .generator_checks import GeneratorCheck
from .observation import LoaderRecord
from .staleness import Staleness

# More than any loader has under way.
_MOST_DRAWN = 4096
_EXIT_SECONDS = 2.0

_with_workers: weakref.WeakSet[StockStats] = weakref.WeakSet()


def is_iterable(dataset: object) -> bool:
    return isinstance(dataset, data.IterableDataset)


def length(loader: Any) -> int | None:
    """A stock loader's number of batches, if asking for it does nothing else."""
    if not is_iterable(loader.dataset):
        return lengths.if_harmless(samplers.outermost(loader))
    if (samples := lengths.if_harmless(loader.dataset)) is None:
        return None
    return (math.floor if loader.drop_last else math.ceil)(samples / (loader.batch_size or 1))


def prepare(loader: Any, record: LoaderRecord, doctor: bool) -> Callable[[Any], StockStats]:
    """Before the loader makes its iterator and its workers. Returns the function that then gives its stats."""
    if kept := getattr(torch_loader.persistent_iterator(loader), "_nbddp_stats", None):
        kept.drawn.clear()
    folder, checks, parts = None, record.is_due_for_costly_checks(), (loader.dataset, loader.collate_fn)
    files = (record.guard(shared_files.inherited, loader) or ()) if doctor and checks and not kept else ()
    if loader.num_workers:
        with contextlib.suppress(NbddpError, OSError):  # Without a temp folder, workers leave no status.
            folder = temp_folders.current().disk
            stock_workers.settings = stock_workers.StatusSettings(folder, checks, files)

    def begin(iterator: Any) -> StockStats:
        stats: StockStats = vars(iterator).get("_nbddp_stats") or StockStats(iterator)
        stats.loader, stats.total = weakref.ref(loader), length(loader)
        stats.files = files
        if checks and not loader.num_workers:
            stats.start_check = functools.partial(record.guard, GeneratorCheck, *parts, -1)
        if loader.num_workers and stats not in _with_workers:
            stats.follow_workers(folder)
            stats.staleness = record.guard(Staleness, *parts) if doctor else None
        return stats

    return begin


class StockStats:
    """The counterpart of nbddp.DataLoader's EpochStats. It lives on a stock iterator, through all of its epochs."""

    shard, padded = Shard(), 0

    def __init__(self, iterator: Any) -> None:
        iterator._nbddp_stats = self
        self._iterator, self.guard = weakref.ref(iterator), Guard("watch the loaders")
        self.loader: Callable[[], Any] = lambda: None
        self.total: int | None = None
        # The indices of the batches that are under way, and the worker of the last one that came.
        self.drawn: collections.deque[Any] = collections.deque(maxlen=_MOST_DRAWN)
        self.worker: int | None = None
        self.staleness: Staleness | None = None
        self.files: tuple[shared_files.InheritedFile, ...] = ()
        self.start_check: Callable[[], GeneratorCheck | None] | None = None
        self._check: GeneratorCheck | None = None
        self._checked: set[int | None] = set()
        self._folder: Path | None = None
        self._pids: list[int] = []
        self._dead: set[int] = set()

    def follow_workers(self, folder: Path | None) -> None:
        self._folder, self._pids = folder, [process.pid for process in torch_loader.loader_workers(self._iterator())]
        weakref.finalize(self, stock_workers.remove_statuses, folder, self._pids).atexit = False
        _with_workers.add(self)

    def drew(self, indices: Any) -> None:
        # Some batch samplers yield one list again and again, refilled.
        self.drawn.append(indices.copy() if type(indices) is list else indices)
        # Only now, so that what the sampler draws from a generator is not put down to the dataset.
        if self.start_check:
            self._check, self.start_check = self.start_check(), None

    def take(self) -> tuple[Any, int | None]:
        """The indices and the worker of the batch that was just handed over."""
        return self.drawn.popleft() if self.drawn else None, self.worker

    def shared_file(self) -> str | None:
        """One that the workers have read from. It is asked once, at the first batch: later, the loop may have."""
        files, self.files = self.files, ()
        read = {stock_workers.read_status(self._folder, pid).file_read for pid in self._pids if files}
        return next((each.name for each in files if each.name in read or each.has_moved()), None)

    def generator_uses(self, worker: int | None) -> tuple[GeneratorUse, ...]:
        """Those of the worker's first batch, once."""
        if worker is None or worker in self._checked:
            check, self._check = self._check, None
            return check.finish() if check else ()
        self._checked.add(worker)
        return stock_workers.read_status(self._folder, self._pids[worker]).generator_uses

    def workers(self) -> list[tuple[int, str, float | None]]:
        """From any thread: each worker's pid, its state, and when it was ready."""
        rows, running = [], torch_loader.running_workers(self._iterator())
        for number, pid in enumerate(self._pids):
            status = stock_workers.read_status(self._folder, pid)
            state = "dead" if number in self._dead else status.state if number in running else "done"
            rows.append((pid, state, status.ready_at))
        return rows

    def failed(self, error: BaseException, label: str) -> Exception | None:
        """Adds what is known of dead workers to the error, or returns one to raise in its place."""
        if isinstance(error, Exception):
            self.take()
        if not isinstance(error, RuntimeError | ConnectionError | EOFError):
            return None
        if (loader := self.loader()) is not None:
            worker_errors.blame_gpu_tensor(error, loader.dataset)
        if not isinstance(error, RuntimeError) and _comes_from_a_pipe(error):
            self._wait_for_an_exit()
        self._dead = set(crashed := self.crashed())
        lines = [line for each in crashed.items() for line in _describe_crash(*each, label, self._folder)]
        if lines and isinstance(error, RuntimeError):
            error.args = ("\n".join([str(error).strip(), *lines]),)
        # Any other error means that the worker died in the middle of handing over a batch.
        return RuntimeError("\n".join(lines)) if lines and not isinstance(error, RuntimeError) else None

    def crashed(self) -> dict[int, Any]:
        processes = torch_loader.loader_workers(self._iterator())
        return {number: process for number, process in enumerate(processes) if process.exitcode}

    def _wait_for_an_exit(self) -> None:
        """A dying worker's sockets close before it has an exit code."""
        workers = {process.sentinel: process for process in torch_loader.loader_workers(self._iterator())}
        # torch's handler of SIGCHLD raises it.
        with contextlib.suppress(RuntimeError):
            for sentinel in multiprocessing.connection.wait(workers, _EXIT_SECONDS) if workers else ():
                workers[sentinel].join(_EXIT_SECONDS)


def restart_failed_workers() -> None:
    """After a fault, let loaders whose persistent workers died start new ones."""
    for stats in list(_with_workers):
        with fail_soft("replace a loader's dead workers"):
            if stats.crashed() and (loader := stats.loader()) is not None:
                torch_loader.drop_persistent_workers(loader)


def _comes_from_a_pipe(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return "multiprocessing" in modules


def _describe_crash(number: int, process: Any, label: str, folder: Path | None) -> list[str]:
    stack = crashes.read_end(stock_workers.file_of(folder, process.pid, "crash")) if folder else ""
    report = crashes.CrashReport(stack, hints=tuple(crashes.hints(process.exitcode)))
    return [f"Worker {number} of `{label}` {crashes.ending(process.exitcode)}.", *report.details()]
