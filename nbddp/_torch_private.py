"""Every use of a private name of torch's. `tests/test_torch_private.py` fails when torch changes one.

Nothing here imports torch until it is called.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import inspect
import itertools
import math
import os
import pickle
import re
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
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
NEW_GROUP_FRAMES = {("torch.distributed.distributed_c10d", "_new_group_with_tag")}
WAITING_MODULES = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd")
# What DistributedDataParallel and the optimizers import at their first use, which takes seconds.
SLOW_IMPORTS = ("torch._dynamo", "torch.profiler._cupti_monitor")

TRACE_RULES = "torch._dynamo.trace_rules"
# Of the function that a stock worker runs: its queue of jobs, its queue of results, and collate_fn.
WORKER_ARGUMENTS = ("index_queue", "data_queue", "collate_fn")

# --- Autograd ---


def autograd_nodes() -> int:
    """Goes up whenever this thread computes something with gradients."""
    return int(sys.modules["torch"].autograd._get_sequence_nr())


def versions(tensors: Iterable[Any]) -> int:
    """Goes up when any of them is written to."""
    return sum(tensor._version for tensor in tensors)


# --- Storages ---


def has_storage(tensor: Any) -> bool:
    """A sparse tensor has none, and nor has one inside `vmap`."""
    return bool(sys.modules["torch"]._C._has_storage(tensor))


def typed_storage_parts(storage: Any) -> tuple[Any, Any]:
    return storage._untyped_storage, storage.dtype


def typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def passed_between_processes(storage: Any) -> bool:
    """Whether torch's multiprocessing has sent or received this storage."""
    from torch.multiprocessing.reductions import shared_cache

    return any(ref.cdata == storage._cdata for ref in list(shared_cache.values()))


def shared_storage_handle(storage: Any) -> tuple[Any, ...]:
    """What any number of processes on this machine need in order to open a shared storage."""
    import torch

    if torch.multiprocessing.get_sharing_strategy() == "file_system":
        return tuple(storage._share_filename_cpu_())
    descriptor, size = storage._share_fd_cpu_()
    return f"/proc/{os.getpid()}/fd/{descriptor}", size


def open_shared_storage(handle: tuple[Any, ...]) -> Any:
    import torch

    if len(handle) == 3:
        return torch.UntypedStorage._new_shared_filename_cpu(*handle)
    with open(handle[0], "r+b") as file:
        return torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), handle[1])  # type: ignore[attr-defined]


# --- torch.compile ---


def uncompiled(module: Any) -> Any:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return module._orig_mod if frames and isinstance(module, frames.OptimizedModule) else module


def compiled_function_parts(function: Any) -> tuple[Any, Any] | None:
    """The decorator that compiled this function and the function under it, or None for any other."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "self" not in closure or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    return closure["self"].cell_contents, function._torchdynamo_orig_callable


def hide_from_compiler(rules: Any, paths: Iterable[str]) -> None:
    """Have it leave these files and folders alone. `rules` is the module TRACE_RULES."""
    if new := [path for path in paths if path not in rules.SKIP_DIRS]:
        rules.SKIP_DIRS.extend(new)
        rules._recompile_re()


# --- FSDP ---


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor, without any collective or autograd. Other tensors are returned as they are."""
    return getattr(tensor, "_local_tensor", tensor) if type(tensor).__name__ == "DTensor" else tensor


def reduce_sharded(obj: Any, with_data: bool = True) -> tuple[Any, ...] | None:
    """Reduce a sharded tensor or module to a whole, ordinary one. Every rank must, in the same order."""
    import torch

    tensors, fsdp = sys.modules.get("torch.distributed.tensor"), sys.modules.get("torch.distributed.fsdp")
    if tensors and isinstance(obj, tensors.DTensor):
        whole = obj.detach().full_tensor()
        if isinstance(obj, torch.nn.Parameter):
            return torch.nn.Parameter, (whole, obj.requires_grad)
        return torch.Tensor.detach, (whole,)
    if fsdp is None or not isinstance(obj, torch.nn.Module):
        return None
    if isinstance(obj, fsdp.FullyShardedDataParallel):
        with fsdp.FullyShardedDataParallel.summon_full_params(obj, writeback=False):
            return copy.copy, (_unflattened(obj, fsdp.FullyShardedDataParallel, {}, with_data),)
    if "_is_fsdp_managed_module" not in vars(obj):
        return None
    kind = type(obj).__bases__[1] if isinstance(obj, fsdp.FSDPModule) else type(obj)
    return copyreg._reconstructor, (kind, object, None), _without_fsdp(vars(obj))  # type: ignore[attr-defined]


