"""Tell the files of installed packages from the user's own, in whichever folder they were installed.

A folder's name says little: `pip install --target` takes any, even one that has the user's modules too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import site
import sysconfig
from pathlib import Path


@functools.lru_cache(2**14)
def is_installed(path: str) -> bool:
    """Whether this file or folder is Python's, nbddp's or an installed package's. An editable one is not installed."""
    if not os.path.isabs(path):
        return False
    with contextlib.suppress(OSError, ValueError):
        return _is_within_one(os.path.normpath(path)) or _is_within_one(os.path.realpath(path))
    return False


@functools.lru_cache(2**14)
def _is_within_one(path: str) -> bool:
    folder, name = os.path.split(path)
    if name in ("site-packages", "dist-packages") or path in _known_folders():
        return True
    return bool(name) and (_is_within_one(folder) or name in _recorded_in(folder))


@functools.cache
def _known_folders() -> frozenset[str]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return frozenset(map(os.path.normpath, [*folders, str(Path(__file__).parents[1])]))


def _recorded_in(folder: str) -> frozenset[str]:
    """The entries of the folder that an installer has put there."""
    try:
        return _read_records(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return frozenset()


@functools.lru_cache(2**8)
def _read_records(folder: str, mtime: int) -> frozenset[str]:
    """`mtime` is only for the cache's key."""
    names: set[str] = set()
    for entry in os.listdir(folder):
        with contextlib.suppress(OSError):
            if entry.endswith(".dist-info"):
                names.update(
                    re.findall(r"^[^/,\n]+", Path(folder, entry, "RECORD").read_text("utf-8", "replace"), re.M)
                )
            # A project's own folder has an .egg-info too, but not this file.
            elif entry.endswith(".egg-info"):
                files = Path(folder, entry, "installed-files.txt").read_text("utf-8", "replace")
                names.update(re.findall(r"^\.\./([^/\n]+)", files, re.M))
    return frozenset(names)
