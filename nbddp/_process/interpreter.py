"""Start a fresh interpreter on one of nbddp's entry points."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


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
