"""Datasets and helpers that the loader's tests share. Spawned workers import this module."""

import contextlib
import multiprocessing
import os
import random
from unittest import mock

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import nbddp

FORK = multiprocessing.get_context("fork")


class Numbers(Dataset):
    def __init__(self, size=20):
        self.size, self.level = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + 1000 * self.level

    def set_level(self, level):
        self.level = level


class Calls(Numbers):
    """Its samples are `read(self, index)`."""

    def __init__(self, read, size=20, **attributes):
        super().__init__(size)
        vars(self).update(attributes, read=read)

    def __getitem__(self, index):
        return self.read(self, index)


class Jitter:
    def __init__(self):
        self.scale = 1
        self.modern, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)

    def __call__(self):
        held = [self.modern.random(), self.legacy.rand(), self.python.random(), torch.rand((), generator=self.torch)]
        return [float(each) * self.scale for each in (*held, np.random.rand(), random.random(), torch.rand(()))]


class Noisy(Numbers):
    """Each sample is its number, and a draw from each of seven generators."""

    def __init__(self, size=20):
        super().__init__(size)
        self.transforms = [Jitter()]

    def __getitem__(self, index):
        draws = [value for transform in self.transforms for value in transform()]
        return torch.tensor([super().__getitem__(index), *draws], dtype=torch.float64)


class Counting(IterableDataset):
    def __init__(self, size=20):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class SplitsByWorker(Counting):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.size, info.num_workers) if info else range(self.size))


def pids(size=20):
    return Calls(lambda self, index: os.getpid(), size)


def listed(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [item for batch in listed(batches) for item in batch]


@contextlib.contextmanager
def as_rank(rank, world_size):
    """What torchrun sets. The loader never communicates, so one process can play each rank in turn."""
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size)):
        yield


def on_ranks(world_size, work):
    results = []
    for rank in range(world_size):
        with as_rank(rank, world_size):
            results.append(work(rank))
    return results


def epoch_by_rank(world_size, dataset, *arguments, **options):
    return on_ranks(world_size, lambda _: listed(nbddp.DataLoader(dataset, *arguments, **{"seed": 0, **options})))


def workers_of(loader):
    """Process ids, by worker."""
    return [member.process.pid for member in loader._running.executor.pool._handles]
