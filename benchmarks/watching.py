"""What the dashboard and the doctor cost: one loop in %%ddp, in the background and under torchrun, in turns."""

import contextlib
import os
import select
import statistics
import subprocess
import tempfile
from pathlib import Path

from common import ON_LOOPBACK, backend, devices, in_turns, kernel, ratio, show, torchrun_command
from harness import PATIENCE, started

# A machine's speed drifts, so the model is fitted to the step's length anew for each block.
BLOCKS, ROUNDS = 10, 6
STEP_SECONDS = 0.01

SETUP = """
import time, torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(6400, 256), torch.randint(10, (6400,)))
loader = DataLoader(data, 64, sampler=DistributedSampler(data))

def build(width):
    global model, optimizer
    layers = [torch.nn.Linear(256, width), torch.nn.ReLU(), torch.nn.Linear(width, width), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 10)).to(device)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())

def seconds_a_step(log, epochs=6):
    torch.distributed.barrier()
    started = time.perf_counter()
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            log(loss=loss)
    loss.item()
    return (time.perf_counter() - started) / (epochs * len(loader))

PERIODS = {f"{group}/{n}": n for group in ("train", "val") for n in range(1, 7)}

def log_many(loss):
    now = time.perf_counter()
    nbddp.log(loss=loss, **{name: now % period for name, period in PERIODS.items()})
"""
# Its ranks stay up between the rounds, as ours do, and wait on a named pipe for an expression.
SCRIPT = """
import os, torch
torch.distributed.init_process_group({backend!r})
rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
if gpus: torch.cuda.set_device(device)
{setup}
with open(f"{folder}/orders{{rank}}") as orders, open(f"{folder}/answers{{rank}}", "w") as answers:
    for order in orders:
        print(eval(order), file=answers, flush=True)
"""


@contextlib.contextmanager
def under_torchrun():
    """Gives a function that has both ranks evaluate an expression, and returns rank 0's value as text."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT.format(backend=backend(), setup=SETUP, folder=folder))
        paths = [Path(folder, f"{kind}{rank}") for rank in (0, 1) for kind in ("orders", "answers")]
        for path in paths:
            os.mkfifo(path)
        stack.enter_context(started(torchrun_command(script), env=os.environ | ON_LOOPBACK, stderr=subprocess.DEVNULL))
        # Opened for both reading and writing, a pipe does not wait for a rank that may never come.
        pipes = [stack.enter_context(path.open("r+b", buffering=0)) for path in paths]

        def answer_from(pipe):
            assert select.select([pipe], [], [], PATIENCE)[0], "a rank under torchrun did not answer"
            return pipe.readline().decode()

        def ask(expression):
            for orders in pipes[::2]:
                orders.write(f"{expression}\n".encode())
            first, _ = map(answer_from, pipes[1::2])
            return first

        yield ask


def refitted(width, steps):
    """The model's width for steps of STEP_SECONDS, given the steps that torchrun took at this one."""
    return max(16, 16 * round(width * (STEP_SECONDS / statistics.median(steps)) ** 0.7 / 16))


def main():
    # torchrun would give each rank one thread, and nbddp a share of the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    with kernel() as notebook, under_torchrun() as ask:
        notebook.run(f"%%ddp -n 2 --devices {devices()}\ndevice = nbddp.device()\n{SETUP}")

        def watched():
            result = notebook.run("%%ddp --output rank0\nprint(seconds_a_step(nbddp.log))")
            assert len(result.widget_values) > 1 and "0 missed" in result.displays[0]["text/plain"]
            return float(result.stdout)

        def in_background():
            notebook.run("%%ddp --background -o seconds\nseconds = seconds_a_step(log_many)")
            # Its dashboard is drawn under the cell above, so this one's messages have only the result.
            return float(notebook.run("%ddp wait\nprint(seconds)").stdout)

        ways = {
            "torchrun": lambda: float(ask("seconds_a_step(dict)")),
            "%%ddp with dashboard, curve and doctor": watched,
            "%%ddp --background with 13 curves": in_background,
        }
        width, times = 256, {name: [] for name in ways}
        for _ in range(4):
            ask(f"build({width})")
            width = refitted(width, [ways["torchrun"]()])
        for _ in range(BLOCKS):
            ask(f"build({width})")
            notebook.run(f"%%ddp\nbuild({width})")
            ask("seconds_a_step(dict, 1)")
            notebook.run("%%ddp\nseconds_a_step(dict, 1)")
            for name, steps in in_turns(ROUNDS, ways).items():
                times[name] += steps
            width = refitted(width, times["torchrun"][-ROUNDS:])
    for name, values in times.items():
        show(f"A step, {name}", [1000 * value for value in values], "ms")
    for name in list(times)[1:]:
        pairs = [theirs / ours for theirs, ours in zip(times["torchrun"], times[name], strict=True)]
        middle = show(f"Throughput, {name}", pairs, "")
        ratio("  its standard error, about", 1.25 * statistics.stdev(pairs) / len(pairs) ** 0.5)
        print(f"  target: at least 0.97 of torchrun's, {'met' if middle >= 0.97 else 'MISSED'}")


if __name__ == "__main__":
    main()
