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


def on_each_seeding(callback: Callable[[], None]) -> None:
    def wrap(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def manual_seed_all(*args: object, **kwargs: object) -> None:
            callback()
            stock(*args, **kwargs)

        return manual_seed_all

    SEEDING.patch(_EXPORTED, wrap)
    SEEDING.patch(_DEFINED, lambda _: sys.modules["torch.cuda"].manual_seed_all)
