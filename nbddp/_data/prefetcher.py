"""Get a loader's jobs done on the dataset's present state: in this process, or by workers that are kept in step."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._introspect import notebook
from .._multiprocessing import destination
from .._serialization import classes
from .._serialization.environment import kernel_state, seeds
from .._serialization.explain import Unpicklable
from . import random_streams, reading
from .live import changes
from .live.changes import Depth
from .live.patches import Patch, copied_whole, without_private
from .pinning import Pinner
from .workers import worker_errors, worker_payload
from .workers import worker_messages as p
from .workers.pool import Pool, Task


class Local:
    """Does jobs in the training process, and leaves its generators as they were."""

    def __init__(self, root: dict[str, Any], reseed: bool) -> None:
        self.reader = reading.Reader(root)
        self._root, self._reseed = root, reseed
        self._outline: changes.Outline | None = None

    def do(self, job: reading.Job) -> Any:
        return self._apart(
            lambda: self.reader.do(job), keeps_own=isinstance(job, reading.Pull) and job.held_seed is None
        )

    def collate(self, samples: list[Any], indices: list[Any], seed: int) -> Any:
        def work() -> Any:
            random_streams.seed_all(seed, self.reader.held)
            return self.reader.collate(samples, indices)

        return self._apart(work)

    def _apart(self, work: Any, keeps_own: bool = False) -> Any:
        if self._reseed:
            # Taken away meanwhile, so that an interrupt cannot leave half of one behind.
            outline, self._outline = self._outline or changes.Outline(self._root), None
            outline.follow()
            self._outline, self.reader.held = outline, outline.graph.generators
        try:
            with seeds.uncounted():
                return random_streams.apart(() if keeps_own else self.reader.held, work)
        except Exception as error:
            worker_errors.add_note(error, f"Raised in the DataLoader while {self.reader.doing()}.")
            raise


@dataclass(frozen=True)
class Settings:
    """What workers are started with. Others need new workers."""

    workers: int
    context: Any
    reseed: bool
    pinner: Pinner | None
    init: Any


class Prefetcher:
    """A loader's workers. They end when this does. `version` goes up whenever earlier results become stale."""

    def __init__(self, root: dict[str, Any], settings: Settings, seed: int) -> None:
        self._root, self.settings, self._seed = root, settings, seed
        self._lock = threading.RLock()
        self._closer: Any = None
        self._forked = self._refreshes = False
        self._ambient = kernel_state.KernelState()
        # Set while the snapshot and the workers may disagree. If an interrupt leaves it set, new workers start.
        self._torn = True
        # What the workers were doing at an interrupt, which the user may have pressed because one hangs.
        self._suspects: list[Task] = []
        self.pool: Pool
        self.watch: changes.Watch
        self.version = 0
        # Tasks for the next pass, by their seeds.
        self.ahead: dict[int, Task] = {}

    def sync(self, depth: Depth, *, may_restart: bool = True) -> None:
        """Bring the workers up to date. Raises if one died, unless that was before this pass."""
        with self._lock:
            if not self._torn and depth is not Depth.BATCH:
                stuck = any(task in self._suspects for task in self.pool.running())
                self._torn, self._suspects = stuck or (depth is Depth.PASS and bool(self.pool.error)), []
            if not self._torn:
                self.raise_if_failed()
            if self._torn or not self.pool.is_sound:
                if may_restart:
                    self._start()
            elif depth is not Depth.BATCH or not self.watch.is_quiet():
                self._torn = True
                if self._send_changes(depth):
                    self._torn = False
                elif may_restart:
                    self._start()
                else:
                    message = "A change to the dataset cannot be copied to the workers. It shows from the next pass on."
                    warnings.warn(message, stacklevel=4)

    def raise_if_failed(self) -> None:
        if self.pool.error and not self.pool.closed:
            self.pool.close()
            raise self.explained(self.pool.error())

    def submit(self, job: reading.Job, **options: Any) -> Task:
        task = Task(job, self.version, **options)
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
            pool.wait(tasks, time.monotonic() + timeout if timeout else None)
        except KeyboardInterrupt:
            self._suspects = pool.running()
            raise
        for task in tasks:
            if task.result:
                return task
        self.raise_if_failed()
        if pool.is_sound:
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
            self.explained(error)
            raise

    def explained(self, error: Exception) -> Exception:
        worker_errors.blame_gpu_tensor(error, self._root["dataset"])
        return error

    def close(self) -> None:
        if self._closer:
            self._closer()

    def _start(self) -> None:
        self._torn = True
        self.close()
        self._outdate()
        settings = self.settings
        context = settings.context or multiprocessing.get_context(destination.default_start_method())
        self._forked = context.get_start_method() == "fork"
        packed = None if self._forked else worker_payload.pack_start(self._root)
        self.watch = changes.Watch(self._root, thorough=self._refreshes or not self._forked)
        if self._forked:
            # With a key from before the fork, a class is the same one in later updates and in batches.
            for obj in (*notebook.namespace().values(), *(obj for _, obj in self.watch.graph.places.values())):
                if issubclass(type(obj), type) and classes.travels_by_value(obj):
                    classes.key_of(obj)
        self._ambient = kernel_state.capture_for_workers()
        first = (
            p.Update(packed.payload, kernel_state.changes(kernel_state.KernelState(), self._ambient))
            if packed
            else p.Update(None)
        )
        self.pool = Pool(context, settings.workers, self._seed, settings.reseed, settings.pinner)
        self._closer = weakref.finalize(self, self.pool.close)
        self.pool.start(self._root if self._forked else None, first, packed)
        self._torn = False

    def _send_changes(self, depth: Depth) -> bool:
        """False if only new workers can have them."""
        if depth is Depth.REFRESH and not self.watch.can_refresh():
            self._refreshes = True
            return False
        patches = self.watch.look(depth)
        moved = None
        if depth >= Depth.PASS and (now := kernel_state.capture_for_workers()) != self._ambient:
            moved, self._ambient = kernel_state.changes(self._ambient, now), now
        if any(patch.is_reload() for patch in patches):
            return False
        packed = self._pack(patches) if patches else None
        if patches and not packed:
            return False
        if packed or moved or depth is Depth.REFRESH:
            self._outdate()
            self.pool.update(p.Update(packed.payload if packed else None, moved), packed)
        self.watch.commit()
        return True

    def _pack(self, patches: list[Patch]) -> worker_payload.Packed | None:
        places, anew = self.watch.graph.places, copied_whole(patches)

        def refer(obj: object) -> object:
            known = places.get(id(obj))
            # Constants and imports are copied: the place where one was first seen may differ in a worker.
            if known is None or id(obj) in anew or not _has_identity(obj):
                return None
            return known[0]

        with contextlib.suppress(Unpicklable):
            return worker_payload.pack_value(patches, refer)
        with contextlib.suppress(Unpicklable):
            return worker_payload.pack_value(without_private(patches), refer)
        return None

    def _outdate(self) -> None:
        self.version += 1
        for task in self.ahead.values():
            task.cancelled = True
        self.ahead = {}


def _has_identity(obj: Any) -> bool:
    if isinstance(obj, tuple):
        return len(obj) > 16
    return not (isinstance(obj, torch.dtype | type(sys)) or (callable(obj) and notebook.importable(obj)))
