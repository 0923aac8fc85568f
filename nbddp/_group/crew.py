"""The processes of one group: start them, hear from them, and end them."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .._errors import NbddpError, RankDied
from .._host import deaths, scratch
from .._host.reap import Leader, end_sessions, runaways
from .._ship import sources
from .._watch.run import Run
from .._wire.channel import Listener
from .._wire.messages import Birth, Done, Hello, Position, Progress, Stop, Text, Traffic, Where
from . import starters
from .link import Link

_EXIT_SECONDS = 10.0
# How long an exit code may lag behind the end of the channel.
_EXITCODE_SECONDS = 2.0


@dataclass(frozen=True)
class Death:
    """An event: the rank's process has ended."""

    exitcode: int | None
    when: float
    # What is known of the cause, a line each.
    details: tuple[str, ...]


class Member:
    """One rank. The methods that a starter calls run on other threads."""

    def __init__(self, crew: Crew, birth: Birth) -> None:
        self.rank, self.birth = birth.rank, birth
        self._crew = crew
        self.leader: Leader | None = None
        self.link: Link | None = None
        self.hello: Hello | None = None
        self.death: Death | None = None
        # The request that it has not answered.
        self.owes: int | None = None
        self.traffic: dict[str, Traffic] = {}
        self.ended = threading.Event()
        self._hung_up = threading.Event()
        self._exited = threading.Event()
        self._once = threading.Lock()

    def born(self, pid: int) -> None:
        self.leader = Leader.of(pid)
        self._crew.janitor.watch(self.leader)
        self._crew.events.put((self.rank, self.leader))
        if self._crew.closed:
            self.kill()

    def exited(self, exitcode: int | None) -> None:
        self._exited.set()
        if self._crew.closed:  # Perhaps at exit, when no thread can be started.
            self._bury(exitcode)
        else:
            threading.Thread(target=self._bury, args=(exitcode,), name="nbddp-bury", daemon=True).start()

    def stillborn(self, reason: str) -> None:
        self._crew.events.put((self.rank, Death(None, time.time(), (f"It could not be started: {reason}",))))
        self.ended.set()

    def hung_up(self) -> None:
        self._hung_up.set()
        # No code comes if the template was killed, or if the rank closed its channel and lives on.
        if not self._exited.wait(_EXITCODE_SECONDS):
            self._bury(None)

    def post(self, message: object) -> None:
        if self.link:
            self.link.post(message)

    def kill(self) -> None:
        if self.leader and not self.ended.is_set():
            end_sessions([self.leader])

    def _bury(self, exitcode: int | None) -> None:
        if not self._once.acquire(blocking=False):
            return
        when = time.time()
        assert self.leader
        # Before its workers are ended, which makes noise of its own.
        details = () if self._crew.closed else self._details(exitcode)
        end_sessions([self.leader])
        self._crew.janitor.forget(self.leader)
        if self.link:
            self._hung_up.wait(_EXITCODE_SECONDS)  # Its last messages come first.
        if not self._crew.closed and (words := self._unsent("stdout")):
            self._crew.events.put((self.rank, Text("stdout", words)))
        self._crew.events.put((self.rank, Death(exitcode, when, details)))
        self.ended.set()

    def _details(self, exitcode: int | None) -> tuple[str, ...]:
        details = []
        if line := sources.crash_line(deaths.read_end(self.birth.file("crash"))):
            details.append(f"Its last line was {line}")
        elif line := deaths.read_end(self.birth.file("line")).strip():
            details.append(f"It was last seen at {line}")
        if words := self._unsent("stderr").strip():
            details += ["Its last words were:", *(f"  {line}" for line in words.splitlines()[-12:])]
        return (*details, *deaths.hints(exitcode))

    def _unsent(self, stream: str) -> str:
        sent = dict(zip(("stdout", "stderr"), deaths.read_end(self.birth.file("sent")).split(), strict=False))
        return deaths.read_end(self.birth.file(stream), 4000, start=int(sent.get(stream, 0)))


class DeviceUnusable(NbddpError):
    """A rank cannot use its GPU."""


class Crew:
    """`events` has pairs of a rank and a message of its or its Death."""

    def __init__(self, environments: list[dict[str, str]], method: str, on_wait: Callable[[], None]) -> None:
        self.events: queue.SimpleQueue[tuple[int, object]] = queue.SimpleQueue()
        self.closed = False
        self.janitor = scratch.janitor()
        self.members: list[Member] = []
        # Answers that the session has yet to look at.
        self.answered: collections.deque[tuple[int, Done]] = collections.deque()
        # Where reports go, while users' code runs.
        self.run: Run | None = None
        self._owner = os.getpid()
        self._scratch = scratch.current().inner()
        self._ranks: dict[Link, Member] = {}
        key = secrets.token_bytes(32)
        authkey = bytes(multiprocessing.current_process().authkey)
        try:
            # It is open only until all have joined.
            with contextlib.closing(Listener(key, lambda channel: Link(channel, self._on_message))) as listener:
                for rank, environment in enumerate(environments):
                    birth = Birth(rank, listener.address, key, authkey, environment, self._scratch)
                    self.members.append(Member(self, birth))
                    (starters.fork if method == "template" else starters.spawn)(birth, self.members[-1])
                self._await_hellos(on_wait)
        except BaseException:
            self.close(gently=False)
            raise

    def note(self, rank: int, event: object) -> None:
        """Update a member from an event that was taken off the queue."""
        member = self.members[rank]
        if isinstance(event, Death):
            member.death = event
        elif isinstance(event, Done) and event.serial == member.owes:
            member.owes, member.traffic = None, event.traffic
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
            for name, traffic in member.traffic.items():
                counts[name, traffic.members].add(traffic.issued)
        return any(len(each) > 1 for each in counts.values())

    def close(self, gently: bool = True) -> None:
        """End the ranks. `gently` lets idle ones flush their files and run their exit handlers first."""
        if self.closed or os.getpid() != self._owner:
            return
        self.closed = True
        detached = set()
        try:
            detached = runaways(member.leader for member in self.members if member.leader and not member.ended.is_set())
            leaving = [member for member in self.members if gently and member.link and member.owes is None]
            for member in leaving:
                member.post(Stop())
            deadline = time.monotonic() + _EXIT_SECONDS
            for member in leaving:
                member.ended.wait(deadline - time.monotonic())
        finally:
            running = [member for member in self.members if member.leader and not member.ended.is_set()]
            end_sessions((member.leader for member in running if member.leader), detached)
            for member in running:
                member.ended.wait(_EXITCODE_SECONDS)
            for link in list(self._ranks):
                link.close()
            self._scratch.remove()

    def _await_hellos(self, on_wait: Callable[[], None]) -> None:
        while not all(member.hello and member.leader for member in self.members):
            try:
                rank, event = self.events.get(timeout=0.25)
            except queue.Empty:
                on_wait()
                continue
            if isinstance(event, Death):
                lines = [f"rank {rank} {deaths.ending(event.exitcode)} as it started.", *event.details]
                raise RankDied("\n".join(lines), rank, event.exitcode)
            if isinstance(event, Hello):
                if event.device_error:
                    raise DeviceUnusable(f"rank {rank} cannot use its GPU: {event.device_error}")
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
