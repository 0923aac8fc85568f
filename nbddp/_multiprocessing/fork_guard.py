"""Make a fork safe after torch has used its threads.

GNU OpenMP keeps a pool of threads, and a fork copies the record of that pool but not the threads.
The child's first parallel loop then waits for them for ever. Pausing the runtime ends the pool, and
both processes start a new one when they need it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

from .._fail_soft import fail_soft

_SOFT_PAUSE = 1


def end_openmp_threads() -> None:
    with fail_soft("end OpenMP's threads before a fork"):
        for pause in _pause_functions(len(sys.modules)) if sys.platform == "linux" else ():
            pause(_SOFT_PAUSE)


@functools.lru_cache(1)
def _pause_functions(modules_imported: int) -> list[Any]:
    """torch and scikit-learn each bring a copy of the library, and only an import loads one."""
    with open("/proc/self/maps") as maps:
        paths = {line.split(maxsplit=5)[5].strip() for line in maps if "/libgomp" in line}
    libraries = [ctypes.CDLL(path) for path in paths if os.path.exists(path)]
    return [lib.omp_pause_resource_all for lib in libraries if hasattr(lib, "omp_pause_resource_all")]
