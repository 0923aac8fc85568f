"""Whole, ordinary models and optimizers from sharded ones, and the two halves of a ZeroRedundancyOptimizer's step.

Every rank must reduce the same ones, in the same order.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

from .registry import Feature
from .torch_tensors import SHARDING

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
# The packages whose hooks shard, gather and convert what goes through a module, or refuse it after a fault.
_FSDP_HOMES = ("torch.distributed.fsdp", "nbddp._rank.recovery")
_HOOK_HOMES = (*_FSDP_HOMES, "torch.distributed.tensor")
_FSDP_MARKS = ("__composable_api", "_fsdp", "_is_fsdp", "_flat_param")
_MARKS = (*_FSDP_MARKS, "_distribute_module_applied")

ZERO = Feature(
    "gathering ZeRO optimizers",
    "A pulled ZeroRedundancyOptimizer has no state. Consolidate it, and pull its state dict.",
    needs=[f"{_ZERO}:ZeroRedundancyOptimizer.optim", "torch.utils._pytree:tree_map_only"],
)
ZERO_STEPS = Feature(
    "recovering ZeRO optimizers",
    "After a fault in the step of a ZeroRedundancyOptimizer, wrap its model again.",
    needs=[f"{_ZERO}:ZeroRedundancyOptimizer.{name}" for name in ("_local_step", "_sync_params", "_overlap_with_ddp")],
)


def is_zero(optimizer: Any) -> bool:
    """For any object. An abstract class's own check would run the code of the object's metaclass."""
    kind = getattr(sys.modules.get(_ZERO), "ZeroRedundancyOptimizer", None)
    return kind is not None and type.__subclasscheck__(kind, type(optimizer))


def local_optimizer(optimizer: Any) -> Any:
    """The one that updates this rank's weights and has their state. Only ZeRO's is another than itself."""
    return vars(optimizer).get("optim", optimizer) if is_zero(optimizer) else optimizer


@ZERO_STEPS.or_else(False)
def steps_in_backward(zero: Any) -> bool:
    return bool(vars(zero).get("_overlap_with_ddp"))


@ZERO_STEPS.or_else(None)
def step_own_weights(zero: Any) -> None:
    zero._local_step()


@ZERO_STEPS.or_else(None)
def broadcast_own_weights(zero: Any) -> None:
    zero._sync_params()


def reduce_module(module: Any, with_data: bool) -> tuple[Any, ...] | None:
    """For one under FSDP or tensor parallelism. Its DTensors are gathered as they are pickled."""
    if "torch.distributed.tensor" not in sys.modules or not SHARDING.is_on:
        return None
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        with fsdp.FullyShardedDataParallel.summon_full_params(module, writeback=False):
            return copy.copy, (_unflattened(module, fsdp.FullyShardedDataParallel, {}, with_data),)
    own = vars(module)
    if not (own.keys() & {"_is_fsdp_managed_module", "_distribute_module_applied"} or _sharding_hooks(own)):
        return None
    return object.__new__, (_own_class(module),), _unsharded(own)


def reduce_without_fsdp(module: Any) -> tuple[Any, ...]:
    """Its tensor parallelism stays."""
    return object.__new__, (_own_class(module),), _unsharded(vars(module), _FSDP_HOMES, _FSDP_MARKS)


def whole_optimizer(optimizer: Any, with_data: bool) -> Any:
    """For a ZeroRedundancyOptimizer, one of the class that it wraps with all ranks' state. Else None."""
    # With `overlap_with_ddp` it wraps a functional optimizer, which could not step by itself.
    if not (is_zero(optimizer) and ZERO.is_on and hasattr(getattr(optimizer, "optim", None), "defaults")):
        return None
    import torch
    import torch.distributed as dist
    from torch.utils._pytree import tree_map_only

    local, group = optimizer.optim, optimizer.process_group
    weights = [weight for each in optimizer.param_groups for weight in each["params"]]
    own = {at: local.state[weight] for at, weight in enumerate(weights) if weight in local.state}
    # A rank that does not send the result needs only its outline, and may lack the memory for more.
    outlines: list[Any] = [None] * group.size()
    dist.all_gather_object(outlines, (with_data, tree_map_only(torch.Tensor, lambda _: torch.empty(0), own)), group)
    shares = [outline for _, outline in outlines]
    on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, own)
    for rank, (wants_data, _) in zip(dist.get_process_group_ranks(group), outlines, strict=True):
        if wants_data:
            dist.gather_object(on_cpu, shares if rank == dist.get_rank() else None, rank, group)
    whole = copy.copy(local)
    vars(whole).update({name: value for name, value in vars(local).items() if isinstance(value, bool | int | float)})
    whole.param_groups = [
        options | each for options, each in zip(local.param_groups, optimizer.param_groups, strict=True)
    ]
    whole.state = copy.copy(local.state)
    whole.state.clear()
    states = {at: state for share in shares for at, state in share.items()}
    whole.state.update((weights[at], states[at]) for at in sorted(states))
    return whole


def _own_class(module: Any) -> type:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return type(module).__bases__[1] if fsdp and isinstance(module, fsdp.FSDPModule) else type(module)


def _sharding_hooks(attributes: dict[str, Any], homes: tuple[str, ...] = _HOOK_HOMES) -> set[Any]:
    tables = (value for name, value in attributes.items() if name.endswith("_hooks") and isinstance(value, dict))
    hooks = (item for table in tables for item in table.items())
    return {key for key, hook in hooks if str(getattr(hook, "__module__", "")).startswith(homes)}


def _unsharded(
    attributes: dict[str, Any], homes: tuple[str, ...] = _HOOK_HOMES, marks: tuple[str, ...] = _MARKS
) -> dict[str, Any]:
    state, ours = {}, _sharding_hooks(attributes, homes)
    for name, value in attributes.items():
        if "_hooks" in name and isinstance(value, dict):
            state[name] = type(value)(item for item in value.items() if item[0] not in ours)
        elif not name.startswith(marks):
            state[name] = value
    return state


def _unflattened(module: Any, wrapper: type, copies: dict[int, Any], with_data: bool) -> Any:
    import torch

    if isinstance(module, wrapper):
        return _unflattened(module.module, wrapper, copies, with_data)  # type: ignore[attr-defined]
    plain: Any = object.__new__(type(module))
    vars(plain).update(_unsharded(vars(module)), _parameters={}, _modules={})
    for name, weight in module._parameters.items():
        if weight is not None and id(weight) not in copies:
            data = weight.detach().to("cpu", copy=True) if with_data else torch.empty(0, dtype=weight.dtype)
            copies[id(weight)] = torch.nn.Parameter(data, weight.requires_grad)
        plain._parameters[name] = copies.get(id(weight))
    for name, child in module._modules.items():
        plain._modules[name] = None if child is None else _unflattened(child, wrapper, copies, with_data)
    return plain
