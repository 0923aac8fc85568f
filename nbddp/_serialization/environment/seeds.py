"""torch's seed: notice each time that it is set, and derive a rank's random streams from it."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator

from ..._compat import torch_seeding

_seedings = 0


def current() -> tuple[int, int]:
    """torch's seed, and how often one has been set since the first call of this."""
    import torch

    _start_counting()
    return torch.initial_seed(), _seedings


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For code whose seeding is undone afterwards."""
    global _seedings
    before = _seedings
    try:
        yield
    finally:
        _seedings = before


def stop_counting() -> None:
    torch_seeding.SEEDING.unpatch()
    _start_counting.cache_clear()


def derive(seed: int, rank: int) -> None:
    """Give this rank global streams of its own."""
    import numpy as np
    import torch

    for_torch, for_numpy, for_python = np.random.SeedSequence([seed, rank]).generate_state(3).tolist()
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


@functools.cache
def _start_counting() -> None:
    def count() -> None:
        global _seedings
        _seedings += 1

    torch_seeding.on_each_seeding(count)
