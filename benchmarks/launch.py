"""The time to the end of the first DDP step on 2 ranks, against the peers. Name parts to run only those: warm, cold.

All run the same function, whose last line reads the clock. The slower rank counts.
"""

import contextlib
import functools
import socket
import tempfile
import time
from pathlib import Path

from common import (
    ON_LOOPBACK,
    backend,
    check,
    devices,
    gpus,
    in_turns,
    kernel,
    new_kernel,
    ratio,
    run_parts,
    show,
    torchrun,
)

IMPORTS = "import os, time, torch"
FIRST_STEP = f"""
def first_step():
    rank = torch.distributed.get_rank()
    device = {f'torch.device("cuda", rank % {gpus()})' if gpus() else '"cpu"'}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(8, 32, device=device)).sum().backward()
    optimizer.step()
    model.module.bias.sum().item()
    ended = time.time()
    with open(os.path.join(FOLDER, f"stepped{{rank}}"), "w") as file:
        file.write(repr(ended))

def with_own_group():
    torch.distributed.init_process_group("{backend()}")
    first_step()
    torch.distributed.destroy_process_group()
"""
# notebook_launcher forks the kernel. Without these, each of its ranks would spend seconds on the imports that
# DistributedDataParallel and the optimizer make at first use, and which nbddp's fork server has made.
ACCELERATE_AT_ITS_BEST = """
import contextlib, torch._dynamo
with contextlib.suppress(ImportError):
    import torch.profiler._cupti_monitor
from accelerate import notebook_launcher
"""
# What a launcher is asked, in a kernel that has launched before.
LAUNCHES = {
    "nbddp": f"nbddp.launch(first_step, nprocs=2, devices={devices()!r})",
    "accelerate": "notebook_launcher(with_own_group, num_processes=2, use_port='{port}')",
}
BACK_TO_BACK = 4
SWEEP = 20


class Job:
    """The function, and the folder in which its ranks leave their times."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self.definitions = f"FOLDER = {folder!r}\n{FIRST_STEP}"
        self._script = self._folder / "job.py"
        # Now and then gloo aborts as the interpreter exits, which is after all that is measured.
        self._script.write_text(f"{IMPORTS}\n{self.definitions}\nwith_own_group()\n__import__('os')._exit(0)\n")

    def stepped_at(self):
        files = [self._folder / f"stepped{rank}" for rank in range(2)]
        latest = max(float(file.read_text()) for file in files)
        for file in files:
            file.unlink()
        return latest

    def under_torchrun(self):
        start = time.time()
        torchrun(self._script)
        return self.stepped_at() - start

    def launch(self, notebook, call):
        """The seconds from the call to the step, and to its return."""
        code = f"start = time.time()\n{call.format(port=free_port())}\nprint(start, time.time())"
        start, end = map(float, notebook.run(code).lines[-1].split())
        return self.stepped_at() - start, end - start

    def run_all(self, cells):
        """The seconds from starting a kernel, to which all the cells are then sent at once."""
        start = time.time()
        with new_kernel(**ON_LOOPBACK) as notebook:
            for cell in [notebook.start(code) for code in cells]:
                result = cell.finish()
                assert not result.error, result.traceback
        return self.stepped_at() - start


@contextlib.contextmanager
def new_job():
    with tempfile.TemporaryDirectory() as folder:
        yield Job(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def warm(rounds=5, launches=6):
    """From the call. Launches follow a pause, as when a person runs a cell, or each other, as in a sweep."""
    with new_job() as job, kernel() as ours, new_kernel(**ON_LOOPBACK) as theirs:
        ours.run(f"{IMPORTS}\n{job.definitions}")
        theirs.run(f"{IMPORTS}\n{job.definitions}\n{ACCELERATE_AT_ITS_BEST}")
        ways = {
            name: functools.partial(job.launch, notebook, LAUNCHES[name])
            for name, notebook in (("nbddp", ours), ("accelerate", theirs))
        }
        in_turns(2, ways)
        runs = {name: lambda way=way: [way() for _ in range(1 + BACK_TO_BACK)][1:] for name, way in ways.items()}
        # Without its first launches, whose spares were forked in the pause before it.
        sweeps = {name: lambda way=way: [way() for _ in range(2 + SWEEP)][2:] for name, way in ways.items()}
        paused, in_a_row, in_a_sweep = ({name: [] for name in ways} for _ in range(3))
        scripts = []
        for _ in range(rounds):
            scripts.append(job.under_torchrun())
            for name, times in in_turns(launches, ways, pause=0.5).items():
                paused[name] += times
            for name, rows in in_turns(launches, runs, pause=0.5).items():
                in_a_row[name] += [each for row in rows for each in row]
            for name, (times,) in in_turns(1, sweeps, pause=0.5).items():
                in_a_sweep[name] += times

    def medians(title, times, column):
        return [show(f"{title}: {name}", [each[column] for each in times[name]]) for name in ways]

    step, peers_step = medians("warm launch to first step", paused, 0)
    check("nbddp / accelerate", step / peers_step, 0.5)
    check("nbddp / torchrun", step / show("start to first step: torchrun", scripts), 1 / 20)
    step, peers_step = medians("back to back, to first step", in_a_row, 0)
    check("nbddp / accelerate", step / peers_step, 0.5)
    for title, times, column in (
        ("a long sweep, to first step", in_a_sweep, 0),
        ("the whole call", paused, 1),
        ("back to back, the whole call", in_a_row, 1),
        ("a long sweep, the whole call", in_a_sweep, 1),
    ):
        own, peers = medians(title, times, column)
        ratio("nbddp / accelerate", own / peers)


def cold(rounds=3):
    """From the start of the kernel's process, with "Run All"."""
    with new_job() as job:
        load, train = "%load_ext nbddp", f"%%ddp -n 2 --devices {devices()}\nfirst_step()"
        place = "os.environ.update(RANK=str(rank), WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT=port)"
        notebooks = {
            "nbddp": lambda: [load, IMPORTS, job.definitions, train],
            "nbddp, loaded after torch": lambda: [IMPORTS, load, job.definitions, train],
            # Its kernel needs no torch, so it imports none.
            "ipyparallel": lambda: [
                "import ipyparallel\nclient = ipyparallel.Cluster(n=2).start_and_connect_sync(activate=True)",
                f"client[:].scatter('rank', range(2), flatten=True)\nclient[:]['port'] = '{free_port()}'",
                f"%%px\n{IMPORTS}\n{job.definitions}\n{place}\nwith_own_group()",
                "client.cluster.stop_cluster_sync()",
            ],
        }
        ways = {name: lambda cells=cells: job.run_all(cells()) for name, cells in notebooks.items()}
        times = in_turns(rounds, {**ways, "torchrun": job.under_torchrun})
    medians = {name: show(f"new process to first step: {name}", values) for name, values in times.items()}
    for name in ("nbddp", "nbddp, loaded after torch"):
        check(f"{name} / torchrun", medians[name] / medians["torchrun"], 1)
    ratio("nbddp / ipyparallel", medians["nbddp"] / medians["ipyparallel"])


if __name__ == "__main__":
    run_parts(warm, cold)
