"""How torch's objects travel.

Tensors keep torch's own pickling, down to their storages. A storage becomes an out-of-band buffer, so
views, tied weights, sparse tensors and subclasses need no case of their own.
"""

from __future__ import annotations

import copyreg
import io
import os
from typing import Any

import torch

from .. import _torch_private, _training
from . import blobs, reach
from .functions import Reduction

_USER_SHARED = "_nbddp_user_shared"


def reduce_torch(obj: object, returning: bool) -> Reduction | None:
    """Reduce `obj` if it is one of torch's that needs it. What is `returning` goes to the CPU, unwrapped."""
    if isinstance(obj, torch.UntypedStorage):
        return _reduce_storage(obj, returning)
    if isinstance(obj, torch.TypedStorage):
        return _torch_private.typed_storage, _torch_private.typed_storage_parts(obj)
    if isinstance(obj, torch.device) and obj.type == "cuda" and not returning:
        return _training.device, ()
    if isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _load_script, (obj.save_to_buffer({}), isinstance(obj, torch.jit.ScriptFunction))
    if returning and (inner := unwrapped(obj)) is not obj:
        return _same, (inner,)
    if returning and (whole := _torch_private.reduce_sharded(obj)):
        return whole
    if isinstance(obj, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(obj):
        # These refuse pickling only because their classes are made on the fly, and ours can travel.
        return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
    return None


def unwrapped(obj: Any) -> Any:
    """The model inside DistributedDataParallel and torch.compile."""
    while isinstance(obj, torch.nn.Module):
        is_ddp = isinstance(obj, torch.nn.parallel.DistributedDataParallel)
        inner = obj.module if is_ddp else _torch_private.uncompiled(obj)
        if inner is obj:
            break
        obj = inner
    return obj


def shared_by_user(storage: torch.UntypedStorage) -> bool:
    """Whether it is shared through `share_memory_()`, rather than by having passed a multiprocessing queue.

    A loader's batches and the arguments of a Process are in shared memory too, and must still be copied.
    """
    if storage.device.type != "cpu" or not storage.is_shared():
        return False
    if not _torch_private.passed_between_processes(storage):
        setattr(storage, _USER_SHARED, True)
    return hasattr(storage, _USER_SHARED)


def storage_from(memory: bytes | bytearray | memoryview, device: str = "cpu") -> torch.UntypedStorage:
    """A storage with these bytes. A mapped file is used in place, and anything else is copied."""
    target = _training.device() if device == "cuda" else torch.device("cpu")
    if not len(memory):
        return torch.UntypedStorage(device=target)
    data = torch.frombuffer(bytearray(memory) if isinstance(memory, bytes) else memory, dtype=torch.uint8)
    return data.to(target, copy=not isinstance(memory, memoryview)).untyped_storage()


def _reduce_storage(storage: torch.UntypedStorage, returning: bool) -> Reduction:
    if storage.device.type == "meta":
        return _meta_storage, (storage.nbytes(),)
    if not returning and storage.device.type == "cpu":
        if storage.filename and os.path.exists(storage.filename):
            if reach.current().shares_file(path := os.path.abspath(storage.filename)):
                return _open_file, (path, storage.nbytes())
        elif storage.nbytes() and shared_by_user(storage) and reach.current().shares_memory():
            return _open_shared, (_torch_private.shared_storage_handle(storage),)
    device = "cpu" if returning else storage.device.type
    if not storage.nbytes():
        return storage_from, (b"", device)
    on_cpu = storage.cpu()
    return storage_from, (blobs.buffer_at(on_cpu.data_ptr(), on_cpu.nbytes(), owner=on_cpu), device)


def _open_shared(handle: tuple[Any, ...]) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = _torch_private.open_shared_storage(handle)
    setattr(storage, _USER_SHARED, True)
    return storage


def _open_file(filename: str, size: int) -> Any:
    return torch.UntypedStorage.from_file(filename, True, size)


def _meta_storage(size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="meta")


def _load_script(saved: bytes, is_function: bool) -> Any:
    module = torch.jit.load(io.BytesIO(saved), map_location=None if torch.cuda.device_count() else "cpu")
    return module.eval() if is_function else module


def _same(obj: object) -> object:
    return obj
