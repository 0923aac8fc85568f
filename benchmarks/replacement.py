"""Replacing a dead rank: the time until the next step against torchrun's, and a soak that kills ranks at random.

Usage: replacement.py [against_torchrun] [soak]

For the simulated GPUs, run `python -m tests.simulated_gpu python benchmarks/replacement.py`.
"""

import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil
from common import ON_LOOPBACK, backend, check, devices, gpus, kernel, run_parts, show, torchrun_command
from harness import output_of

DEATHS, KILLS = 5, 50
# 1.1 million weights, and Adam's state for them.
TRAINING = """
import os, time, torch, torch.distributed as dist

def make(device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(1024, 1024)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

def step(x):
    optimizer.zero_grad()
    (loss := model(x.to(model.device)).square().mean()).backward()
    optimizer.step(); scheduler.step()
    return loss.item()

def note(event):
    with open(os.path.join(FOLDER, event), "a") as file:
        print(time.time(), file=file)

def train_and_die(victim, save=lambda: None):
    step(torch.rand(8, 64))
    if dist.get_rank() == 0:
        note("stepped")
    for _ in range(10):
        step(torch.rand(8, 64))
    save()
    dist.barrier()
    if dist.get_rank() == victim:
        note("died")
        os.kill(os.getpid(), 9)
    step(torch.rand(8, 64))
"""
SCRIPT = """
restarts, path = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.path.join(FOLDER, "checkpoint.pt")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % GPUS) if GPUS else torch.device("cpu")
if GPUS:
    torch.cuda.set_device(device)
# torchrun's store outlasts a restart, and still has the addresses of the earlier ranks.
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group(BACKEND, store=dist.PrefixStore(str(restarts), store), rank=rank, world_size=size)
model, optimizer, scheduler = parts = make(device)
if restarts:
    for part, state in zip(parts, torch.load(path, map_location="cpu")):
        part.load_state_dict(state)
save = lambda: rank or torch.save([part.state_dict() for part in parts], path)
train_and_die(restarts % 2 if restarts < DEATHS else None, save)
dist.destroy_process_group()
"""


def pauses(folder):
    """From each death to the end of the next step."""
    died, stepped = ([float(line) for line in Path(folder, name).read_text().split()] for name in ("died", "stepped"))
    return [after - before for before, after in zip(died, stepped[1:], strict=True)]


def against_torchrun():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(f"FOLDER, DEATHS, GPUS, BACKEND = {(folder, DEATHS, gpus(), backend())!r}{TRAINING}{SCRIPT}")
        *command, last = torchrun_command(script)
        output_of([*command, f"--max-restarts={DEATHS}", last], env=os.environ | ON_LOOPBACK)
        theirs = show("torchrun --max-restarts, from a checkpoint", pauses(folder))
    with kernel() as notebook:
        notebook.run(f"FOLDER = {str(notebook.folder)!r}{TRAINING}")
        notebook.run(f"%%ddp -n 2 --devices {devices()}\nmodel, optimizer, scheduler = make(nbddp.device())")
        for death in range(DEATHS):
            notebook.fail(f"%%ddp\ntrain_and_die({death % 2})", "RankDied")
        notebook.run("%%ddp\ntrain_and_die(None)")
        ours = show("nbddp, with the next cell run at once", pauses(notebook.folder))
    check("From a death to the next step, nbddp / torchrun", ours / theirs, 0.2)


SOAK = """
import xxhash
def state():
    leaves = torch.utils._pytree.tree_leaves([model.state_dict(), optimizer.state_dict(), scheduler.state_dict()])
    assert all(leaf.isfinite().all() for leaf in leaves if torch.is_tensor(leaf))
    data = b"".join(leaf.cpu().numpy().tobytes() if torch.is_tensor(leaf) else repr(leaf).encode() for leaf in leaves)
    return xxhash.xxh3_64_hexdigest(data), int(next(iter(optimizer.state.values()))["step"]), os.getpid()
def train():
    print("starting")
    while True:
        for number, x in enumerate(loader):
            step(x)
            if not number:
                print("training")
"""


def soak():
    """Each kill comes at a random moment of the training. After every fifth, another comes during the replacement."""
    chance, ranks, seconds, steps = random.Random(0), 2 if gpus() else 3, [], 0
    with kernel() as notebook:
        notebook.run(TRAINING + SOAK)
        notebook.run(
            f"%%ddp -n {ranks} --devices {devices()}\nmodel, optimizer, scheduler = make(nbddp.device())\n"
            "loader = nbddp.DataLoader(torch.linspace(0, 1, 64 * 240).view(-1, 64), 8, shuffle=True, num_workers=1)\n"
            "step(torch.rand(8, 64))"
        )
        pids, owner = [each[2] for each in notebook.by_rank("state()")], psutil.Process(notebook.pid)
        usage = [(owner.num_fds(), owner.memory_info().rss)]
        for kill in range(KILLS):
            # Some come while the loader's workers start.
            cell = notebook.start("%%ddp\ntrain()").wait_for("training" if kill % 4 else "starting")
            victims = {chance.randrange(ranks)}
            time.sleep(chance.uniform(0, 0.5))
            os.kill(pids[min(victims)], signal.SIGKILL)
            died = cell.finish()
            assert died.error == "RankDied", died.traceback
            if kill % 5 == 4:
                cell = notebook.start("%%ddp\nwhile True: time.sleep(1)")
                time.sleep(chance.uniform(0.02, 0.4))
                if ranks > 2 and kill % 2:
                    victims.add(second := chance.choice(sorted(set(range(ranks)) - victims)))
                    os.kill(pids[second], signal.SIGKILL)
                else:
                    notebook.interrupt()
                assert cell.finish().error in ("RankDied", "KeyboardInterrupt"), cell.result.traceback
            start = time.perf_counter()
            told = [died, *[cell.result] * (cell.result is not died), notebook.run("%%ddp\npass")]
            seconds.append(time.perf_counter() - start)
            story = f"Kill {kill + 1} was of {victims}.\n" + "\n\n".join(each.stderr + each.traceback for each in told)
            assert "Absent" not in told[-1].stderr, story
            states = notebook.by_rank("state()")
            assert len({each[:2] for each in states}) == 1 and states[0][1] >= steps, f"{states}. {story}"
            replaced = {rank for rank in range(ranks) if states[rank][2] != pids[rank]}
            assert replaced == victims, f"Ranks {replaced} were replaced. {story}"
            steps, pids = states[0][1], [each[2] for each in states]
            usage.append((owner.num_fds(), owner.memory_info().rss))
    print(f"{KILLS} kills among {ranks} ranks, {steps} steps: each time the replicas were equal, and none went back.")
    show("The cell that replaces a rank", seconds)
    (descriptors, memory), (descriptors_after, memory_after) = usage[5], usage[-1]
    print(f"The kernel's descriptors: {descriptors} after 5 kills, {descriptors_after} at the end")
    print(f"The kernel's memory: {memory >> 20} MiB after 5 kills, {memory_after >> 20} MiB at the end")


if __name__ == "__main__":
    run_parts(against_torchrun, soak)
