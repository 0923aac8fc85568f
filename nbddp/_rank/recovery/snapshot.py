"""Copy tensors off a GPU whose stream is stuck, and put them back later."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from concurrent import futures

import torch

from ..._process import machine
from .. import background

_SECONDS = 20.0
# torch hands out the streams of a pool of this size in turn.
_STREAMS = 32


class Snapshot:
    """Whole storages as bytes. That needs no memory on the GPU and no kernel, whose loading could wait for the GPU."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        """Copies them in their order, for as long as time and the host's memory allow."""
        # The tensor over the storage on the GPU and its copy, by address.
        copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        done, _ = futures.wait([background.start("snapshot", lambda: _copy_all(tensors, copies))], _SECONDS)
        # Whatever went wrong, the ranks must be released. The user is then told what is missing.
        self.is_whole = any(not each.exception() and each.result() for each in done)
        # A copy that ends later may have been let through by the abort.
        self._copies = copies.copy()

    def has(self, tensors: Iterable[torch.Tensor]) -> bool:
        return all(not tensor.numel() or tensor.untyped_storage().data_ptr() in self._copies for tensor in tensors)

    def differs(self, tensor: torch.Tensor) -> bool:
        """Whether it has been written to since it was copied."""
        pair = self._copies.get(tensor.untyped_storage().data_ptr())
        return pair is not None and not torch.equal(pair[0].cpu(), pair[1])

    def restore(self, without: Iterable[torch.Tensor]) -> None:
        for address in self._copies.keys() - {tensor.untyped_storage().data_ptr() for tensor in without}:
            on_gpu, copy = self._copies[address]
            # FSDP frees and grows storages in place.
            if (storage := on_gpu.untyped_storage()).data_ptr() == address and storage.nbytes() == len(copy):
                on_gpu.copy_(copy)


def _copy_all(tensors: Iterable[torch.Tensor], copies: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> bool:
    deadline = time.monotonic() + _SECONDS
    room = machine.share_of_free_memory()
    stream_of = functools.cache(_idle_stream)
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in copies or not storage.nbytes():
            continue
        if (room := room - storage.nbytes()) < 0 or time.monotonic() > deadline:
            return False
        with torch.cuda.stream(stream_of(tensor.device)):
            on_gpu = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            copies[storage.data_ptr()] = (on_gpu, on_gpu.cpu())
    return True


def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    """NCCL's streams come from the same pool."""
    return next(stream for _ in range(_STREAMS) if (stream := torch.cuda.Stream(device)).query())
