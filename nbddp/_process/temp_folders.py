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
    from .orphan_reaper import Reaper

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
_folders: TempFolders | None = None
_reaper: Reaper | None = None


def current() -> TempFolders:
    """This process's folders, made on first use."""
    with _lock:
        if _folders is None:
            reaper()
        assert _folders
        # Systems sweep old temp files from under kernels that run for weeks.
        for folder in _folders.folders:
            _restore(folder)
        return _folders


def reaper() -> Reaper:
    """The reaper of this process's folders and ranks, started on first use."""
    from .orphan_reaper import Reaper

    global _folders, _reaper
    with _lock:
        if _reaper is None:
            _folders = _create(None, _SHARED_MEMORY, prefix="nbddp-")
            _reaper = Reaper(_folders.folders)
        return _reaper


def adopt(folders: TempFolders) -> None:
    """Use folders that another process removes."""
    global _folders
    _folders = folders


@atexit.register
def release() -> None:
    """Remove the folders and end the reaper, if this process has them."""
    global _folders, _reaper
    with _lock:
        if _reaper and _folders:
            _reaper.finish()
            _folders.remove()
        _folders = _reaper = None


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
        _reaper.close_pipe()
        _reaper = None


in_each_fork(_after_fork)
