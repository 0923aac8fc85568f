"""One group of ranks in the kernel: its state, and the requests to it.

    a cell's thread ── submit ──> event loop ── PendingRequest ══ RankHandles ══ ranks
          │                            └─ after a fault: recovery.py
          └─ wait <── output, statuses, and the end of the future

The event loop owns all state, and other threads only read it. Users' values and the screen belong to the cell's thread.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager

from .. import _log
from .._fail_soft import fail_soft
from .._protocol import event_loop
from .._protocol import messages as m
from .._protocol.connection import Connection
from ..errors import NbddpError, RankDied
from . import error_report, recovery, stop_button
from .launch import node
from .launch.hosts import Hosts
from .outcome import Outcome
from .rank_handle import EXIT_LAG_SECONDS, ProcessExit, RankHandle, name_with_hosts
from .request import PendingRequest, RequestOptions
from .states import TRANSITIONS, GroupState, RankState, checked
from .view import View

_TICK = 0.2
_EXIT_SECONDS = 10.0
_NCCL_ADVICE = (
    "If NCCL hangs here, the usual cause is peer-to-peer access that does not work, as on many consumer cards. "
    "Interrupt, run `%env NCCL_P2P_DISABLE=1`, and start again. `%env NCCL_DEBUG=INFO` makes it say what it does."
)


class DeviceUnusable(NbddpError):
    """A rank cannot use its GPU."""


class Controller:
    """Starts the ranks. Unless they are `lasting`, they are about to be closed, and a fault is not recovered from."""

    def __init__(self, hosts: Hosts, view: View, *, lasting: bool) -> None:
        self.hosts, self._lasting, self._owner = hosts, lasting, os.getpid()
        self.state = GroupState.STARTING
        self.ranks: list[RankHandle] = []
        # The request that went wrong, until the group has recovered from it, and why it is BROKEN or cannot recover.
        self.fault: Outcome | None = None
        self.trouble = ""
        # The ranks' answers, late ones too, until a cell's thread has taken note of the variables in them.
        self.answers: collections.deque[tuple[int, m.Done]] = collections.deque()
        self._serials = itertools.count(1)
        self._request: PendingRequest | None = None
        self._pings: dict[int, threading.Event] = {}
        # For the thread that waits. None only wakes it.
        self._updates: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._status = ""
        try:
            self._start(view)
        except BaseException as error:
            self.close(gently=False)
            if isinstance(error, node.NodeUnreachable):
                raise NbddpError(f"The ranks could not be started. {error}") from None
            raise

    # --- In any thread ---

    def in_state(self, state: RankState) -> list[int]:
        return [each.rank for each in self.ranks if each.state is state]

    def unheard(self, seconds: float) -> set[int]:
        """The living ranks whose machine has not answered for so long."""
        return {each.rank for each in self.ranks if each.quiet >= seconds}

    @property
    def silent(self) -> set[int]:
        """The ranks whose machines are not answering. They may yet do so again."""
        fault = self.fault
        return self.unheard(node.SILENT_SECONDS) | (self.unheard(node.QUIET_SECONDS) & fault.silent if fault else set())

    @property
    def is_whole(self) -> bool:
        """Whether every rank can take a job, at least that of recovering."""
        is_idle = all(each.state is RankState.IDLE for each in self.ranks)
        return is_idle and self.state is not GroupState.BROKEN and not self.silent and not self.hosts.partition()

    @property
    def is_closed(self) -> bool:
        """In a fork it always is, since the connections are the parent's."""
        return self.state is GroupState.CLOSED or os.getpid() != self._owner

    def name(self, ranks: Iterable[int]) -> str:
        return name_with_hosts(self.ranks, ranks)

    def submit(self, jobs: Mapping[int, m.Job], options: RequestOptions) -> Future[Outcome]:
        """Give each rank its job. After a fault, the future also waits for the recovery."""
        return event_loop.submit(self._run_and_recover(jobs, options))

    def interrupt(self) -> None:
        """Do what the stop button does to the request that was last submitted."""
        event_loop.submit(self._interrupt())

    def close(self, gently: bool = True) -> None:
        """End the ranks. `gently` lets idle ones flush their files and run their exit handlers first.

        If this is cut short, it can be called again.
        """
        if event_loop.is_current():  # A Group that is collected is closed in whichever thread that happens.
            threading.Thread(target=self.close, args=(gently,), name="nbddp-close", daemon=True).start()
        elif self._owner == os.getpid():
            try:
                event_loop.submit(self._close()).result()
                self.hosts.find_descendants()
                idle = [each for each in self.ranks if each.state is RankState.IDLE and each.quiet < EXIT_LAG_SECONDS]
                deadline = time.monotonic() + _EXIT_SECONDS
                for handle in idle if gently else ():
                    handle.post(m.Stop())
                for handle in idle if gently else ():
                    handle.has_exited.wait(deadline - time.monotonic())
            finally:
                if self.is_closed:
                    self.hosts.close(self.ranks)
                    for handle in self.ranks:
                        handle.disconnect()

    # --- In a cell's thread ---

    def uninterrupted(self) -> AbstractContextManager[Callable[[], int]]:
        return stop_button.held(self._wake)

    def wait(self, future: Future[Outcome], view: View) -> Outcome:
        """Show what happens until then, and pass on the presses of the stop button."""
        with self.uninterrupted() as count_presses:
            future.add_done_callback(lambda _: self._wake())
            passed_on = 0

            def is_done() -> bool:
                nonlocal passed_on
                if passed_on < (presses := count_presses()):
                    passed_on = presses
                    self.interrupt()
                return future.done()

            self._show_until(is_done, view)
            return future.result()

    def answers_ping(self, rank: int, seconds: float) -> bool:
        """Whether the rank's listening thread gets to run."""
        answered = self._pings[rank] = threading.Event()
        self.ranks[rank].post(m.Where(0))
        return answered.wait(seconds)

    def _start(self, view: View) -> None:
        with contextlib.closing(self.hosts.listen(self._on_first_message)):
            self.placement = self.hosts.prepare(view)
            self.ranks = [RankHandle(rank, self.hosts, self._on_event) for rank in range(self.placement.size)]
            self.hosts.start(lambda rank, news: self.ranks[rank].on_process(news))
            since = time.monotonic()
            self._show_until(lambda: self._have_started(view, time.monotonic() - since), view)
        hello = self.ranks[0].hello
        assert hello and hello.store_port
        jobs = dict.fromkeys(range(len(self.ranks)), m.Join(hello.store_port, self.placement.backend))
        options = RequestOptions(doing="Connecting the ranks", advice=_NCCL_ADVICE * (self.placement.backend == "nccl"))
        with self.uninterrupted():
            outcome = self.wait(self.submit(jobs, options), view)
            if not outcome.ok:
                raise error_report.error_for(outcome, self.name)
        for line in outcome.lines:
            view.note(line)

    def _have_started(self, view: View, seconds: float) -> bool:
        for each in self.ranks:
            if end := each.exit:
                raise RankDied(
                    "\n".join([f"{end.line(each.rank)} as it started.", *end.details]), each.rank, end.exitcode
                )
            if each.hello and each.hello.device_error:
                raise DeviceUnusable(f"{self.name([each.rank])} cannot use its GPU: {each.hello.device_error}")
        ready = len(self.in_state(RankState.IDLE))
        self.hosts.while_starting(view, ready, seconds)
        return ready == len(self.ranks)

    def _show_until(self, is_done: Callable[[], bool], view: View) -> None:
        refresh_at = time.monotonic() + _TICK
        # What was queued before the end is shown too.
        while not is_done() or not self._updates.empty():
            try:
                update = self._updates.get(timeout=max(0, refresh_at - time.monotonic()))
            except queue.Empty:
                update = None
            if isinstance(update, m.Progress) or time.monotonic() >= refresh_at:
                refresh_at = time.monotonic() + _TICK
                view.refresh()
            with fail_soft("show the ranks' output"):
                view.update(update)

    def _wake(self) -> None:
        self._updates.put(None)  # Which is safe in a signal's handler.

    # --- On the event loop ---

    def enter(self, state: GroupState) -> None:
        """Once it is BROKEN or CLOSED, a request that is still under way cannot change that."""
        is_final = self.state in (GroupState.BROKEN, GroupState.CLOSED) and state not in TRANSITIONS[self.state]
        if state is not self.state and not is_final:
            self.state = checked(self.state, state)
            self.debug(f"the group is {state.name}")

    def show(self, update: object) -> None:
        self._updates.put(update)

    def show_status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self.show(text)

    def debug(self, text: str) -> None:
        # Through the waiting thread, since a notebook shows another thread's output under the wrong cell.
        if _log.is_debugging():
            self.show(("kernel", m.Log(text, time.time())))

    async def run(self, jobs: Mapping[int, m.Job], options: RequestOptions) -> Outcome:
        if self.is_closed:
            raise NbddpError("This group is closed.")
        self._request = PendingRequest(self, serial := self.next_serial(), jobs, options)
        self.debug(f"request {serial} is {type(jobs[min(jobs)]).__name__}, for {self.name(jobs)}")
        try:
            self._request.start()
            return await self._request.future
        finally:
            self._request = None

    def next_serial(self) -> int:
        return next(self._serials)

    async def _run_and_recover(self, jobs: Mapping[int, m.Job], options: RequestOptions) -> Outcome:
        outcome = await self.run(jobs, options)
        if self.state is GroupState.STARTING and outcome.ok:
            self.enter(GroupState.READY)
        elif self.state is not GroupState.STARTING and outcome.stopped and self._lasting:
            outcome.aftermath = await recovery.after_fault(self, outcome)
        return outcome

    async def _interrupt(self) -> None:
        if self._request:
            self._request.interrupt()

    async def _close(self) -> None:
        self.enter(GroupState.CLOSED)
        if self._request and not self._request.future.done():
            self._request.finish(NbddpError("This group was closed."))

    def _on_first_message(self, connection: Connection, message: object) -> None:
        if isinstance(message, m.Hello):
            self.ranks[message.rank].connect(connection, message)
        elif isinstance(message, dict):
            self.hosts.admit(connection, message)

    def _on_event(self, handle: RankHandle, event: object) -> None:
        match event:
            case RankState():
                self.debug(f"rank {handle.rank} is {event.name}")
                if self.state is GroupState.STARTING:
                    self._wake()
            case m.Log():
                self.show((f"rank {handle.rank}", event))
            case m.Position(poll=0):
                self._pings[handle.rank].set()
            case ProcessExit():
                self.enter(GroupState.BROKEN)
            case m.Done() if event is handle.answer:
                self.answers.append((handle.rank, event))
                if event.damage.device_lost:
                    recovery.note_lost_devices(self)
        if self._request and not isinstance(event, RankState):
            self._request.hear(handle.rank, event)
