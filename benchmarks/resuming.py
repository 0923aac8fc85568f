"""What resuming and checkpoints cost, and a soak that kills the kernel."""

import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import check, devices, in_turns, kernel, ratio, run_parts, show
from harness import Notebook, eventually, has_ended

KILLS = 20

POSITIONS = """
def first_batch(batches, shuffle):
    loader = nbddp.DataLoader(range(2_000_000), 16, shuffle=shuffle, seed=0)
    next(iter(loader))
    state = loader.state_dict()
    state["read"][0]["batches"] = batches
    loader = nbddp.DataLoader(range(2_000_000), 16, shuffle=shuffle, seed=0)
    start = time.perf_counter()
    loader.load_state_dict(state)
    batch = next(iter(loader))
    seconds = time.perf_counter() - start
    assert shuffle or batch[0] == 16 * batches
    return seconds
"""

HOLD_UP = """
import glob, os
model = nbddp.wrap(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16))))
optimizer = torch.optim.AdamW(model.parameters())

def gaps(every, between=lambda: None, rounds=2):
    "The time from the end of every so many steps to the start of the next, on the slowest rank."
    found, before = [], set(glob.glob("run/checkpoint-*"))
    for step in nbddp.progress(range(every * rounds + 1)):
        if step and not step % every:
            between()
            found.append(time.perf_counter() - ended)
            # With `every`, the next checkpoint would wait for this one's write.
            while os.path.exists("run") and len(set(glob.glob("run/checkpoint-*")) - before) < len(found):
                time.sleep(0.01)
        model(torch.rand(2, 1024, device=nbddp.device())).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        model.module[0].bias[0].item()
        nbddp.reduce(0)
        ended = time.perf_counter()
    return [nbddp.reduce(each, "max") for each in found]

def save():
    if nbddp.rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{time.time()}.pt")
"""

DEFINITIONS = """
%load_ext nbddp
import hashlib, random, nbddp, numpy as np, torch

class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 203
    def __getitem__(self, index):
        x = torch.full((32,), index / 203) + torch.randn(32) * random.random()
        return x.roll(np.random.randint(32)), index % 4
"""
TRAINING = """
torch.manual_seed(0)
layers = torch.nn.Linear(32, 512), torch.nn.BatchNorm1d(512), torch.nn.Dropout(), torch.nn.Linear(512, 512)
model = nbddp.wrap(torch.nn.Sequential(*layers, torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(512, 4)))
torch.manual_seed(nbddp.rank())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
loader = nbddp.DataLoader(Noisy(), 8, shuffle=True, seed=0, num_workers={workers})
if {saves}:
    nbddp.checkpoint("run", {when}, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
steps = 0
for epoch in range(loader.epoch, 50):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.to(nbddp.device())), y.to(nbddp.device())).backward()
        optimizer.step()
        if (steps := steps + 1) == {announced}:
            print("now", flush=True)
    scheduler.step()
"""
DIGEST = "hashlib.sha256(b''.join(each.cpu().numpy().tobytes() for each in model.state_dict().values())).hexdigest()"


def position():
    with kernel() as notebook:
        notebook.run(POSITIONS)
        for shuffle in True, False:
            ways = {at: lambda at=at, on=shuffle: notebook.value(f"first_batch({at}, {on})") for at in (1, 100_000)}
            times = in_turns(15, ways)
            early, late = (
                show(f"Resume at batch {at:,}, shuffle={shuffle}", [1e3 * t for t in times[at]], "ms") for at in ways
            )
            ratio("Batch 100,000 against batch 1", late / early)


def hold_up():
    """Each of the cells has a first checkpoint. With `every=1` it comes before any memory could be prepared."""
    with kernel() as notebook:
        notebook.run(f"%%ddp -n 2 --devices {devices()}\n{HOLD_UP}")
        stock, ours = notebook.by_rank("gaps(1, save, rounds=5)")[0], {}
        for every in 4, 1:
            notebook.run(f"%%ddp\nnbddp.checkpoint('run', every={every}, model=model, optimizer=optimizer)")
            ours[every] = [notebook.by_rank(f"gaps({every})")[0] for _ in range(5)]
    stock_time = show("torch.save of 192 MiB holds up the loop for", stock)
    cases = {
        "A cell's first checkpoint, after 4 steps": [first for first, _ in ours[4]],
        "A cell's first checkpoint, after 1 step": [first for first, _ in ours[1]],
        "A later checkpoint": [later for cells in ours.values() for _, later in cells],
    }
    for label, seconds in cases.items():
        check("  against torch.save", show(label, seconds) / stock_time, 0.5)


def kills():
    """Every other kill waits for a write that is under way. Workers and the way of timing change from run to run."""
    chance, in_mid_write = random.Random(), 0

    @contextlib.contextmanager
    def training(folder, **options):
        with contextlib.closing(Notebook(folder)) as notebook:
            notebook.run(DEFINITIONS)
            when = chance.choice(["every=3", "every=7", "minutes=0.001"])
            options = {"workers": chance.randrange(3), "when": when, "saves": True, "announced": 0} | options
            yield notebook, notebook.start(f"%%ddp -n 2 --devices {devices()}\n{TRAINING.format(**options)}")

    def weights(folder, **options):
        with training(folder, **options) as (notebook, running):
            result = running.finish()
            assert not result.error, result.traceback
            return notebook.by_rank(DIGEST)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unbroken = weights(folder, saves=False)
        for kill in range(KILLS):
            with training(folder, announced=chance.randint(1, 15)) as (notebook, running):
                running.wait_for("now")
                process = psutil.Process(notebook.pid)
                family = process.children(recursive=True)
                if kill % 2:
                    eventually(lambda: any(folder.glob("run/.nbddp-partial-*/*.distcp")))
                else:
                    time.sleep(chance.uniform(0, 0.04))
                # The ranks would outlive the kernel for long enough to finish a write, as they do not in a power cut.
                for each in [*family, process] if kill % 4 else [process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                assert eventually(lambda family=family: all(map(has_ended, family)))
            in_mid_write += any(folder.glob("run/.nbddp-partial-*"))
            newest = max(folder.glob("run/checkpoint-*"), default=Path("none")).name
            print(f"Kill {kill + 1}: the newest checkpoint is {newest}", flush=True)
        is_equal = weights(folder) == unbroken
    print(f"{KILLS} kills, of which {in_mid_write} cut a write short. The weights of an unbroken run: {is_equal}")
    if not (is_equal and in_mid_write):
        sys.exit("The soak has failed.")


if __name__ == "__main__":
    run_parts(position, hold_up, kills)
