"""Run every benchmark, or those that are named. One that fails does not keep the others from running."""

import contextlib
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from common import backend, devices
from harness import started

HERE = Path(__file__).parent
SECONDS_FOR_EACH = 3600


def main(names):
    known = sorted(path.stem for path in HERE.glob("*.py") if path.stem not in ("common", "run"))
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"There is no benchmark {unknown[0]!r}. Choose from: {', '.join(known)}.")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "ipykernel", "accelerate", "ipyparallel"))
    print(f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}, {packages}")
    print(f"Devices for two ranks: {devices()}, with {backend()}")
    failed = []
    for name in names or known:
        print(f"\n== {name} ==", flush=True)
        with started([sys.executable, HERE / f"{name}.py"]) as process, contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_FOR_EACH)
        if process.returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These did not run to their end: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
