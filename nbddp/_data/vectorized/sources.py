"""The datasets whose samples lie in arrays, and where in those a batch's samples are."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from . import pipelines
from .pipelines import Codes, Pipeline, Transform
from .recognition import Unrecognised, is_from, remembered, require_known_version, unpatched

Indices = NDArray[np.int64]

_METHODS = ("__getitem__", "__getitems__")
# Each part of a ConcatDataset is looked at for each batch, which costs as much as reading four samples.
_FEW_PARTS, _MOST_PARTS, _SAMPLES_FOR_PART = 4, 32, 4
# In values. Copying is all that these cost, and checking them both ways would take much memory.
_LARGEST_ROW = 2**18
# A bool, or a tensor with one element, can pass for an integer, but selects something else.
_INTEGERS = frozenset({int, np.int64, np.int32})


class _Storage(NamedTuple):
    """How one of torchvision's datasets holds its samples. `axes` puts `data` in the order of Codes."""

    kind: type
    axes: tuple[int, ...] | None
    targets: str = "targets"
    calls_int: bool = True


_IMAGE_DATASETS = {
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST"), _Storage(torch.Tensor, None)),
    **dict.fromkeys(("CIFAR10", "CIFAR100"), _Storage(np.ndarray, (0, 3, 1, 2), calls_int=False)),
    "SVHN": _Storage(np.ndarray, (0, 1, 2, 3), "labels"),
    "USPS": _Storage(np.ndarray, None),
}


@dataclass
class Source:
    """A recognised dataset. Those with equal keys are read alike. A Subset or a ConcatDataset has `inner` ones."""

    dataset: Any
    key: Any
    inner: Sequence[Source] = ()
    # Each has a row for each sample.
    arrays: Sequence[Any] = ()

    def read(self, indices: Indices) -> Any:
        """The batch of a tensor, an array or a TensorDataset."""
        columns = [rows(each, indices) for each in self.arrays]
        return columns[0] if self.arrays[0] is self.dataset else columns

    def sample_type(self) -> object:
        return type(self.dataset)

    def parts(self) -> list[Source]:
        return [part for each in self.inner for part in each.parts()] if self.inner else [self]

    def locate(self, indices: Indices, places: Indices) -> list[tuple[Source, Indices, Indices]]:
        """The parts that have these samples, each with its own indices, and with those samples' `places`."""
        if not self.inner:
            return [(self, indices, places)]
        if type(self.dataset) is Subset:
            return self.inner[0].locate(_pick(self.dataset.indices, indices), places)
        starts = np.array([0, *self.dataset.cumulative_sizes])
        owners, found = starts.searchsorted(indices, "right") - 1, []
        if owners.min() < 0:
            raise Unrecognised("negative indices")
        for owner in np.unique(owners):
            own = owners == owner
            found += self.inner[owner].locate(indices[own] - starts[owner], places[own])
        return found


@dataclass
class ImageSource(Source):
    """Its arrays are the images, as Codes, and the targets."""

    steps: Sequence[Transform] = ()
    calls_int: bool = True

    def sample_type(self) -> object:
        return ImageSource, int if self.calls_int else type(self.arrays[1][0])

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        shape = self.arrays[0].shape[1:]
        return remembered(self.key, lambda: Pipeline.longest(self.steps, shape, for_samples=False))

    def images(self, indices: Indices) -> Codes:
        return self.arrays[0][indices]  # type: ignore[no-any-return]

    def targets(self, indices: Indices) -> torch.Tensor:
        if type(targets := self.arrays[1]) is list:
            picked = [targets[at] for at in indices.tolist()]
            # A batch that has only these would be collated as int32.
            if not self.calls_int and np.int32 in map(type, picked):
                raise Unrecognised("a list of targets with int32 in it")
            return torch.tensor(as_indices(picked))
        return rows(targets, indices).long() if self.calls_int else rows(targets, indices)


