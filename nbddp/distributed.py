"""Helpers for training code that runs alike in ranks, under torchrun and in the kernel alone."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _optimizer_state
from ._compat import torch_compile

if TYPE_CHECKING:
    import torch

# Set in ranks. Being in the environment, it reaches their workers under every start method.
DEVICE_VARIABLE = "_NBDDP_DEVICE"

_options_of: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def rank() -> int:
    """This process's rank, or that of the rank that it works for. 0 in the kernel."""
    return int(sys.modules["torch.distributed"].get_rank() if has_group() else os.environ.get("RANK", 0))


def local_rank() -> int:
    """The rank among those on this machine. 0 in the kernel."""
    # mp.spawn sets no variables, and all of its processes are on one machine.
    return int(os.environ.get("LOCAL_RANK", rank()))


def world_size() -> int:
    """The number of ranks. 1 in the kernel."""
    if has_group():
        return int(sys.modules["torch.distributed"].get_world_size())
    return int(os.environ.get("WORLD_SIZE", 1))


def device() -> torch.device:
    """This rank's device. In the kernel it is `cuda`, without an index, if there is a GPU, else `cpu`."""
    import torch

    if DEVICE_VARIABLE in os.environ:
        return torch.device(os.environ[DEVICE_VARIABLE])
    # Unlike is_available(), counting leaves CUDA usable in later forks.
    gpus = torch.cuda.device_count()
    if not gpus:
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ or has_group():
        return torch.device("cuda", local_rank() % gpus)
    return torch.device("cuda")


def wrap(model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
    """Move `model` to `device()` and wrap it in DistributedDataParallel, which gets `ddp_options`.

    The state of its optimizers moves with it.
    A wrapped model is returned as it is, or wrapped anew if the options differ.
    With no process group, the model is only moved.
    """
    import torch
    from torch.nn.parallel import DistributedDataParallel

    if not isinstance(model, torch.nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"wrap() takes an instance of torch.nn.Module, but got {given}.")
    if isinstance(wrapped := torch_compile.uncompiled(model), DistributedDataParallel):
        had = _options_of.get(wrapped, {})
        if all(had.get(name, getattr(wrapped, name, None)) == value for name, value in ddp_options.items()):
            return model
        if wrapped is not model:
            raise ValueError("This model was compiled after it was wrapped with other options. Wrap `model.module`.")
        model = wrapped.module
    target = device()
    on_cpu = [weight for weight in model.parameters() if weight.is_cpu]
    model.to(target)
    if target.type != "cpu":
        _optimizer_state.follow_moved(on_cpu)
    if not has_group():
        return model
    if target.type == "cuda":
        torch.cuda.set_device(target)
        ddp_options.setdefault("device_ids", [target.index])
    wrapped = DistributedDataParallel(model, **ddp_options)
    _options_of[wrapped] = ddp_options
    return wrapped


def visible_gpus(environment: Mapping[str, str], is_rocm: bool) -> tuple[str, str | None]:
    """The variable that selects the GPUs of a process with this environment, and its value.

    On ROCm both count within ROCR_VISIBLE_DEVICES, so ranks can inherit that one as it is.
    """
    name = "HIP_VISIBLE_DEVICES" if is_rocm and environment.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    return name, environment.get(name)


def has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized())
