"""The data of an array or a dense tensor: tell whether it has changed, and overwrite it in place."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._compat import torch_tensors
from .. import arrays, blobs, tensors
from ..pickler import Hasher

_ROW = 1024


class Checksum:
    """Of a storage. It is worked out on the storage's device, and stays there until it is compared."""

    def __init__(self, storage: Any) -> None:
        words = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        words = words.view(torch.int32) if len(words) and not len(words) % 4 else words
        whole = len(words) - len(words) % _ROW
        # By row and by column, so that a permutation shows too.
        rows = words[:whole].view(-1, _ROW)
        sums = torch.cat([rows.sum(0, dtype=words.dtype), rows.sum(1, dtype=words.dtype), words[whole:]]).long()
        self._value = (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device) ** 3).sum()

    def __int__(self) -> int:
        return int(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checksum) and int(self) == int(other)

    def __hash__(self) -> int:
        return int(self)


class DataState(NamedTuple):
    layout: tuple[object, ...]
    # None where all processes have the very same memory.
    digest: str | Checksum | None


def is_dense_tensor(obj: Any) -> bool:
    if type(obj) not in (torch.Tensor, torch.nn.Parameter) and not torch_tensors.is_dtensor(obj):
        return False
    return bool(obj.layout is torch.strided and not (obj.is_quantized or obj.is_nested or obj.is_meta))


def is_plain_array(obj: Any) -> bool:
    return type(obj) in (np.ndarray, np.memmap) and not obj.dtype.hasobject


def state_of(obj: Any, hasher: Hasher, *, on_device: bool) -> DataState:
    """With `on_device`, a tensor is not copied to the host for this."""
    if not isinstance(obj, torch.Tensor):
        if not obj.size or arrays.reduce_memmap(obj):
            return DataState((), None)
        dense = arrays.contiguous(obj)
        return DataState((), hasher.of_buffer(blobs.buffer_at(dense.ctypes.data, dense.nbytes, dense).raw()))
    tensor = _local(obj)
    layout, storage = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype), tensor.untyped_storage()
    if not storage.nbytes() or tensors.is_same_memory_for_receivers(storage):
        return DataState(layout, None)
    if on_device:
        return DataState(layout, Checksum(storage))
    host = storage if tensor.is_cpu else hasher.to_host(storage)
    return DataState(layout, hasher.of_buffer(blobs.buffer_at(host.data_ptr(), host.nbytes(), host).raw()))


def overwrite(target: Any, new: Any) -> None:
    """Views of `target` see the new data, and a tensor stays on its device."""
    if not isinstance(target, torch.Tensor):
        if target.strides != new.strides or not blobs.remap(target.ctypes.data, new.ctypes.data, new.nbytes):
            np.copyto(target, new)
        return
    if torch_tensors.is_dtensor(target):
        _overwrite_shard(target, new)
    elif (target.shape, target.stride(), target.dtype) != (new.shape, new.stride(), new.dtype) or 0 in new.stride():
        target.grad = None
        target.data = new.to(target.device)
    elif not (target.is_cpu and new.is_cpu and blobs.remap(target.data_ptr(), new.data_ptr(), new.nbytes)):
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(new)


def _overwrite_shard(target: Any, whole: Any) -> None:
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    shard = distribute(whole.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
    _local(target).copy_(_local(shard))


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if torch_tensors.is_dtensor(tensor) else tensor
