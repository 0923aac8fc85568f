"""The worker processes, and the thread that hands them work.

That thread owns the pipes. The training thread, which an interrupt can hit between any two bytecodes, only
appends to a queue and reads results off its tasks, so it never leaves half a message or a held lock behind.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any

import torch

from ... import _log
from ..._compat import torch_workers
from ..._process import temp_folders
from ..._process.fork_hooks import in_each_fork
from .. import reading
from . import batch_transfer, worker, worker_errors, worker_payload
from . import worker_messages as m

_CHECK_SECONDS = 0.5
_STOP_SECONDS = 2.0
_DROP_SECONDS = 5.0

# Our ends of the pipes. A fork that kept them would keep the workers from noticing that we are gone.
_ends: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class PoolSettings:
    """What workers are started with. A change to any of it needs new workers."""

    workers: int
    context: Any
    reseed: bool
    pin_device: int | None
    worker_init_fn: Any


@dataclass(eq=False)
class Task:
    """One of reading.py's jobs, and what becomes of it. With `only`, it is for that worker alone."""

    job: Any
    only: int | None = None
    urgent: bool = False
    # Set as it is submitted: the executor's version of the dataset, the message, and last the pool.
    version: int | None = None
    request: m.RunJob | None = None
    pool: Pool | None = None
    taken: bool = False
    cancelled: bool = False
    worker: int | None = None
    # When its worker was told to drop it.
    dropped_at: float | None = None
    # Once it is done, this returns the result or raises.
    result: Callable[[], Any] | None = None

    def is_for(self, job: reading.Job) -> bool:
        # Indices may be arrays, which == does not compare.
        return self.request is not None and batch_transfer.pickle_plain(job) == self.request.job


def cancel(tasks: Iterable[Task]) -> None:
    for task in tasks:
        task.cancelled = True
        if task.pool and not task.result:
            task.pool.post()


class _WorkerState(enum.Enum):
    IMPORTING = enum.auto()  # It does not read its pipe yet, so sending to it could block.
    LOADING = enum.auto()
    READY = enum.auto()
    DEAD = enum.auto()


@dataclass(eq=False)
class _WorkerHandle:
    spec: m.WorkerSpec
    process: Any
    pipe: Any
    state: _WorkerState = _WorkerState.IMPORTING
    # By time.time().
    ready_at: float | None = None
    # Those that it has yet to apply. They keep their files in existence.
    updates: collections.deque[m.Update] = field(default_factory=collections.deque)
    # Its ordinary task and its urgent one, by urgency.
    tasks: dict[bool, Task] = field(default_factory=dict)

    def activity(self) -> str:
        if self.state is _WorkerState.READY:
            return "working" if self.tasks else "idle"
        return "dead" if self.state is _WorkerState.DEAD else "starting"

    def send(self, message: object) -> None:
        if self.state is not _WorkerState.IMPORTING:
            with contextlib.suppress(OSError):  # Reading from it will show that it is dead.
                m.send(self.pipe, message)

    def take_from(self, waiting: list[Task]) -> None:
        """Start it on the first task there that it may do."""
        task = next((task for task in waiting if task.only in (None, self.spec.number)), None)
        if task and self.state is _WorkerState.READY:
            waiting.remove(task)
            self.tasks[task.urgent], task.worker = task, self.spec.number
            self.send(task.request)


