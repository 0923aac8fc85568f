"""Helpers for training code that runs alike in ranks, under torchrun and in the kernel alone."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import itertools
import multiprocessing
import numbers
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _log, _optimizer_state
from ._compat import torch_compile, torch_distributed, torch_loader
from ._introspect import notebook
from ._process.fork_hooks import before_fork

if TYPE_CHECKING:
    import torch

__all__ = ["device", "local_rank", "rank", "reduce", "world_size", "wrap"]

# Set in ranks. Being in the environment, it reaches their workers under every start method.
DEVICE_VARIABLE = "_NBDDP_DEVICE"
# A script's rank leaves its pid and torchrun's variables here, so that its children do not take themselves for it.
_OWNER_VARIABLE = "_NBDDP_RANK_OWNER"

# The values of torchrun's variables that say which rank of which run a process is.
RankVariables = tuple[str | None, ...]
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_PORT")

# In a kernel's children: the values that came from the kernel. A child that sets others is a rank.
_ignored: RankVariables | None = None
# What `wrap` was given for each wrapper.
wrap_options: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_groups_formed = itertools.count()


def rank() -> int:
    """This process's rank, or that of the rank that it works for. 0 in the kernel."""
    return int(sys.modules["torch.distributed"].get_rank() if has_group() else rank_variable("RANK") or 0)


def local_rank() -> int:
    """The rank among those on this machine. 0 in the kernel."""
    # mp.spawn sets no variables, and all of its processes are on one machine.
    return int(rank_variable("LOCAL_RANK") or rank())


def world_size() -> int:
    """The number of ranks. 1 in the kernel."""
    if has_group():
        return int(sys.modules["torch.distributed"].get_world_size())
    return int(rank_variable("WORLD_SIZE") or 1)


def device() -> torch.device:
    """This rank's device. In the kernel it is `cuda`, without an index, if there is a GPU, else `cpu`."""
    import torch

    if DEVICE_VARIABLE in os.environ:
        return torch.device(os.environ[DEVICE_VARIABLE])
    # Unlike is_available(), counting leaves CUDA usable in later forks.
    gpus = torch.cuda.device_count()
    if not gpus:
        return torch.device("cpu")
    if rank_variable("LOCAL_RANK") or has_group():
        return torch.device("cuda", local_rank() % gpus)
    return torch.device("cuda")


def wrap(model: torch.nn.Module, **ddp_options: Any) -> torch.nn.Module:
    """Move `model` to `device()` and wrap it in DistributedDataParallel, which gets `ddp_options`.

    The state of its optimizers moves with it.
    A wrapped model is returned as it is, or wrapped anew if the options differ.
    Under torchrun it forms the process group if there is none. In a process that is no rank, the model is only moved.
    """
    import torch
    from torch.nn.parallel import DistributedDataParallel

    if not isinstance(model, torch.nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"wrap() takes an instance of torch.nn.Module, but got {given}.")
    if isinstance(wrapped := torch_compile.uncompiled(model), DistributedDataParallel):
        had = wrap_options.get(wrapped, {})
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
    if not ensure_group():
        return model
    if target.type == "cuda":
        torch.cuda.set_device(target)
        ddp_options.setdefault("device_ids", [target.index])
    wrapped = DistributedDataParallel(model, **ddp_options)
    wrap_options[wrapped] = ddp_options
    return wrapped


