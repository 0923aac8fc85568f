"""Follow a stock loader's iterator and its workers from outside."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from ..._compat import torch_loader
from ..._data import lengths, samplers
from ..._data.workers import worker_errors
from ..._introspect import cell_sources
from ..._process import crashes, temp_folders
from ...errors import NbddpError
from ..doctor.evidence import Draw
from . import stock_workers
from .loader_sources import Source, Worker
from .random_draws import Probe
from .staleness import Staleness
from .stock_workers import Orders, Word

# More than any loader has under way.
_MOST_DRAWN = 4096

_all: weakref.WeakSet[StockSource] = weakref.WeakSet()


class StockSource(Source):
    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        self.worker: int | None = None
        self._drawn: collections.deque[Any] = collections.deque(maxlen=_MOST_DRAWN)
        self._loader: Callable[[], Any] = lambda: None
        self._folder: Path | None = None
        self._pids: list[int] = []
        self._dead: set[int] = set()
        self._probed: set[int | None] = set()
        self._staleness: Staleness | None = None
        self._probe: Probe | None = None
        self._wants_probe = False

    @classmethod
    def of(cls, iterator: Any) -> StockSource:
        return vars(iterator).get("_nbddp") or cls(iterator)

    @classmethod
    def begin(cls, loader: Any, stock_iter: Any, *, doctor: bool, probe: bool) -> tuple[Any, StockSource | None]:
        """A new pass, and its source unless the iterator is of a kind that cannot be followed."""
        __tracebackhide__ = True
        if kept := getattr(torch_loader.persistent_iterator(loader), "_nbddp", None):
            kept._drawn.clear()
            if kept.watched:
                kept.watched.close(late=True)
        given = None
        if loader.num_workers:
            with contextlib.suppress(NbddpError, OSError):
                given = stock_workers.orders = Orders(temp_folders.current().disk, probe)
        try:
            iterator = stock_iter(loader)
        finally:
            stock_workers.orders = None
        if not isinstance(iterator, torch_loader.loader_hooks()["next"][0]):
            return iterator, None
        source = cls.of(iterator)
        source._begin(loader, given, doctor, probe)
        return iterator, source

    def drew(self, indices: Any) -> None:
        # Some batch samplers yield one list again and again, refilled.
        self._drawn.append(indices.copy() if type(indices) is list else indices)
        # Only now, since the sampler has had its turn with the generators.
        if self._wants_probe and (loader := torch_loader.fetcher_parts(self.iterator())):
            self._wants_probe, self._probe = False, Probe(*loader, worker=-1)

    def asking(self) -> None:
        if self._staleness and not self.stale:
            self.stale = self._staleness.look()

    def taken(self) -> tuple[Any, int | None]:
        return self._drawn.popleft() if self._drawn else None, self.worker

    def draws(self, worker: int | None) -> tuple[Draw, ...]:
        if worker is None:
            probe, self._probe = self._probe, None
            return probe.finish() if probe else ()
        if worker in self._probed:
            return ()
        self._probed.add(worker)
        word = self._word(worker)
        return word.draws if word else ()

    def workers(self) -> list[Worker]:
        rows = []
        running = torch_loader.running_workers(self.iterator())
        for number, pid in enumerate(self._pids):
            word = self._word(number)
            state = "starting" if word is None else "working" if word.busy else "idle"
            state = "dead" if number in self._dead else state if number in running else "done"
            rows.append(Worker(pid, state, word.ready_at if word else None))
        return rows

    def failed(self, error: BaseException, label: str) -> None:
        if isinstance(error, Exception) and self._drawn:
            self._drawn.popleft()
        if not isinstance(error, RuntimeError | ConnectionError | EOFError):
            return
        if (loader := self._loader()) is not None:
            worker_errors.blame_gpu_tensor(error, loader.dataset)
        dead = self._ended_badly()
        self._dead = set(dead)
        lines = []
        for number, process in dead.items():
            lines.append(f"Worker {number} of `{label}` {crashes.ending(process.exitcode)}.")
            dump = crashes.read_end(stock_workers.crash_file(self._folder, process.pid)) if self._folder else ""
            if line := cell_sources.crash_line(dump):
                lines.append(f"Its last line was {line}")
            lines += crashes.hints(process.exitcode)
        if lines and not isinstance(error, RuntimeError):
            # The worker died in the middle of handing over a batch.
            raise RuntimeError("\n".join(lines)) from None
        if lines:
            error.args = ("\n".join([str(error).strip(), *lines]),)

    def _begin(self, loader: Any, given: Orders | None, doctor: bool, probe: bool) -> None:
        self._loader, self.total = weakref.ref(loader), _length(loader)
        self._wants_probe = probe and not loader.num_workers
        if self._pids:
            self.stale = self._staleness.look(thoroughly=True) if self._staleness else None
            return
        self._pids = [process.pid for process in torch_loader.loader_workers(self.iterator())]
        if self._pids and doctor:
            self._staleness = Staleness(loader.dataset, loader.collate_fn)
        if self._pids and given:
            self._folder = given.folder
            weakref.finalize(self, _remove_words, given.folder, self._pids).atexit = False
        _all.add(self)

    def _word(self, worker: int) -> Word | None:
        return stock_workers.read_word(self._folder, self._pids[worker]) if self._folder else None

    def _ended_badly(self) -> dict[int, Any]:
        processes = torch_loader.loader_workers(self.iterator())
        return {number: process for number, process in enumerate(processes) if process.exitcode}


def mend() -> None:
    """After a fault, let loaders whose persistent workers died start new ones."""
    for source in list(_all):
        if source._ended_badly() and (loader := source._loader()) is not None:
            torch_loader.drop_persistent_workers(loader)


def _remove_words(folder: Path, pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            stock_workers.word_file(folder, pid).unlink()


def _length(loader: Any) -> int | None:
    if not isinstance(loader.dataset, IterableDataset):
        return lengths.if_harmless(samplers.outermost(loader))
    if (samples := lengths.if_harmless(loader.dataset)) is None:
        return None
    batches = samples / (loader.batch_size or 1)
    return math.floor(batches) if loader.drop_last else math.ceil(batches)
