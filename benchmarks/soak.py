"""Inject seeded faults at random moments into one training run, and check everything after each.

Usage: soak.py [faults] [ranks] [kind ...]

The kinds are the keys of FAULTS. `double` and `triple` press stop that often, and `raise+press` just after an error.

On GPUs each step also queues 20 ms of work, so that the hosts are far ahead when a fault strikes. For the simulated
ones, run `python -m tests.simulated_gpu python benchmarks/soak.py`.
"""

import random
import sys
import time

import psutil
from common import check, kernel, show
from harness import PATIENCE, eventually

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
# By fault: how often it is drawn, and what the cell raises.
FAULTS = {
    "raise": (6, {"RankError"}),
    "exit": (2, {"RankError"}),
    "worker": (1, {"RankError"}),
    "timeout": (2, {"RankTimeout"}),
    "deadlock": (1, {"RankTimeout"}),
    "interrupt": (6, {"KeyboardInterrupt"}),
    "double": (3, {"KeyboardInterrupt"}),
    "triple": (3, {"KeyboardInterrupt"}),
    "raise+press": (3, {"RankError", "KeyboardInterrupt"}),
}
PRESSES = {"interrupt": 1, "double": 2, "triple": 3}
BETWEEN_PRESSES = 0.05
# Their last press can come when nbddp is done, while IPython shows the error. IPython then drops or replaces that.
MAY_HIT_IPYTHON = ("double", "triple", "raise+press")
WARM_UP = 20


def inject(notebook, fault, victim, delay):
    """Returns the cell's result, and the seconds from the fault to the prompt where the fault has a moment."""
    limit = f"--timeout {0.5 + delay}" if fault == "timeout" else ""
    # Only the stop button promises to keep the user's own state equal.
    fresh = "average = Average(model)\n" * (fault in PRESSES)
    (note := notebook.folder / "struck").unlink(missing_ok=True)
    cell = notebook.start(f"%%ddp {limit}\n{fresh}train({fault.removesuffix('+press')!r}, {victim}, {delay})")
    struck = None
    if fault in PRESSES:
        cell.wait_for("training")
        time.sleep(delay)
        struck = time.time()
        notebook.interrupt()
        for _ in range(PRESSES[fault] - 1):
            time.sleep(BETWEEN_PRESSES)
            notebook.interrupt()
    elif fault == "raise+press":
        assert eventually(note.exists, PATIENCE), cell.finish().traceback
        # Anywhere in the 0.6 s that the stop and the recovery take.
        time.sleep(6 * delay)
        notebook.interrupt()
    assert cell.is_over_within(PATIENCE), f"{fault} hung:\n{cell.result.displays}"
    ended = time.time()
    if fault not in MAY_HIT_IPYTHON:
        cell.finish()
    if note.exists():
        struck = float(note.read_text())
    return cell.result, struck and ended - struck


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


def main(faults=200, ranks=2, *kinds):
    faults, ranks, kinds = int(faults), int(ranks), kinds or tuple(FAULTS)
    if unknown := [kind for kind in kinds if kind not in FAULTS]:
        sys.exit(f"There is no fault {unknown[0]!r}. Choose from: {', '.join(FAULTS)}.")
    rng = random.Random(0)
    waits, cut_off = {}, 0
    with kernel() as notebook:
        notebook.run(TRAINING)
        devices = "" if notebook.value("torch.cuda.device_count()") >= ranks else "--devices cpu"
        notebook.run(f"%%ddp -n {ranks} {devices}{SET_UP}")
        identities, steps = notebook.by_rank("(os.getpid(), id(model), id(optimizer))"), 0
        for number in range(1, faults + 1):
            (fault,) = rng.choices(kinds, [FAULTS[kind][0] for kind in kinds])
            result, wait = inject(notebook, fault, rng.randrange(ranks), rng.uniform(0.001, 0.1))
            waits.setdefault(fault, []).append(wait)
            if result.error not in FAULTS[fault][1] or "keep their variables" not in result.traceback:
                print(f"fault {number}, {fault}, showed:\n{result.stderr}{result.traceback}", flush=True)
                assert fault in MAY_HIT_IPYTHON and result.error in (None, "KeyboardInterrupt")
                cut_off += 1
            first, *others = notebook.by_rank("state()")
            assert all(other == first for other in others), f"replicas differ after fault {number}, {fault}"
            assert fault not in PRESSES or len(set(notebook.by_rank("average.digest()"))) == 1, f"averages, {number}"
            assert first[0] > steps and first[-1], f"state was lost in fault {number}, {fault}"
            assert notebook.by_rank("(os.getpid(), id(model), id(optimizer))") == identities
            steps = first[0]
            if number in (WARM_UP, faults // 2, faults):
                print(f"after {number} faults and {steps} steps: {usage(notebook)}", flush=True)
    print(
        "no hang, no lost state, no NaN, equal replicas after each:",
        {fault: len(each) for fault, each in waits.items()},
    )
    print(f"cells whose error a late press cut off: {cut_off}")
    for label, group, target in (
        ("exception", ("raise", "exit"), 2),
        ("interrupt", ("interrupt",), 2),
        ("repeated presses", ("double", "triple"), 2),
        ("error and a press", ("raise+press",), 2),
        ("dead worker", ("worker",), None),
    ):
        if seconds := [wait for fault in group for wait in waits.get(fault, ())]:
            median = show(f"{label} to prompt", seconds)
            if target:
                check(f"{label}, median seconds", median, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
