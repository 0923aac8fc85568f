"""What is said as a rank's process starts and ends.

kernel ── Fork, ForkSpares, Retire ──> fork server ── Forked, Exited ──> supervisor ── RankStarted, RankEnded ──> kernel
fork server ── RankSpec ──> rank ── Hello ──> kernel
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._process.crashes import CrashReport
    from .._process.temp_folders import TempFolders


@dataclass(frozen=True)
class RankSpec:
    """All that a new rank needs in order to reach the kernel. It is sent by pipe, never as an argument."""

    rank: int
    address: tuple[str, int]
    key: bytes = field(repr=False)
    # multiprocessing's own key, which proxies of the kernel's managers need.
    authkey: bytes = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    folders: TempFolders
    # Whether the kernel is on another machine.
    is_remote: bool = False

    def file(self, kind: str) -> Path:
        """A file that can be read after the rank's death.

        "stdout" and "stderr" have its output, and "sent" how much of each the kernel has had.
        "crash" has its stack if it crashed, and "line" the last line that it was seen at.
        """
        return self.folders.disk / f"rank{self.rank}.{kind}"

    def remove_files(self) -> None:
        """Before another process becomes this rank."""
        for path in self.folders.disk.glob(self.file("*").name):
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Fork:
    """Kernel to fork server: import `preload`, then fork these ranks."""

    specs: tuple[RankSpec, ...]
    preload: tuple[str, ...]


@dataclass(frozen=True)
class ForkSpares:
    """Kernel to fork server: a group is ending, and the next launch may follow at once."""


@dataclass(frozen=True)
class Retire:
    """Kernel to fork server: exit once no rank of yours is left."""


@dataclass(frozen=True)
class Forked:
    """Fork server to kernel, for each rank of each Fork in order: the new rank's pid, or why there is none."""

    pid: int | None
    error: str = ""


@dataclass(frozen=True)
class Exited:
    """Fork server to kernel: a rank has ended."""

    pid: int
    exitcode: int | None


@dataclass(frozen=True)
class RankStarted:
    """Supervisor to kernel."""

    rank: int
    pid: int


@dataclass(frozen=True)
class RankEnded:
    """Supervisor to kernel: a rank's process has ended, at `when` by its machine's clock."""

    rank: int
    exitcode: int | None
    when: float
    report: CrashReport


@dataclass(frozen=True)
class Hello:
    """Rank to kernel, first of all."""

    rank: int
    host: str
    device_error: str | None
