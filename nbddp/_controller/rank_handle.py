"""The kernel's handle on one rank, on whichever machine. Only the event loop changes it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .._process import crashes
from .._protocol import event_loop
from .._protocol import messages as m
from .._protocol.connection import Connection, Encoded
from .._protocol.output_messages import Text
from .._protocol.process_messages import Hello, RankEnded, RankStarted
from .._wording import on_hosts
from .launch.hosts import EXIT_LAG_SECONDS, Hosts
from .states import RankState, checked
from .variables.inheritance import DigestHistory


@dataclass(frozen=True)
class ProcessExit:
    """How a rank's process ended."""

    exitcode: int | None
    when: float
    # What is known of the cause, a line each.
    details: tuple[str, ...]
    # If the rank was on another machine: which, and whether that as a whole was lost.
    host: str | None = None
    with_node: bool = False

    @property
    def ending(self) -> str:
        return "was lost with its node" if self.with_node else crashes.ending(self.exitcode)

    def line(self, rank: int) -> str:
        return f"rank {rank}{on_hosts([self.host])} {self.ending}"


def send_jobs(serial: int, jobs: Iterable[tuple[RankHandle, m.Job]]) -> None:
    """Most requests have one job for all ranks."""
    encoded: dict[tuple[int, bool], Encoded] = {}
    for handle, job in jobs:
        aside = handle.state is RankState.STUCK
        if (key := (id(job), aside)) not in encoded:
            encoded = {key: Encoded(m.Request(serial, job, aside))}
        handle.post(encoded[key])
        handle.begin(serial, job)


class RankHandle:
    """`on_event` gets the rank's messages, each RankState that it enters, and at last its ProcessExit."""

    def __init__(self, rank: int, hosts: Hosts, on_event: Callable[[RankHandle, object], None]) -> None:
        self.rank, self.node = rank, hosts.node_of(rank)
        self._hosts, self._on_event = hosts, on_event
        self.state = RankState.STARTING
        self.pid: int | None = None
        self.hello: Hello | None = None
        self.answer = m.Done(0)
        self.exit: ProcessExit | None = None
        self.has_lost_device = False
        self.digests = DigestHistory()
        self.has_exited = threading.Event()
        self._connection: Connection | None = None
        # The request that it is in, and the one that is paused meanwhile.
        self._serial = 0
        self._paused: int | None = None
        self._runs_code = False
        self._ended: RankEnded | None = None

    @property
    def host(self) -> str | None:
        """None on the kernel's machine."""
        return self.node.name if self.node else None

    @property
    def hostname(self) -> str:
        return self.host or (self.hello.host if self.hello else "")

    @property
    def quiet(self) -> float:
        """For how many seconds its machine has not answered."""
        return self.node.quiet if self.node and not self.node.lost and not self.exit else 0.0

    @property
    def is_usable(self) -> bool:
        """Whether it can take part in the next request."""
        return self.state in (RankState.IDLE, RankState.PAUSED) and not self.has_lost_device

    @property
    def runs_code(self) -> bool:
        return self.state is RankState.RUNNING and self._runs_code

    def post(self, message: object) -> None:
        if self._connection:
            self._connection.post(message)

    def begin(self, serial: int, job: m.Job) -> None:
        if self.state in (RankState.IDLE, RankState.PAUSED):
            self._serial, self._runs_code = serial, isinstance(job, m.Execute | m.Call)
            if self._runs_code and not self._paused:
                self.digests.begin_cell()
            self._enter(RankState.RUNNING)

    def pause(self) -> None:
        """It holds at a step boundary."""
        if self.state is RankState.RUNNING:
            self._paused = self._serial
            self._enter(RankState.PAUSED)

    def unpause(self) -> None:
        if self._paused:
            self._serial, self._paused = self._paused, None
            if self.state is RankState.PAUSED:
                self._enter(RankState.RUNNING)

    def give_up(self) -> None:
        if self.state is RankState.RUNNING:
            self._enter(RankState.STUCK)

    def kill(self) -> None:
        if not self._ended and not self.exit:
            self._hosts.kill(self.rank)

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    def connect(self, connection: Connection, hello: Hello) -> None:
        self._connection, self.hello, connection.on_message = connection, hello, self._on_message
        self._note_start()

    def on_process(self, news: RankStarted | RankEnded | None) -> None:
        """From the supervisor on its machine. None means that the machine is lost."""
        if isinstance(news, RankStarted):
            self.pid = news.pid
            self._note_start()
        elif news is None:
            self.disconnect()
            self._die(ProcessExit(None, time.time(), self.node.lost if self.node else (), self.host, with_node=True))
        else:
            self._ended = news
            # Its last messages come first, unless a child of its keeps the connection open.
            event_loop.get().call_later(EXIT_LAG_SECONDS, self._note_end) if self._connection else self._note_end()

    def _on_message(self, _: Connection, message: object) -> None:
        if message is None:
            self._connection = None
            # No exit is reported if the fork server was killed, or if the rank closed its channel and lives on.
            self._note_end() if self._ended else event_loop.get().call_later(EXIT_LAG_SECONDS, self.kill)
            return
        if isinstance(message, m.StepDigests):
            self.digests.hear(message.digests, message.steps)
        if isinstance(message, m.Done):
            self.digests.hear(message.digests)
            self.has_lost_device |= message.damage.device_lost
            message = self.node.localize(message) if self.node else message
            if message.serial == self._paused:  # A signal's handler has raised, as when a loader's worker dies.
                self.unpause() if self.state is RankState.PAUSED else None
                self._paused = None
            if message.serial == self._serial and not self.exit:
                self.answer = message
                self._enter(RankState.PAUSED if self._paused else RankState.IDLE)
        self._on_event(self, message)

    def _note_start(self) -> None:
        if self.hello and self.pid and not self.exit:
            self._enter(RankState.IDLE)

    def _note_end(self) -> None:
        if (ended := self._ended) and not self.exit:
            if ended.report.stdout:
                self._on_event(self, Text("stdout", ended.report.stdout))
            self._die(ProcessExit(ended.exitcode, ended.when, tuple(ended.report.details()), self.host))

    def _die(self, exit: ProcessExit) -> None:
        if not self.exit:
            self.exit = exit
            self._enter(RankState.DEAD)
            self._on_event(self, exit)
            self.has_exited.set()
            self._on_event(self, RankState.DEAD)  # Wakes whoever waits for that.

    def _enter(self, state: RankState) -> None:
        self.state = checked(self.state, state)
        self._on_event(self, state)
