"""What a lost rank had a part of. It keeps its shape, so that a checkpoint can be loaded into it."""

from __future__ import annotations

from typing import Any

import torch

from ... import _model_registry, _optimizer_state
from ..._compat import torch_sharded
from ..._compat.torch_tensors import is_dtensor
from ..._introspect import reach
from ..._wording import listing
from ..recovery import sharded_models, spoiled
from . import holdings

WHY = "a rank that held some of its shards was lost. Load a checkpoint into it, or make it anew."
# Only tensors can be spoiled, and on a new rank ZeRO has none but the weights, which are whole. So it is given one.
_STAND_IN = "_nbddp_lost_state"


def mark() -> None:
    """On all ranks, once the new ones have their variables."""
    for value in holdings.variables().values():
        held = list(reach.reachable([value]))
        if shards := list(filter(is_dtensor, held)):
            models = [obj for obj in held if issubclass(type(obj), torch.nn.Module)]
            weights = [weight for model in models for weight in _model_registry.parameters(model).values()]
            # FSDP holds further shards, which a checkpoint does not overwrite.
            spoiled.mark({id(each): each for each in weights if is_dtensor(each)}.values() or shards, WHY)
        for optimizer in filter(_model_registry.has_state, held):
            _mark_state(optimizer)
    sharded_models.refuse_spoiled()


def still_lost() -> list[str]:
    """A line for the variables with shards that no checkpoint has restored."""
    held = {name: list(filter(_is_part, reach.reachable([value]))) for name, value in holdings.variables().items()}
    names = [f"`{name}`" for name, parts in held.items() if spoiled.reason(parts) == WHY]
    return [f"{listing(names)} cannot be used: {WHY}"] if names else []


def _is_part(obj: object) -> bool:
    return is_dtensor(obj) or torch_sharded.is_zero(obj)


def _mark_state(optimizer: Any) -> None:
    if torch_sharded.is_zero(optimizer):
        lost = [vars(optimizer).setdefault(_STAND_IN, torch.zeros(1, device="cpu"))]
    else:
        lost = list(filter(is_dtensor, _state_tensors(optimizer)))
    if lost:
        spoiled.mark(lost, WHY)
        optimizer.register_load_state_dict_post_hook(_note_load)


def _note_load(optimizer: Any) -> None:
    """torch's checkpoints write into the local parts, and then hand the optimizer its own tensors back."""
    vars(optimizer).pop(_STAND_IN, None)
    for tensor in _state_tensors(optimizer):
        torch.autograd.graph.increment_version(tensor)


def _state_tensors(optimizer: Any) -> list[Any]:
    return _optimizer_state.tensors_in(list(optimizer.state.values()))
