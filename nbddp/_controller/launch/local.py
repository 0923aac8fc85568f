"""A crew on the kernel's own machine."""

from __future__ import annotations

import contextlib
import multiprocessing
import secrets
import threading
import time
import uuid
from collections.abc import Callable

import psutil

from ... import _settings
from ..._process import crashes, machine, temp_folders
from ..._process.process_tree import SessionLeader, detached_descendants, end_sessions
from ..._protocol.channel import LOOPBACK, Listener
from ..._protocol.messages import RankSpec
from ..connection import Link
from ..crew import EXITCODE_SECONDS, Crew, DeviceUnusable, Member, ProcessExit
from ..view import View
from . import starters
from .placement import Placement, default_environment, own_environment

_USUAL_START_SECONDS = 15.0


class LocalMember(Member):
    """The methods that a starter calls run on other threads."""

    def __init__(self, crew: LocalCrew, spec: RankSpec) -> None:
        super().__init__(crew, spec.rank, None)
        self.spec = spec
        self.leader: SessionLeader | None = None
        self._reaper = crew.reaper
        self._burying = threading.Lock()

    def born(self, pid: int) -> None:
        self.leader, self.pid = SessionLeader.of(pid), pid
        self._reaper.watch(self.leader)
        self._crew.events.put((self.rank, self.leader))
        if self._crew.closed:
            self.kill()

    def exited(self, exitcode: int | None) -> None:
        self._exited.set()
        self._in_background(lambda: self._bury(exitcode))

    def stillborn(self, reason: str) -> None:
        self._die(ProcessExit(None, time.time(), (f"It could not be started: {reason}",)))

    def kill(self) -> None:
        if self.leader and not self.ended.is_set():
            end_sessions([self.leader])

    def _on_lingering(self) -> None:
        self._bury(None)

    def _bury(self, exitcode: int | None) -> None:
        if not self._burying.acquire(blocking=False):
            return
        when = time.time()
        assert self.leader
        crash_report = crashes.CrashReport() if self._crew.closed else crashes.crash_report(self.spec.file, exitcode)
        end_sessions([self.leader])
        self._reaper.forget(self.leader)
        self._lay_out(exitcode, when, crash_report)


class LocalCrew(Crew):
    def __init__(self, placement: Placement, method: str, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self.placement = placement
        self.reaper = temp_folders.reaper()
        self._scratch = temp_folders.current().inner()
        self._locals: list[LocalMember] = []
        self._detached: set[psutil.Process] = set()
        run_id = uuid.uuid4().hex[:12]
        # "lo" on Linux and "lo0" on macOS. On Windows its name depends on the language.
        loopback = machine.interface_with(LOOPBACK)
        own = [own_environment(placement, rank, run_id, loopback) for rank in range(placement.size)]
        self._own_variables = frozenset(own[0])
        key = secrets.token_bytes(32)
        authkey = bytes(multiprocessing.current_process().authkey)
        try:
            self.environment = self.capture().environment
            common = default_environment(placement, machine.usable_cpus(), self.environment) | self.environment
            # It is open only until all have joined.
            with contextlib.closing(Listener(key, lambda channel: Link(channel, self._on_message))) as listener:
                for rank in range(placement.size):
                    spec = RankSpec(rank, listener.address, key, authkey, common | own[rank], self._scratch)
                    self._locals.append(member := LocalMember(self, spec))
                    self.members.append(member)
                    (starters.fork if method == "template" else starters.spawn)(spec, member)
                self._await_hellos(on_wait)
        except BaseException:
            self.close(gently=False)
            raise

    def memory(self) -> dict[int, int | None]:
        return {member.rank: machine.memory_of(member.pid) for member in self._running() if member.pid}

    def _running(self) -> list[LocalMember]:
        return [member for member in self._locals if member.leader and not member.ended.is_set()]

    def _before_stop(self) -> None:
        self._detached = detached_descendants(member.leader for member in self._running() if member.leader)

    def _end_the_rest(self) -> None:
        running = self._running()
        end_sessions((member.leader for member in running if member.leader), self._detached)
        for member in running:
            member.ended.wait(EXITCODE_SECONDS)
        self._scratch.remove()


def start(placement: Placement, view: View) -> LocalCrew:
    started = time.monotonic()

    def on_wait() -> None:
        if time.monotonic() - started > _USUAL_START_SECONDS:
            view.status("Starting the ranks, which are still importing torch")

    method = _settings.start_method()
    try:
        return LocalCrew(placement, method, on_wait)
    except DeviceUnusable:
        # Something that the template imported has touched CUDA.
        if method == "spawn":
            raise
        return LocalCrew(placement, "spawn", on_wait)
