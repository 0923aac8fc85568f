"""Copy the objects' states to the host. This is all of a checkpoint that the training waits for."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.utils import find_state_dict_object

from .. import _optimizer_state, distributed
from .._compat.torch_sharded import local_optimizer
from .._compat.torch_tensors import is_dtensor, local_part
from .._fail_soft import cause
from . import object_states
from .host_memory import HostMemory
from .object_states import Place, Registered

# The first part of the keys that are no object's.
OWN = "nbddp"


@dataclass
class StagedEntry:
    place: Place
    # A tensor or a pickle. None for shards, and for what rank 0 is known to have too.
    data: torch.Tensor | bytes | None = None
    shards: list[tuple[WriteItem, torch.Tensor]] | None = None
    is_weight: bool = False


@dataclass
class StagedState:
    kinds: dict[str, str] = field(default_factory=dict)
    entries: dict[str, StagedEntry] = field(default_factory=dict)


def stage(registered: Mapping[str, Registered], random: dict[str, Any], memory: HostMemory | None) -> StagedState:
    """Without `memory`, no tensor is copied."""
    if memory is not None and torch.cuda.is_initialized():
        # Unlike a copy, this wait lets other threads run, and so an abort can end it.
        torch.cuda.synchronize()
    objects = {name: obj for name, each in registered.items() if (obj := each.get()) is not None}
    staged, found = StagedState(), dict[str, tuple[Place, Any]]()
    for name, obj in objects.items():
        state = object_states.state_of(obj)
        outline = object_states.take_apart(state, (name,), found)
        tensors = {key: found[key][1] for key in object_states.keys_in(outline) if torch.is_tensor(found[key][1])}
        layout = {
            "outline": outline,
            "shapes": object_states.shapes_of(obj, state),
            "on_gpu": [key for key, each in tensors.items() if not each.is_cpu],
            "sharded": {key: _dimensions(key, each) for key, each in tensors.items() if is_dtensor(each)},
        }
        object_states.take_apart(layout, (OWN, "layouts", name), found)
        staged.kinds[name] = object_states.kind_of(obj)
    object_states.take_apart(random, (OWN, "random", str(distributed.rank())), found)
    left_to_rank_0 = _replicated(registered, objects) if distributed.rank() else set()
    for key, (place, value) in found.items():
        entry = staged.entries[key] = StagedEntry(place, is_weight=isinstance(value, torch.nn.Parameter))
        if not object_states.is_dense(value):
            entry.data = _pickled(key, value)
        elif memory is None:
            continue
        elif is_dtensor(value):
            state = {key: value.detach()}
            items = create_default_local_save_plan(state, False).items
            entry.shards = [(each, memory.copy(find_state_dict_object(state, each.index))) for each in items]
        elif id(value) not in left_to_rank_0:
            entry.data = memory.copy(value)
    return staged


def likely_tensors(registered: Mapping[str, Registered]) -> list[torch.Tensor]:
    """Those of the models and optimizers that `stage` will copy. Their `state_dict` may not be safe to call yet."""
    objects = {name: obj for name, each in registered.items() if (obj := each.get()) is not None}
    left_to_rank_0 = _replicated(registered, objects) if distributed.rank() else set()
    found = []
    for obj in objects.values():
        if isinstance(obj, torch.optim.Optimizer):
            found += _optimizer_state.tensors_in(list(getattr(local_optimizer(obj), "state", {}).values()))
        else:
            found += object_states.weights_in(obj)
    return [local_part(each) for each in found if object_states.is_dense(each) and id(each) not in left_to_rank_0]


def _replicated(registered: Mapping[str, Registered], objects: Mapping[str, Any]) -> set[int]:
    """The ids of the weights that DistributedDataParallel keeps equal, and of their state in ordinary optimizers."""
    weights = {id(weight) for each in registered.values() for weight in each.replicated_weights()}
    optimizers = [each for each in objects.values() if type(each).__module__.startswith("torch.optim.")]
    states = [state for each in optimizers for key, state in getattr(each, "state", {}).items() if id(key) in weights]
    return weights | {id(value) for state in states for value in state.values()}


def _dimensions(key: str, tensor: Any) -> list[int | None]:
    if any(each.is_partial() for each in tensor.placements):
        raise TypeError(f"`{key}` is a DTensor that is yet to be reduced. Call redistribute() on it.")
    return [getattr(each, "dim", None) for each in tensor.placements]


def _pickled(key: str, value: Any) -> bytes:
    if torch.nn.parameter.is_lazy(value):
        return b""  # Only before the first step.
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"`{key}` cannot be pickled ({cause(error)}). Leave that part out of the state.") from error
