"""If Lightning resumes with a new epoch, it loads no loader's state, or one that is still in the last epoch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .registry import Feature

_LOOP = "loops.fit_loop:_FitLoop"
RESUMING = {
    package: Feature(
        f"resuming a loader in {package}",
        "A Trainer that resumes at the start of an epoch may shuffle otherwise than it would have, or cut it short.",
        needs=[f"{package}.{_LOOP}.{name}" for name in ("_combined_loader", "_combined_loader_states_to_load")],
        patches=[f"{package}.{_LOOP}._load_combined_loader_states"],
    )
    for package in ("lightning.pytorch", "pytorch_lightning")
}


def install(load_at_next_epoch: Callable[[Any, Any], None]) -> None:
    """That gets each loader that has a state, and its state."""
    for package, feature in RESUMING.items():
        wrap = functools.partial(_wrap, feature, load_at_next_epoch)
        feature.patch_once_imported(package, {feature.patches[0]: wrap})


def _wrap(feature: Feature, load_at_next_epoch: Callable[[Any, Any], None], stock: Any) -> Any:
    @feature.or_else([])
    def states_for_new_epoch(loop: Any) -> list[tuple[Any, Any]]:
        states = loop._combined_loader_states_to_load
        if not states or (loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch):
            return []
        if not loop.restarting:
            loop._combined_loader_states_to_load = []
        loaders = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
        return list(zip(loaders, states, strict=True)) if len(loaders) == len(states) else []

    @functools.wraps(stock)
    def load(loop: Any) -> None:
        states = states_for_new_epoch(loop)
        stock(loop)
        for loader, state in states:
            load_at_next_epoch(loader, state)

    return load
