"""Start a fresh interpreter on one of nbddp's entry points."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

# In ranks, whose PYTHONHASHSEED is often overwritten by a function that seeds everything.
_HASH_SEED = "_NBDDP_HASH_SEED"


def hash_seed() -> str:
    """For all ranks and workers, which must agree on the order of a set of strings. A number of the user's is kept."""
    seed = os.environ.get(_HASH_SEED) or os.environ.get("PYTHONHASHSEED", "")
    return seed if seed.isascii() and seed.isdigit() and int(seed) < 2**32 else "0"


def hash_environment() -> dict[str, str]:
    return dict.fromkeys(("PYTHONHASHSEED", _HASH_SEED), hash_seed())


def start_python(module: str, *args: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run `module.main(*args)` with this process's `sys.path`, in a session of its own.

    Jupyter interrupts the kernel's whole process group; our processes must hear it from the kernel only.
    """
    return start_apart(python_command(module, *args), **options)


def python_command(module: str, *args: str) -> list[str]:
    # A relative entry may no longer lead to nbddp after a change of folder.
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    # Importing torch makes a million objects and frees few, so collecting meanwhile only costs time.
    imports = f"gc.disable(); from {module} import main; gc.freeze(); gc.enable()"
    code = f"import gc, json, sys; sys.path[:] = json.loads(sys.argv[1]); {imports}; main(*sys.argv[2:])"
    return [sys.executable, "-c", code, json.dumps(path), *args]


def start_apart(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Run a command in a session of its own."""
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    return subprocess.Popen(command, **options)
