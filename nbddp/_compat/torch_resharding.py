"""Deal sharded models and optimizers out to other ranks: fully_shard over one dimension, and ZeRO."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import torch_sharded
from .registry import Feature
from .relocation import NotRelocatable, Reduction

_FSDP = "torch.distributed.fsdp._fully_shard"
_GROUP = f"{_FSDP}._fsdp_param_group:FSDPParamGroup"
RESHARDING = Feature(
    "dealing shards out anew",
    "New ranks do not get a sharded model. Make it again, and load a checkpoint into it.",
    needs=[
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        *(f"{_FSDP}._fsdp_state:FSDPState.{name}" for name in ("_fsdp_param_group", "_mp_policy", "_modules")),
        *(f"{_GROUP}.{name}" for name in ("fsdp_params", "mesh_info", "post_forward_mesh_info", "offload_policy")),
        "torch.distributed.optim:ZeroRedundancyOptimizer._optim_defaults",
    ],
)
# What the setters of FSDPModule change.
_SWITCHES = (
    *("gradient_divide_factor", "reduce_scatter_reduce_op", "force_sum_reduction_for_comms"),
    *("reshard_after_backward", "unshard_in_backward", "reduce_scatter_unused_params"),
)
# As `whole`, for a pickle that only finds out what there is to gather.
ANYTHING: dict[int, Any] = {}


def _is_a(obj: object, module: str, name: str) -> bool:
    """An abstract class's own check would run the code of the object's metaclass."""
    kind = getattr(sys.modules.get(f"torch.distributed.{module}"), name, None)
    return kind is not None and type.__subclasscheck__(kind, type(obj))


def is_fully_sharded(obj: object) -> bool:
    return _is_a(obj, "fsdp", "FSDPModule")


def is_sharded(obj: object) -> bool:
    """Whether each rank has only a part of it. A module under fully_shard merely holds such tensors."""
    return (
        _is_a(obj, "tensor", "DTensor") or torch_sharded.is_zero(obj) or _is_a(obj, "fsdp", "FullyShardedDataParallel")
    )


def gather(obj: Any, keeps: bool) -> Any:
    """On all ranks at once."""
    if torch_sharded.is_zero(obj):
        return dict(torch_sharded.whole_optimizer(obj, keeps).state)
    whole = obj.detach().full_tensor()
    return whole.cpu() if keeps else None


def reduce(obj: Any, whole: dict[int, Any] | None) -> Reduction:
    """`whole` has what was gathered, by id. Without it, tensors load filled with NaN."""
    import torch

    if not (RESHARDING.is_on and (torch_sharded.is_zero(obj) or isinstance(obj, torch.Tensor))):
        raise NotRelocatable("is sharded in a way that torch cannot deal out anew")
    if whole is not ANYTHING and (torch_sharded.is_zero(obj) if whole is None else id(obj) not in whole):
        raise NotRelocatable("is sharded, and some of its shards cannot be had")
    gathered = whole.get(id(obj)) if whole else None
    if torch_sharded.is_zero(obj):
        if not hasattr(getattr(obj, "optim", None), "defaults"):
            raise NotRelocatable("steps inside the backward pass, and must be made again")
        options = {"process_group": obj.process_group, "parameters_as_bucket_view": obj.parameters_as_bucket_view}
        state = obj.param_groups, type(obj.optim), options | obj._optim_defaults, gathered
        return object.__new__, (type(obj),), state, None, None, _set_up_zero
    full = gathered if gathered is not None else torch.full((), torch.nan).to(obj.dtype).expand(obj.shape)
    if isinstance(obj, torch.nn.Parameter):
        return _parameter, (full, obj.requires_grad)
    return _distributed, (full, obj.device_mesh, tuple(obj.placements), obj.device.type == "cpu")


def reduce_module(module: Any) -> Reduction | None:
    """Without its sharding, which `sharding_steps` does again."""
    import torch

    own = [weight for weight in vars(module).get("_parameters", {}).values() if isinstance(weight, torch.Tensor)]
    is_managed = vars(module).get("_is_fsdp_managed_module")
    if "_distribute_module_applied" in vars(module) or (not is_managed and any(map(is_sharded, own))):
        raise NotRelocatable("is under tensor parallelism, whose plan torch does not keep")
    if is_fully_sharded(module):
        if not RESHARDING.is_on:
            raise NotRelocatable("is sharded in a way that torch cannot deal out anew")
        module.reshard()
        if group := module._get_fsdp_state()._fsdp_param_group:
            reduce_mesh(group.mesh_info.mesh, object)
    return torch_sharded.reduce_module(module, True) if is_managed or is_fully_sharded(module) else None


def reduce_mesh(mesh: Any, device: Callable[[], Any]) -> Reduction:
    import torch.distributed as dist

    if mesh.ndim != 1 or mesh.size() != dist.get_world_size():
        raise NotRelocatable("is on a device mesh other than one row of all ranks")
    return _mesh, (mesh.get_group(), mesh.device_type, device, mesh.mesh_dim_names)


def sharding_steps(modules: list[Any]) -> list[Reduction]:
    """The calls of fully_shard that made these, inner ones first. Their weights must not be unsharded."""
    states = {id(state): state for module in modules if (state := module._get_fsdp_state())}.values()
    steps: list[Reduction] = []
    for state in sorted(states, key=lambda state: max(len(list(each.modules())) for each in state._modules)):
        options, switches, dims = {"mp_policy": state._mp_policy}, {}, []
        if group := state._fsdp_param_group:
            after = group.post_forward_mesh_info
            options |= {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
            if not getattr(state, "_auto_reshard_after_forward", False):
                options["reshard_after_forward"] = after is not None
            switches = {name: value for name in _SWITCHES if type(value := getattr(group, name, None)) in (bool, float)}
            dims = [(each.sharded_param, each.fsdp_placement) for each in group.fsdp_params]
        ignored = [weight for each in state._modules for weight in each.parameters() if not is_sharded(weight)]
        steps.append((_fully_shard, (list(state._modules), options, switches, dims, ignored)))
    return steps


def _fully_shard(modules: list[Any], options: dict[str, Any], switches: Any, dims: Any, ignored: list[Any]) -> None:
    from torch.distributed.fsdp import fully_shard

    placements = {id(weight): placement for weight, placement in dims}
    options |= {"ignored_params": set(ignored)} if ignored else {}
    fully_shard(modules if modules[1:] else modules[0], shard_placement_fn=lambda w: placements.get(id(w)), **options)
    if group := modules[0]._get_fsdp_state()._fsdp_param_group:
        vars(group).update(switches)


def _parameter(full: Any, requires_grad: bool) -> Any:
    import torch

    return torch.nn.Parameter(full.contiguous(), requires_grad)


def _distributed(full: Any, mesh: Any, placements: tuple[Any, ...], on_cpu: bool) -> Any:
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(full.contiguous(), mesh, placements, src_data_rank=None)
    return shard.cpu() if on_cpu else shard


def _mesh(group: Any, kind: str, device: Callable[[], Any], names: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group, kind if kind == "cpu" else device().type, mesh_dim_names=names)


def _set_up_zero(optimizer: Any, state: tuple[Any, ...]) -> None:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    groups, kind, options, gathered = state
    ZeroRedundancyOptimizer.__init__(optimizer, groups, kind, **options)
    own = (weight for group in optimizer.optim.param_groups for weight in group["params"])
    optimizer.optim.state.update((weight, gathered[weight]) for weight in own if weight in gathered)
