"""End ranks together with everything that they started."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

_PATIENCE = 5.0


@dataclass(frozen=True)
class SessionLeader:
    """A process of ours that leads its own session. The start time tells it from a later user of its pid."""

    pid: int
    started: float | None

    @classmethod
    def of(cls, pid: int) -> SessionLeader:
        return cls(pid, _start_time(pid))


def detached_descendants(leaders: Iterable[SessionLeader]) -> set[psutil.Process]:
    """The leaders' descendants in other sessions, which cannot be found once their leader has exited."""
    sessions = _sessions(leaders)
    return {process for process in _members(sessions) if _session_of(process.pid) not in sessions}


def end_sessions(leaders: Iterable[SessionLeader], also: Iterable[psutil.Process] = ()) -> None:
    """Kill the leaders, the members of their sessions and their descendants, and wait until they are gone."""
    sessions = _sessions(leaders)
    deadline = time.monotonic() + _PATIENCE
    killed = set(also)
    while left := _members(sessions) | set(filter(_is_running, killed)):
        late = time.monotonic() > deadline
        for process in left:
            # The tracker unlinks the semaphores and shared memory of the others, then exits by itself.
            if late or not _is_resource_tracker(process):
                with contextlib.suppress(psutil.Error):
                    process.kill()
                killed.add(process)
        if late:
            break
        time.sleep(0.002)
    # torch unlinks a batch's shared memory just after creating it, and a kill can fall in between.
    for pid in sessions | {process.pid for process in killed}:
        for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
            with contextlib.suppress(OSError):
                path.unlink()


def end_gently(leaders: Iterable[SessionLeader], seconds: float = _PATIENCE / 2) -> None:
    """End processes that clean up after themselves: wait `seconds` for them, then ask them, and only then kill."""
    leaders = list(leaders)
    processes = []
    for pid in _sessions(leaders):
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    for process in _outlasting(processes, seconds):
        with contextlib.suppress(psutil.Error):
            process.terminate()
    _outlasting(processes, _PATIENCE)
    end_sessions(leaders)


def is_alive(pid: int) -> bool:
    try:
        return _is_running(psutil.Process(pid))
    except psutil.Error:
        return False


def _outlasting(processes: list[psutil.Process], seconds: float) -> list[psutil.Process]:
    # Not psutil.wait_procs, which would take the exit codes of our children from those who wait for them.
    deadline = time.monotonic() + seconds
    while (left := list(filter(_is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left


def _sessions(leaders: Iterable[SessionLeader]) -> set[int]:
    # A pid is not given out again while its session has members, so a leader that is gone is still ours.
    return {leader.pid for leader in leaders if _start_time(leader.pid) in (None, leader.started)}


def _session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except (AttributeError, OSError):
        return pid


def _members(sessions: set[int]) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids() if sessions else ():
        with contextlib.suppress(OSError, psutil.Error):
            if pid in sessions or _session_of(pid) in sessions:
                process = psutil.Process(pid)
                found.add(process)
                if pid in sessions:
                    found.update(process.children(recursive=True))
    return set(filter(_is_running, found))


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_resource_tracker(process: psutil.Process) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    except psutil.Error:
        return False


def _start_time(pid: int) -> float | None:
    try:
        # On Linux both times move when the clock is set, and their difference does not.
        return round(psutil.Process(pid).create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)
    except psutil.Error:
        return None
