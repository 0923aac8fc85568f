"""Get a loader's jobs done on the dataset's present state: in this process, or by workers that are kept up to date."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import _log
from .._compat import torch_workers
from .._fail_soft import fail_soft
from .._introspect import notebook
from .._multiprocessing import destination
from .._serialization import classes
from .._serialization.environment import kernel_state
from .._serialization.explain import Unpicklable
from .._serialization.payload import Payload
from . import file_positions, random_streams, reading
from .live import changes
from .live.changes import Depth
from .live.graph import Path
from .live.patches import Patch, without_private
from .workers import worker_errors, worker_payload
from .workers.pool import Pool, PoolSettings, Task, cancel
from .workers.worker_messages import Update

_FOLLOWING_CHANGES = fail_soft("tell what has changed in the dataset")


class Executor:
    """Does each task in the training process when its result is asked for, and leaves the generators as they were."""

    def __init__(self, settings: PoolSettings, seed: int) -> None:
        # The seed is for workers. If the settings ask for some and this has none, they would only have added cost.
        self.settings, self.seed, self.workers = settings, seed, 0
        # The dataset, collate_fn and worker_init_fn: what workers have a copy of.
        self._root: dict[str, Any] = {}
        self._reader = reading.Reader(self._root)
        self._snapshot: changes.DatasetSnapshot | None = None

    def sync(self, loader: DataLoader[Any], depth: Depth) -> None:
        """Catch up with changes to the dataset. The loader's own attributes may be assigned at any time, too."""
        self._root.update(dataset=loader.dataset, collate_fn=loader.collate_fn, worker_init_fn=loader.worker_init_fn)
        if depth >= Depth.EPOCH:
            self._snapshot = None

    def submit(self, tasks: list[Task]) -> None:
        """Have workers, if there are any, begin on the tasks. Those that a change has made stale are replaced."""

    def wait(self, tasks: list[Task], timeout: float, *, in_order: bool = True) -> Task:
        """The first of the tasks once it has a result or, unless `in_order`, the first that has one."""
        if tasks[0].taken and tasks[0].only is not None:
            raise RuntimeError("This pass was interrupted inside its dataset, and cannot go on. Start a new one.")
        tasks[0].taken = True
        return tasks[0]

    def result(self, task: Task) -> Any:
        result = self.run_here(task.job)
        return result if task.urgent else self.pinned(result)

    def pinned(self, batch: Any) -> Any:
        return batch if self.settings.pin_device is None else torch_workers.pin_memory(batch)

    def whole_batch(self, job: reading.Job) -> Any:
        """Pinned, if that is wanted. None unless its samples can be read at once."""
        batch = self._reader.whole_batch(job)
        return None if batch is None else self.pinned(batch)

    def run_here(self, job: reading.Job) -> Any:
        reader = self._reader
        if self.settings.reseed:
            with _FOLLOWING_CHANGES:
                # Unset meanwhile, so that an interrupt cannot leave a snapshot that is half up to date.
                snapshot, self._snapshot = self._snapshot or changes.DatasetSnapshot(self._root), None
                snapshot.follow()
                self._snapshot, reader.held = snapshot, snapshot.graph.generators
        try:
            return random_streams.isolated(reader.seeded_by(job), lambda: reader.do(job))
        except Exception as error:
            worker_errors.add_note(error, f"Raised in the DataLoader while {reader.doing()}.")
            raise


