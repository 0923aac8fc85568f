"""Private names of torch's storages and sharded tensors."""

from __future__ import annotations

import os
import sys
from typing import Any

from .registry import Feature

STORAGES = Feature(
    "sending storages",
    "Each rank gets a whole copy of a tensor, on the device that the sender had it on.",
    needs=["torch:_C._has_storage", "torch:TypedStorage._untyped_storage"],
)
SHARED_MEMORY = Feature(
    "sending shared tensors",
    "A tensor on which share_memory_() was called is copied to the ranks like any other.",
    needs=[
        "torch.multiprocessing.reductions:shared_cache",
        *(f"torch:UntypedStorage.{name}" for name in ("_cdata", "_share_fd_cpu_", "_share_filename_cpu_")),
        *(f"torch:UntypedStorage.{name}" for name in ("_new_shared_fd_cpu", "_new_shared_filename_cpu")),
    ],
)
SHARDING = Feature(
    "gathering sharded models",
    "A sharded model cannot be pulled. Pull its full state dict.",
    needs=[
        "torch.distributed.tensor:DTensor._local_tensor",
        "torch.distributed._composable_state:_module_state_mapping",
    ],
)


def has_storage(tensor: Any) -> bool:
    """A sparse tensor has none, and nor has one inside `vmap`."""
    torch = sys.modules["torch"]
    return bool(torch._C._has_storage(tensor) if STORAGES.is_on else tensor.layout is torch.strided)


@STORAGES.or_else(None)
def typed_storage_parts(storage: Any) -> tuple[Any, Any] | None:
    return storage._untyped_storage, storage.dtype


def typed_storage(untyped: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


@SHARED_MEMORY.or_else(True)
def passed_between_processes(storage: Any) -> bool:
    """Whether torch's multiprocessing has sent or received this storage. If so, the two below are not used."""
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


def is_dtensor(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor, without any collective or autograd. Other tensors are returned as they are."""
    if not is_dtensor(tensor):
        return tensor
    return tensor._local_tensor if SHARDING.is_on else tensor.detach().to_local()


def is_sharded_over_all_ranks(weight: Any) -> bool:
    """Whether FSDP, with no other kind of parallelism, keeps this parameter."""
    if "torch.distributed.fsdp" not in sys.modules or not SHARDING.is_on:
        return False
    if type(weight).__name__ == "FlatParameter" or getattr(weight, "_fsdp_flattened", False):
        return True
    mesh, world_size = getattr(weight, "device_mesh", None), sys.modules["torch.distributed"].get_world_size
    everywhere = mesh is not None and mesh.ndim == 1 and mesh.size() == world_size()
    return everywhere and bool(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