def reduce(value: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "min" or "max" over ranks of a number, a tensor or a dict of them.

    Every rank must call it, and every rank gets the result. `value` is left unchanged.
    Under torchrun it forms the process group if there is none. In a process that is no rank, the result is `value`.
    """
    if op not in ("sum", "mean", "min", "max"):
        raise ValueError(f"op must be 'sum', 'mean', 'min' or 'max', but is {op!r}.")
    leaves: dict[tuple[Any, ...], Any] = {}
    _map_leaves(leaves.__setitem__, value)
    if not ensure_group():
        return value
    # gloo aborts the process over unequal sizes and returns garbage for unequal types, and
    # `total = 0` on a rank that saw no batch is enough to cause that. So the ranks compare first.
    everyone = from_all_ranks({path: _describe(leaf) for path, leaf in leaves.items()})
    for other, theirs in enumerate(everyone):
        if _shapes(theirs) != _shapes(everyone[0]):
            raise ValueError(
                "reduce() needs the same keys and shapes on every rank, "
                f"but rank 0 has {_shapes(everyone[0])} and rank {other} has {_shapes(theirs)}."
            )
    reduced = {path: _reduce_leaf(leaves[path], [each[path] for each in everyone], op) for path in everyone[0]}
    return _map_leaves(lambda path, _: reduced[path], value)


def from_all_ranks(value: object) -> list[Any]:
    """Each rank's value, by rank."""
    import torch

    everyone: list[Any] = [None] * world_size()
    if device().type == "cuda":
        torch.cuda.set_device(device())
    torch.distributed.all_gather_object(everyone, value)
    return everyone


def ensure_group() -> bool:
    """Whether there is a process group to use. A rank of a script that has none forms it."""
    import torch

    if torch.utils.data.get_worker_info():
        return False
    if not has_group() and _is_rank_of_script():
        if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
            _form_group()
        else:
            _log.warn_once(
                f"RANK and WORLD_SIZE say that this is one of {world_size()} ranks, but without MASTER_ADDR and "
                "MASTER_PORT they cannot meet. So wrap(), reduce() and gather() act for this process alone. "
                "Start the script with torchrun."
            )
    if has_group():
        torch_loader.note_sampler_epochs()
        if DEVICE_VARIABLE not in os.environ:
            os.environ[_OWNER_VARIABLE] = f"{os.getpid()} {_rank_variables()}"
    return has_group()


def visible_gpus(environment: Mapping[str, str], is_rocm: bool) -> tuple[str, str | None]:
    """The variable that selects the GPUs of a process with this environment, and its value.

    On ROCm both count within ROCR_VISIBLE_DEVICES, so ranks can inherit that one as it is.
    """
    name = "HIP_VISIBLE_DEVICES" if is_rocm and environment.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    return name, environment.get(name)


def has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized())


def rank_variable(name: str) -> str | None:
    """One of torchrun's variables, unless it is stale."""
    value = os.environ.get(name)
    return None if value is None or stale_variables() else value


def stale_variables() -> RankVariables | None:
    """torchrun's variables, if they are only left over in a kernel: from a cluster's job, or from an earlier cell."""
    if DEVICE_VARIABLE in os.environ or has_group():
        return None
    values = _rank_variables()
    is_kernel = hasattr(notebook.shell(), "kernel") and multiprocessing.parent_process() is None
    return values if any(values[:3]) and (is_kernel or values == _ignored) else None


def ignore_variables(values: RankVariables | None) -> None:
    global _ignored
    _ignored = values


before_fork(lambda: ignore_variables(stale_variables()))


def _rank_variables(environment: Mapping[str, str] = os.environ) -> RankVariables:
    return tuple(map(environment.get, _RANK_VARIABLES))


def _is_rank_of_script() -> bool:
    """As opposed to a process that has only inherited a rank's variables, and for which no other rank would wait."""
    if DEVICE_VARIABLE in os.environ or not (rank_variable("RANK") and rank_variable("WORLD_SIZE")):
        return False
    import psutil
    import torch

    owner, _, values = os.environ.get(_OWNER_VARIABLE, "").partition(" ")
    if values == str(_rank_variables()) and owner != str(os.getpid()):
        return False
    # mp.spawn's processes are ranks if they have set the variables themselves.
    parent = multiprocessing.parent_process()
    with contextlib.suppress(psutil.Error):
        if parent and _rank_variables(psutil.Process(parent.pid).environ()) == _rank_variables():
            return False
    # Clusters set the variables for a job of one process too.
    is_launched = world_size() > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    return is_launched and torch.distributed.is_available()


