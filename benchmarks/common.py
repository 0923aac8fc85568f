"""What the benchmarks share: real kernels, torchrun, the choice of devices, and a way to report."""

import compileall
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import ROOT, Notebook, output_of

# pip has compiled the peers. A checkout would otherwise be compiled at each import, if Python may not cache it.
compileall.compile_dir(ROOT / "nbddp", quiet=1)

ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")


@contextlib.contextmanager
def new_kernel(**env):
    """A kernel in which nothing has run, working in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        # A profile of its own: without the user's start-up files, and without notices among the figures.
        profile = Path(folder, "ipython", "profile_default")
        profile.mkdir(parents=True)
        (profile / "ipython_kernel_config.py").write_text("c.Application.log_level = 'ERROR'")
        with contextlib.closing(Notebook(Path(folder), {"IPYTHONDIR": str(profile.parent), **env})) as notebook:
            yield notebook


@contextlib.contextmanager
def kernel(**env):
    """The same with the extension loaded."""
    with new_kernel(**env) as notebook:
        notebook.run("%load_ext nbddp\nimport time, nbddp, torch, numpy as np")
        yield notebook


@functools.cache
def gpus():
    """How many GPUs a benchmark on two ranks uses: 2, 1 that they share, or 0."""
    code = "import torch; print(torch.cuda.device_count())"
    return min(2, int(output_of([sys.executable, "-c", code])))


def devices():
    """For two ranks, as `--devices` takes them."""
    return ("cpu", "0,0", "0,1")[gpus()]


def backend():
    return "nccl" if gpus() == 2 else "gloo"


def torchrun_command(script, ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    return [*command, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(script)]


def torchrun(script, ranks=2):
    """Run a script under torchrun, and return what it printed."""
    return output_of(torchrun_command(script, ranks), env=os.environ | ON_LOOPBACK)


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def in_turns(rounds, ways, pause=0.0):
    """Call each of `ways` once a round, and return their results by name.

    Each round starts with the next one, so that none always follows the same neighbour. The `pause` before a
    call keeps what another has left running in the background out of its time.
    """
    names = list(ways)
    results = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(pause)
            results[name].append(ways[name]())
    return results


def show(label, values, unit="s"):
    """Print the median and the range, and return the median."""
    middle = statistics.median(values)
    print(f"{label:<56}{middle:9.3f} {unit}  ({min(values):.3f} to {max(values):.3f}, n={len(values)})", flush=True)
    return middle


def ratio(label, value):
    """Print a ratio that has no target."""
    print(f"{label:<56}{value:9.3f}", flush=True)


def check(label, value, most):
    print(f"{label:<56}{value:9.3f}    target: at most {most:g}, {'met' if value <= most else 'MISSED'}", flush=True)


def at_least(label, value, least):
    print(f"{label:<56}{value:9.3f}    target: at least {least:g}, {'met' if value >= least else 'MISSED'}", flush=True)


def run_parts(*parts):
    """Call the functions that the command line names, or all of them."""
    by_name = {part.__name__: part for part in parts}
    if unknown := [name for name in sys.argv[1:] if name not in by_name]:
        sys.exit(f"There is no part {unknown[0]!r}. Choose from: {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
