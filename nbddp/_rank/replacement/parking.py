"""Keep this rank's tensors on the host for a while, so that new ranks have room on its GPU."""

from __future__ import annotations

from typing import Any

import torch

from ..._compat import torch_tensors
from ..._introspect import heap
from .. import gpu


class ParkedTensors:
    """Their storages are emptied in place, so nothing may touch a tensor until `restore` has returned."""

    def __init__(self) -> None:
        self._parked: list[tuple[Any, Any]] = []

    def park(self) -> None:
        for tensor in map(torch_tensors.local_part, heap.instances(torch.Tensor)):
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            if is_plain and tensor.is_cuda and (storage := tensor.untyped_storage()).nbytes() and storage.resizable():
                self._parked.append((storage, storage.cpu()))
                storage.resize_(0)
        gpu.free_cache()

    def restore(self) -> None:
        """If it is cut off, or the GPU has no room yet, the next call goes on."""
        while self._parked:
            storage, on_host = self._parked[-1]
            storage.resize_(on_host.nbytes())
            storage.copy_(on_host)
            self._parked.pop()
