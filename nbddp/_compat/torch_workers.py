"""Private names of torch's that nbddp.DataLoader uses in order to behave as the stock loader does."""

from __future__ import annotations

import sys
from typing import Any

from .registry import Feature

_WORKER, _PIN = "torch.utils.data._utils.worker", "torch.utils.data._utils.pin_memory"
_COLLATE, _MODULE = "torch.utils.data._utils.collate", "torch.nn.modules.module"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")

WORKER_INFO = Feature(
    "worker info",
    "get_worker_info() returns None in nbddp.DataLoader's workers, and one of them reads all of an iterable dataset.",
    needs=[f"{_WORKER}:WorkerInfo", f"{_WORKER}:_worker_info"],
)
PINNING = Feature("pinning", "pin_memory=True has no effect in nbddp.DataLoader.", needs=[f"{_PIN}:pin_memory"])
PROFILING = Feature(
    "loader profiling",
    "The profiler no longer labels the time spent in nbddp.DataLoader.",
    needs=["torch.autograd:_profiler_enabled"],
)
WHOLE_BATCHES = Feature(
    "whole batches",
    "nbddp.DataLoader reads all datasets sample by sample.",
    needs=[
        f"{_COLLATE}:default_collate_fn_map",
        *(f"{_MODULE}:{owner}{name}" for owner in ("Module.", "_global") for name in _HOOKS),
    ],
)


@WORKER_INFO.or_else(None)
def worker_info(number: int, workers: int, seed: int, dataset: Any) -> Any:
    return sys.modules[_WORKER].WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


@WORKER_INFO.or_else(None)
def swap_worker_info(info: Any) -> Any:
    """Set what get_worker_info() returns, and return what it did."""
    module: Any = sys.modules[_WORKER]
    old, module._worker_info = module._worker_info, info
    return old


def pin_memory(batch: Any) -> Any:
    # Not `or_else`, which would take an error in the batch's own pin_memory() for a change in torch.
    return sys.modules[_PIN].pin_memory(batch) if PINNING.is_on else batch


@WHOLE_BATCHES.or_else(())
def collate_functions() -> tuple[tuple[Any, Any], ...]:
    """Those that `default_collate` chooses from, each after its types. Users may replace or add to them."""
    return tuple(sys.modules[_COLLATE].default_collate_fn_map.items())


@WHOLE_BATCHES.or_else(True)
def has_forward_hooks(step: Any) -> bool:
    """Whether calling it runs a hook, other than those by which nbddp watches models."""
    module = sys.modules[_MODULE]
    if not isinstance(step, module.Module):
        return False
    common = (*module._global_forward_hooks.values(), *module._global_forward_pre_hooks.values())
    is_foreign = any(not getattr(hook, "__module__", "").startswith("nbddp.") for hook in common)
    return bool(is_foreign or step._forward_hooks or step._forward_pre_hooks)


@PROFILING.or_else(False)
def is_profiling() -> bool:
    return bool(sys.modules["torch.autograd"]._profiler_enabled())
