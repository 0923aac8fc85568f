"""A sharded model of which a lost rank had a part. It keeps its shape, so that a checkpoint can be loaded into it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ... import _model_registry, _optimizer_state
from ..._compat import torch_resharding
from ..._introspect import reach
from ..._wording import listing
from ...errors import NbddpError
from ..recovery import spoiled
from . import holdings

WHY = "a rank that held some of its shards was lost. Load a checkpoint into it, or make it anew."


def mark() -> None:
    """On all ranks, once the new ones have their variables."""
    guarded: set[int] = set()
    for name, value in holdings.variables().items():
        held = list(reach.reachable([value]))
        if not (shards := [obj for obj in held if _is_shard(obj)]):
            continue
        models = [
            obj for obj in held if issubclass(type(obj), torch.nn.Module) and any(map(_is_shard, obj.parameters()))
        ]
        # FSDP holds further shards, which a checkpoint does not overwrite.
        spoiled.mark([weight for model in models for weight in model.parameters() if _is_shard(weight)] or shards, WHY)
        optimizers = [obj for obj in held if _model_registry.has_state(obj)]
        for optimizer in optimizers:
            spoiled.mark(filter(_is_shard, _optimizer_state.tensors_in(list(optimizer.state.values()))), WHY)
        for each in (*models, *optimizers):
            if id(each) not in guarded and spoiled.reason(each):
                guarded.add(id(each))
                _refuse_use(name, each)


def still_lost() -> list[str]:
    """A line for the variables with shards that no checkpoint has restored."""
    held = {name: list(reach.reachable([value])) for name, value in holdings.variables().items()}
    names = [f"`{name}`" for name, parts in held.items() if spoiled.reason(list(filter(_is_shard, parts))) == WHY]
    return [f"{listing(names)} cannot be used: {WHY}"] if names else []


def _is_shard(obj: object) -> bool:
    return issubclass(type(obj), torch.Tensor) and torch_resharding.is_sharded(obj)


def _refuse_use(name: str, value: Any) -> None:
    if issubclass(type(value), torch.nn.Module):
        value.register_forward_pre_hook(UseGuard(name), prepend=True)
    else:
        value.register_step_pre_hook(UseGuard(name))
        value.register_load_state_dict_post_hook(_note_load)


def _note_load(optimizer: Any) -> None:
    """torch's checkpoints write into the local parts, and then hand the optimizer its own tensors back."""
    for tensor in _optimizer_state.tensors_in(list(optimizer.state.values())):
        torch.autograd.graph.increment_version(tensor)


class UseGuard:
    """A hook that raises for as long as its model or optimizer is spoiled.

    It stays afterwards, since an optimizer's hooks cannot be removed while they run.
    """

    def __init__(self, name: str) -> None:
        self._name, self._is_armed = name, True

    def __call__(self, owner: Any, *_: object) -> None:
        if self._is_armed and spoiled.reason(owner) == WHY:
            raise NbddpError(f"`{self._name}` cannot be used: {WHY}")
        self._is_armed = False

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)


def _nothing(*_: object) -> None:
    """What a copy of a guard does."""
