"""nbddp.DataLoader against the stock one, on Fashion-MNIST.

Name parts to run only those: job, known_job, steady, first, fetch. Only known_job has a dataset that is read in whole
batches. The others have a class of their own.
"""

import ast
import os
import sys
import tempfile
import textwrap
from pathlib import Path

from common import ON_LOOPBACK, at_least, backend, check, devices, gpus, kernel, run_parts, seconds, show, torchrun

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import fashion
from harness import output_of

DATA = f"""{fashion.DATASET}
import time, warnings
from PIL import Image
from torchvision import datasets, transforms as T

warnings.filterwarnings("ignore", "This DataLoader will create")

def images(root=None):
    steps = [T.Pad(4), T.RandomCrop(28), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.286, 0.353)]
    if root:
        return torch.utils.data.Subset(datasets.FashionMNIST(root, transform=T.Compose(steps)), range(20_000))
    return torch.utils.data.Subset(Fashion("train", T.Compose([Image.fromarray, *steps])), range(20_000))
"""

JOB = f"""{DATA}
def job(ours=False, root=None):
    data = images(root)
    if ours:
        import nbddp
        loader = nbddp.DataLoader(data, 512, shuffle=True, num_workers=4)
    else:
        sampler = torch.utils.data.DistributedSampler(data)
        loader = torch.utils.data.DataLoader(data, 512, sampler=sampler, num_workers=4)
    layers = [torch.nn.Flatten(), torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)]
    device = {f'torch.device("cuda", torch.distributed.get_rank() % {gpus()})' if gpus() else '"cpu"'}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = 0
    for epoch in range(3):
        if not ours:
            sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            steps += 1
    assert steps == 60
"""

TORCHRUN = f"""
if __name__ == "__main__":
    torch.distributed.init_process_group("{backend()}")
    job()
    torch.distributed.destroy_process_group()
"""

SPAWN = f"""
def run(rank, store):
    torch.distributed.init_process_group("{backend()}", f"file://{{store}}", rank=rank, world_size=2)
    job()
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(run, (__file__ + ".store",), nprocs=2)
"""

MEASURES = """
def both(data, batch_size, workers=4):
    options = dict(shuffle=True, num_workers=workers)
    stock = torch.utils.data.DataLoader(data, batch_size, persistent_workers=True, **options)
    return {"stock": stock, "nbddp": nbddp.DataLoader(data, batch_size, **options)}

def rate(loader):
    # The pause lets reading ahead end before the other loader is timed. The epoch after it would get those
    # batches for free, so it is not timed.
    for _ in range(2):
        start = time.perf_counter()
        for batch in loader:
            pass
    seconds = time.perf_counter() - start
    time.sleep(0.5)
    return len(loader.dataset) / seconds

def first_waits(step):
    found = {}
    for name, loader in both(images(), 512).items():
        found[name] = []
        for epoch in range(6):
            start = time.perf_counter()
            for number, batch in enumerate(loader):
                if epoch and not number:
                    found[name].append(1000 * (time.perf_counter() - start))
                time.sleep(step)
    return found

class Costly(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000
    def __getitem__(self, index):
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            pass
        return torch.full((1, 28, 28), index)

def fetches():
    data, found = Costly(), {"here": [], "fetch": []}
    loader = nbddp.DataLoader(data, 64, num_workers=2)
    ways = {"here": lambda indices: torch.stack([data[index] for index in indices.tolist()]), "fetch": loader.fetch}
    loader.fetch([0])
    for _ in range(15):
        for name, way in ways.items():
            indices, start = torch.randint(10_000, (64,)), time.perf_counter()
            way(indices)
            found[name].append(1000 * (time.perf_counter() - start))
    return found
"""


def measure(expression):
    with kernel() as notebook:
        notebook.run(DATA + MEASURES)
        return ast.literal_eval(notebook.run(f"print({expression})").stdout)


