"""Cells for the doctor's tests: planted mistakes, their fixes, and correct programs that come close to them."""

SETUP = """
import itertools, json, os, random, time
import torch.distributed as dist
from torch.utils.data import *
torch.manual_seed(0)
X, Y = torch.randn(1000, 4), torch.randn(1000, 1)
data = TensorDataset(X, Y)
odd = TensorDataset(X[:101].clone(), Y[:101].clone())

def new(wrap=True):
    model = torch.nn.Linear(4, 1)
    model = nbddp.wrap(model) if wrap else model
    return model, torch.optim.SGD(model.parameters(), 0.01)

def step(model, optimizer, x, y):
    optimizer.zero_grad(); (model(x) - y).square().mean().backward(); optimizer.step()

def train(batches, epochs=1, wrap=True, set_epoch=True):
    global model, optimizer
    model, optimizer = new(wrap)
    for epoch in range(epochs):
        if set_epoch and hasattr(batches.sampler, "set_epoch"): batches.sampler.set_epoch(epoch)
        for x, y in batches: step(model, optimizer, x, y)

def evaluate(batches):
    net = getattr(model, "module", model)
    with torch.no_grad():
        return sum(net(x).sum() for x, y in batches)

def sharded(dataset, size=100, **options):
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset), **options)

class Noisy(Dataset):
    def __init__(self, rng=None): self.rng, self.level = rng, 1
    def __len__(self): return 64
    def __getitem__(self, index):
        noise = np.random.rand() if self.rng is None else self.rng.random()
        return X[index] + self.level * noise, Y[index]

class Stream(IterableDataset):
    def __iter__(self): return zip(X[:64], Y[:64])

class SplitStream(IterableDataset):
    def __init__(self, size=64): self.size = size
    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        order = list(range(self.size))[nbddp.rank() :: nbddp.world_size()]
        return ((X[index], Y[index]) for index in order[worker::workers])

class Records(Dataset):
    def __init__(self):
        with open(path := f"records{nbddp.rank()}", "wb") as file: file.write(bytes(2**16))
        self.file = open(path, "rb")
    def __len__(self): return 4
    def __getitem__(self, index): self.file.seek(index * 2**13); return len(self.file.read(4))

class Listed(Dataset):
    def __init__(self, seed):
        self.rows = [{"x": X[index], "y": Y[index]} for index in range(1000)]
        random.Random(seed).shuffle(self.rows)
    def __len__(self): return len(self.rows)
    def __getitem__(self, index): return self.rows[index]["x"], self.rows[index]["y"]

class Mixed(IterableDataset):
    def __init__(self, shuffle): self.shuffle = shuffle
    def __iter__(self):
        info, order = get_worker_info(), list(range(200))
        self.shuffle(order)
        order = order[nbddp.rank() :: nbddp.world_size()]
        if info: order = order[info.id :: info.num_workers]
        return ((X[index], Y[index]) for index in order)

def reopen(worker):
    dataset = get_worker_info().dataset
    dataset.file = open(dataset.file.name, dataset.file.mode)

def predict(batches):
    with torch.no_grad():
        mine = torch.cat([getattr(model, "module", model)(x) for x, y in batches])
    dist.all_gather(parts := [mine.clone(), mine.clone()], mine)
    return torch.stack(parts, 1).flatten()

def reseed(worker):
    info = get_worker_info()
    make = np.random.RandomState if hasattr(info.dataset.rng, "seed") else np.random.default_rng
    info.dataset.rng = make(info.seed % 2**32)
"""


def told(result):
    """The text that may hold findings: the dashboard's, and standard error."""
    return "\n".join([*(each.get("text/plain", "") for each in result.displays), result.stderr])


def codes(notebook):
    """Those of the last run, all of which the doctor must have been able to examine."""
    *report, found = notebook.run("%ddp doctor\nprint(*(each.code for each in nbddp.findings()))").lines
    assert not any("not examined" in line for line in report), report
    return found.split()


