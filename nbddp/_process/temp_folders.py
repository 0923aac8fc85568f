"""Folders that only the user can read, and that go when this process goes."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import NbddpError
from .fork_hooks import in_each_fork

if TYPE_CHECKING:
    from .reaper import Reaper

_SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class TempFolders:
    """A folder on disk, and one in memory where the system has such a place."""

    disk: Path
    memory: Path | None

    @property
    def folders(self) -> list[Path]:
        return [folder for folder in (self.memory, self.disk) if folder]

    def inner(self) -> TempFolders:
        """New folders inside these, which can be removed by themselves."""
        return _create(self.disk, self.memory, prefix="")

    def remove(self) -> None:
        for folder in self.folders:
            shutil.rmtree(folder, ignore_errors=True)


_lock = threading.RLock()
_scratch: TempFolders | None = None
_reaper: Reaper | None = None


def current() -> TempFolders:
    """This process's folders, made on first use."""
    with _lock:
        if _scratch is None:
            reaper()
        assert _scratch
        # Systems sweep old temp files from under kernels that run for weeks.
        for folder in _scratch.folders:
            _restore(folder)
        return _scratch


def reaper() -> Reaper:
    """The janitor of this process's folders and ranks, started on first use."""
    from .reaper import Reaper

    global _scratch, _reaper
    with _lock:
        if _reaper is None:
            _scratch = _create(None, _SHARED_MEMORY, prefix="nbddp-")
            _reaper = Reaper(_scratch.folders)
        return _reaper


def adopt(scratch: TempFolders) -> None:
    """Use folders that another process removes."""
    global _scratch
    _scratch = scratch


@atexit.register
def release() -> None:
    """Remove the folders and end the janitor, if this process has them."""
    global _scratch, _reaper
    with _lock:
        if _reaper and _scratch:
            _reaper.finish()
            _scratch.remove()
        _scratch = _reaper = None


def _create(disk: Path | None, memory: Path | None, prefix: str) -> TempFolders:
    try:
        on_disk = Path(tempfile.mkdtemp(prefix=prefix, dir=disk))
    except OSError as error:
        raise NbddpError(
            f"nbddp cannot make its temp folder: {error}.\nFree some space, or set TMPDIR before the kernel starts."
        ) from None
    if memory:
        with contextlib.suppress(OSError):
            return TempFolders(on_disk, Path(tempfile.mkdtemp(prefix=prefix, dir=memory)))
    return TempFolders(on_disk, None)


def _restore(folder: Path) -> None:
    try:
        status = folder.lstat()
    except FileNotFoundError:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    if hasattr(os, "getuid") and status.st_uid != os.getuid():
        raise NbddpError(f"nbddp's temp folder {folder} now belongs to another user. Restart the kernel.")


def _after_fork() -> None:
    global _lock, _reaper
    _lock = threading.RLock()
    if _reaper:
        _reaper.let_go()
        _reaper = None


in_each_fork(_after_fork)
