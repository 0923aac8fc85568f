"""The processes of one group: hear from them, and end them. `local.py` and `cluster.py` start them."""

from __future__ import annotations

import abc
import collections
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .._introspect import cell_sources
from .._monitor.aggregate.run import Run
from .._process import crashes
from .._protocol.messages import Collectives, Deliver, Done, Follow, Hello, Position, Progress, Stop, Text, Where
from .._serialization import receivers
from .._serialization.environment import kernel_state
from .._wording import name_ranks, on_hosts
from ..errors import NbddpError, RankDied
from .connection import Link, is_serving
from .launch.placement import Placement
from .view import View

_EXIT_SECONDS = 10.0
# How long an exit code may lag behind the end of the channel.
EXITCODE_SECONDS = 2.0


@dataclass(frozen=True)
class ProcessExit:
    """An event: the rank's process has ended."""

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


@dataclass(frozen=True)
class Partition:
    """A broken network between nodes."""

    ranks: frozenset[int]
    # Which hosts, and for how long.
    words: str


class Member(abc.ABC):
    """One rank. Its `host` is None on the kernel's machine."""

    def __init__(self, crew: Crew, rank: int, host: str | None) -> None:
        self.rank, self.host = rank, host
        self._crew = crew
        self.pid: int | None = None
        self.link: Link | None = None
        self.hello: Hello | None = None
        self.death: ProcessExit | None = None
        # The request that it has not answered.
        self.owes: int | None = None
        self.collectives: dict[str, Collectives] = {}
        self.ended = threading.Event()
        self._hung_up = threading.Event()
        self._exited = threading.Event()
        self._dying = threading.Lock()

    @property
    def quiet(self) -> float:
        """For how many seconds its machine has not answered."""
        return 0.0

    def hung_up(self) -> None:
        self._hung_up.set()
        if not self._exited.is_set():
            with contextlib.suppress(RuntimeError):  # At exit no thread can be started, and the crew is closing.
                threading.Thread(target=self._await_exit, name="nbddp-await-exit", daemon=True).start()

    def _await_exit(self) -> None:
        # No code comes if the template was killed, or if the rank closed its channel and lives on.
        if not self._exited.wait(EXITCODE_SECONDS):
            self._on_lingering()

    def post(self, message: object) -> None:
        if self.link:
            self.link.post(message)

    @abc.abstractmethod
    def kill(self) -> None: ...

    @abc.abstractmethod
    def _on_lingering(self) -> None:
        """Its channel has ended, and nothing says that its process has."""

    def _in_background(self, burial: Callable[[], None]) -> None:
        if self._crew.closed:  # Perhaps at exit, when no thread can be started.
            burial()
        else:
            threading.Thread(target=burial, name="nbddp-bury", daemon=True).start()

    def _lay_out(self, exitcode: int | None, when: float, crash_report: crashes.CrashReport) -> None:
        if self.link and not self._crew.closed:
            self._hung_up.wait(EXITCODE_SECONDS)  # Its last messages come first.
        if crash_report.stdout:
            self._crew.events.put((self.rank, Text("stdout", crash_report.stdout)))
        details = []
        if line := cell_sources.crash_line(crash_report.crash):
            details.append(f"Its last line was {line}")
        elif crash_report.line:
            details.append(f"It was last seen at {crash_report.line}")
        if words := crash_report.stderr.strip():
            details += ["Its last words were:", *(f"  {line}" for line in words.splitlines()[-12:])]
        self._die(ProcessExit(exitcode, when, (*details, *crash_report.hints), self.host))

    def _die(self, death: ProcessExit) -> None:
        if self._dying.acquire(blocking=False):
            self._crew.events.put((self.rank, death))
            self.ended.set()


class DeviceUnusable(NbddpError):
    """A rank cannot use its GPU."""