# By name: the codes, some words that the first finding must have, and the cell.
MISTAKES = {
    "a sampler for one rank": (
        "unsharded",
        ["each rank runs 10 batches rather than 5", "DistributedSampler(num_replicas=1, rank=0)", "are 2 ranks"],
        "loader = DataLoader(data, 100, sampler=DistributedSampler(data, num_replicas=1, rank=0)); train(loader)",
    ),
    "a sampler for one rank, only looped over": (
        "unsharded",
        ["10 batches rather than 5"],
        "for _ in DataLoader(data, 100, sampler=DistributedSampler(data, 1, 0)): pass",
    ),
    "no sampler": ("unsharded", ["SequentialSampler"], "train(DataLoader(data, 100))"),
    "no sampler, and a shuffle for each rank": (
        "unsharded",
        ["RandomSampler"],
        """
model, optimizer = new(); loader = DataLoader(data, 100, shuffle=True)
for epoch in range(2):
    for x, y in loader: step(model, optimizer, x, y)""",
    ),
    "a batch sampler": (
        "unsharded",
        [],
        "train(DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 100, False)), 2)",
    ),
    "the rank picks a device and a part of the output, but none of the batch": (
        "unsharded",
        [],
        """
model, optimizer = new(); rank = dist.get_rank(); device = torch.device("cpu", rank)
for x, y in DataLoader(data, 100):
    x, y = x.to(device), y.to(device)
    keep, out = y[:, 0] > 0, model(x)
    optimizer.zero_grad(); (out[keep] - y[keep]).square().mean().backward(); optimizer.step()
    shown = out[rank::2], x[:10]""",
    ),
    "no sampler, and a few steps only": (
        "unsharded",
        ["1,000 batches rather than 500"],
        "model, optimizer = new()\nfor _, (x, y) in zip(range(3), DataLoader(data)): step(model, optimizer, x, y)",
    ),
    "shard=False": ("unsharded", ["`shard=False`"], "train(nbddp.DataLoader(data, 100, shuffle=True, shard=False))"),
    "a list as sampler": ("unsharded", ["list"], "train(DataLoader(data, 100, sampler=torch.randperm(1000).tolist()))"),
    "weights with one seed": (
        "unsharded",
        ["WeightedRandomSampler"],
        "torch.manual_seed(1); train(DataLoader(data, 100, sampler=WeightedRandomSampler([1] * 1000, 500)))",
    ),
    "an iterable read whole by every rank": ("unsharded", ["shard=True"], "train(DataLoader(Stream(), 8))"),
    "an iterable that each rank shuffles and reads whole": (
        "unsharded",
        ["8 batches rather than 4"],
        """
class Shuffled(IterableDataset):
    def __iter__(self): return ((X[index], Y[index]) for index in torch.randperm(64))
train(DataLoader(Shuffled(), 8))""",
    ),
    "an iterable read whole by every worker": (
        "unsharded",
        ["Workers 0 and 1", "2 times"],
        "list(DataLoader(Stream(), 8, num_workers=2));",
    ),
    "updates by hand": (
        "unsharded",
        [],
        """
model, _ = new()
for x, y in DataLoader(data, 100):
    model.zero_grad(); (model(x) - y).square().mean().backward()
    for weight in model.parameters(): weight.data -= 0.1 * weight.grad""",
    ),
    "gradients averaged by hand": (
        "unsharded",
        [],
        """
torch.manual_seed(0); model, optimizer = new(wrap=False)
for x, y in DataLoader(data, 100):
    optimizer.zero_grad(); model(x).sum().backward()
    for weight in model.parameters(): dist.all_reduce(weight.grad)
    optimizer.step()""",
    ),
    "FSDP": (
        "unsharded",
        [],
        """
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(4, 2)); optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, y in DataLoader(data, 100): step(model, optimizer, x, y)""",
    ),
    "a wrong world size": (
        "samples-missed",
        ["500 of 1,000", "num_replicas=4"],
        "train(DataLoader(data, 50, sampler=DistributedSampler(data, 4, nbddp.rank())))",
    ),
    "rank 0's part on all": (
        "unsharded samples-missed",
        ["num_replicas=2, rank=0"],
        "train(DataLoader(data, 50, sampler=DistributedSampler(data, 2, 0)))",
    ),
    "a Subset split again": (
        "samples-missed",
        ["500 of 1,000", "split twice"],
        "train(sharded(Subset(data, range(nbddp.rank(), 1000, 2)), 50))",
    ),
    "slices split again": (
        "samples-missed",
        ["500 of 1,000", "shard=False"],
        "train(nbddp.DataLoader(TensorDataset(X[nbddp.rank() :: 2], Y[nbddp.rank() :: 2]), 50))",
    ),
    "a sampler that accelerate splits again": (
        "samples-missed",
        ["500 of 1,000", "by accelerate and DistributedSampler"],
        "from accelerate import Accelerator\ntrain(Accelerator().prepare(sharded(data, 50)))",
    ),
    "a seed for each rank": (
        "samples-missed",
        ["disagree on the order"],
        "train(DataLoader(data, 100, sampler=DistributedSampler(data, seed=nbddp.rank())))",
    ),
    "a shuffle for each rank, split by hand": (
        "samples-missed",
        ["disagree on the order"],
        "train(DataLoader(data, 100, sampler=torch.randperm(1000)[nbddp.rank() :: 2].tolist()))",
    ),
    "a sharded loader on rank 0 only": (
        "samples-missed",
        ["only rank 0", "shard=False", "500 of 1,000"],
        "train(sharded(data))\nvalid = nbddp.DataLoader(data, 50)\nif nbddp.rank() == 0: evaluate(valid)",
    ),
    "the training loader once more on rank 0": (
        "samples-missed",
        ["only rank 0"],
        "loader = sharded(data); train(loader)\nif nbddp.rank() == 0: evaluate(loader)",
    ),
    "random_split in the ranks": (
        "split-differs",
        ["manual_seed"],
        "part, _ = random_split(data, [800, 200]); train(sharded(part))",
    ),
    "random_split under a wrapper": (
        "split-differs",
        [],
        """
class Scaled(Dataset):
    def __init__(self, inner): self.inner = inner
    def __len__(self): return len(self.inner)
    def __getitem__(self, index): return self.inner[index]
train(nbddp.DataLoader(Scaled(random_split(data, [800, 200])[0]), 100))""",
    ),
    "a list that each rank shuffles before it is split": (
        "order-differs",
        ["Ranks 0 and 1", "`dataset.rows`", "others by none"],
        "train(sharded(Listed(nbddp.rank())))",
    ),
    "tensors that each rank shuffles and then slices": (
        "order-differs",
        ["`dataset.tensors[0]`"],
        "own = torch.randperm(1000)[nbddp.rank() :: 2]; train(DataLoader(TensorDataset(X[own], Y[own]), 100))",
    ),
    "a long list that each rank shuffles, after a look at one batch": (
        "order-differs",
        ["others by none"],
        """
mine = [str(n) for n in range(5000)]; random.shuffle(mine)
loader = nbddp.DataLoader(mine, 500); next(iter(loader)); list(loader);""",
    ),
    "a list that each rank shuffles at the end of each epoch": (
        "order-differs",
        [],
        """
listed = Listed(0); loader = nbddp.DataLoader(listed, 100)
for _ in range(2): list(loader); random.shuffle(listed.rows)""",
    ),
    "a Hugging Face dataset that each rank shuffles": (
        "order-differs",
        ["its own `dataset`"],
        """
import datasets
rows = datasets.Dataset.from_dict({"n": range(200)}).shuffle(seed=nbddp.rank())
list(nbddp.DataLoader(rows, 50));""",
    ),
    "numbers that each rank shuffles and then slices": (
        "order-differs",
        ["a split by position"],
        """
mine = list(range(200)); random.shuffle(mine); model, optimizer = new()
for indices in DataLoader(mine[nbddp.rank() :: 2], 20): step(model, optimizer, X[indices], Y[indices])""",
    ),
    "a stream that each rank shuffles before it splits itself": (
        "order-differs",
        ["Ranks 0 and 1 overlap"],
        "train(DataLoader(Mixed(lambda order: random.shuffle(order)), 10))",
    ),
    "a stream over a list that each rank has shuffled, only looped over": (
        "order-differs",
        [],
        """
mine = list(range(200)); random.shuffle(mine)
class Halves(IterableDataset):
    def __iter__(self): return iter(mine[nbddp.rank() :: 2])
list(DataLoader(Halves(), 10));""",
    ),
    "a stream that each worker shuffles before it splits itself": (
        "order-differs",
        ["The workers of ranks 0 and 1"],
        "train(DataLoader(Mixed(lambda order: random.shuffle(order)), 10, num_workers=2))",
    ),
    "a stream that each rank shuffles before we split it, left early": (
        "order-differs",
        [],
        """
class Plain(IterableDataset):
    def __iter__(self):
        order = list(range(1000)); random.Random(os.getpid()).shuffle(order)
        return iter(order)
list(itertools.islice(nbddp.DataLoader(Plain(), 25, shard=True), 10));""",
    ),
    "batches that each rank shuffles, and then slices": (
        "order-differs",
        ["The loop splits"],
        """
model, optimizer = new(); mine = slice(nbddp.rank(), None, 2)
for x, y in DataLoader(data, 100, shuffle=True): step(model, optimizer, x[mine], y[mine])""",
    ),
    "a padded evaluation whose results are cut to another length": (
        "padded",
        [],
        "model, _ = new(); shown = predict(sharded(odd, 10))[:5]",
    ),
    "a padded evaluation in batches of one": ("padded", ["at least 2"], "model, _ = new(); evaluate(sharded(odd, 1))"),
    "a padded evaluation": (
        "padded",
        ["1 sample", "102 samples rather than 101"],
        "model, _ = new(); evaluate(sharded(odd, 10))",
    ),
    "our loader with batches of one": (
        "padded",
        ["at least 2"],
        "train(sharded(data)); evaluate(nbddp.DataLoader(odd))",
    ),
    "no set_epoch": ("same-order", ["stayed at 0", "set_epoch"], "train(sharded(data), 2, set_epoch=False)"),
    "no set_epoch, only looped over": ("same-order", [], "loader = sharded(data)\nfor _ in range(2): list(loader)"),
    "a seed in each epoch": (
        "same-order",
        ["seed once"],
        """
model, optimizer = new()
for _ in range(2):
    torch.manual_seed(0)
    for x, y in DataLoader(Subset(data, range(nbddp.rank(), 1000, 2)), 100, True): step(model, optimizer, x, y)""",
    ),
    "a seed in each epoch, under a scheduler": (
        "same-order",
        [],
        """
model, optimizer = new(); scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
loader = DataLoader(Subset(data, range(nbddp.rank(), 1000, 2)), 100, shuffle=True)
for _ in range(2):
    torch.manual_seed(0)
    for x, y in loader: step(model, optimizer, x, y)
    scheduler.step(); evaluate(DataLoader(odd, 101))""",
    ),
    "a NumPy generator in two workers": (
        "cloned-rng",
        ["Workers 0 and 1", "copy of `dataset.rng`"],
        "list(DataLoader(Noisy(np.random.default_rng()), 8, num_workers=2));",
    ),
    "a RandomState in spawned workers": (
        "cloned-rng",
        ["Workers 0 and 1"],
        "if nbddp.rank() == 0:\n"
        "    list(DataLoader(Noisy(np.random.RandomState()), 8, num_workers=2, multiprocessing_context='spawn'))",
    ),
    "a generator on a transform, with uneven draws": (
        "cloned-rng",
        ["`dataset.transform.rng`"],
        """
class Jitter:
    def __init__(self): self.rng = random.Random()
    def __call__(self, index): return sum(self.rng.random() for _ in range(index + 1))
class Jittered(Dataset):
    def __init__(self): self.transform = Jitter()
    def __len__(self): return 32
    def __getitem__(self, index): return self.transform(index)
list(DataLoader(Jittered(), 4, num_workers=2));""",
    ),
    "a RandomState in two workers": (
        "cloned-rng",
        [],
        "list(DataLoader(Noisy(np.random.RandomState()), 8, num_workers=2));",
    ),
    "a worker's number as its seed in every epoch": (
        "cloned-rng",
        ["in every epoch"],
        "train(sharded(Noisy(), 8, num_workers=1, worker_init_fn=lambda n: np.random.seed(n + nbddp.rank())), 2)",
    ),
    "one seed in worker_init_fn": (
        "cloned-rng",
        ["`np.random` is seeded alike"],
        "list(DataLoader(Noisy(), 8, num_workers=2, worker_init_fn=lambda _: np.random.seed(7)));",
    ),
    "a generator copied anew each epoch": (
        "cloned-rng",
        ["in every epoch"],
        "train(sharded(Noisy(np.random.default_rng()), 8, num_workers=1), 2)",
    ),
    "one generator on all ranks": (
        "cloned-rng",
        ["Ranks 0 and 1", "`dataset.rng`"],
        "train(sharded(Noisy(np.random.default_rng(0)), 8))",
    ),
    "uneven slices": (
        "uneven-batches",
        ["5 batches on rank 0 and 4 on rank 1"],
        "train(DataLoader(Subset(data, [range(500), range(500, 900)][nbddp.rank()]), 100))",
    ),
    "an uneven stream": (
        "uneven-batches",
        ["5 batches on rank 0 and 4 on rank 1"],
        "train(DataLoader(SplitStream(65), 8))",
    ),
    "a change under persistent workers": (
        "stale-dataset",
        ["`dataset.level` changed", "persistent_workers=False"],
        """
noisy = Noisy(); loader = DataLoader(noisy, 8, num_workers=1, persistent_workers=True)
for epoch in range(2):
    noisy.level = epoch
    list(loader)
del loader""",
    ),
    "a change in the middle of an epoch": (
        "stale-dataset",
        ["`dataset.dataset.level`", "until the next epoch"],
        """
noisy = Noisy()
for number, _ in enumerate(DataLoader(Subset(noisy, range(64)), 8, num_workers=1)):
    if number == 3: noisy.level = 12""",
    ),
    "a global under persistent workers": (
        "stale-dataset",
        ["`SCALE` changed"],
        """
class Scaled(Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return index * SCALE
loader = DataLoader(Scaled(), num_workers=1, persistent_workers=True)
for SCALE in range(2): list(loader)
del loader""",
    ),
    "forked workers that seek in one file": (
        "shared-file",
        ["2 workers", "`dataset.file`", "worker_init_fn"],
        "list(DataLoader(Records(), num_workers=2, multiprocessing_context='fork'));",
    ),
    "forked workers that seek in a file that was read to its end": (
        "shared-file",
        [],
        """
class Lines(Dataset):
    def __init__(self):
        with open(path := f"lines{nbddp.rank()}", "w") as file: file.write("1234567\\n" * 8)
        self.file = open(path); self.size = len(self.file.readlines())
    def __len__(self): return self.size
    def __getitem__(self, index): self.file.seek(8 * index); return self.file.buffer.read(4)
list(DataLoader(Lines(), num_workers=2, multiprocessing_context='fork'));""",
    ),
    "forked workers that fail on each other's bytes": (
        "shared-file",
        [],
        """
class Broken(Records):
    def __getitem__(self, index): return json.loads(self.file.read(4))
try: list(DataLoader(Broken(), num_workers=2, multiprocessing_context='fork'))
except Exception: pass""",
    ),
    "the inner model is called": (
        "diverged",
        ["`model`", "2 of 2 parameters", "`weight`"],
        "model, optimizer = new()\nfor x, y in sharded(data): step(model.module, optimizer, x, y)",
    ),
    "one rank changes a weight": (
        "diverged",
        ["1 of 2 parameters", "`bias`"],
        "model, _ = new(); model.module.bias.data += nbddp.rank()",
    ),
    "a rate for each rank, in a function": (
        "diverged",
        ["the Linear"],
        """
def main():
    model = nbddp.wrap(torch.nn.Linear(4, 1)); optimizer = torch.optim.SGD(model.parameters(), 0.1 + nbddp.rank())
    step(model, optimizer, X, Y)
main()""",
    ),
    "never wrapped": ("unsynced", ["5 steps", "nbddp.wrap"], "train(nbddp.DataLoader(data, 100), wrap=False)"),
    "neither wrapped nor sharded": (
        "unsynced",
        ["same samples", "nbddp.wrap"],
        """
rank = nbddp.rank(); device = torch.device("cpu", rank)
model, optimizer = new(wrap=False)
for x, y in DataLoader(data, 100, shuffle=True):
    step(model, optimizer, x.to(device), y.to(device))
if rank == 0: print(f"rank {rank} is done")""",
    ),
    "neither wrapped nor sharded, with one seed and a stream": (
        "unsynced",
        ["same samples"],
        "torch.manual_seed(0); train(DataLoader(Stream(), 8), wrap=False)",
    ),
    "batches sliced by rank, and never wrapped": (
        "unsynced",
        ["separate shards"],
        """
model, optimizer = new(wrap=False)
for x, y in DataLoader(data, 100): step(model, optimizer, x[nbddp.rank() :: 2], y[nbddp.rank() :: 2])""",
    ),
    "never wrapped, with a metric summed": (
        "unsynced",
        [],
        "train(sharded(data), wrap=False); nbddp.reduce(torch.ones(())); dist.barrier()",
    ),
    "the wrapper was not kept, and predictions are gathered": (
        "unsynced",
        [],
        """
model, optimizer = new(wrap=False); nbddp.wrap(model)
for x, y in sharded(data): step(model, optimizer, x, y)
dist.all_gather([Y.clone(), Y.clone()], model(X).detach())""",
    ),
    "a new head on a frozen model": (
        "stale-optimizer",
        [],
        """
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
model.requires_grad_(False)[1] = torch.nn.Linear(4, 1); model = nbddp.wrap(model)
for x, y in sharded(data): step(model, optimizer, x, y)""",
    ),
    "the model was replaced": (
        "stale-optimizer",
        ["5 steps", "`optimizer`"],
        "_, optimizer = new(wrap=False); model, _ = new()\nfor x, y in sharded(data): step(model, optimizer, x, y)",
    ),
    "the model was replaced after many sound steps": (
        "stale-optimizer",
        [],
        """
model, optimizer = new()
for number in range(27):
    if number == 17: model, _ = new()
    step(model, optimizer, X, Y)""",
    ),
    "the model was replaced, and old gradients stay": (
        "stale-optimizer",
        [],
        """
train(sharded(data)); model, _ = new()
for x, y in sharded(data, 50): model.zero_grad(); model(x).sum().backward(); optimizer.step()""",
    ),
}

