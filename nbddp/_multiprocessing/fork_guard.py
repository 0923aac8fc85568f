"""Make a fork safe after torch has used its threads.

GNU OpenMP keeps a pool of threads, and a fork copies the record of that pool but not the threads.
The child's first parallel loop then waits for them for ever. Pausing the runtime ends the pool, and
both processes start a new one when they need it.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from .._process.fork_hooks import before_fork

_SOFT_PAUSE = 1
_active = False
_pauses: list[Any] = []
_modules_when_searched = 0


def protect(active: bool) -> None:
    global _active
    _active = active


def _before_fork() -> None:
    global _pauses, _modules_when_searched
    if not _active or not sys.platform.startswith("linux"):
        return
    # torch and scikit-learn each bring a copy of the library, and only an import loads one.
    if len(sys.modules) != _modules_when_searched:
        _modules_when_searched = len(sys.modules)
        with open("/proc/self/maps") as maps:
            paths = {line.split(maxsplit=5)[5].strip() for line in maps if "/libgomp" in line}
        libraries = [ctypes.CDLL(path) for path in paths if os.path.exists(path)]
        _pauses = [lib.omp_pause_resource_all for lib in libraries if hasattr(lib, "omp_pause_resource_all")]
    for pause in _pauses:
        pause(_SOFT_PAUSE)


before_fork(_before_fork)