def _form_group() -> None:
    """With the backends that a notebook's ranks would have."""
    import torch
    import torch.distributed as dist

    on_gpu = device().type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device())
    # NCCL refuses ranks that share a GPU.
    has_own_gpu = on_gpu and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    uses_nccl = has_own_gpu and dist.is_nccl_available()
    store, own, size = next(dist.rendezvous("env://"))
    # torchrun's store outlasts a group, and still has the addresses of an earlier one.
    prefix = f"nbddp/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_groups_formed)}"
    backend = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo"
    dist.init_process_group(backend, store=dist.PrefixStore(prefix, store), rank=own, world_size=size)
    if uses_nccl:
        torch_distributed.rename_backend(dist.group.WORLD, "nccl")
    _keep_group_until_exit()


@functools.cache
def _keep_group_until_exit() -> None:
    """As in a notebook's ranks, where a script's own init_process_group and destroy_process_group are harmless."""
    import torch.distributed as dist

    stock_destroy, pid = dist.destroy_process_group, os.getpid()

    def destroy(stock: Any, group: Any = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            stock(group)

    @atexit.register
    def end() -> None:
        # After an error, NCCL could wait here for ranks that torchrun stops only once this one has ended.
        if has_group() and os.getpid() == pid and not hasattr(sys, "last_value"):
            stock_destroy()

    torch_distributed.replace_init_and_destroy(_init_again, destroy)


def _init_again(stock: Any, *args: Any, **kwargs: Any) -> None:
    if not has_group():
        stock(*args, **kwargs)
        return
    asked = inspect.signature(stock).bind(*args, **kwargs).arguments
    backend = sys.modules["torch.distributed"].get_backend()
    formed = "nbddp has formed the process group already. Call it before the first wrap(), reduce() or gather()."
    for name, actual in (("rank", rank()), ("world_size", world_size())):
        if asked.get(name, -1) not in (-1, actual):
            raise ValueError(f"init_process_group was given {name}={asked[name]}, but here it is {actual}: {formed}")
    if asked.get("backend") and backend not in asked["backend"].lower():
        warnings.warn(f"init_process_group asked for {asked['backend']}, but {backend} stays: {formed}", stacklevel=3)
    if asked.get("timeout"):
        torch_distributed.set_timeout(asked["timeout"])


def _map_leaves(function: Callable[[tuple[Any, ...], Any], Any], value: Any, path: tuple[Any, ...] = ()) -> Any:
    """`function` gets the keys that lead to each number or tensor, and that leaf."""
    import torch

    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item, (*path, key)) for key, item in value.items()}
    if not isinstance(value, numbers.Real | torch.Tensor):
        raise TypeError(f"reduce() takes a number, a tensor or a dict of them, not a {type(value).__name__}.")
    return function(path, value)


def _describe(leaf: Any) -> tuple[tuple[int, ...], Any, Any]:
    """The shape, then the dtype of a tensor or the value of a number."""
    if isinstance(leaf, numbers.Real):
        return (), None, int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)
    return tuple(leaf.shape), leaf.dtype, None


def _shapes(described: dict[tuple[Any, ...], Any]) -> dict[str, tuple[int, ...]]:
    return {"value" + "".join(f"[{key!r}]" for key in path): leaf[0] for path, leaf in described.items()}


def _reduce_leaf(leaf: Any, described: list[tuple[Any, Any, Any]], op: str) -> Any:
    import torch

    if all(dtype is None for _, dtype, _ in described):
        values = [number for _, _, number in described]
        if op in ("min", "max"):
            # Python's min and max drop a NaN or keep it, depending on where it stands.
            return next((v for v in values if v != v), min(values) if op == "min" else max(values))
        return sum(values) / len(values) if op == "mean" else sum(values)

    common = torch.uint8
    for _, dtype, number in described:
        common = torch.promote_types(common, dtype or torch.tensor(number).dtype)
    if not (common.is_floating_point or common.is_complex) and op in ("sum", "mean"):
        common = torch.int64
    tensor = torch.as_tensor(leaf).detach()
    via = device() if "nccl" in torch.distributed.get_backend() else "cpu"
    total = tensor.to(via, common, copy=True, memory_format=torch.contiguous_format)
    ops = torch.distributed.ReduceOp
    torch.distributed.all_reduce(total, {"min": ops.MIN, "max": ops.MAX}.get(op, ops.SUM))
    return (total / len(described) if op == "mean" else total).to(tensor.device)
