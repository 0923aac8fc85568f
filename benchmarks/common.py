"""What the benchmarks share: real kernels, torchrun, and a way to report."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import Notebook


@contextlib.contextmanager
def kernel(**env):
    """A new kernel with the extension loaded, working in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Notebook(Path(folder), env)) as notebook:
        notebook.run("%load_ext nbddp\nimport time, nbddp, torch, numpy as np")
        yield notebook


def torchrun(script, ranks=2):
    """Run a script under torchrun, and return what it printed."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(script)]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def show(label, values, unit="s"):
    """Print the median and the range, and return the median."""
    middle = statistics.median(values)
    print(f"{label:<56}{middle:9.3f} {unit}  ({min(values):.3f} to {max(values):.3f}, n={len(values)})", flush=True)
    return middle


def check(label, value, most):
    print(f"{label:<56}{value:9.3f}    target: at most {most:g}, {'met' if value <= most else 'MISSED'}", flush=True)
