"""A small process that outlives its owner just long enough to clean up after it.

    owner ── one JSON line for each change in the processes to end ──> reaper's standard input

The input closes however the owner ends, SIGKILL included. Ranks cannot do this job for themselves,
since one that is stuck in C code may never run Python again.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .interpreter import start_python
from .process_tree import SessionLeader, end_gently, end_sessions


class Reaper:
    """The owner's handle on its reaper."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._process = start_python(
            __name__,
            *map(str, folders),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def watch(self, pid: int, *, gently: bool = False) -> SessionLeader:
        """With `gently`, the process first gets time to clean up after itself."""
        self._tell(leader := SessionLeader.of(pid), "end gently" if gently else "kill")
        return leader

    def forget(self, leader: SessionLeader) -> None:
        self._tell(leader, None)

    def close_pipe(self) -> None:
        """Close this process's end of the pipe. A fork must, or it would keep the reaper waiting."""
        assert self._process.stdin
        self._process.stdin.close()

    def finish(self) -> None:
        """Have the reaper clean up now, and wait for it."""
        self.close_pipe()
        self._process.wait()

    def _tell(self, leader: SessionLeader, ending: str | None) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps([leader.pid, leader.started, ending]).encode() + b"\n")


def main(*folders: str) -> None:
    endings: dict[SessionLeader, str | None] = {}
    for line in sys.stdin:
        pid, started, ending = json.loads(line)
        endings[SessionLeader(pid, started)] = ending
    try:
        end_sessions(leader for leader, ending in endings.items() if ending == "kill")
        end_gently(leader for leader, ending in endings.items() if ending == "end gently")
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