def recognise(dataset: Any, batch_size: int | None = None) -> Source:
    kind = type(dataset)
    if kind is torch.Tensor or kind is np.ndarray:
        return Source(dataset, _form(dataset), arrays=[dataset])
    is_images = kind.__name__ in _IMAGE_DATASETS and is_from(kind, "torchvision.datasets.")
    if not (is_images or kind in (TensorDataset, Subset, ConcatDataset)) or "__getitems__" in vars(dataset):
        raise Unrecognised(f"the dataset's class, `{kind.__name__}`")
    key = kind, unpatched(kind, _METHODS)
    if is_images:
        return _images(dataset, key)
    if kind is TensorDataset:
        return Source(dataset, (key, *map(_form, dataset.tensors)), arrays=dataset.tensors)
    most = _MOST_PARTS if batch_size is None else min(max(batch_size // _SAMPLES_FOR_PART, _FEW_PARTS), _MOST_PARTS)
    if kind is ConcatDataset and len(dataset.datasets) > most:
        when = " at this batch size" if most < _MOST_PARTS else ""
        raise Unrecognised(f"a ConcatDataset of more than {most} datasets{when}")
    inner = [recognise(each, batch_size) for each in ([dataset.dataset] if kind is Subset else dataset.datasets)]
    source = Source(dataset, (key, *(each.key for each in inner)), inner)
    # They would be collated as the first of each batch is.
    if len(inner) > 1 and len({part.sample_type() for part in source.parts()}) > 1:
        raise Unrecognised("a ConcatDataset whose samples differ in type")
    return source


def _images(dataset: Any, key: object) -> ImageSource:
    require_known_version("torchvision")
    name = type(dataset).__name__
    kind, axes, targets_name, calls_int = _IMAGE_DATASETS[name]
    data, targets = dataset.data, getattr(dataset, targets_name)
    if name == "QMNIST":
        targets, calls_int = (targets[:, 0], True) if dataset.compat else (targets, False)
    images = np.asarray(data if type(data) is kind else ())
    if images.ndim != (4 if axes else 3) or images.dtype != np.uint8 or (axes and images.shape[axes[1]] != 3):
        raise Unrecognised(f"the `data` of {name}, which is not of its usual type")
    images = images.transpose(axes) if axes else images[:, None]
    form = type(targets[0]) if type(targets) is list else _form(targets)
    if calls_int and type(targets) is not list and (targets.ndim > 1 or "int" not in str(targets.dtype)):
        raise Unrecognised(f"the `{targets_name}` of {name}, which are not integers")
    steps = [] if dataset.transform is None else pipelines.steps_of(dataset.transform)
    key = key, images.shape[1:], form, calls_int, *(step[1:] for step in steps), pipelines.surroundings()
    return ImageSource(dataset, key, (), (images, targets), steps, calls_int)


def _form(values: Any) -> Hashable:
    """All that decides how its rows are collated."""
    kind = type(values)
    if kind in (torch.Tensor, np.ndarray) and math.prod(values.shape[1:]) > _LARGEST_ROW:
        raise Unrecognised("the size of its samples, which would gain nothing")
    if kind is torch.Tensor:
        is_plain = values.layout is torch.strided and not (values.is_nested or values.is_quantized)
        is_plain = is_plain and not (values.requires_grad or values.is_conj() or values.is_neg() or values.is_meta)
        # Stacking keeps the channels of rows with four or five dimensions last.
        if is_plain and (values.ndim < 5 or values.is_contiguous()):
            return values.dtype, values.shape[1:], values.stride()[1:], values.device
    elif kind is np.ndarray and values.dtype.kind in "biufc" and (values.ndim < 5 or values.flags.c_contiguous):
        return values.dtype.str, values.shape[1:], values.strides[1:]
    raise Unrecognised(f"the dataset's {kind.__name__}, which is not a plain array of numbers")


def as_indices(indices: Sequence[Any]) -> Indices:
    found = np.frombuffer(bytearray(struct.pack(f"{len(indices)}q", *indices)), np.int64)
    # Quicker than asking each for its type: only ints and bools add up to an int, and no bool is above 1.
    if type(indices[0]) is int and type(sum(indices)) is int and found[found.argmin()] > 1:
        return found
    scalars = (type(each) is torch.Tensor and each.dtype is torch.int64 and not each.ndim for each in indices)
    if not (_INTEGERS.issuperset(map(type, indices)) or all(scalars)):
        raise Unrecognised("indices or targets that are not integers")
    return found


def _pick(values: Any, indices: Indices) -> Indices:
    kind = type(values)
    if kind in (list, tuple, range):
        return as_indices([values[at] for at in indices.tolist()])
    if kind in (np.ndarray, torch.Tensor) and values.ndim == 1 and str(values.dtype).endswith(("int64", "int32")):
        return np.asarray(values)[indices].astype(np.int64)
    raise Unrecognised(f"indices in a {kind.__name__}")


def rows(values: Any, indices: Indices) -> torch.Tensor:
    """As `default_collate` would stack them."""
    if type(values) is np.ndarray:
        if not values.flags.writeable:  # torch would warn of it.
            return torch.from_numpy(values[indices]).clone(memory_format=torch.contiguous_format)
        values = torch.from_numpy(values)
    if values.is_cpu:
        return torch.index_select(values, 0, torch.from_numpy(indices))
    # On a GPU, a wrong index would end all further work.
    if indices.min() < 0 or indices.max() >= len(values):
        raise IndexError
    return torch.index_select(values, 0, torch.from_numpy(indices).to(values.device, non_blocking=True))
