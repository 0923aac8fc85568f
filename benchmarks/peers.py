"""What it costs to have ranks, against ipyparallel's engines. Name parts to run only those: trip, pull, load, idle.

Each tool has a kernel of its own, with 2 ranks or engines. Cells are timed as a front end sees them: from the
request until the kernel is idle again.
"""

import contextlib
import functools
import time

import psutil
from common import check, devices, gpus, in_turns, kernel, new_kernel, run_parts, seconds, show
from harness import is_spare

MIB = 2**20
DEVICE = "cuda" if gpus() else "cpu"
# 30 layers of 2,040 by 2,040 are 500 MB.
MODEL = f"model = torch.nn.Sequential(*(torch.nn.Linear(2040, 2040, device={DEVICE!r}) for _ in range(30)))"
CHECKSUM = "sum(weight.detach().cpu().numpy().view('u4').sum(dtype='u4').item() for weight in model.parameters())"
TRAIN_A_LITTLE = """
model = nbddp.wrap(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.rand(64, 8), 8, num_workers=1):
    model(x.to(nbddp.device())).sum().backward()
    optimizer.step()
"""


@contextlib.contextmanager
def with_ranks():
    with kernel() as notebook:
        notebook.run(f"%%ddp -n 2 --devices {devices()}\nimport torch")
        yield notebook


@contextlib.contextmanager
def with_engines():
    with new_kernel() as notebook:
        notebook.run("import ipyparallel, torch, numpy as np\ncluster = ipyparallel.Cluster(n=2)")
        try:
            notebook.run("client = cluster.start_and_connect_sync(activate=True)")
            notebook.run("%%px\nimport torch, numpy as np")
            yield notebook
        finally:
            notebook.run("cluster.stop_cluster_sync()")


def trip(rounds=60, cells=5):
    """A cell that does nothing, and one that only names 1 GiB which the ranks or engines already have."""

    def timed(notebook, cell):
        return [1000 * seconds(notebook.run, cell) for _ in range(cells)]

    with with_ranks() as ours, with_engines() as theirs, new_kernel() as plain:
        ours.run("data = np.random.rand(2**27)")
        theirs.run("%%px\ndata = np.random.rand(2**27)")
        plain.run("data = []")
        for title, body in (("empty cell", "pass"), ("cell that names 1 GiB", "size = len(data)")):
            tools = {"%%ddp": (ours, f"%%ddp\n{body}"), "%%px": (theirs, f"%%px\n{body}"), "plain": (plain, body)}
            ways = {name: functools.partial(timed, *each) for name, each in tools.items()}
            in_turns(1, ways)  # The data is sent in this one.
            times = in_turns(rounds, ways, pause=0.05)
            own, peers, _ = (
                show(f"{title}: {name}", [each for turn in turns for each in turn], "ms")
                for name, turns in times.items()
            )
            check("%%ddp / %%px", own / peers, 0.7)


def pull(rounds=5):
    """Until the kernel has the model and has read all of it once. The weights change before each pull."""

    def timed(notebook, magic, fetch):
        change = "with torch.no_grad():\n    for weight in model.parameters():\n        weight += 1"
        expected = notebook.folder / "checksum"
        notebook.run(f"{magic}\n{change}\nwith open({str(expected)!r}, 'w') as file:\n    print({CHECKSUM}, file=file)")
        took = seconds(notebook.run, f"{fetch}\nchecksum = {CHECKSUM}")
        assert notebook.value("checksum") == int(expected.read_text())
        notebook.run("del model")
        return took

    with with_ranks() as ours, with_engines() as theirs:
        ours.run(f"%%ddp\n{MODEL}")
        theirs.run(f"%%px\n{MODEL}")
        ways = {
            "nbddp": lambda: timed(ours, "%%ddp --ranks 0", "%ddp pull model"),
            "ipyparallel": lambda: timed(theirs, "%%px --targets 0", "model = client[0].pull('model', block=True)"),
        }
        own, peers = (show(f"pull 500 MB: {name}", times) for name, times in in_turns(rounds, ways, 0.5).items())
    check("nbddp / ipyparallel", own / peers, 0.5)


def load(rounds=5):
    """`%load_ext nbddp` in a new kernel, just after `import torch`."""
    times = []
    for _ in range(rounds):
        with new_kernel() as notebook:
            notebook.run("pass")
            times.append([seconds(notebook.run, cell) for cell in ("import torch", "%load_ext nbddp")])
    imports, loads = zip(*times, strict=True)
    check("%load_ext / import torch", show("%load_ext nbddp", loads) / show("import torch", imports), 0.1)


def idle(rounds=3, span=5):
    """Processor time and memory after some training, of all the processes that the kernel has started."""

    def percent(processes):
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(span)
        return 100 * (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / span

    with with_ranks() as ours, with_engines() as theirs:
        ours.run(f"%%ddp{TRAIN_A_LITTLE}")
        kernels = {"nbddp": psutil.Process(ours.pid), "ipyparallel": psutil.Process(theirs.pid)}
        ways = {name: lambda each=each: percent([each, *each.children(True)]) for name, each in kernels.items()}
        own, _ = (
            show(f"idle, with the kernel: {name}", shares, "% of a core")
            for name, shares in in_turns(rounds, ways, 0.5).items()
        )
        check("nbddp, % of a core", own, 1)
        ranks = set(ours.by_rank("__import__('os').getpid()"))
        for process in kernels["nbddp"].children(True):
            info = process.memory_full_info()
            print(f"{role(process, ranks):<16}{info.rss / MIB:6.0f} MiB resident, {info.uss / MIB:4.0f} of its own")


def role(process, ranks):
    if process.pid in ranks:
        return "rank"
    if is_spare(process):
        return "spare"
    command = " ".join(process.cmdline())
    return next((name for name in ("fork_server", "orphan_reaper") if f"_process.{name}" in command), "other")


if __name__ == "__main__":
    run_parts(trip, pull, load, idle)