def is_sharded_over_all_ranks(weight: Any) -> bool:
    """Whether FSDP, with no other kind of parallelism, keeps this parameter."""
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    if type(weight).__name__ == "FlatParameter" or getattr(weight, "_fsdp_flattened", False):
        return True
    mesh, states = getattr(weight, "device_mesh", None), sys.modules["torch.distributed._composable_state"]
    everywhere = mesh is not None and mesh.ndim == 1 and mesh.size() == _c10d().get_world_size()
    return everywhere and bool(states._module_state_mapping)


def _without_fsdp(attributes: dict[str, Any]) -> dict[str, Any]:
    state = {}
    for name, value in attributes.items():
        if name.endswith("_hooks"):
            ours = {key for key, hook in value.items() if "torch.distributed.fsdp" in str(hook.__module__)}
            state[name] = type(value)(item for item in value.items() if item[0] not in ours)
        elif not name.startswith(("__composable_api", "_fsdp", "_is_fsdp", "_flat_param")):
            state[name] = value
    return state


def _unflattened(module: Any, wrapper: type, copies: dict[int, Any], with_data: bool) -> Any:
    import torch

    if isinstance(module, wrapper):
        return _unflattened(module.module, wrapper, copies, with_data)  # type: ignore[attr-defined]
    plain: Any = object.__new__(type(module))
    vars(plain).update(_without_fsdp(vars(module)), _parameters={}, _modules={})
    for name, weight in module._parameters.items():
        if weight is not None and id(weight) not in copies:
            data = weight.detach().to("cpu", copy=True) if with_data else torch.empty(0, dtype=weight.dtype)
            copies[id(weight)] = torch.nn.Parameter(data, weight.requires_grad)
        plain._parameters[name] = copies.get(id(weight))
    for name, child in module._modules.items():
        plain._modules[name] = None if child is None else _unflattened(child, wrapper, copies, with_data)
    return plain


# --- Process groups ---


def _c10d() -> Any:
    import torch.distributed

    return torch.distributed.distributed_c10d


def process_groups() -> dict[str, Any]:
    """The groups that this rank belongs to, by name, oldest first. A group has one name on all ranks."""
    return {name: group for group, name in list(_c10d()._world.pg_names.items())}


def groups_created() -> int:
    return int(_c10d()._world.group_count)


def set_groups_created(count: int) -> None:
    _c10d()._world.group_count = count


def backends(group: Any) -> dict[str, Any]:
    """A group's backends, by name. One with NCCL's has gloo's too, for tensors on the CPU."""
    found = map(group._get_backend, group._device_types)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    return {backend.name(): getattr(backend, "wrapped_pg", backend) for backend in found}


def sequence_number(backend: Any) -> int:
    """Counts its collectives and, on gloo, its sends and receives."""
    return int(backend._get_sequence_number_for_group())


def wrap_group_creation(wrapper: Callable[..., Any]) -> None:
    """However a group is made, `wrapper(create, size, rank, ranks, backend, store, name, **options)` does it.

    It is called on the ranks that are not members too, and returns the group and its store.
    """
    _c10d()._new_process_group_helper = functools.partial(wrapper, _c10d()._new_process_group_helper)


def rename_backend(group: Any, name: str) -> None:
    """Set what `get_backend` says of it."""
    groups = _c10d()._world.pg_map
    groups[group] = (name, groups[group][1])


def group_options(group: Any) -> dict[str, Any]:
    """The arguments with which `new_group` makes one like it, but for the ranks and the backend."""
    found = backends(group)
    options = (found.get("nccl") or found["gloo"]).options
    return {"timeout": options._timeout, "group_desc": group.group_desc, "pg_options": found.get("nccl") and options}


def new_group_in_order(ranks: Iterable[int], **options: Any) -> Any:
    """`split_group` can have put ranks in any order. Only newer versions of `new_group` can do the same."""
    in_order = {"sort_ranks": False} if "sort_ranks" in inspect.signature(_c10d().new_group).parameters else {}
    return _c10d().new_group(list(ranks), **options, **in_order)


