"""Deal sharded models and optimizers out to other ranks: fully_shard, tensor parallelism and ZeRO."""

from __future__ import annotations

import sys
from typing import Any

from . import torch_fsdp, torch_sharded
from .registry import Feature
from .relocation import NotRelocatable, Reduction
from .torch_tensors import is_dtensor

_FSDP = "torch.distributed.fsdp._fully_shard"
_GROUP = f"{_FSDP}._fsdp_param_group:FSDPParamGroup"
_WEIGHT = f"{_FSDP}._fsdp_param:FSDPParam"
_MESH = "torch.distributed.device_mesh"
RESHARDING = Feature(
    "dealing shards out anew",
    "New ranks do not get a sharded model. Make it again, and load a checkpoint into it.",
    needs=[
        "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
        *(f"{_FSDP}._fsdp_state:FSDPState.{name}" for name in ("_fsdp_param_group", "_mp_policy", "_modules")),
        *(f"{_GROUP}.{name}" for name in ("fsdp_params", "mesh_info", "post_forward_mesh_info", "offload_policy")),
        f"{_WEIGHT}._unsharded_dtensor_spec|{_WEIGHT}._tp_spec",
        f"{_MESH}:DeviceMesh._get_root_mesh|{_MESH}:_mesh_resources.get_root_mesh",
        f"{_MESH}:DeviceMesh._dim_group_names|{_MESH}:DeviceMesh._dim_group_infos",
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


def is_mesh(obj: object) -> bool:
    return _is_a(obj, "device_mesh", "DeviceMesh")


def is_tensor_parallel(module: Any) -> bool:
    return "_distribute_module_applied" in vars(module)


def root_mesh(mesh: Any) -> Any:
    """The one that it is a slice of, or else itself."""
    if not RESHARDING.is_on:
        return mesh
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules[_MESH]._mesh_resources.get_root_mesh(mesh)


@RESHARDING.or_else(None)
def set_groups(mesh: Any, groups: list[Any]) -> None:
    """To others of the same ranks."""
    names = [each.group_name for each in groups]
    if "_dim_group_infos" in vars(mesh):
        mesh._dim_group_infos = [(*each[:2], name) for each, name in zip(mesh._dim_group_infos, names, strict=True)]
    else:
        mesh._dim_group_names = names
    vars(root_mesh(mesh)).get("_pg_registry", {}).update(zip(names, groups, strict=True))


@RESHARDING.or_else(None)
def follow_meshes(modules: list[Any]) -> None:
    """fully_shard has kept the groups that its mesh had then."""
    for group in (each for module in modules for each in torch_fsdp.param_groups(module._get_fsdp_state())):
        for use in ("shard", "replicate"):
            if (dim := getattr(info := group.mesh_info, f"{use}_mesh_dim")) is not None:
                setattr(info, f"{use}_process_group", info.mesh.get_group(dim))


def is_sharded(obj: object) -> bool:
    """Whether each rank has only a part of it. A module under fully_shard merely holds such tensors."""
    return is_dtensor(obj) or torch_sharded.is_zero(obj) or _is_a(obj, "fsdp", "FullyShardedDataParallel")


def gather(obj: Any, keeps: bool) -> Any:
    """On all ranks at once."""
    if torch_sharded.is_zero(obj):
        return dict(torch_sharded.whole_optimizer(obj, keeps).state)
    whole = obj.detach().full_tensor()
    return whole.cpu() if keeps else None


def reduce(obj: Any, whole: dict[int, Any] | None, before_fsdp: dict[int, Any]) -> Reduction:
    """`whole` has what was gathered, by id. Without it, tensors load filled with NaN, and ZeRO without its state."""
    import torch

    if not (RESHARDING.is_on and (torch_sharded.is_zero(obj) or isinstance(obj, torch.Tensor))):
        raise NotRelocatable("is sharded in a way that torch cannot deal out anew")
    if whole is not None and whole is not ANYTHING and id(obj) not in whole:
        raise NotRelocatable("is sharded, and some of its shards cannot be had")
    gathered = whole.get(id(obj)) if whole else None
    if torch_sharded.is_zero(obj):
        if not hasattr(getattr(obj, "optim", None), "defaults"):
            raise NotRelocatable("steps inside the backward pass, and must be made again")
        options = {"process_group": obj.process_group, "parameters_as_bucket_view": obj.parameters_as_bucket_view}
        state = obj.param_groups, type(obj.optim), options | obj._optim_defaults, gathered or {}
        return object.__new__, (type(obj),), state, None, None, _set_up_zero
    full = gathered if gathered is not None else torch.full((), torch.nan).to(obj.dtype).expand(obj.shape)
    layout = obj.device_mesh, tuple(obj.placements)
    if isinstance(obj, torch.nn.Parameter):
        return _parameter, (full, obj.requires_grad, before_fsdp.get(id(obj), layout))
    return _distributed, (full, *layout, obj.device.type == "cpu")


def reduce_module(module: Any, size: int, is_alone: bool) -> Reduction | None:
    """For `size` ranks, without its fully_shard, which `sharding_steps` does again.

    Tensor parallelism is no more than DTensors and hooks, which are copied. `is_alone` is for a rank whose peers keep
    their own modules.
    """
    for weight in filter(is_dtensor, module.parameters(False) if is_tensor_parallel(module) else ()):
        # Layers take their neighbours' outputs to be split evenly.
        if weight.device_mesh.ndim == 1 and (split := weight.placements[0]).is_shard():
            length = weight.size(split.dim)
            if length % size and size != sys.modules["torch.distributed"].get_world_size():
                raise NotRelocatable(
                    f"has a tensor-parallel layer {length} wide, which {size} ranks cannot split evenly"
                )
    if is_fully_sharded(module):
        if not RESHARDING.is_on:
            raise NotRelocatable("is sharded in a way that torch cannot deal out anew")
        module.reshard()
        state = module._get_fsdp_state()
        if len(torch_fsdp.param_groups(state)) > 1:
            raise NotRelocatable("is sharded over several meshes in one call of fully_shard")
        if group := state._fsdp_param_group:
            if getattr(group.mesh_info, "dp_mesh_dims", None):
                raise NotRelocatable("is sharded with dp_mesh_dims")
            if is_alone and group.post_forward_mesh_info not in (None, group.mesh_info):
                raise NotRelocatable("has a number as its reshard_after_forward")
    elif "_is_fsdp_managed_module" not in vars(module):
        return None
    return torch_sharded.reduce_without_fsdp(module)


def layouts_before_fsdp(modules: list[Any]) -> dict[int, Any]:
    """By the id of each weight of fully_shard: its mesh and placements before that, or None if it was whole."""
    found = {}
    for group in filter(None, (module._get_fsdp_state()._fsdp_param_group for module in modules)):
        for each in group.fsdp_params:
            spec = vars(each).get("_unsharded_dtensor_spec") or vars(each).get("_tp_spec")
            found[id(each.sharded_param)] = spec and (spec.mesh, tuple(spec.placements))
    return found


def sharding_steps(modules: list[Any]) -> list[Reduction]:
    """The calls of fully_shard that made these, inner ones first. Their weights must not be unsharded."""
    states = {id(state): state for module in modules if (state := module._get_fsdp_state())}.values()
    steps: list[Reduction] = []
    managed = layouts_before_fsdp(modules)
    for state in sorted(states, key=lambda state: max(len(list(each.modules())) for each in state._modules)):
        options, switches, dims = {"mp_policy": state._mp_policy}, {}, []
        if group := state._fsdp_param_group:
            after = group.post_forward_mesh_info
            options |= {"mesh": group.mesh_info.mesh, "offload_policy": group.offload_policy}
            if not getattr(state, "_auto_reshard_after_forward", False):
                options["reshard_after_forward"] = after is not None
            switches = {name: value for name in _SWITCHES if type(value := getattr(group, name, None)) in (bool, float)}
            dims = [(each.sharded_param, each.fsdp_placement) for each in group.fsdp_params]
        ignored = [weight for each in state._modules for weight in each.parameters() if id(weight) not in managed]
        steps.append((_fully_shard, (list(state._modules), options, switches, dims, ignored)))
    return steps


def _fully_shard(modules: list[Any], options: dict[str, Any], switches: Any, dims: Any, ignored: list[Any]) -> None:
    from torch.distributed.fsdp import fully_shard

    placements = {id(weight): placement for weight, placement in dims}
    options |= {"ignored_params": set(ignored)} if ignored else {}
    fully_shard(modules if modules[1:] else modules[0], shard_placement_fn=lambda w: placements.get(id(w)), **options)
    if group := modules[0]._get_fsdp_state()._fsdp_param_group:
        vars(group).update(switches)


def _parameter(full: Any, requires_grad: bool, layout: tuple[Any, Any] | None) -> Any:
    import torch

    return torch.nn.Parameter(_distributed(full, *layout, False) if layout else full.contiguous(), requires_grad)


def _distributed(full: Any, mesh: Any, placements: tuple[Any, ...], on_cpu: bool) -> Any:
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(full.contiguous(), mesh, placements, src_data_rank=None)
    return shard.cpu() if on_cpu else shard


def _set_up_zero(optimizer: Any, state: tuple[Any, ...]) -> None:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    groups, kind, options, gathered = state
    ZeroRedundancyOptimizer.__init__(optimizer, groups, kind, **options)
    own = (weight for group in optimizer.optim.param_groups for weight in group["params"])
    optimizer.optim.state.update((weight, gathered[weight]) for weight in own if weight in gathered)
