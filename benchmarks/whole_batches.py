"""Reading whole batches, against the stock loader, the peers, and the limit of one indexed copy of each batch.

All shuffle, at batch 512, without workers and on one thread. The time is the processor's, so a ratio holds for each
core. Name parts to run only those: tensors, fashion_v1, fashion_v2, cifar, partly_known, unknown.
The peers are measured if they are there: pip install light-dataloader tensordict
"""

import contextlib
import functools
import importlib
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import at_least, in_turns, ratio, run_parts, show
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import fashion
from image_data import images

import nbddp

BATCH, IMAGES = 512, 8192


def microseconds(batches, samples):
    start = time.process_time()
    for _ in batches():
        pass
    return 1e6 * (time.process_time() - start) / samples


def compare(label, dataset, target, rounds=5, **others):
    """Each of `others` makes an epoch's batches. A ratio is the median of those in each round."""
    loaders = {"stock": DataLoader(dataset, BATCH, True), "nbddp": nbddp.DataLoader(dataset, BATCH, True)}
    epochs = {name: loader.__iter__ for name, loader in loaders.items()} | others
    for epoch in epochs.values():
        next(epoch())
    times = in_turns(
        rounds, {name: functools.partial(microseconds, each, len(dataset)) for name, each in epochs.items()}
    )
    for name, values in times.items():
        show(f"{label}: {name}", values, "µs a sample")
    for name in [name for name in times if name != "nbddp"]:
        middle = torch.tensor(times[name]).div(torch.tensor(times["nbddp"])).median().item()
        report = functools.partial(at_least, least=target) if name == "stock" and target else ratio
        report(f"{label}: time of {name} / nbddp", middle)


def peer(name):
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)
    print(f"{name} is not installed, and is left out.")
    return None


def copies(*tensors):
    for indices in torch.randperm(len(tensors[0])).split(BATCH):
        yield [each.index_select(0, indices) for each in tensors]


def usual(size, mean, std):
    steps = transforms.RandomCrop(size, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    return transforms.Compose([*steps, transforms.Normalize(mean, std)])


def fashion_mnist(transform):
    with tempfile.TemporaryDirectory() as root:
        fashion.unpack(root)
        return Subset(datasets.FashionMNIST(root, transform=transform), range(IMAGES))


def finished(dataset):
    """The limit has nothing to compute: it copies from one epoch's results."""
    return functools.partial(copies, *next(iter(nbddp.DataLoader(dataset, len(dataset)))))


def tensors():
    x, y = torch.rand(200_000, 32), torch.randint(10, (200_000,))
    others = {"limit": functools.partial(copies, x, y)}
    if light := peer("light_dataloader"):
        others["light-dataloader"] = light.TensorDataLoader((x, y), BATCH, shuffle=True).__iter__
    if tensordict := peer("tensordict"):
        rows = tensordict.TensorDict(x=x, y=y, batch_size=[len(x)])
        others["tensordict"] = lambda: (rows[indices] for indices in torch.randperm(len(x)).split(BATCH))
    compare("TensorDataset", TensorDataset(x, y), 20, 9, **others)


def fashion_v1():
    dataset = fashion_mnist(usual(28, 0.286, 0.353))
    others = {"limit": finished(dataset)}
    # tensordict has no transforms. This one calls them for each sample, which gives each its own crop and flip.
    if light := peer("light_dataloader"):
        others["light-dataloader"] = light.LightDataLoader(dataset, BATCH, shuffle=True).__iter__
    compare("Fashion-MNIST", dataset, 10, **others)


def fashion_v2():
    dataset = fashion_mnist(v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)]))
    compare("Fashion-MNIST, v2", dataset, 8, limit=finished(dataset))


def cifar():
    """torchvision's CIFAR10, with random pixels."""
    dataset = images("CIFAR10", usual(32, (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)), IMAGES, (32, 32))
    compare("CIFAR-shaped", dataset, 6, limit=finished(dataset))


def partly_known():
    for name, step in (("a function", torch.flatten), ("RandomErasing", transforms.RandomErasing())):
        dataset = fashion_mnist(transforms.Compose([usual(28, 0.286, 0.353), step]))
        compare(f"ending in {name}", Subset(dataset, range(2048)), None)


def unknown():
    """Both call the same function for each sample. Many short turns, since they differ by little."""

    class Own(Subset):
        pass

    steps = usual(28, 0.286, 0.353)
    dataset = fashion_mnist(lambda image: steps(image))
    compare("unknown pipeline", Subset(dataset, range(1024)), 1, 41)
    compare("unknown dataset class too", Own(dataset, range(1024)), None, 41)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts(tensors, fashion_v1, fashion_v2, cifar, partly_known, unknown)
