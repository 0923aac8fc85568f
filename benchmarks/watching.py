"""What the dashboard and the doctor cost: one training loop in %%ddp and under torchrun, in turns."""

import concurrent.futures
import os
import statistics
import tempfile
from pathlib import Path

from common import backend, devices, in_turns, kernel, ratio, show, torchrun

ROUNDS = 30

SETUP = """
import time, torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(6400, 256), torch.randint(10, (6400,)))
layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(256, 10)).to(device)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(data, 64, sampler=DistributedSampler(data))

def seconds_a_step(log):
    torch.distributed.barrier()
    started = time.perf_counter()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            log(loss=loss)
    loss.item()
    return (time.perf_counter() - started) / (2 * len(loader))
"""
# Its ranks stay up between the rounds, as ours do, and wait on a named pipe.
SCRIPT = """
import os, torch
torch.distributed.init_process_group({backend!r})
rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
if gpus: torch.cuda.set_device(device)
{setup}
with open(f"{folder}/orders{{rank}}") as orders, open(f"{folder}/answers{{rank}}", "w") as answers:
    for _ in orders:
        print(seconds_a_step(dict), file=answers, flush=True)
"""


def main():
    # torchrun would give each rank one thread, and nbddp a share of the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, kernel() as notebook, concurrent.futures.ThreadPoolExecutor() as pool:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT.format(backend=backend(), setup=SETUP, folder=folder))
        pipes = [f"{folder}/{kind}{rank}" for rank in (0, 1) for kind in ("orders", "answers")]
        for pipe in pipes:
            os.mkfifo(pipe)
        job = pool.submit(torchrun, script)
        notebook.run(f"%%ddp -n 2 --devices {devices()}\ndevice = nbddp.device()\n{SETUP}")
        with (
            open(pipes[0], "w") as first,
            open(pipes[1]) as answers,
            open(pipes[2], "w") as second,
            open(pipes[3]) as _,
        ):

            def under_torchrun():
                for orders in (first, second):
                    print(file=orders, flush=True)
                return float(answers.readline())

            def watched():
                result = notebook.run("%%ddp --output rank0\nprint(seconds_a_step(nbddp.log))")
                assert len(result.widget_values) > 1 and "0 missed" in result.displays[0]["text/plain"]
                return float(result.stdout)

            ways = {"torchrun": under_torchrun, "%%ddp with dashboard, curve and doctor": watched}
            in_turns(1, ways)
            times = in_turns(ROUNDS, ways)
        job.result()
    for name, values in times.items():
        show(f"A step, {name}", [1000 * value for value in values], "ms")
    pairs = [theirs / ours for theirs, ours in zip(*times.values(), strict=True)]
    middle = show("Throughput against torchrun, by pair", pairs, "")
    ratio("  its standard error, about", 1.25 * statistics.stdev(pairs) / len(pairs) ** 0.5)
    print(f"target: at least 0.97, {'met' if middle >= 0.97 else 'MISSED'}")


if __name__ == "__main__":
    main()
