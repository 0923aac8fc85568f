"""The worker processes, and the thread that hands them work.

That thread owns the pipes. The training thread, which an interrupt can hit between any two bytecodes, only
appends to a queue and reads results off its tasks, so it never leaves half a message or a held lock behind.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any

from ..._process import temp_folders
from ..._process.fork_hooks import in_each_fork
from ..._serialization.payload import Payload
from .. import reading
from ..pinning import Pinner
from . import batch_transfer, worker, worker_errors, worker_payload
from . import worker_messages as p

_CHECK_SECONDS = 0.5
_STOP_SECONDS = 2.0
_DROP_SECONDS = 5.0

_serials = itertools.count()
# Our ends of the pipes. A fork that kept them would keep the workers from noticing that we are gone.
_ends: weakref.WeakSet[Any] = weakref.WeakSet()


class Task:
    """A job and what becomes of it. With `only`, it is for that worker alone."""

    def __init__(self, job: reading.Job, version: int, *, urgent: bool = False, only: int | None = None) -> None:
        self.job, self.version, self.only = job, version, only
        pickled: bytes | Payload | None = batch_transfer.pickle_plain(job)
        if pickled is None:
            # The sampler's keys are of a notebook class, which a spawned worker has not seen.
            self._packed = worker_payload.pack_value(job)
            pickled = self._packed.payload
        self.order = p.Order(next(_serials), pickled, urgent)
        self.taken = self.cancelled = False
        self.worker = 0
        # Once it is done, this returns the result or raises.
        self.result: Callable[[], Any] | None = None
        self.bell: queue.SimpleQueue[None] | None = None

    def is_for(self, job: reading.Job) -> bool:
        # Indices may be arrays, which == does not compare.
        return batch_transfer.pickle_plain(job) == self.order.job

    def finish(self, result: Callable[[], Any]) -> None:
        self.result = result
        self.ring()

    def ring(self) -> None:
        if bell := self.bell:
            bell.put(None)


@dataclass(eq=False)
class _Member:
    identity: p.Identity
    process: Any
    pipe: Any
    listening: bool = False
    # By time.time().
    ready_at: float | None = None
    dead: bool = False
    outbox: list[object] = field(default_factory=list)
    # For each Update that it has yet to apply, the files that this needs.
    held: collections.deque[object] = field(default_factory=collections.deque)
    # Its ordinary task and its urgent one, by urgency.
    tasks: dict[bool, Task] = field(default_factory=dict)
    # When it was told to drop each, by serial.
    told_to_drop: dict[int, float] = field(default_factory=dict)
    own: collections.deque[Task | p.Forget] = field(default_factory=collections.deque)

    @property
    def ready(self) -> bool:
        return self.ready_at is not None

    @property
    def state(self) -> str:
        return "dead" if self.dead else "starting" if not self.ready else "working" if self.tasks else "idle"


class Pool:
    def __init__(self, context: Any, workers: int, seed: int, reseed: bool, pinner: Pinner | None) -> None:
        self._context, self._pinner = context, pinner
        self._pid = os.getpid()
        self._scratch = temp_folders.current().inner()
        self._identities = [p.Identity(number, workers, seed, reseed, self._scratch) for number in range(workers)]
        self._members: list[_Member] = []
        self._posted: collections.deque[Any] = collections.deque()
        self._queues: dict[bool, collections.deque[Task]] = {True: collections.deque(), False: collections.deque()}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._pinning = ThreadPoolExecutor(1, "nbddp-pin") if pinner else None
        self._thread = threading.Thread(target=self._run, name="nbddp-loader", daemon=True)
        self.closed = False
        # Makes the error that ended the pool.
        self.error: Callable[[], Exception] | None = None
        # Whether a worker could not follow a change or drop a job, so that new ones are needed.
        self.outdated = False

    def start(self, root: dict[str, Any] | None, first: p.Update, packed: worker_payload.Packed | None) -> None:
        """`root` is for forks to inherit. Other workers get it from `first`, side by side, once they have started."""
        self.update(first, packed)
        try:
            for identity in self._identities:
                ours, theirs = self._context.Pipe()
                _ends.add(ours)
                with theirs:
                    # Starting blocks until the child has read its arguments, unless they fit in the pipe.
                    arguments = (theirs, identity, root, packed.inherited if packed else [])
                    name = f"nbddp-worker-{identity.number}"
                    process = self._context.Process(target=worker.main, args=arguments, name=name, daemon=True)
                    self._members.append(_Member(identity, process, ours))
                    process.start()
            self._thread.start()
        except BaseException:
            self.closed = True
            if self._thread.ident is None:
                self._stop()
            raise

    @property
    def is_sound(self) -> bool:
        return not (self.closed or self.error or self.outdated) and os.getpid() == self._pid

    def update(self, update: p.Update, packed: worker_payload.Packed | None) -> None:
        self.post((update, packed and packed.held))

    def post(self, *items: object) -> None:
        """Hand over tasks or a Forget. With nothing, it makes the thread look for cancelled tasks."""
        self._posted.extend(items)
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._waker.send(b".")

    def wait(self, tasks: Sequence[Task], deadline: float | None) -> None:
        """Until one of the tasks is done, the pool is no longer sound, or the deadline."""
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        for task in tasks:
            task.bell = bell
        while self.is_sound and not any(task.result for task in tasks):
            left = _CHECK_SECONDS if deadline is None else min(_CHECK_SECONDS, deadline - time.monotonic())
            if left <= 0:
                return
            with contextlib.suppress(queue.Empty):
                bell.get(timeout=left)

    def running(self) -> list[Task]:
        return [task for member in self._members for task in list(member.tasks.values())]

    def workers(self) -> list[tuple[int | None, str, float | None]]:
        """From any thread: each one's pid, its state, and when it was ready."""
        return [(getattr(each.process, "pid", None), each.state, each.ready_at) for each in self._members]

    def close(self) -> None:
        """Returns at once, since a finalizer may call it. The thread sees the workers out."""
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
            waiting = [*self.running(), *self._queues[True], *self._queues[False], *self._posted]
            for task in (*waiting, *(task for member in self._members for task in member.own)):
                if isinstance(task, Task):
                    task.ring()
            self._stop()

    def _serve(self) -> None:
        by_pipe = {member.pipe: member for member in self._members}
        sources = [self._woken, *by_pipe]
        check_at = 0.0
        while self.is_sound:
            self._take_posted()
            self._hand_out()
            for source in connection.wait(sources, _CHECK_SECONDS):
                if source is self._woken:
                    self._woken.recv(4096)
                else:
                    self._hear(by_pipe[source])
            if time.monotonic() > check_at:
                # A pipe stays open if the worker's own children have it too.
                check_at = time.monotonic() + _CHECK_SECONDS
                for member in self._members:
                    if self.is_sound and member.process.exitcode is not None and not member.pipe.poll():
                        self._mourn(member)
                    # It may hang for ever, in a sample that nobody wants any more.
                    self.outdated |= any(time.monotonic() - at > _DROP_SECONDS for at in member.told_to_drop.values())

    def _take_posted(self) -> None:
        while self._posted:
            item = self._posted.popleft()
            if isinstance(item, Task):
                waiting = self._queues[item.order.urgent] if item.only is None else self._members[item.only].own
                waiting.extend([] if item.taken else [item])
                item.taken = True
                continue
            for member in self._members:
                if isinstance(item, p.Forget):
                    member.own.append(item)
                else:
                    member.held.append(item[1])
                    self._tell(member, item[0])

    def _hand_out(self) -> None:
        for member in self._members:
            for task in member.tasks.values():
                if task.cancelled and task.order.serial not in member.told_to_drop:
                    member.told_to_drop[task.order.serial] = time.monotonic()
                    self._tell(member, p.Cancel(task.order.serial))
        # Those with nothing to do come first.
        for member in sorted(self._members, key=lambda each: len(each.tasks)):
            if member.ready and True not in member.tasks:
                self._give(member, self._queues[True])
        for member in self._members:
            if member.ready and not member.tasks:
                self._give(member, member.own or self._queues[False])

    def _give(self, member: _Member, waiting: collections.deque[Any]) -> None:
        while waiting:
            task = waiting.popleft()
            if isinstance(task, p.Forget):
                self._tell(member, task)
            elif not task.cancelled:
                member.tasks[task.order.urgent] = task
                self._tell(member, task.order)
                return

    def _tell(self, member: _Member, message: object) -> None:
        if not member.listening:
            member.outbox.append(message)
            return
        with contextlib.suppress(OSError):  # Reading from it will show that it is dead.
            p.send(member.pipe, message)

    def _hear(self, member: _Member) -> None:
        try:
            message = p.receive(member.pipe)
        except (EOFError, OSError):
            self._mourn(member)
            return
        if isinstance(message, p.Answer):
            self._take_answer(member, message)
        elif isinstance(message, p.Hello):
            member.listening = True
            while member.outbox:
                self._tell(member, member.outbox.pop(0))
        elif isinstance(message, p.Applied):
            member.held.popleft()
            member.ready_at = member.ready_at or time.time()
        elif member.ready:
            self.outdated = True
        else:
            number = member.identity.number
            self.error = lambda: worker_errors.rebuild(message.failure, number)

    def _take_answer(self, member: _Member, answer: p.Answer) -> None:
        urgent = next(urgent for urgent, task in member.tasks.items() if task.order.serial == answer.serial)
        task, outcome = member.tasks.pop(urgent), answer.outcome
        member.told_to_drop.pop(answer.serial, None)
        task.worker = number = member.identity.number
        if outcome is None:
            self._queues[urgent].appendleft(task)
        elif isinstance(outcome, p.Failure):
            task.finish(_raising(lambda: worker_errors.rebuild(outcome, number)))
        elif self._pinning and not urgent:
            self._pinning.submit(self._pin, task, batch_transfer.receive(outcome))
        else:
            task.finish(batch_transfer.receive(outcome).load)

    def _pin(self, task: Task, arrived: batch_transfer.Arrived) -> None:
        assert self._pinner
        try:
            pinned = None if task.cancelled else self._pinner.in_other_thread(arrived.load())
        except Exception as error:
            failure = error
            task.finish(_raising(lambda: failure))
        else:
            task.finish(lambda: pinned)

    def _mourn(self, member: _Member) -> None:
        process, identity = member.process, member.identity
        process.join(_STOP_SECONDS)
        member.dead = True
        jobs = [member.tasks[urgent].job for urgent in sorted(member.tasks)]
        text = worker_errors.death(identity, process.pid, process.exitcode, jobs if member.ready else None)
        self.error = self.error or (lambda: RuntimeError(text))

    def _stop(self) -> None:
        for member in self._members:
            # Or a fork at this moment would close the same number, which by then may be its own pipe.
            _ends.discard(member.pipe)
            member.pipe.close()
        deadline = time.monotonic() + _STOP_SECONDS
        for member in self._members:
            if member.process.pid is not None:
                member.process.join(max(0, deadline - time.monotonic()) if member.listening else 0)
                if member.process.exitcode is None:
                    member.process.kill()
                    member.process.join()
            member.held.clear()
            # It holds two descriptors.
            member.process = None
        if self._pinning:
            self._pinning.shutdown(cancel_futures=True)
        self._woken.close()
        self._waker.close()
        self._scratch.remove()


def _raising(make: Callable[[], BaseException]) -> Callable[[], Any]:
    def result() -> Any:
        raise make()

    return result


def _close_ends() -> None:
    for end in list(_ends):
        end.close()


in_each_fork(_close_ends)
