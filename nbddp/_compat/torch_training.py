"""torch's private names for autograd, optimizers, GradScaler and DistributedDataParallel, and the patches on them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from .registry import Feature

# Frames, by module and function, during which an interrupt is put off.
SAVING_FRAMES = {("torch.serialization", "save")}
STEPPING_FRAMES = {
    ("torch.optim.optimizer", "wrapper"),
    ("torch.optim.lr_scheduler", "step"),
    ("torch.amp.grad_scaler", "step"),
    ("torch.amp.grad_scaler", "update"),
    (__name__, "uninterrupted"),
}
RECEIVING_BATCH_FRAMES = {("torch.multiprocessing.reductions", "rebuild_storage_fd")}

_DDP = "torch.nn.parallel:DistributedDataParallel"
_DDP_NAMES = (
    "_module_parameters _join_config _comm_hooks _has_rebuilt_buckets _get_ddp_logging_data _remove_autograd_hooks "
    "_build_params_for_reducer _build_debug_param_to_name_mapping _ddp_init_helper _set_static_graph "
    "_register_builtin_comm_hook"
)
DDP_INIT = f"{_DDP}.__init__"
DDP = Feature(
    "DistributedDataParallel",
    "After a fault, wrap each model again. The doctor does not see which models are wrapped.",
    needs=[*(f"{_DDP}.{name}" for name in _DDP_NAMES.split()), "torch.distributed:_register_comm_hook"],
    patches=[DDP_INIT],
)
AUTOGRAD = Feature(
    "autograd",
    "The doctor does not notice optimizers that get no gradients, and a stop may fall between accumulated batches.",
    needs=["torch.autograd:_get_sequence_nr", "torch:Tensor._version", "torch:Tensor._backward_hooks"],
    patches=["torch.autograd:backward"],
)
_CLIP = "torch.nn.utils.clip_grad"
GRADIENT_WRITES = Feature(
    "following gradients",
    "After a fault, the shards of a model may stay a step apart. A line says so.",
    patches=[
        "torch.autograd:backward",
        *(f"{_CLIP}:{name}" for name in ("_clip_grads_with_norm_", "clip_grad_value_")),
        *(f"torch.nn.utils:{name}" for name in ("clip_grads_with_norm_", "clip_grad_value_")),
    ],
)
SCHEDULES = Feature(
    "GradScaler and schedulers",
    "After a fault, make a new GradScaler. A scheduler that was sent to the ranks may warn of a wrong order.",
    needs=[f"torch.amp:GradScaler.{name}" for name in ("_scale", "_growth_tracker", "_per_optimizer_states")],
)
SAVING = Feature(
    "torch.save on GPUs",
    "A torch.save behind a stuck collective cannot be stopped, and may write spoiled weights.",
    patches=["torch.serialization:save", "torch:save", "torch:UntypedStorage.copy_"],
)


def uninterrupted(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call for which an interrupt waits as it does for an optimizer's step."""
    return call(*args, **kwargs)


@AUTOGRAD.or_else(0)
def autograd_nodes() -> int:
    """Goes up whenever this thread computes something with gradients."""
    return int(sys.modules["torch"].autograd._get_sequence_nr())


@AUTOGRAD.or_else(0)
def versions(tensors: Iterable[Any]) -> int:
    """Goes up when any of them is written to."""
    return sum(tensor._version for tensor in tensors)


@AUTOGRAD.or_else(False)
def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


@DDP.or_else([])
def ddp_parameters(ddp: Any) -> list[Any]:
    """The parameters that it synchronizes."""
    return list(ddp._module_parameters)


@DDP.or_else(None)
def list_parameters_again(ddp: Any) -> None:
    named = ddp.module.named_parameters()
    ddp._module_parameters = [weight for name, weight in named if name not in ddp.parameters_to_ignore]


@DDP.or_else(False)
def is_joined(ddp: Any) -> bool:
    """Whether Join has been set up for it."""
    return bool(ddp is not None and ddp._join_config.enable)


@DDP.or_else(True)
def has_comm_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


@DDP.or_else(frozenset())
def ddp_buffer_names(ddp: Any) -> set[str]:
    """The buffers that it synchronizes."""
    synced = vars(ddp).get("forward_sync_buffers", vars(ddp).get("broadcast_buffers"))
    return {name for name, _ in ddp.module.named_buffers() if synced} - set(ddp.parameters_to_ignore)


@DDP.or_else(None)
def drop_reducer(ddp: Any, new_groups: dict[int, Any]) -> None:
    """Free its buckets, which are as large as the model, and let go of its old process groups. Safe to repeat."""
    # Kept until `build_reducer` has run to its end.
    if "_nbddp_settings" not in vars(ddp):
        hook = ddp._get_ddp_logging_data().get("comm_hook", "")
        ddp._nbddp_settings = hook.partition("BuiltinCommHookType.")[2], ddp.static_graph
    if "reducer" in vars(ddp):
        ddp._remove_autograd_hooks()
    for name in ("reducer", "logger"):
        vars(ddp).pop(name, None)
    ddp._comm_hooks = [(hook, new_groups.get(id(state), state)) for hook, state in ddp._comm_hooks]


@DDP.or_else(None)
def build_reducer(ddp: Any) -> None:
    """After `drop_reducer`: give it a new reducer on its `process_group`, as a new wrapper would have.

    `_update_process_group` is not enough: it keeps the buckets, which a fault can leave laid out
    differently on different ranks, and a static graph's counts.
    """
    import torch.distributed as dist

    builtin_hook, ddp.static_graph = ddp._nbddp_settings
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = ddp.require_backward_grad_sync = True
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)
    if builtin_hook:
        ddp._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, builtin_hook))
    del ddp._nbddp_settings


@SCHEDULES.or_else(None)
def link_scheduler(scheduler: Any) -> None:
    """Patch the optimizer's `step` as the scheduler did when it was made, or it warns of a wrong order."""
    optimizer = getattr(scheduler, "optimizer", None)
    if optimizer is None or hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        return
    owner = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        stepping: Any = owner()
        stepping._opt_called = True
        return type(stepping).step(stepping, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step


def scaler_streak(state: dict[str, Any]) -> int:
    """From a GradScaler's state_dict: its updates since the scale last changed."""
    return int(state.get("_growth_tracker", 0))


@SCHEDULES.or_else([])
def scaler_tensors(scaler: Any) -> list[Any]:
    """A scaler that is disabled, or has not been used, has none."""
    return [each for each in map(vars(scaler).get, ("_scale", "_growth_tracker")) if each is not None]


@SCHEDULES.or_else(None)
def reset_scaler(scaler: Any) -> None:
    """Forget a half-done step, after which `unscale_` and `step` would refuse to run."""
    vars(scaler).get("_per_optimizer_states", {}).clear()
