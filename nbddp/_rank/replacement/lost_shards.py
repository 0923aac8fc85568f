"""A sharded model of which a lost rank had a part. It keeps its shape, so that a checkpoint can be loaded into it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ... import _optimizer_state
from ..._compat import torch_resharding
from ..._introspect import reach
from ..._wording import listing
from ...errors import NbddpError
from ..recovery import spoiled
from . import holdings

WHY = "a rank that held some of its shards was lost. Load a checkpoint into it, or make it anew."


def mark() -> list[str]:
    """On all ranks, once the new ones have their variables. Returns lines for the user.

    All ranks have the same sharded objects again at this point, so this is where a checkpoint can restore them.
    """
    names = []
    for name, value in holdings.variables().items():
        if issubclass(type(value), torch.nn.Module | torch.optim.Optimizer):
            held = list(reach.reachable([value]))
            if shards := [
                obj for obj in held if issubclass(type(obj), torch.Tensor) and torch_resharding.is_sharded(obj)
            ]:
                is_model = issubclass(type(value), torch.nn.Module)
                spoiled.mark(value.parameters() if is_model else shards, WHY)
                _refuse_use(name, value)
                names.append(f"`{name}`")
    return [f"{listing(names)} cannot be used: {WHY}"] if names else []


def _refuse_use(name: str, value: Any) -> None:
    guard = UseGuard(name)
    if issubclass(type(value), torch.nn.Module):
        guard.handle = value.register_forward_pre_hook(guard, prepend=True)
    else:
        guard.handle = value.register_step_pre_hook(guard)
        value.register_load_state_dict_post_hook(_note_load)


def _note_load(optimizer: Any) -> None:
    """torch's checkpoints write into the local parts, and then hand the optimizer its own tensors back."""
    for tensor in _optimizer_state.tensors_in(list(optimizer.state.values())):
        torch.autograd.graph.increment_version(tensor)


class UseGuard:
    """A hook that raises for as long as its model or optimizer is spoiled, and then removes itself."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.handle: Any = None

    def __call__(self, owner: Any, *_: object) -> None:
        if spoiled.reason(owner) == WHY:
            raise NbddpError(f"`{self._name}` cannot be used: {WHY}")
        if self.handle:
            self.handle.remove()

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)


def _nothing(*_: object) -> None:
    """What a copy of a guard does."""