class Crew(abc.ABC):
    """`events` has pairs of a rank and a message of its or its ProcessExit."""

    placement: Placement

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self.closed = False
        self.members: list[Member] = []
        # Answers that the session has yet to look at.
        self.answered: collections.deque[tuple[int, Done]] = collections.deque()
        # Where reports go, while users' code runs.
        self.run: Run | None = None
        # Those of the kernel's variables that the ranks started with.
        self.environment: dict[str, str] = {}
        self._own_variables: frozenset[str] = frozenset()
        self._owner = os.getpid()
        self._ranks: dict[Link, Member] = {}

    # Ranks on the kernel's machine share its files and its environment. A cluster has more to do in these.

    def capture(self) -> kernel_state.KernelState:
        """The kernel's state, as far as these ranks follow it."""
        return kernel_state.capture(self._own_variables)

    def follow(self, changes: kernel_state.Changes, code: str, view: View) -> dict[int, Follow]:
        """The jobs, if any, that must be done before `code` runs."""
        return {} if changes == kernel_state.Changes() else dict.fromkeys(range(len(self.members)), Follow(changes))

    def followed(self) -> None:  # noqa: B027 (nothing to do here)
        """Those jobs are done."""

    def supply(self, jobs: Mapping[int, Deliver], view: View) -> Mapping[int, Deliver]:
        """The same jobs, with every file that they name where the ranks can open it."""
        return jobs

    def receivers(self, view: View) -> receivers.Reach:
        return receivers.Reach()

    def rift(self) -> Partition | None:
        """The ranks that are cut off from rank 0, if all their machines still answer the kernel."""
        return None

    @abc.abstractmethod
    def memory(self) -> dict[int, int | None]:
        """In bytes, for the ranks that can be measured."""

    def name(self, ranks: Iterable[int]) -> str:
        """As in "ranks 2 and 3", or "ranks 2 and 3 on gpu2"."""
        ranks = sorted(ranks)
        return name_ranks(ranks) + on_hosts(self.members[rank].host for rank in ranks)

    def unheard(self, seconds: float) -> set[int]:
        """The living ranks whose machine has not answered for so long."""
        return {member.rank for member in self.members if member.quiet >= seconds and not member.death}

    def note(self, rank: int, event: object) -> None:
        """Update a member from an event that was taken off the queue."""
        member = self.members[rank]
        if isinstance(event, ProcessExit):
            member.death = event
        elif isinstance(event, Done) and event.serial == member.owes:
            member.owes, member.collectives = None, event.collectives
            self.answered.append((rank, event))

    def catch_up(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.note(*self.events.get_nowait())

    def answers(self, rank: int, seconds: float) -> bool:
        """Whether the rank's listening thread gets to run."""
        self.members[rank].post(Where(0))
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while True:
                sender, event = self.events.get(timeout=max(0, deadline - time.monotonic()))
                self.note(sender, event)
                if sender == rank and isinstance(event, Position):
                    return True
        return False

    def counts_differ(self) -> bool:
        """Whether the members of some process group have reported unequal numbers of collectives."""
        counts = collections.defaultdict(set)
        for member in self.members:
            for name, collectives in member.collectives.items():
                counts[name, collectives.members].add(collectives.issued)
        return any(len(each) > 1 for each in counts.values())

    def close(self, gently: bool = True) -> None:
        """End the ranks. `gently` lets idle ones flush their files and run their exit handlers first."""
        if self.closed or os.getpid() != self._owner:
            return
        if is_serving():  # A group that is collected is closed in whichever thread that happens.
            threading.Thread(target=self.close, args=(gently,), name="nbddp-close", daemon=True).start()
            return
        self.closed = True
        try:
            self._before_stop()
            idle = (member for member in self.members if member.link and member.owes is None)
            leaving = [member for member in idle if gently and member.quiet < EXITCODE_SECONDS]
            for member in leaving:
                member.post(Stop())
            deadline = time.monotonic() + _EXIT_SECONDS
            for member in leaving:
                member.ended.wait(deadline - time.monotonic())
        finally:
            try:
                self._end_the_rest()
            finally:
                for link in list(self._ranks):
                    link.close()

    @abc.abstractmethod
    def _before_stop(self) -> None:
        """Find the ranks' descendants, which cannot be traced once the ranks have exited."""

    @abc.abstractmethod
    def _end_the_rest(self) -> None: ...

    def _await_hellos(self, on_wait: Callable[[], None]) -> None:
        while not all(member.hello and member.pid for member in self.members):
            try:
                rank, event = self.events.get(timeout=0.25)
            except queue.Empty:
                on_wait()
                continue
            if isinstance(event, ProcessExit):
                raise RankDied("\n".join([f"{event.line(rank)} as it started.", *event.details]), rank, event.exitcode)
            if isinstance(event, Hello):
                if event.device_error:
                    raise DeviceUnusable(f"{self.name([rank])} cannot use its GPU: {event.device_error}")
                self.members[rank].hello = event

    def _on_message(self, link: Link, message: object) -> None:
        if isinstance(message, Hello):
            self._ranks[link] = self.members[message.rank]
            self._ranks[link].link = link
        member = self._ranks.get(link)
        if member is None:
            return
        if message is None:
            member.hung_up()
        elif isinstance(message, Progress):
            # Not through the queue, where they would pile up behind a stuck rank.
            if (run := self.run) and run.hear(member.rank, message.report):
                self.events.put((member.rank, message))
        else:
            self.events.put((member.rank, message))
