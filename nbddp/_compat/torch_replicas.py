"""Copy a DistributedDataParallel to another rank, with all its options and without a collective."""

from __future__ import annotations

from typing import Any

from . import torch_training
from .registry import Feature
from .relocation import NotRelocatable, Reduction

_DDP = "torch.nn.parallel:DistributedDataParallel"
COPYING = Feature(
    "copying a wrapped model to a new rank",
    "After a rank was replaced, wrap each model again.",
    needs=[f"{_DDP}.{name}" for name in ("_delay_all_reduce_params", "_use_python_reducer", "_get_ddp_logging_data")],
)


def reduce_wrapper(ddp: Any) -> Reduction:
    """It loads as `torch_training.drop_reducer` leaves a wrapper."""
    if not (COPYING.is_on and torch_training.DDP.is_on):
        raise NotRelocatable("is wrapped by a version of torch that nbddp does not know")
    if ddp._delay_all_reduce_params or ddp._use_python_reducer or ddp.mixed_precision:
        raise NotRelocatable("is wrapped with options that put hooks on its weights, and must be wrapped again")
    state = {name: value for name, value in vars(ddp).items() if name not in ("reducer", "logger")}
    if "_nbddp_settings" not in state:
        hook = ddp._get_ddp_logging_data().get("comm_hook", "")
        state["_nbddp_settings"] = hook.partition("BuiltinCommHookType.")[2], ddp.static_graph
    return object.__new__, (type(ddp),), state, None, None, _set_attributes


def _set_attributes(ddp: Any, state: dict[str, Any]) -> None:
    vars(ddp).update(state)


def finish_wrapper(ddp: Any, device: Any) -> None:
    """Once all of its model has loaded."""
    if ddp.device_ids or ddp.device_type != "cpu":
        is_gpu = device.type != "cpu"
        ddp.device_type, ddp.device = device.type, device
        ddp.device_ids, ddp.output_device = (
            ([device.index], device.index) if is_gpu and ddp.device_ids else (None, None)
        )
    torch_training.build_reducer(ddp)
