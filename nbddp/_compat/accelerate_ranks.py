"""Copy an Accelerator and what it has prepared from one rank to another."""

from __future__ import annotations

import sys
from typing import Any

from . import accelerate
from .registry import Feature
from .relocation import NotRelocatable, Reduction

_SHARDS = ("BatchSamplerShard", "IterableDatasetShard")
_KEPT = ("scaler", "native_amp", "_models", "_optimizers", "_schedulers", "_dataloaders")
BETWEEN_RANKS = Feature(
    "copying accelerate's objects to a new rank",
    "After a rank was replaced, make the Accelerator again, and prepare everything anew.",
    needs=[
        *(f"accelerate.data_loader:{kind}.{name}" for kind in _SHARDS for name in ("process_index", "num_processes")),
        *(f"accelerate:Accelerator.{name}" for name in _KEPT),
    ],
)


def _is_a(obj: object, module: str, *names: str) -> bool:
    found = vars(sys.modules.get(f"accelerate.{module}", sys))
    return any(name in found and type.__subclasscheck__(found[name], type(obj)) for name in names)


def is_part(obj: object) -> bool:
    """Whether it is an Accelerator, or a loader that one has prepared."""
    return _is_a(obj, "accelerator", "Accelerator") or _is_a(obj, "data_loader", "DataLoaderStateMixin")


def reduce(obj: Any, is_resized: bool) -> Reduction | None:
    """What describes the process is made anew, and all that was prepared stays so."""
    if "accelerate" not in sys.modules:
        return None
    if _is_a(obj, "accelerator", "Accelerator"):
        if not (BETWEEN_RANKS.is_on and accelerate.RELOCATION.is_on):
            raise NotRelocatable("is from a version of accelerate that nbddp does not know")
        if obj.log_with or obj.state.distributed_type.value in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            raise NotRelocatable("has trackers or a plugin that were set up for one rank, and must be made again")
        make, arguments, own = accelerate.REDUCERS["accelerate.accelerator:Accelerator"](obj, False)  # type: ignore[misc]
        return make, arguments, own | {name: getattr(obj, name) for name in _KEPT}
    if _is_a(obj, "state", "AcceleratorState"):
        return type(obj), (vars(obj).get("_mixed_precision"), vars(obj).get("_cpu", False))
    if _is_a(obj, "state", "PartialState"):
        return accelerate.REDUCERS["accelerate.state:PartialState"](obj, False)
    if _is_a(obj, "state", "GradientState"):
        return type(obj), ()
    if _is_a(obj, "data_loader", *_SHARDS):
        if is_resized and obj.split_batches:
            raise NotRelocatable("splits each batch for another number of ranks, and must be prepared again")
        return object.__new__, (type(obj),), vars(obj), None, None, _set_up_shard
    if _is_a(obj, "utils.operations", "ConvertOutputsToFp32"):
        return type(obj), (obj.model_forward,)
    return None


def _set_up_shard(shard: Any, state: dict[str, Any]) -> None:
    import torch.distributed as dist

    vars(shard).update(state, process_index=dist.get_rank(), num_processes=dist.get_world_size())