@dataclass(frozen=True)
class Operation:
    """A collective, a send, a receive or a batch of them, as the flight recorder has it."""

    group: str
    backend: str
    name: str
    thread: int
    # In ns.
    created: int
    # Whether the GPU has come to it. Always true of gloo's.
    started: bool
    # As in "4 Float", if every rank must pass the same.
    size: str
    # "send" or "recv", and the peer's rank within the group.
    transfers: tuple[tuple[str, int], ...]
    # The group's timeout in seconds, if NCCL's has passed.
    exceeded: float | None
    # NCCL's watchdog has given up on it, and so nobody will note its end.
    abandoned: bool


_SAME_SIZE = re.compile(r"all_reduce|broadcast|reduce|_?all_?gather(_base)?|_?reduce_scatter(_base)?")


def unfinished_operations() -> list[Operation]:
    """Oldest first. gloo's sends and receives are not among them."""
    entries = _flight_record(only_active=True)
    # The parts of a batch stay "scheduled" for good. Only the entry after them has the state, and it may have ended.
    if any(_is_nccl(entry) and entry["state"] == "scheduled" for entry in entries):
        entries = _flight_record(only_active=False)

    def launch(entry: dict[str, Any]) -> object:
        return (entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]) if _is_nccl(entry) else id(entry)

    found = []
    for _, batch in itertools.groupby(entries, launch):
        *parts, entry = batch
        # gloo's `state` never leaves "scheduled".
        if entry["state"] != "completed" and (_is_nccl(entry) or not (entry["retired"] or entry.get("is_p2p"))):
            found.append(_operation(entry, parts))
    return found


def _is_nccl(entry: dict[str, Any]) -> bool:
    return bool(entry["profiling_name"].startswith("nccl:"))


def _operation(entry: dict[str, Any], parts: list[dict[str, Any]]) -> Operation:
    backend, _, name = entry["profiling_name"].partition(":")
    transfers = re.findall(r"(send|recv) \d+(?:->|<-)(\d+)", " ".join(e["profiling_name"] for e in (*parts, entry)))
    has_size = backend == "nccl" and _SAME_SIZE.fullmatch(name)
    timeout = entry["timeout_ms"] / 1000
    return Operation(
        group=entry["process_group"][0],
        backend=backend,
        name="barrier" if name == "all_reduce_barrier" else name,
        thread=int(entry.get("thread_id") or 0),
        created=entry["time_created_ns"],
        started=backend != "nccl" or entry["state"] == "started" or entry["retired"],
        size=f"{sum(map(math.prod, entry['input_sizes']))} {entry['input_dtypes'][0]}" if has_size else "",
        transfers=tuple((kind, int(peer)) for kind, peer in transfers),
        exceeded=timeout if backend == "nccl" and time.time() - entry["time_created_ns"] / 1e9 > timeout else None,
        abandoned=entry["retired"],
    )


def is_in_nccl_collective() -> bool:
    """As the watchdog saw the GPU at most 0.1 s ago. It makes no call to CUDA, and costs next to nothing."""
    import torch

    uids = {str(nccl.uid) for group in process_groups().values() if (nccl := backends(group).get("nccl"))}
    record = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(False, False, True))  # type: ignore[attr-defined]
    return any(
        int(status["last_started_collective"]) > (completed := int(status["last_completed_collective"]))
        and int(status["last_enqueued_collective"]) != completed
        for uid, status in record.get("pg_status", {}).items()
        if uid in uids
    )


def collective_sizes(since: int) -> list[int]:
    """For each collective that the recorder still has from that time on (in ns), its floating-point elements.

    Gathers count as 0. They are how predictions are collected, and seldom how weights are.
    """
    return [
        sum(
            math.prod(shape)
            for shape, kind in zip(entry["input_sizes"], entry["input_dtypes"], strict=False)
            if ("Float" in kind or kind in ("Half", "Double")) and "gather" not in entry["profiling_name"]
        )
        for entry in _flight_record(only_active=False)
        if entry["time_created_ns"] >= since
    ]


def _flight_record(only_active: bool) -> list[dict[str, Any]]:
    import torch

    entries = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            entries += pickle.loads(dump(True, False, only_active)).get("entries", [])
    return entries


def records_gloo() -> bool:
    """Before torch 2.8, the flight recorder knows only NCCL's collectives."""
    import torch

    return hasattr(torch._C._distributed_c10d, "_dump_fr_trace")


def size_older_recorder() -> None:
    """It reads another variable, which newer versions warn about."""
    if not records_gloo():
        os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = os.environ.get("TORCH_FR_BUFFER_SIZE", "0")


