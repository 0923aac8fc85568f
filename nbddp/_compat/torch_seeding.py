"""The patch by which nbddp notices that torch was seeded, even with the seed that it had."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

from .registry import Feature

# torch.manual_seed looks this function up at each call, however it was itself imported. Pickle needs the second.
_EXPORTED, _DEFINED = "torch.cuda:manual_seed_all", "torch.cuda.random:manual_seed_all"

SEEDING = Feature(
    "noticing seeds",
    "Setting the same seed again does not restart the random streams of ranks and loaders.",
    patches=[_EXPORTED, _DEFINED],
)
FIRST_SEED = Feature(
    "knowing whether torch was seeded",
    "A seed that NumPy or `random` got before nbddp was loaded does not reach the ranks. Set it again.",
    needs=["torch.cuda:_lazy_seed_tracker.manual_seed_all_cb"],
)


@FIRST_SEED.or_else(True)
def was_seeded() -> bool:
    """Also before nbddp was loaded. True if that cannot be known."""
    import torch

    # The seed that torch picks itself has 64 random bits. Seeds for the GPUs are queued until CUDA is in use.
    is_queued = torch.cuda._lazy_seed_tracker.manual_seed_all_cb is not None
    return torch.initial_seed() < 2**32 or is_queued or torch.cuda.is_initialized()


def on_each_seeding(callback: Callable[[], None]) -> None:
    def wrap(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def manual_seed_all(*args: object, **kwargs: object) -> None:
            callback()
            stock(*args, **kwargs)

        return manual_seed_all

    SEEDING.patch(_EXPORTED, wrap)
    SEEDING.patch(_DEFINED, lambda _: sys.modules["torch.cuda"].manual_seed_all)