# By mistake: words of the fix that the doctor names, and the replacements in the cell that follow them to the letter.
_OURS = {"DataLoader(": "nbddp.DataLoader("}
_SHARD = {"DataLoader(Stream(), 8": "nbddp.DataLoader(Stream(), 8, shard=True"}
_RESEED = {"num_workers=": "worker_init_fn=reseed, num_workers="}
_ONE_SEED = {"random.shuffle": "random.Random(0).shuffle"}
_WRAP = {"wrap=False": "wrap=True"}
FIXES = {
    "a sampler for one rank": {
        "leave `num_replicas` and `rank` out": {", num_replicas=1, rank=0": ""},
        "without a sampler": {", sampler=DistributedSampler(data, num_replicas=1, rank=0)": "", **_OURS},
    },
    "no sampler": {
        "`sampler=DistributedSampler(dataset, shuffle=False)`": {
            "100)": "100, sampler=DistributedSampler(data, shuffle=False)), 2, set_epoch=False"
        }
    },
    "no sampler, and a shuffle for each rank": {
        "`nbddp.DataLoader` with the same arguments": _OURS,
        "in place of `shuffle=True`, and call `loader.sampler.set_epoch(epoch)`": {
            "shuffle=True": "sampler=DistributedSampler(data)",
            "range(2):": "range(2):\n    loader.sampler.set_epoch(epoch)",
        },
    },
    "a batch sampler": {"with the same arguments.": _OURS},
    "shard=False": {"leave `shard=False` out": {", shard=False": ""}},
    "a list as sampler": {"make the sampler with one seed": {"train(": "torch.manual_seed(0); train(", **_OURS}},
    "weights with one seed": {"with the same arguments.": _OURS},
    "an iterable read whole by every rank": {
        "shard=True": _SHARD,
        "split by `nbddp.rank()`": {"Stream": "SplitStream"},
    },
    "an iterable that each rank shuffles and reads whole": {
        "shard=True": {"DataLoader(Shuffled(), 8": "nbddp.DataLoader(Shuffled(), 8, shard=True"},
        "before any shuffling": {"torch.randperm(64)": "torch.arange(nbddp.rank(), 64, 2)[torch.randperm(32)]"},
    },
    "an iterable read whole by every worker": {"shard=True": _SHARD, "`get_worker_info()`": {"Stream": "SplitStream"}},
    "a wrong world size": {"leave `num_replicas` and `rank` out": {", 4, nbddp.rank()": ""}},
    "a Subset split again": {"leave the DistributedSampler out": {"sharded": "DataLoader"}},
    "slices split again": {"`shard=False`": {", 50": ", 50, shard=False"}},
    "a sampler that accelerate splits again": {"leave your own sampler out": {"sharded": "DataLoader"}},
    "a seed for each rank": {"the same seed": {"seed=nbddp.rank()": "seed=0"}},
    "a shuffle for each rank, split by hand": {
        "the same seed": {"train(": "torch.manual_seed(0); train("},
        "leave all shuffling to": {"sampler=torch.randperm(1000)[nbddp.rank() :: 2].tolist()": "shuffle=True", **_OURS},
    },
    "a sharded loader on rank 0 only": {
        "`shard=False`": {", 50": ", 50, shard=False"},
        "`nbddp.reduce`": {"if nbddp.rank() == 0: evaluate(valid)": "nbddp.reduce(evaluate(valid))"},
    },
    "random_split in the ranks": {
        "generator=torch.Generator().manual_seed(0)": {"200]": "200], generator=torch.Generator().manual_seed(0)"}
    },
    "a long list that each rank shuffles, after a look at one batch": {
        "`random.Random(0).shuffle`": _ONE_SEED,
        "leave the shuffling to the loader": {"; random.shuffle(mine)": "", "500)": "500, shuffle=True)"},
    },
    "a stream that each rank shuffles before it splits itself": {"with one seed": _ONE_SEED},
    "batches that each rank shuffles, and then slices": {
        "take whole batches": {"[mine]": "", **_OURS},
        "`generator=": {"shuffle=True": "shuffle=True, generator=torch.Generator().manual_seed(0)"},
    },
    "a padded evaluation": {"without a sampler": {"sharded": "nbddp.DataLoader"}},
    "a padded evaluation in batches of one": {"at least 2": {"sharded(odd, 1)": "nbddp.DataLoader(odd, 2)"}},
    "our loader with batches of one": {"at least 2": {"(odd)": "(odd, 2)"}},
    "no set_epoch": {
        "`sampler.set_epoch(epoch)`": {"set_epoch=False": "set_epoch=True"},
        "`nbddp.DataLoader`": {"sharded(data)": "nbddp.DataLoader(data, 100, shuffle=True)"},
    },
    "a seed in each epoch": {
        "seed once": {"for _ in range(2):\n    torch.manual_seed(0)": "torch.manual_seed(0)\nfor _ in range(2):"}
    },
    "a RandomState in two workers": {"`get_worker_info().seed % 2**32`": _RESEED, "`nbddp.DataLoader`": _OURS},
    "a worker's number as its seed in every epoch": {
        "not in `worker_init_fn`": {", worker_init_fn=lambda n: np.random.seed(n + nbddp.rank())": ""}
    },
    "one seed in worker_init_fn": {"leave the seeding out": {", worker_init_fn=lambda _: np.random.seed(7)": ""}},
    "a generator copied anew each epoch": {"in `worker_init_fn`": _RESEED},
    "one generator on all ranks": {
        "add `nbddp.rank()` to the seed": {"rng(0)": "rng(0 + nbddp.rank())"},
        "`nbddp.DataLoader`": {"sharded": "nbddp.DataLoader"},
    },
    "uneven slices": {
        "the whole dataset": {"[range(500), range(500, 900)][nbddp.rank()]": "range(900)", **_OURS},
        "`with model.join():`": {
            "train(": "model, optimizer = new()\nwith model.join():\n    for x, y in (",
            "100))": "100)): step(model, optimizer, x, y)",
        },
    },
    "an uneven stream": {
        "`shard=True` for an iterable": {
            "train(DataLoader(SplitStream(65), 8": "class Whole(IterableDataset):\n"
            "    def __iter__(self): return zip(X[:65], Y[:65])\ntrain(nbddp.DataLoader(Whole(), 8, shard=True"
        }
    },
    "a change under persistent workers": {
        "`nbddp.DataLoader`": _OURS,
        "`persistent_workers=False`": {"persistent_workers=True": "persistent_workers=False"},
    },
    "forked workers that seek in a file that was read to its end": {
        "open it again in `worker_init_fn`": {"num_workers=": "worker_init_fn=reopen, num_workers="},
        "`nbddp.DataLoader`": _OURS,
    },
    "the inner model is called": {
        "call the wrapped model": {"model.module": "model"},
        "`model = nbddp.wrap(model.module)`": {"x, y)": "x, y)\nmodel = nbddp.wrap(model.module)"},
    },
    "never wrapped": {"nbddp.wrap(model)": _WRAP, "`shard=False`": {"100)": "100, shard=False)"}},
    "neither wrapped nor sharded": {
        "before training, and use `nbddp.DataLoader` with the same arguments": _WRAP | _OURS,
        "For an ensemble": {"shuffle=True": "shuffle=True, shard=False", **_OURS},
    },
    "neither wrapped nor sharded, with one seed and a stream": {
        "shard=True": _WRAP | _SHARD,
        "For an ensemble": {", 8)": ", 8, shard=False)", **_OURS},
    },
    "batches sliced by rank, and never wrapped": {"nbddp.wrap(model)": _WRAP},
    "the model was replaced": {
        "make the optimizer again": {"\nfor": "; optimizer = torch.optim.SGD(model.parameters(), 0.01)\nfor"}
    },
}