class Pool:
    def __init__(self, settings: PoolSettings, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self._pid = os.getpid()
        self._scratch = temp_folders.current().inner()
        self._handles: list[_WorkerHandle] = []
        self._posted: collections.deque[Task | m.Update] = collections.deque()
        # The tasks that wait for a worker, by urgency.
        self._queues: dict[bool, list[Task]] = {True: [], False: []}
        # By the thread that has waited. Unlike a Condition, these have no lock that an interrupt could leave held.
        self._waiters: dict[int, queue.SimpleQueue[None]] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._pinning = None if settings.pin_device is None else ThreadPoolExecutor(1, "nbddp-pin")
        # The pool also closes itself, if a worker cannot follow a change or drop a job. New ones then start.
        self.closed = False
        # Makes the error that ended the pool.
        self.error: Callable[[], Exception] | None = None

    def start(self, context: Any, root: dict[str, Any] | None, inherited: list[Any], positions: dict[int, int]) -> None:
        """`root` and the files' `positions` are for forks. Others load `root` from the first Update, at once."""
        thread = threading.Thread(target=self._run, name="nbddp-loader", daemon=True)
        try:
            for number in range(self._settings.workers):
                spec = m.WorkerSpec(number, self._settings.workers, self._seed, self._settings.reseed, self._scratch)
                ours, theirs = context.Pipe()
                _ends.add(ours)
                with theirs:
                    # Starting blocks until the child has read its arguments, unless they fit in the pipe.
                    arguments, name = (theirs, spec, root, inherited, positions), f"nbddp-worker-{number}"
                    process = context.Process(target=worker.main, args=arguments, name=name, daemon=True)
                    self._handles.append(_WorkerHandle(spec, process, ours))
                    process.start()
            thread.start()
        except BaseException:
            self.closed = True
            if thread.ident is None:
                self._stop()
            raise

    @property
    def is_usable(self) -> bool:
        return not (self.closed or self.error) and os.getpid() == self._pid

    def submit(self, tasks: list[Task]) -> None:
        """Submitting a task twice does no harm, so an interrupt in here does none."""
        for task in tasks:
            if not task.request:
                # The sampler's keys may be of a notebook class, which a spawned worker has not seen.
                pickled = batch_transfer.pickle_plain(task.job) or worker_payload.pack_value(task.job)
                task.request = m.RunJob(pickled, task.urgent)
            self.post(task)
            task.pool = self

    def post(self, *items: Task | m.Update) -> None:
        """Hand these to the pool's thread. It wakes in any case, and drops the tasks that were cancelled."""
        self._posted.extend(items)
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._waker.send(b".")

    def wait(self, tasks: Sequence[Task], timeout: float) -> Task | None:
        """The first of the tasks that is done. None if the pool ends first, or after `timeout`, unless that is 0."""
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters[threading.get_ident()] = waiter
        deadline = time.monotonic() + (timeout or float("inf"))
        while self.is_usable and not any(task.result for task in tasks) and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                waiter.get(timeout=min(_CHECK_SECONDS, left))
        return next((task for task in tasks if task.result), None)

    def running(self) -> list[Task]:
        return [task for handle in self._handles for task in list(handle.tasks.values())]

    def workers(self) -> list[tuple[int | None, str, float | None]]:
        """From any thread: each one's pid, its state, and when it was ready."""
        return [(getattr(each.process, "pid", None), each.activity(), each.ready_at) for each in self._handles]

    def close(self) -> None:
        """Returns at once, since a finalizer may call it. The pool's thread then ends the workers."""
        self.closed = True
        self.post()

    # --- The pool's own thread ---

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            failure = error
            self.error = lambda: RuntimeError(f"The DataLoader lost touch with its workers: {failure!r}")
        finally:
            self._wake_waiters()
            self._stop()

    def _serve(self) -> None:
        by_pipe = {handle.pipe: handle for handle in self._handles}
        sources = [self._woken, *by_pipe]
        check_at = 0.0
        while self.is_usable:
            self._take_posted()
            self._dispatch()
            for source in connection.wait(sources, _CHECK_SECONDS):
                if source is self._woken:
                    self._woken.recv(4096)
                else:
                    self._receive(by_pipe[source])
            if (now := time.monotonic()) > check_at:
                check_at = now + _CHECK_SECONDS
                # A pipe stays open if the worker's own children have it too.
                for handle in self._handles:
                    if self.is_usable and handle.process.exitcode is not None and not handle.pipe.poll():
                        self._note_death(handle)
                # A worker may hang for ever, in a sample that nobody wants any more.
                if any(task.dropped_at and now - task.dropped_at > _DROP_SECONDS for task in self.running()):
                    self.closed = True

    def _take_posted(self) -> None:
        while self._posted:
            item = self._posted.popleft()
            if isinstance(item, m.Update):
                for handle in self._handles:
                    handle.updates.append(item)
                    handle.send(item)
            elif not item.taken:
                item.taken = True
                self._queues[item.urgent].append(item)

    def _dispatch(self) -> None:
        for handle in self._handles:
            for task in handle.tasks.values():
                if task.cancelled and not task.dropped_at:
                    task.dropped_at = time.monotonic()
                    handle.send(m.CancelJob(task.urgent))
        for urgent, waiting in self._queues.items():
            waiting[:] = [task for task in waiting if not task.cancelled]
            # Those with nothing to do come first.
            for handle in sorted(self._handles, key=lambda each: len(each.tasks)) if waiting else ():
                if not handle.tasks or (urgent and True not in handle.tasks):
                    handle.take_from(waiting)

    def _receive(self, handle: _WorkerHandle) -> None:
        try:
            message = m.receive(handle.pipe)
        except (EOFError, OSError):
            self._note_death(handle)
            return
        if isinstance(message, m.JobDone):
            self._take_result(handle, message)
        elif isinstance(message, m.Listening):
            handle.state = _WorkerState.LOADING
            for update in handle.updates:
                handle.send(update)
        elif not message.failure:
            handle.updates.popleft()
            handle.state, handle.ready_at = _WorkerState.READY, handle.ready_at or time.time()
        elif handle.ready_at:
            _log.debug("loader worker %d could not apply a change: %s", handle.spec.number, message.failure.headline)
            self.closed = True
        else:
            self.error = functools.partial(worker_errors.rebuild, message.failure, handle.spec.number)

    def _take_result(self, handle: _WorkerHandle, done: m.JobDone) -> None:
        task, outcome, number = handle.tasks.pop(done.urgent), done.outcome, handle.spec.number
        if outcome is None:
            self._queues[task.urgent].insert(0, task)
        elif isinstance(outcome, m.WorkerFailure):
            self._finish(task, functools.partial(_raise, outcome, number))
        elif self._pinning and not task.urgent:
            pinning = self._pinning.submit(self._pin, task, batch_transfer.receive(outcome))
            pinning.add_done_callback(lambda pinned: self._finish(task, pinned.result))
        else:
            self._finish(task, batch_transfer.receive(outcome).load)

    def _pin(self, task: Task, arrived: batch_transfer.ReceivedBatch) -> Any:
        # A new thread starts on device 0, and would take memory there.
        torch.accelerator.set_device_index(self._settings.pin_device)
        return None if task.cancelled else torch_workers.pin_memory(arrived.load())

    def _finish(self, task: Task, result: Callable[[], Any]) -> None:
        task.result = result
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        for waiter in list(self._waiters.values()):
            waiter.put(None)

    def _note_death(self, handle: _WorkerHandle) -> None:
        process, spec = handle.process, handle.spec
        process.join(_STOP_SECONDS)
        handle.state = _WorkerState.DEAD
        jobs = [handle.tasks[urgent].job for urgent in sorted(handle.tasks)]
        text = worker_errors.death(spec, process.pid, process.exitcode, jobs if handle.ready_at else None)
        self.error = self.error or (lambda: RuntimeError(text))

    def _stop(self) -> None:
        for handle in self._handles:
            # Or a fork at this moment would close the same number, which by then may be its own pipe.
            _ends.discard(handle.pipe)
            handle.pipe.close()
        deadline = time.monotonic() + _STOP_SECONDS
        for handle in self._handles:
            if handle.process.pid is not None:
                reads_pipe = handle.state is not _WorkerState.IMPORTING
                handle.process.join(max(0, deadline - time.monotonic()) if reads_pipe else 0)
                if handle.process.exitcode is None:
                    handle.process.kill()
                    handle.process.join()
            handle.updates.clear()
            # It holds two descriptors.
            handle.process = None
        if self._pinning:
            self._pinning.shutdown()
        self._woken.close()
        self._waker.close()
        self._scratch.remove()


def _raise(failure: m.WorkerFailure, worker: int) -> None:
    raise worker_errors.rebuild(failure, worker)


def _close_ends() -> None:
    for end in list(_ends):
        end.close()


in_each_fork(_close_ends)
