"""torch's seed: notice each time that it is set, and derive a rank's random streams from it."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

_seedings = 0
_stock_seed_all: Callable[[int], None] | None = None


def current() -> tuple[int, int]:
    """torch's seed, and how often one has been set since the first call of this."""
    import torch

    _count()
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
    global _stock_seed_all
    if _stock_seed_all:
        _put_seed_all(_stock_seed_all)
        _stock_seed_all = None


def derive(seed: int, rank: int) -> None:
    """Give this rank global streams of its own."""
    import numpy as np
    import torch

    for_torch, for_numpy, for_python = np.random.SeedSequence([seed, rank]).generate_state(3).tolist()
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def _count() -> None:
    # torch.manual_seed looks this function up at each call, however it was itself imported.
    import torch

    global _stock_seed_all
    if _stock_seed_all:
        return
    stock = _stock_seed_all = torch.cuda.manual_seed_all

    @functools.wraps(stock)
    def manual_seed_all(seed: int) -> None:
        global _seedings
        _seedings += 1
        stock(seed)

    _put_seed_all(manual_seed_all)


def _put_seed_all(function: Any) -> None:
    import torch

    torch.cuda.manual_seed_all = torch.cuda.random.manual_seed_all = function
