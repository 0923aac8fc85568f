"""Lightning loads a loader's state even if it goes on with a new epoch, as after `limit_train_batches`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .registry import Feature

RESUMING = {
    package: Feature(
        f"resuming a loader in {package}",
        "If an epoch ends before its loader does, a resumed Trainer's first epoch has only the batches that were left.",
        needs=[f"{package}.loops.fit_loop:_FitLoop._combined_loader_states_to_load"],
        patches=[f"{package}.loops.fit_loop:_FitLoop._load_combined_loader_states"],
    )
    for package in ("lightning.pytorch", "pytorch_lightning")
}


def install(at_next_epoch: Callable[[Any], Any]) -> None:
    for package, feature in RESUMING.items():
        feature.patch_once_imported(package, {feature.patches[0]: functools.partial(_wrap, feature, at_next_epoch)})


def _wrap(feature: Feature, at_next_epoch: Callable[[Any], Any], stock: Any) -> Any:
    @feature.or_else(None)
    def move_on(loop: Any) -> None:
        if loop.epoch_loop.batch_progress.is_last_batch:
            loop._combined_loader_states_to_load = list(map(at_next_epoch, loop._combined_loader_states_to_load))

    @functools.wraps(stock)
    def load(loop: Any) -> None:
        move_on(loop)
        stock(loop)

    return load
