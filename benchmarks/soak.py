"""Inject seeded faults at random moments into one training run, and check everything after each.

Usage: soak.py [faults] [ranks]

On GPUs each step also queues 20 ms of work, so that the hosts are far ahead when a fault strikes. For the simulated
ones, run `python -m tests.simulated_gpu python benchmarks/soak.py`.
"""

import random
import sys
import time

import psutil
from common import check, kernel, show

TRAINING = """
import multiprocessing, os, signal, xxhash

class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(32, 64)

def arm(fault, victim, delay):
    # A timer's signal lands between any two bytecodes: in forward, backward, the step or the loader.
    def strike(*_):
        with open("struck", "w") as file:
            file.write(repr(time.time()))
        if fault == "worker":
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        else:
            raise SystemExit(1) if fault == "exit" else ValueError("planted")
    if nbddp.rank() == victim:
        signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, delay)

def train(fault=None, victim=None, delay=0):
    for step, x in enumerate(torch.utils.data.DataLoader(Samples(), None, num_workers=int(fault == "worker"))):
        if step == 2:
            print("training")
            if fault == "deadlock" and nbddp.rank() == victim:
                return
            if fault in ("raise", "exit", "worker"):
                arm(fault, victim, delay)
        x = x.to(nbddp.device(), non_blocking=True)
        if x.is_cuda:
            torch.cuda._sleep(20_000_000)
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        scheduler.step()
        average.update_parameters(model.module)

def state():
    tensors = [*model.parameters(), *(t for each in optimizer.state.values() for t in each.values())]
    digest = xxhash.xxh3_64_hexdigest(b"".join(t.detach().cpu().numpy().tobytes() for t in tensors))
    steps = min(int(each["step"]) for each in optimizer.state.values())
    return steps, digest, scheduler.last_epoch, all(bool(t.isfinite().all()) for t in [*tensors, *average.shadow])

class Average:
    def __init__(self, model):
        self.shadow = [weight.detach().clone() for weight in model.parameters()]
    def update_parameters(self, model):
        torch._foreach_lerp_(self.shadow, [weight.detach() for weight in model.parameters()], 0.1)
    def digest(self):
        return xxhash.xxh3_64_hexdigest(b"".join(t.cpu().numpy().tobytes() for t in self.shadow))
"""
SET_UP = """
layers = [torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512), torch.nn.Linear(512, 64)]
model = nbddp.wrap(torch.nn.Sequential(*layers), bucket_cap_mb=0.1)
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
average = Average(model)
"""
ERRORS = {
    **dict.fromkeys(("raise", "exit", "worker"), "RankError"),
    **dict.fromkeys(("timeout", "deadlock"), "RankTimeout"),
    "interrupt": "KeyboardInterrupt",
}
WEIGHTS = {"raise": 6, "interrupt": 6, "exit": 2, "timeout": 2, "worker": 1, "deadlock": 1}
WARM_UP = 20


def inject(notebook, fault, victim, delay):
    """Returns the seconds from the fault to the prompt, where the fault has a moment."""
    limit = f"--timeout {0.5 + delay}" if fault == "timeout" else ""
    # Only the stop button promises to keep the user's own state equal.
    fresh = "average = Average(model)\n" * (fault == "interrupt")
    cell = notebook.start(f"%%ddp {limit}\n{fresh}train({fault!r}, {victim}, {delay})")
    struck = None
    if fault == "interrupt":
        cell.wait_for("training")
        time.sleep(delay)
        struck = time.time()
        notebook.interrupt()
    result = cell.finish()
    ended = time.time()
    assert result.error == ERRORS[fault] and "keep their variables" in result.traceback, result.traceback
    if fault in ("raise", "exit", "worker"):
        struck = float((notebook.folder / "struck").read_text())
    return struck and ended - struck


def usage(notebook):
    kernel_process = psutil.Process(notebook.pid)
    processes = [kernel_process, *kernel_process.children(recursive=True)]
    return {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        # Without the pages of files, whose share depends on what else runs on the machine.
        "MiB": sum(info.rss - info.shared for info in (process.memory_info() for process in processes)) >> 20,
    }


def main(faults=200, ranks=2):
    rng = random.Random(0)
    waits = {}
    with kernel() as notebook:
        notebook.run(TRAINING)
        devices = "" if notebook.value("torch.cuda.device_count()") >= ranks else "--devices cpu"
        notebook.run(f"%%ddp -n {ranks} {devices}{SET_UP}")
        identities, steps = notebook.by_rank("(os.getpid(), id(model), id(optimizer))"), 0
        for number in range(1, faults + 1):
            (fault,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            waits.setdefault(fault, []).append(inject(notebook, fault, rng.randrange(ranks), rng.uniform(0.001, 0.1)))
            first, *others = notebook.by_rank("state()")
            assert all(other == first for other in others), f"replicas differ after fault {number}, {fault}"
            assert fault != "interrupt" or len(set(notebook.by_rank("average.digest()"))) == 1, f"averages, {number}"
            assert first[0] > steps and first[-1], f"state was lost in fault {number}, {fault}"
            assert notebook.by_rank("(os.getpid(), id(model), id(optimizer))") == identities
            steps = first[0]
            if number in (WARM_UP, faults // 2, faults):
                print(f"after {number} faults and {steps} steps: {usage(notebook)}", flush=True)
    print(
        "no hang, no lost state, no NaN, equal replicas after each:",
        {fault: len(each) for fault, each in waits.items()},
    )
    check("exception, median seconds", show("exception to prompt", waits["raise"] + waits["exit"]), 2)
    check("interrupt, median seconds", show("interrupt to prompt", waits["interrupt"]), 2)
    show("dead worker to prompt", waits["worker"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
