"""Private names of torch's, for autograd, optimizers, GradScaler and DistributedDataParallel."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

# Frames, by module and function, that mean something to us when they are on the main thread's stack.
SAVING_FRAMES = {("torch.serialization", "save")}
STEPPING_FRAMES = {
    ("torch.optim.optimizer", "wrapper"),
    ("torch.optim.lr_scheduler", "step"),
    ("torch.amp.grad_scaler", "step"),
    ("torch.amp.grad_scaler", "update"),
}
RECEIVING_BATCH_FRAMES = {("torch.multiprocessing.reductions", "rebuild_storage_fd")}


def autograd_nodes() -> int:
    """Goes up whenever this thread computes something with gradients."""
    return int(sys.modules["torch"].autograd._get_sequence_nr())


def versions(tensors: Iterable[Any]) -> int:
    """Goes up when any of them is written to."""
    return sum(tensor._version for tensor in tensors)


def ddp_parameters(ddp: Any) -> list[Any]:
    """The parameters that it keeps in step."""
    return list(ddp._module_parameters)


def is_joined(ddp: Any) -> bool:
    """Whether Join has been set up for it."""
    return bool(ddp is not None and ddp._join_config.enable)


def ddp_buffer_names(ddp: Any) -> set[str]:
    """The buffers that it keeps in step."""
    synced = vars(ddp).get("forward_sync_buffers", vars(ddp).get("broadcast_buffers"))
    return {name for name, _ in ddp.module.named_buffers() if synced} - set(ddp.parameters_to_ignore)


def drop_reducer(ddp: Any, new_groups: dict[int, Any]) -> None:
    """Free its buckets, which are as large as the model, and let go of its old process groups."""
    if "reducer" in vars(ddp):
        hook = ddp._get_ddp_logging_data().get("comm_hook", "")
        ddp._nbddp_builtin_hook = hook.partition("BuiltinCommHookType.")[2]
        ddp._remove_autograd_hooks()
        del ddp.reducer, ddp.logger
    ddp._comm_hooks = [(hook, new_groups.get(id(state), state)) for hook, state in ddp._comm_hooks]


def build_reducer(ddp: Any) -> None:
    """After `drop_reducer`: give it a new reducer on its `process_group`, as a new wrapper would have.

    `_update_process_group` is not enough: it keeps the buckets, which a fault can leave laid out
    differently on different ranks, and a static graph's counts.
    """
    import torch.distributed as dist

    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = ddp.require_backward_grad_sync = True
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)
    if builtin_hook := vars(ddp).pop("_nbddp_builtin_hook"):
        ddp._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, builtin_hook))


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


def scaler_tensors(scaler: Any) -> list[Any]:
    return [each for each in (scaler._scale, scaler._growth_tracker) if each is not None] if scaler.is_enabled() else []


def reset_scaler(scaler: Any) -> None:
    """Forget a half-done step, after which `unscale_` and `step` would refuse to run."""
    getattr(scaler, "_per_optimizer_states", {}).clear()
