"""What can be known about why a process ended."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._introspect import cell_sources
from .._wording import size

# The first that exists is the narrowest count that covers this process.
_KILL_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")
# Windows has no signals. It gives a crashed process an exit code from here on, which is known by its hexadecimal form.
_WINDOWS_CRASHES = 0xC0000000

_kills_at_mark, _marked_at = 0, -math.inf


@dataclass(frozen=True)
class CrashReport:
    """What a dead rank or worker left behind on its machine."""

    # Its stack if it crashed, and the last line that it was seen at.
    stack: str = ""
    line: str = ""
    # The output that it had not sent.
    stdout: str = ""
    stderr: str = ""
    hints: tuple[str, ...] = ()

    def details(self) -> list[str]:
        """In a process that has the cells' text."""
        last = cell_sources.crash_line(self.stack)
        lines = [f"Its last line was {last}"] if last else [f"It was last seen at {self.line}"] if self.line else []
        if words := quoted(self.stderr):
            lines += ["Its last words were:", *words]
        return [*lines, *self.hints]


def rank_report(file: Callable[[str], Path], exitcode: int | None) -> CrashReport:
    """`file` is that of the rank's RankSpec."""
    sent = [*map(int, read_end(file("sent")).split()), 0, 0]
    stdout, stderr = read_end(file("stdout"), 4000, sent[0]), read_end(file("stderr"), 4000, sent[1])
    return CrashReport(read_end(file("crash")), read_end(file("line")).strip(), stdout, stderr, tuple(hints(exitcode)))


def quoted(output: str, most: int = 12) -> list[str]:
    """Its last lines, indented."""
    return [f"  {line[:500]}" for line in output.strip().splitlines()[-most:]]


def mark(unless_within: float = 0) -> None:
    """Start the period in which a kill for lack of memory is blamed for a SIGKILL, unless one began just now."""
    global _kills_at_mark, _marked_at
    if (now := time.monotonic()) - _marked_at >= unless_within:
        _kills_at_mark, _marked_at = _memory_kills(), now


def ending(exitcode: int | None) -> str:
    """As in "was killed by SIGSEGV"."""
    if exitcode is None:
        return "ended"
    if exitcode >= _WINDOWS_CRASHES:
        return f"crashed with status 0x{exitcode:X}"
    return f"was killed by {_signal_name(exitcode)}" if exitcode < 0 else f"exited with code {exitcode}"


def hints(exitcode: int | None) -> list[str]:
    name = _signal_name(exitcode) if exitcode and exitcode < 0 else None
    if name == "SIGKILL" and _memory_kills() > _kills_at_mark:
        return ["The system ran out of memory and killed a process. Use fewer ranks or workers, or smaller batches."]
    if name == "SIGBUS" and os.path.isdir("/dev/shm"):
        usage = shutil.disk_usage("/dev/shm")
        return [
            f"A bus error usually means that shared memory is full: /dev/shm has {size(usage.total)} in all. "
            "Enlarge it (`docker run --shm-size=8g`), or use fewer workers."
        ]
    return []


def read_end(path: Path, most: int = 2**16, start: int = 0) -> str:
    """The end of a file that a process left behind, or nothing."""
    try:
        with open(path, "rb") as file:
            file.seek(max(start, path.stat().st_size - most))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _signal_name(exitcode: int) -> str:
    try:
        return signal.Signals(-exitcode).name
    except ValueError:
        return f"signal {-exitcode}"


def _memory_kills() -> int:
    for path in _KILL_COUNTERS:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            if found := re.search(rb"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(found[1])
    return 0