def collective_in(frame: FrameType | None) -> tuple[Any, str] | None:
    """The group and the name of the collective, if this is the frame of one of torch.distributed's."""
    if frame is None or frame.f_globals is not vars(_c10d()) or frame.f_code.co_name in ("send", "recv"):
        return None
    return frame.f_locals.get("group") or _c10d().GroupMember.WORLD, frame.f_code.co_name


def set_default_timeouts(timeout: timedelta) -> None:
    _c10d().default_pg_timeout = _c10d().default_pg_nccl_timeout = timeout


def set_timeout(timeout: timedelta) -> None:
    (getattr(_c10d(), "set_timeout", None) or _c10d()._set_pg_timeout)(timeout)


def abort_group(group: Any) -> None:
    """For NCCL. In torch 2.6 only the backend has the method."""
    (group if hasattr(group, "abort") else group._get_backend(sys.modules["torch"].device("cuda"))).abort()


def abort_all_groups() -> None:
    _c10d()._abort_process_group()


# --- DistributedDataParallel ---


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


# --- The stock DataLoader ---


def loader_hooks() -> dict[str, tuple[Any, str]]:
    """The owner and the name of each function that we wrap in order to watch a loader."""
    from torch.utils.data import dataloader
    from torch.utils.data._utils import signal_handling, worker

    return {
        "next": (dataloader._BaseDataLoaderIter, "__next__"),
        "draw": (dataloader._BaseDataLoaderIter, "_next_index"),
        "deliver": (dataloader._MultiProcessingDataLoaderIter, "_process_data"),
        "worker": (worker, "_worker_loop"),
        "worker_signals": (signal_handling, "_set_worker_signal_handlers"),
    }


def delivering_worker(iterator: Any) -> int | None:
    """For the "deliver" hook, which torch 2.6 does not tell. Its caller knows, unless batches come out of order."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_next_data":
        frame = frame.f_back
    return frame.f_locals["worker_id"] if frame and iterator._in_order else None


def persistent_iterator(loader: Any) -> Any:
    return getattr(loader, "_iterator", None)


def fetcher_parts(iterator: Any) -> tuple[Any, Any]:
    """Its dataset and its collate_fn."""
    return iterator._dataset, iterator._collate_fn


def install_child_handler() -> Any:
    """Have torch set its SIGCHLD handler now, rather than with the first workers, and return it."""
    from torch.utils.data._utils import signal_handling

    signal_handling._set_SIGCHLD_handler()
    return signal.getsignal(signal.SIGCHLD)


def loader_workers(iterator: Any) -> list[Any]:
    """Each worker's Process."""
    return list(getattr(iterator, "_workers", ()))


def running_workers(iterator: Any) -> set[int]:
    """Those that have not come to the end of an iterable dataset, nor been told to stop."""
    return {number for number, running in enumerate(getattr(iterator, "_workers_status", ())) if running}


def drop_persistent_workers(loader: Any) -> None:
    """Have the loader start new workers at its next pass."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        _kill_workers(iterator)
        iterator._shutdown_workers()


def hurry_closing_loader(frame: FrameType | None) -> None:
    """If this stack is closing a loader, which waits 5 s for each busy worker, end those workers."""
    while frame and frame.f_code.co_name != "_shutdown_workers":
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__") == "torch.utils.data.dataloader":
        _kill_workers(frame.f_locals.get("self"))


def _kill_workers(iterator: Any) -> None:
    from torch.utils.data._utils import signal_handling

    # Or torch would raise over each worker that we end.
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        signal_handling._remove_worker_pids(id(iterator))
    for process in loader_workers(iterator):
        process.kill()


# --- nbddp.DataLoader (tested in tests/loader/test_torch_private_loader.py) ---


def worker_info(number: int, workers: int, seed: int, dataset: Any) -> Any:
    kind = sys.modules["torch.utils.data._utils.worker"].WorkerInfo
    return kind(id=number, num_workers=workers, seed=seed, dataset=dataset)


def swap_worker_info(info: Any) -> Any:
    """Set what get_worker_info() returns, and return what it did."""
    module: Any = sys.modules["torch.utils.data._utils.worker"]
    old, module._worker_info = module._worker_info, info
    return old


def pin_memory(batch: Any) -> Any:
    return sys.modules["torch.utils.data._utils.pin_memory"].pin_memory(batch)


def is_profiling() -> bool:
    return bool(sys.modules["torch"].autograd._profiler_enabled())