class WorkerExecutor(Executor):
    """Has workers do the tasks ahead of time. They end when this does."""

    # Both are replaced with each start of the workers.
    pool: Pool
    tracker: changes.ChangeTracker

    def __init__(self, settings: PoolSettings, seed: int) -> None:
        super().__init__(settings, seed)
        self.workers = settings.workers
        self._lock = threading.RLock()
        self.close: Callable[[], object] = lambda: None
        self._is_refreshed = False
        self._kernel_state = kernel_state.KernelState()
        # False while the snapshot and the workers may disagree. If an interrupt leaves it so, new workers start.
        self._in_sync = False
        # What the workers were doing at an interrupt, which the user may have pressed because one hangs.
        self._interrupted: list[Task] = []
        # Goes up whenever earlier results become stale.
        self._version = 0
        # Tasks for the next epoch, by their seeds.
        self._ahead: dict[int, Task] = {}

    def sync(self, loader: DataLoader[Any], depth: Depth) -> None:
        """Raises if a worker died, unless that was before this epoch."""
        super().sync(loader, depth)
        self._update_workers(depth)

    def submit(self, tasks: list[Task]) -> None:
        for at, task in enumerate(tasks):
            if task.version is None:
                task.version = self._version
            # An iterable dataset cannot be read again.
            elif task.version != self._version and task.only is None:
                cancel([task])
                tasks[at] = Task(task.job, urgent=task.urgent, version=self._version)
        if unsent := [task for task in tasks if not task.pool]:
            self.pool.submit(unsent)

    def read_ahead(self, jobs: list[reading.ReadBatch]) -> None:
        """Begin on the jobs that the next epoch is expected to start with."""
        self.submit([self._ahead.setdefault(job.seed, Task(job)) for job in jobs])

    def begin_epoch(self, tasks: list[Task]) -> None:
        """Submit its first tasks, or put those that were read ahead in their place."""
        ahead, self._ahead = self._ahead, {}
        for at, task in enumerate(tasks):
            if task.job.seed in ahead and ahead[task.job.seed].is_for(task.job):
                tasks[at] = ahead.pop(task.job.seed)
        cancel(ahead.values())
        self.submit(tasks)

    def wait(self, tasks: list[Task], timeout: float, *, in_order: bool = True) -> Task:
        while True:
            pool = self.pool
            if tasks[0].only is not None and (not pool.is_usable or tasks[0].pool not in (None, pool)):
                self._raise_if_failed()
                raise RuntimeError("The workers of this pass over an iterable dataset are gone. Start a new pass.")
            self.submit(tasks)
            try:
                if done := pool.wait(tasks[:1] if in_order else tasks, timeout):
                    return done
            except KeyboardInterrupt:
                self._interrupted = pool.running()
                raise
            self._raise_if_failed()
            if pool.is_usable:
                pool.close()
                raise RuntimeError(
                    f"DataLoader timed out after {timeout} seconds while {worker_errors.doing([tasks[0].job])}.\n"
                    "The loader starts new workers when it is next used."
                )
            self._update_workers(Depth.BATCH)

    def result(self, task: Task) -> Any:
        assert task.result
        try:
            return task.result()
        except RuntimeError as error:
            worker_errors.blame_gpu_tensor(error, self._root["dataset"])
            raise

    def _raise_if_failed(self) -> None:
        if self.pool.error and not self.pool.closed:
            self.pool.close()
            worker_errors.blame_gpu_tensor(self.pool.error(), self._root["dataset"])
            raise self.pool.error()

    def _update_workers(self, depth: Depth) -> None:
        with self._lock:
            if self._in_sync and depth is not Depth.BATCH:
                stuck = any(task in self._interrupted for task in self.pool.running())
                self._in_sync, self._interrupted = not (stuck or (depth is Depth.EPOCH and self.pool.error)), []
            if self._in_sync:
                self._raise_if_failed()
            was_usable = self._in_sync and self.pool.is_usable
            if was_usable and self._send_changes(depth):
                return
            # New workers would not know how far an iterable dataset has been read.
            if depth is Depth.EPOCH or not isinstance(self._root["dataset"], IterableDataset):
                self._start()
            elif was_usable:
                message = "A change to the dataset cannot be copied to the workers. It shows from the next pass on."
                warnings.warn(message, stacklevel=5)

    def _start(self) -> None:
        self._in_sync = False
        self.close()
        context = self.settings.context or multiprocessing.get_context(destination.default_start_method())
        _log.debug("starting %d loader workers by %s", self.settings.workers, context.get_start_method())
        forks = context.get_start_method() == "fork"
        payload, inherited = (None, []) if forks else worker_payload.pack_start(self._root)
        self.tracker = changes.ChangeTracker(self._root, thorough=self._is_refreshed or not forks)
        if forks:
            # With a key from before the fork, a class is the same one in later updates and in batches.
            for obj in (*notebook.namespace().values(), *(obj for _, obj in self.tracker.graph.places.values())):
                if issubclass(type(obj), type) and classes.travels_by_value(obj):
                    classes.key_of(obj)
        self._kernel_state = kernel_state.capture_for_workers()
        self.pool = Pool(self.settings, self.seed)
        self.close = weakref.finalize(self, self.pool.close)
        settings = None if forks else kernel_state.changes(kernel_state.KernelState(), self._kernel_state)
        self._post(Update(payload, settings))
        positions = file_positions.before_forks(self.tracker.graph) if forks else {}
        self.pool.start(context, self._root if forks else None, inherited, positions)
        self._in_sync = True

    def _send_changes(self, depth: Depth) -> bool:
        """False if only new workers can have them."""
        with _FOLLOWING_CHANGES:
            if depth is Depth.BATCH and self.tracker.is_quiet():
                return True
            self._in_sync = False
            if depth is Depth.REFRESH and not self.tracker.can_refresh():
                self._is_refreshed = True
                return False
            # The workers' copies are as they were before this look.
            places = self.tracker.graph.places
            patches, payload, settings = self.tracker.look(depth), None, None
            if patches is None or (patches and not (payload := _pack(patches, places))):
                return False
            if depth >= Depth.EPOCH and (now := kernel_state.capture_for_workers()) != self._kernel_state:
                settings, self._kernel_state = kernel_state.changes(self._kernel_state, now), now
            if payload or settings or depth is Depth.REFRESH:
                self._post(Update(payload, settings))
            self._in_sync = True
            return True
        self._in_sync = False
        return False

    def _post(self, update: Update) -> None:
        self._version += 1
        ahead, self._ahead = self._ahead, {}
        cancel(ahead.values())
        self.pool.post(update)


def _pack(patches: list[Patch], places: dict[int, tuple[Path, Any]]) -> Payload | None:
    def refer(obj: object) -> object:
        # Constants and imports are copied: the place where one was first seen may differ in a worker.
        return places[id(obj)][0] if id(obj) in places and _has_identity(obj) else None

    with contextlib.suppress(Unpicklable):
        return worker_payload.pack_value(patches, refer)
    with contextlib.suppress(Unpicklable):
        return worker_payload.pack_value(without_private(patches), refer)
    return None


def _has_identity(obj: Any) -> bool:
    if issubclass(type(obj), tuple):
        return len(obj) > 16
    return not (issubclass(type(obj), torch.dtype | type(sys)) or (callable(obj) and notebook.importable(obj)))