CORRECT = {
    "the stock way": "train(sharded(data, num_workers=2), 3)",
    "our loader": "train(nbddp.DataLoader([*data], 64, True, num_workers=2), 3); evaluate(nbddp.DataLoader(odd, 10))",
    "a padded training pass": "train(sharded(odd, 10), 2)",
    "drop_last": "train(DataLoader(odd, 16, sampler=DistributedSampler(odd, drop_last=True), drop_last=True), 2)",
    "our drop_last": "train(nbddp.DataLoader(odd, 16, shuffle=True, drop_last=True), 2)",
    "validation on rank 0 only": """
model, optimizer = new()
loader, valid = sharded(data), DataLoader(odd, 10)
for epoch in range(3):
    if nbddp.rank() == 0: evaluate(valid)
    loader.sampler.set_epoch(epoch)
    for x, y in loader: step(model, optimizer, x, y)""",
    "the full test set on every rank": "train(sharded(data))\nfor _ in range(2): evaluate(DataLoader(odd, 10))",
    "validation within the epoch, with gradients left on": """
model, optimizer = new()
for x, y in sharded(data):
    step(model, optimizer, x, y)
    for x, y in DataLoader(odd, 50): model.module(x)""",
    "a validation batch now and then": """
model, optimizer = new(); valid = iter(DataLoader(data, 10))
for x, y in sharded(data, 50):
    step(model, optimizer, x, y)
    with torch.no_grad(): model(next(valid)[0])""",
    "a shuffling validation sampler with no set_epoch": """
train(sharded(data)); valid = sharded(data, 50)
for _ in range(3): evaluate(valid)""",
    "BatchNorm": """
model = nbddp.wrap(torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)))
optimizer = torch.optim.Adam(model.parameters())
for x, y in sharded(data): step(model, optimizer, x, y)""",
    "a separate experiment on each rank": """
torch.manual_seed(0); model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01 * (1 + nbddp.rank()))
for x, y in DataLoader(data, 100, shuffle=True): step(model, optimizer, x, y); nbddp.reduce(x.sum())""",
    "a fold on each rank": """
folds = torch.arange(1000).chunk(4)
rest = Subset(data, torch.cat([fold for number, fold in enumerate(folds) if number != nbddp.rank()]))
train(DataLoader(rest, 50, shuffle=True), 2, wrap=False)""",
    "experiments in turn, with one seed": "for _ in range(2): torch.manual_seed(0); train(sharded(data))",
    "whole streams that each rank shuffles for an ensemble": """
class Whole(IterableDataset):
    def __iter__(self): return ((X[n], Y[n]) for n in np.random.default_rng(nbddp.rank()).permutation(200))
torch.manual_seed(nbddp.rank()); train(DataLoader(Whole(), 10), wrap=False); evaluate(DataLoader(Whole(), 20))""",
    "trials that reset one model and its optimizer": """
import copy
model, optimizer = new(); start = copy.deepcopy(model.state_dict())
loader = sharded(Noisy(), 8)
for trial in range(10):
    np.random.seed(nbddp.rank()); model.load_state_dict(start)
    for x, y in loader: step(model, optimizer, x, y)
    evaluate(DataLoader(odd, 101))""",
    "trials of two epochs that seed the shuffle": """
model, optimizer = new(); loader = DataLoader(Subset(data, range(nbddp.rank(), 64, 2)), 16, shuffle=True)
for trial in range(5):
    torch.manual_seed(0); model.module.reset_parameters()
    for epoch in range(2):
        for x, y in loader: step(model, optimizer, x, y)""",
    "trials that set the rate by hand": """
model, optimizer = new(); loader = DataLoader(Subset(Noisy(), range(nbddp.rank(), 64, 2)), 16, shuffle=True)
for rate in (0.1, 0.01):
    torch.manual_seed(0); np.random.seed(nbddp.rank()); optimizer.param_groups[0]["lr"] = rate
    for x, y in loader: step(model, optimizer, x, y)""",
    "loaders that are only tried in turn": "for _ in range(2): torch.manual_seed(0); list(sharded(data))",
    "trials with updates by hand": """
for rate in (0.1, 0.01):
    torch.manual_seed(0); model, _ = new()
    for x, y in sharded(data):
        model.zero_grad(); (model(x) - y).square().mean().backward()
        for weight in model.parameters(): weight.data -= rate * weight.grad""",
    "an ensemble with a seed for each rank": """
torch.manual_seed(nbddp.rank()); train(DataLoader(data, 100), wrap=False)""",
    "a sweep over a loss, by way of a function": """
def trial(rank):
    model, optimizer = new(wrap=False)
    for x, y in DataLoader(data, 100): step(model, optimizer, x, y * [1, 2][rank])
trial(dist.get_rank())""",
    "a sweep in which rank 0 keeps the usual rate": """
model, optimizer = new(wrap=False)
if nbddp.rank() != 0: optimizer.param_groups[0]["lr"] = 0.1
for x, y in DataLoader(data, 100): step(model, optimizer, x, y)""",
    "batches sliced by rank, with one seed for the noise": """
model, optimizer = new(); rank, size = dist.get_rank(), dist.get_world_size()
for x, y in DataLoader(Noisy(np.random.default_rng(0)), 16): step(model, optimizer, x[rank::size], y[rank::size])""",
    "batches cut into chunks by a function": """
def own(batch): return [part.chunk(nbddp.world_size())[nbddp.rank()] for part in batch]
def main():
    model, optimizer = new()
    for number, batch in enumerate(nbddp.progress(DataLoader(Stream(), 16))): step(model, optimizer, *own(batch))
main()""",
    "batches narrowed from an offset": """
model, optimizer = new(); batches = iter(DataLoader(data, 100)); start = 50 * int(os.environ["RANK"])
for _ in range(5):
    x, y = next(batches)
    step(model, optimizer, x.narrow(0, start, 50), y.narrow(0, start, 50))""",
    "padding that is trimmed": """
model, _ = new(); loader = sharded(odd, 10); found = predict(loader)[: len(loader.dataset)]""",
    "padding that a function trims": """
def trimmed(batches, count): return predict(batches)[:count]
model, _ = new(); trimmed(nbddp.DataLoader(odd, 10, shard="pad"), 101);""",
    "padded results that are stored by their samples": """
results = {}
for names in sharded([str(n) for n in range(101)], 10):
    for name in names: results[name] = len(name)""",
    "a stream that draws its samples with replacement": """
class Labels(IterableDataset):
    def __iter__(self): return ((X[n], Y[n]) for n in torch.randint(150, (100 * nbddp.world_size(),))[:100])
train(DataLoader(Labels(), 10))""",
    "gradient accumulation": """
import contextlib
model, optimizer = new()
for number, (x, y) in enumerate(sharded(data, 25), 1):
    with model.no_sync() if number % 4 else contextlib.nullcontext(): model(x).sum().backward()
    if number % 4 == 0: optimizer.step(); optimizer.zero_grad()""",
    "sampling with replacement": "train(DataLoader(data, 100, sampler=RandomSampler(data, replacement=True)), 2)",
    "weights in our loader": "train(nbddp.DataLoader(data, 100, sampler=WeightedRandomSampler([1] * 1000, 1000)), 2)",
    "a random half on each rank": "train(DataLoader(data, 100, sampler=RandomSampler(data, num_samples=500)), 2)",
    "an iterable that splits itself": "train(DataLoader(SplitStream(), 8, num_workers=2), 2)",
    "an iterable that we split": "train(nbddp.DataLoader(Stream(), 8, num_workers=2, shard=True), 2)",
    "an iterable that shuffles alike in order to split": """
class Shards(IterableDataset):
    def __init__(self): self.rng = random.Random(0)
    def __iter__(self):
        order, info = list(range(64)), get_worker_info()
        self.rng.shuffle(order)
        yield from ((X[i], Y[i]) for i in order[2 * nbddp.rank() + info.id :: 4])
train(DataLoader(Shards(), 4, num_workers=2))""",
    "a dataset that splits itself": """
class Mine(Dataset):
    def __len__(self): return 500
    def __getitem__(self, index): return data[2 * index + nbddp.rank()]
train(DataLoader(Mine(), 100, shuffle=True))""",
    "a slice for each rank": "train(DataLoader(TensorDataset(X[nbddp.rank() :: 2], Y[nbddp.rank() :: 2]), 100))",
    "a Subset for each rank": "train(DataLoader(Subset(data, range(nbddp.rank(), 1000, 2)), 100, shuffle=True), 2)",
    "files for each rank": """
class Files(Dataset):
    def __init__(self, paths): self.paths = paths
    def __len__(self): return len(self.paths)
    def __getitem__(self, index): return data[int(self.paths[index][0]) % 1000]
train(DataLoader(Files([(str(n), 0) for n in range(nbddp.rank(), 4000, 2)]), 500))""",
    "made-up data in the ranks": "train(sharded(TensorDataset(torch.randn(200, 4), torch.randn(200, 1)), 20), 2)",
    "samples that are made up as they are read": """
class Random(Dataset):
    def __len__(self): return 64
    def __getitem__(self, index): return torch.randn(4), torch.randn(1)
train(DataLoader(Random(), 8))""",
    "random_split with one seed": """
part, rest = random_split(data, [800, 200], torch.Generator().manual_seed(0))
train(sharded(part), 2); evaluate(sharded(rest))""",
    "a list shuffled with one seed, and labels that are alike by chance": """
train(sharded(Listed(0)))
own = TensorDataset(torch.randn(1000, 4), torch.randn(1000, 1)); own.labels = torch.randint(2000, (1000,))
train(sharded(own))
own.order = torch.randperm(1000); train(DataLoader(own, 100))""",
    "a file that each worker opens again": """
records = Records()
for _ in DataLoader(records, num_workers=2, worker_init_fn=reopen, multiprocessing_context="fork"): records[3]""",
    "an early break": """
model, optimizer = new(); loader = sharded(data, 10)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for number, (x, y) in enumerate(loader):
        if number == 3: break
        step(model, optimizer, x, y)""",
    "a look at some batches on rank 0": """
loader = sharded(data)
if nbddp.rank() == 0: next(iter(loader)); list(zip(range(3), loader))
train(loader, 2)""",
    "uneven batches under join": """
model, optimizer = new()
loader = DataLoader(Subset(data, [range(500), range(500, 900)][nbddp.rank()]), 100)
with model.join():
    for x, y in loader: step(model, optimizer, x, y)""",
    "uneven batches and a fixed number of steps": """
model, optimizer = new()
loader = DataLoader(Subset(data, [range(500), range(500, 900)][nbddp.rank()]), 100)
for _, (x, y) in zip(range(4), loader): step(model, optimizer, x, y)""",
    "the global generators in workers": "train(sharded(Noisy(), 8, num_workers=2), 2)",
    "a generator that worker_init_fn seeds": """
train(sharded(Noisy(np.random.default_rng(0)), 8, num_workers=2, worker_init_fn=reseed), 2)""",
    "a generator in our loader": "train(nbddp.DataLoader(Noisy(np.random.default_rng(0)), 8, num_workers=2), 2)",
    "a generator that only built the dataset": """
built = TensorDataset(X, Y); built.rng = np.random.default_rng(0)
train(sharded(built, num_workers=2), 2)""",
    "a seed for each sample": """
class Seeded(Noisy):
    def __getitem__(self, index):
        self.rng.seed(index); return super().__getitem__(index)
seeded = Seeded(random.Random(0))
train(DataLoader(seeded, 8, sampler=DistributedSampler(seeded, shuffle=False), num_workers=2), 2)""",
    "a change between epochs with new workers": """
noisy = Noisy(); loader = DataLoader(noisy, 8, num_workers=1)
for epoch in range(2):
    for number, _ in enumerate(loader):
        if number == 7: noisy.level += 1""",
    "a cache, a counter and a note on the dataset": """
class Cached(Dataset):
    def __init__(self): self.cache, self.calls, self.file, self.best = {}, 0, None, 0
    def __len__(self): return 16
    def __getitem__(self, index):
        self.calls += 1
        if self.file is None: self.file = "open"
        if index not in self.cache: self.cache[index] = index
        return self.cache[index]
cached = Cached(); loader = DataLoader(cached, 4, num_workers=1, persistent_workers=True)
for _ in range(2):
    for batch in loader: cached[0]; cached.best += 1
del loader""",
    "a change under our loader": """
noisy = Noisy()
for _ in nbddp.DataLoader(noisy, 8, num_workers=1): noisy.level += 1""",
    "models averaged after each epoch": """
model, optimizer = new(wrap=False)
for x, y in sharded(data): step(model, optimizer, x, y)
for weight in model.parameters(): dist.all_reduce(weight.data); weight.data /= 2""",
    "a frozen part, and a head whose turn has not come": """
model = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 1))
critic, model = torch.nn.Linear(1, 1), nbddp.wrap(model)
frozen, later, optimizer = (torch.optim.SGD(m.parameters(), 0.01) for m in (model.module[0], critic, model.module[1]))
for x, y in sharded(data): step(model, optimizer, x, y); frozen.step(); later.step()""",
    "a closure": """
model, _ = new(); optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, y in sharded(data):
    optimizer.zero_grad(); optimizer.step(lambda: model(x).sum().backward())""",
    "gradients that are zeroed in place": """
model, optimizer = new()
for x, y in sharded(data, 50): optimizer.zero_grad(set_to_none=False); model(x).sum().backward(); optimizer.step()""",
    "each rank takes its turn at the batches": """
model, optimizer = new()
for x, y in itertools.islice(DataLoader(data, 100), nbddp.rank(), None, 2): step(model, optimizer, x, y)""",
    "a split by hand that drops the odd one": "train(DataLoader(odd, 10, sampler=range(nbddp.rank(), 100, 2)))",
    "an attack on sharded inputs": """
model, _ = new()
for x, y in sharded(data):
    attack = torch.optim.Adam([change := torch.zeros_like(x, requires_grad=True)])
    for _ in range(3): step(model.module, attack, x + change, y)""",
    "settings that the dataset shares but does not read": """
class Scaled(Dataset):
    def __init__(self, settings): self.settings = settings
    def __len__(self): return 8
    def __getitem__(self, index): return self.settings["scale"] * index
settings = {"scale": 1, "lr": 0.1}
for _ in DataLoader(Scaled(settings), num_workers=1): settings["lr"] /= 2""",
    "keys that are not numbers": """
keyed = {str(n): data[n] for n in range(64)}
train(DataLoader(keyed, 8, sampler=list(keyed)[nbddp.rank() :: 2]), 2)""",
    "each batch from a new iterator": """
model, optimizer = new(); loader = DataLoader(data, 10, shuffle=True)
for _ in range(20): step(model, optimizer, *next(iter(loader)))""",
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator()
model, optimizer, loader, valid = accelerator.prepare(*new(wrap=False), DataLoader(data, 64, True), DataLoader(odd, 10))
for _ in range(2):
    for x, y in loader: step(model, optimizer, x, y)
    with torch.no_grad():
        for x, y in valid: accelerator.gather_for_metrics(model(x))""",
    "Lightning": """
import lightning
class Regressor(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch, _): return (self.layer(batch[0]) - batch[1]).square().mean()
    def validation_step(self, batch, _): self.layer(batch[0])
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=3, logger=False, enable_checkpointing=False)
trainer.fit(Regressor(), DataLoader(data, 100, shuffle=True), DataLoader(odd, 10))""",
}

_WORDS = """
import datasets, tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(100)}, "0"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
rows = datasets.Dataset.from_list([{"input_ids": [n, 2, 3], "labels": [n, 2, 3]} for n in range(4, 99)]).shuffle(seed=0)
options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, report_to=[], use_cpu=True, bf16=False)
options |= dict(output_dir="out", num_train_epochs=2, eval_strategy="epoch", save_strategy="no")
"""
# Their libraries take long to import, so they run only with EXHAUSTIVE=1.
CORRECT_WITH_TRANSFORMERS = {
    "Trainer": _WORDS
    + """
trainer = transformers.Trainer(model, transformers.TrainingArguments(**options), train_dataset=rows, eval_dataset=rows)
trainer.train(); trainer.evaluate(); trainer.predict(rows);""",
    "Trainer on a stream": _WORDS
    + """
stream = rows.to_iterable_dataset(4).shuffle(seed=0)
arguments = transformers.TrainingArguments(**options, max_steps=14)
transformers.Trainer(model, arguments, train_dataset=stream, eval_dataset=stream).train();""",
    "SFTTrainer": _WORDS
    + """
import trl
texts = datasets.Dataset.from_dict({"text": [f"{n} 2 3 4" for n in range(4, 99)]})
trainer = trl.SFTTrainer(model, trl.SFTConfig(**options), None, texts, texts, tokenizer)
trainer.train(); trainer.evaluate();""",
}
