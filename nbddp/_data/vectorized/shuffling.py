"""The order of `shuffle=True`, in an array. Taking it from the sampler costs as much as reading small samples does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler

from ..random_streams import RandomStream
from .recognition import Unrecognised, require_plain_torch, unpatched

_BLOCK = 1024


class Permutation:
    """Draws from torch's global generator as a RandomSampler does."""

    def __init__(self, length: int) -> None:
        seed = int(torch.empty((), dtype=torch.int64).random_())
        self._order = torch.randperm(length, generator=torch.Generator().manual_seed(seed)).numpy()

    def __len__(self) -> int:
        return len(self._order)

    def part(self, start: int, stop: int, step: int) -> list[int]:
        return self._order[start:stop:step].tolist()  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[int]:
        return self.starting_at(0)

    def starting_at(self, start: int) -> Iterator[int]:
        order = self._order[start:]
        return itertools.chain.from_iterable(order[at : at + _BLOCK].tolist() for at in range(0, len(order), _BLOCK))


def is_plain(sampler: Any) -> bool:
    """Whether it yields a Permutation."""
    if type(sampler) is not RandomSampler or sampler.replacement or sampler.generator is not None:
        return False
    try:
        require_plain_torch()
        unpatched(RandomSampler, ("__iter__",))
    except Unrecognised:
        return False
    return len(sampler) == len(sampler.data_source) and _shuffles_alike()


@functools.cache
def _shuffles_alike() -> bool:
    ours = RandomStream(0).run(lambda: list(Permutation(32)))
    return ours == RandomStream(0).run(lambda: list(RandomSampler(range(32))))
