"""Look after the processes of one machine's ranks. The kernel has one for its own machine, and so has each agent."""

from __future__ import annotations

import contextlib
import pickle
import subprocess
import threading
import time
from collections.abc import Callable

import psutil

from .._protocol.process_messages import Exited, Forked, RankEnded, RankSpec, RankStarted
from . import crashes, machine, process_tree, temp_folders
from .interpreter import start_python
from .process_tree import SessionLeader

_ENTRY = "nbddp._rank.startup"
_KILLED = -9


class Supervisor:
    """Whoever starts a rank tells `hear` of its start and its exit. `report` then gets each, from any thread."""

    def __init__(self, report: Callable[[RankStarted | RankEnded], None]) -> None:
        self._report = report
        self._reaper = temp_folders.reaper()
        self._running: dict[int, tuple[RankSpec, SessionLeader]] = {}
        # From when the ranks are told to exit: their descendants in other sessions.
        self._detached: set[psutil.Process] | None = None

    def hear(self, spec: RankSpec, news: object) -> None:
        match news:
            case Forked(None, error):
                report = crashes.CrashReport(hints=(f"It could not be started: {error}",))
                self._report(RankEnded(spec.rank, None, time.time(), report))
            case Forked(int(pid)):
                self._running[spec.rank] = spec, self._reaper.watch(pid)
                self._report(RankStarted(spec.rank, pid))
                if self._detached is not None:  # The start was given up.
                    self.close()
            # That of a rank which `kill` has reported can come after the start of its replacement.
            case Exited(pid, exitcode) if spec.rank not in self._running or self._running[spec.rank][1].pid == pid:
                self._on_exit(spec.rank, exitcode)

    def kill(self, rank: int) -> None:
        """Also for a rank whose exit nobody reports, as after the death of the fork server."""
        if entry := self._running.get(rank):
            self._on_exit(rank, _KILLED if process_tree.is_alive(entry[1].pid) else None)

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

    def _on_exit(self, rank: int, exitcode: int | None) -> None:
        """Returns at once. What the rank has started is ended before its own end is reported."""
        if self._detached is not None:  # `close` ends the rest. This may be at exit, when no thread can start.
            self._report(RankEnded(rank, exitcode, time.time(), crashes.CrashReport()))
        elif entry := self._running.pop(rank, None):
            threading.Thread(target=self._reap, args=(*entry, exitcode), name="nbddp-supervisor", daemon=True).start()

    def _reap(self, spec: RankSpec, leader: SessionLeader, exitcode: int | None) -> None:
        # First, since ending its workers makes them print.
        ended = RankEnded(spec.rank, exitcode, time.time(), crashes.rank_report(spec.file, exitcode))
        process_tree.end_sessions([leader])
        self._reaper.forget(leader)
        self._report(ended)


def spawn_rank(spec: RankSpec, tell: Callable[[Forked | Exited], None]) -> None:
    """Start a rank as a fresh interpreter. A thread tells of it as the fork server does of its ranks."""

    def run() -> None:
        try:
            with open(spec.file("stderr"), "ab") as log:
                process = start_python(_ENTRY, stdin=subprocess.PIPE, stdout=log, stderr=log, env=spec.environment)
        except OSError as error:
            tell(Forked(None, str(error)))
            return
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(pickle.dumps(spec))  # By pipe, since it has the key.
        tell(Forked(process.pid))
        tell(Exited(process.pid, process.wait()))

    threading.Thread(target=run, name="nbddp-supervisor", daemon=True).start()
