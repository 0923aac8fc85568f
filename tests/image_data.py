"""torchvision's in-memory datasets with random contents, and the loader without its fast path."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torchvision import datasets

from nbddp._data.vectorized import recognition


def images(name="MNIST", transform=None, count=40, size=(12, 10), seed=0, target_transform=None):
    """As its constructor leaves it, without the files."""
    rng, dataset = np.random.default_rng(seed), object.__new__(getattr(datasets, name))
    shape = (*size, 3) if name.startswith("CIFAR") else (3, *size) if name == "SVHN" else size
    data, labels = rng.integers(256, size=(count, *shape), dtype=np.uint8), rng.integers(10, size=(count, 8))
    if name.endswith("MNIST"):
        data, labels = torch.from_numpy(data), torch.from_numpy(labels)
        held = {"targets": labels, "compat": seed % 2} if name == "QMNIST" else {"targets": labels[:, 0].clone()}
    else:
        held = {"labels": labels[:, 0]} if name == "SVHN" else {"targets": labels[:, 0].tolist()}
    vars(dataset).update(held, data=data, transform=transform, target_transform=target_transform)
    return dataset


@contextlib.contextmanager
def sample_by_sample():
    with mock.patch.dict(recognition.VERSIONS, torch=((0, 0), (0, 0))):
        yield


def described(value):
    """Equal for values of the same types, strides and bits."""
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    if isinstance(value, torch.Tensor):
        flat = value.detach().as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format).view(-1)
        return type(value), value.dtype, value.shape, value.stride(), flat.view(torch.uint8).numpy().tobytes()
    return type(value), value
