"""Get a loader's jobs done on the dataset's present state: in this process, or by workers that are kept up to date."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _log
from .._fail_soft import fail_soft
from .._introspect import notebook
from .._multiprocessing import destination
from .._serialization import classes
from .._serialization.environment import kernel_state, seeds
from .._serialization.explain import Unpicklable
from . import random_streams, reading
from .live import changes
from .live.changes import Depth
from .live.patches import Patch, replaced_ids, without_private
from .workers import worker_errors, worker_payload
from .workers.pool import Pool, PoolSettings, Task
from .workers.worker_messages import Update

_FOLLOWING_CHANGES = fail_soft("tell what has changed in the dataset")


class InProcessReader:
    """Does jobs in the training process, and leaves its generators as they were."""

    def __init__(self, root: dict[str, Any], reseed: bool) -> None:
        self._reader = reading.Reader(root)
        self._root, self._reseed = root, reseed
        self._outline: changes.Outline | None = None

    def do(self, job: reading.Job) -> Any:
        restores_held = not isinstance(job, reading.ReadNext) or job.held_seed is not None
        return self._isolated(lambda: self._reader.do(job), restores_held)

    def collate(self, samples: list[Any], indices: list[Any], seed: int) -> Any:
        def work() -> Any:
            random_streams.seed_all(seed, self._reader.held)
            return self._reader.collate(samples, indices)

        return self._isolated(work)

    def _isolated(self, work: Callable[[], Any], restores_held: bool = True) -> Any:
        if self._reseed:
            with _FOLLOWING_CHANGES:
                # Unset meanwhile, so that an interrupt cannot leave a snapshot that is half up to date.
                outline, self._outline = self._outline or changes.Outline(self._root), None
                outline.follow()
                self._outline, self._reader.held = outline, outline.graph.generators
        try:
            with seeds.uncounted():
                return random_streams.isolated(self._reader.held if restores_held else (), work)
        except Exception as error:
            worker_errors.add_note(error, f"Raised in the DataLoader while {self._reader.doing()}.")
            raise


class Prefetcher:
    """A loader's workers. They end when this does. `version` goes up whenever earlier results become stale."""

    # Both are made replaced with each start of the workers.
    pool: Pool
    tracker: changes.ChangeTracker

    def __init__(self, root: dict[str, Any], settings: PoolSettings, seed: int) -> None:
        self._root, self.settings, self._seed = root, settings, seed
        self._lock = threading.RLock()
        self.close: Callable[[], object] = lambda: None
        self._is_refreshed = False
        self._kernel_state = kernel_state.KernelState()
        # False while the snapshot and the workers may disagree. If an interrupt leaves it so, new workers start.
        self._in_sync = False
        # What the workers were doing at an interrupt, which the user may have pressed because one hangs.
        self._interrupted: list[Task] = []
        self.version = 0
        # Tasks for the next epoch, by their seeds.
        self.ahead: dict[int, Task] = {}

    def sync(self, depth: Depth, *, may_restart: bool = True) -> None:
        """Bring the workers up to date. Raises if one died, unless that was before this epoch."""
        with self._lock:
            if self._in_sync and depth is not Depth.BATCH:
                stuck = any(task in self._interrupted for task in self.pool.running())
                self._in_sync, self._interrupted = not (stuck or (depth is Depth.EPOCH and self.pool.error)), []
            if self._in_sync:
                self._raise_if_failed()
            was_usable = self._in_sync and self.pool.is_usable
            if was_usable and self._send_changes(depth):
                return
            if may_restart:
                self._start()
            elif was_usable:
                message = "A change to the dataset cannot be copied to the workers. It shows from the next pass on."
                warnings.warn(message, stacklevel=4)

    def submit(self, job: reading.Job, *, urgent: bool = False) -> Task:
        task = Task(job, self.version, urgent=urgent)
        self.pool.post(task)
        return task

    def cancel(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.cancelled = True
        if tasks:
            self.pool.post()

    def wait(self, tasks: Sequence[Task], timeout: float) -> Task | None:
        """The first of the tasks that is done, or None if the workers have to be replaced first."""
        pool = self.pool
        try:
            if done := pool.wait(tasks, timeout):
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
        return None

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

    def _start(self) -> None:
        self._in_sync = False
        self.close()
        self._drop_results()
        context = self.settings.context or multiprocessing.get_context(destination.default_start_method())
        _log.debug("starting %d loader workers by %s", self.settings.workers, context.get_start_method())
        forks = context.get_start_method() == "fork"
        packed = None if forks else worker_payload.pack_start(self._root)
        self.tracker = changes.ChangeTracker(self._root, thorough=self._is_refreshed or not forks)
        if forks:
            # With a key from before the fork, a class is the same one in later updates and in batches.
            for obj in (*notebook.namespace().values(), *(obj for _, obj in self.tracker.graph.places.values())):
                if issubclass(type(obj), type) and classes.travels_by_value(obj):
                    classes.key_of(obj)
        self._kernel_state = kernel_state.capture_for_workers()
        self.pool = Pool(self.settings, self._seed)
        self.close = weakref.finalize(self, self.pool.close)
        settings = None if forks else kernel_state.changes(kernel_state.KernelState(), self._kernel_state)
        self._post_update(packed, settings)
        self.pool.start(context, self._root if forks else None, packed.inherited if packed else [])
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
            patches = self.tracker.look(depth)
            settings = None
            if depth >= Depth.EPOCH and (now := kernel_state.capture_for_workers()) != self._kernel_state:
                settings, self._kernel_state = kernel_state.changes(self._kernel_state, now), now
            packed = None
            if patches and (any(patch.is_reload() for patch in patches) or not (packed := self._pack(patches))):
                return False
            if packed or settings or depth is Depth.REFRESH:
                self._drop_results()
                self._post_update(packed, settings)
            self.tracker.commit()
            self._in_sync = True
            return True
        self._in_sync = False
        return False

    def _post_update(self, packed: worker_payload.WorkerPayload | None, settings: kernel_state.Changes | None) -> None:
        self.pool.post((Update(packed.payload if packed else None, settings), packed and packed.held))

    def _pack(self, patches: list[Patch]) -> worker_payload.WorkerPayload | None:
        places, replaced = self.tracker.graph.places, replaced_ids(patches)

        def refer(obj: object) -> object:
            known = places.get(id(obj))
            # Constants and imports are copied: the place where one was first seen may differ in a worker.
            if known is None or id(obj) in replaced or not _has_identity(obj):
                return None
            return known[0]

        with contextlib.suppress(Unpicklable):
            return worker_payload.pack_value(patches, refer)
        with contextlib.suppress(Unpicklable):
            return worker_payload.pack_value(without_private(patches), refer)
        return None

    def _drop_results(self) -> None:
        self.version += 1
        for task in self.ahead.values():
            task.cancelled = True
        self.ahead = {}


def _has_identity(obj: Any) -> bool:
    if issubclass(type(obj), tuple):
        return len(obj) > 16
    return not (issubclass(type(obj), torch.dtype | type(sys)) or (callable(obj) and notebook.importable(obj)))