def job():
    """From the launch to the end of 3 epochs on 2 ranks, with the imports and the reading of the files."""
    times = {name: [] for name in ("torchrun", "mp.spawn", "%%ddp, stock loader", "%%ddp, nbddp.DataLoader")}
    env = {**os.environ, **ON_LOOPBACK, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, kernel() as notebook:
        scripts = Path(folder, "under_torchrun.py"), Path(folder, "under_spawn.py")
        for script, ending in zip(scripts, (TORCHRUN, SPAWN), strict=True):
            script.write_text(JOB + textwrap.dedent(ending))
        notebook.run(f"%ddp start -n 2 --devices {devices()}\n%ddp stop")
        for turn in range(3):
            times["torchrun"].append(seconds(torchrun, scripts[0]))
            if not turn:  # It takes longer than all the rest together.
                times["mp.spawn"].append(seconds(lambda: output_of([sys.executable, scripts[1]], env=env)))
            for name, ours in (("%%ddp, stock loader", False), ("%%ddp, nbddp.DataLoader", True)):
                times[name].append(seconds(notebook.run, f"%%ddp -n 2 --devices {devices()}\n{JOB}\njob(ours={ours})"))
                notebook.run("%ddp stop")
    medians = {name: show(f"whole job: {name}", values) for name, values in times.items()}
    for name in list(times)[2:]:
        check(f"{name} / torchrun", medians[name] / medians["torchrun"], 0.8)
        check(f"{name} / mp.spawn", medians[name] / medians["mp.spawn"], 0.25)


def known_job():
    """The same job for all, with torchvision's FashionMNIST as the dataset."""
    times = {name: [] for name in ("torchrun", "%%ddp, stock loader", "%%ddp, nbddp.DataLoader")}
    with tempfile.TemporaryDirectory() as folder, kernel() as notebook:
        fashion.unpack(folder)
        script = Path(folder, "under_torchrun.py")
        script.write_text(JOB + TORCHRUN.replace("job()", f"job(root={folder!r})"))
        notebook.run(f"%ddp start -n 2 --devices {devices()}\n%ddp stop")
        for _ in range(3):
            times["torchrun"].append(seconds(torchrun, script))
            for name, ours in (("%%ddp, stock loader", False), ("%%ddp, nbddp.DataLoader", True)):
                cell = f"%%ddp -n 2 --devices {devices()}\n{JOB}\njob({ours}, {folder!r})"
                times[name].append(seconds(notebook.run, cell))
                notebook.run("%ddp stop")
    theirs, stock, ours = (show(f"torchvision's dataset: {name}", values) for name, values in times.items())
    check("%%ddp, stock loader / torchrun", stock / theirs, 0.8)
    check("%%ddp, nbddp.DataLoader / torchrun", ours / theirs, 0.2)


def steady():
    """Samples a second with 4 workers and no training step. The loaders take turns, so a busy spell hits both."""
    cases = [
        ("batch 512", "images(), 512", 15),
        ("batch 4", "torch.utils.data.Subset(images(), range(2000)), 4", 5),
        ("batch 1, no transform", "torch.utils.data.TensorDataset(torch.rand(1000, 8), torch.rand(1000)), 1", 5),
        ("batch of 19 MB, no transform", "torch.rand(3, 224, 224).expand(1600, -1, -1, -1), 32", 5),
    ]
    with kernel() as notebook:
        notebook.run(DATA + MEASURES)
        for label, arguments, turns in cases:
            notebook.run(f"loaders = both({arguments})")
            rates = [notebook.value("list(map(rate, loaders.values()))") for _ in range(turns)]
            for name, values in zip(("stock", "nbddp"), zip(*rates, strict=True), strict=True):
                show(f"{label}: {name}", values, "/s")
            ratio = show(f"{label}: ratio in each turn", [ours / stock for stock, ours in rates], "x")
            at_least(f"{label}: nbddp / stock", ratio, 1)


def first():
    """The wait for the first batch of epochs 2 to 6, where a step takes 0.12 s, as if on a GPU."""
    stock, ours = (show(f"first batch: {name}", values, "ms") for name, values in measure("first_waits(0.12)").items())
    check("first batch: nbddp / stock", ours / stock, 0.1)


def fetch():
    """64 samples that each cost 5 ms of processor time, with 2 workers."""
    here, ours = (show(f"64 samples: {name}", values, "ms") for name, values in measure("fetches()").items())
    at_least("training process / fetch", here / ours, 1.6)


if __name__ == "__main__":
    run_parts(job, known_job, steady, first, fetch)
