"""Look after the processes of one machine's ranks. The kernel has one for its own machine, and so has each agent."""

from __future__ import annotations

import contextlib
import pickle
import subprocess
import threading
import time
from collections.abc import Callable

import psutil

from .._protocol.messages import RankEnded, RankSpec, RankStarted
from . import crashes, machine, process_tree, temp_folders
from .interpreter import start_python
from .process_tree import SessionLeader

_KILLED = -9


class Supervisor:
    """Whoever starts a rank calls `started` and `exited`. `report` then gets one message for each, from any thread."""

    def __init__(self, report: Callable[[RankStarted | RankEnded], None]) -> None:
        self._report = report
        self._reaper = temp_folders.reaper()
        self._running: dict[int, tuple[RankSpec, SessionLeader]] = {}
        # From when the ranks are told to exit: their descendants in other sessions.
        self._detached: set[psutil.Process] | None = None

    def spawn(self, spec: RankSpec) -> None:
        """Start a rank as a fresh interpreter."""

        def run() -> None:
            try:
                process = start_rank(spec)
            except OSError as error:
                self.failed_to_start(spec, str(error))
            else:
                self.started(spec, process.pid)
                self.exited(spec.rank, process.wait())

        threading.Thread(target=run, name="nbddp-supervisor", daemon=True).start()

    def started(self, spec: RankSpec, pid: int) -> None:
        self._running[spec.rank] = spec, (leader := SessionLeader.of(pid))
        self._reaper.watch(leader)
        self._report(RankStarted(spec.rank, pid))
        if self._detached is not None:  # The start was given up.
            self.close()

    def failed_to_start(self, spec: RankSpec, reason: str) -> None:
        report = crashes.CrashReport(hints=(f"It could not be started: {reason}",))
        self._report(RankEnded(spec.rank, None, time.time(), report))

    def exited(self, rank: int, exitcode: int | None) -> None:
        """Returns at once. What the rank has started is ended before its own end is reported."""
        if self._detached is not None:  # `close` ends the rest. This may be at exit, when no thread can start.
            self._report(RankEnded(rank, exitcode, time.time(), crashes.CrashReport()))
        elif entry := self._running.pop(rank, None):
            threading.Thread(target=self._reap, args=(*entry, exitcode), name="nbddp-supervisor", daemon=True).start()

    def kill(self, rank: int) -> None:
        """Also for a rank whose exit nobody reports, as after the death of the fork server."""
        if entry := self._running.get(rank):
            self.exited(rank, _KILLED if process_tree.is_alive(entry[1].pid) else None)

    def memory(self) -> dict[int, int | None]:
        return {rank: machine.memory_of(leader.pid) for rank, (_, leader) in self._running.copy().items()}

    def find_descendants(self) -> None:
        """Before the ranks exit, after which those in other sessions cannot be traced."""
        self._detached = set()
        self._detached = process_tree.detached_descendants(leader for _, leader in self._running.copy().values())

    def close(self) -> None:
        self._detached = self._detached or set()
        running, self._running = self._running, {}
        leaders = [leader for _, leader in running.copy().values()]
        process_tree.end_sessions(leaders, self._detached)
        for leader in leaders:
            self._reaper.forget(leader)

    def _reap(self, spec: RankSpec, leader: SessionLeader, exitcode: int | None) -> None:
        # First, since ending its workers makes them print.
        ended = RankEnded(spec.rank, exitcode, time.time(), crashes.rank_report(spec.file, exitcode))
        process_tree.end_sessions([leader])
        self._reaper.forget(leader)
        self._report(ended)


def start_rank(spec: RankSpec) -> subprocess.Popen[bytes]:
    """Start a rank as a fresh interpreter. Its `spec` has the key, and so goes by pipe."""
    with open(spec.file("stderr"), "ab") as log:
        process = start_python(
            "nbddp._rank.startup", stdin=subprocess.PIPE, stdout=log, stderr=log, env=spec.environment
        )
    assert process.stdin
    with contextlib.suppress(OSError), process.stdin:
        process.stdin.write(pickle.dumps(spec))
    return process
