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
    # A relative entry may no longer lead to nbddp after a change of folder.
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    code = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {module} import main; main(*sys.argv[2:])"
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["start_new_session"] = True
    return subprocess.Popen([sys.executable, "-c", code, json.dumps(path), *args], **options)
