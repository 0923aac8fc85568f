"""`pin_memory=True`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from .._compat import torch_workers
from .reading import Pulled


@dataclass(frozen=True)
class Pinner:
    """`device` is the training thread's. Another thread would start on device 0, and take memory there."""

    device: int

    @classmethod
    def of(cls, loader: Any) -> Pinner | None:
        if not loader.pin_memory:
            return None
        kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if kind is None or kind.type == "mps":
            warnings.warn("pin_memory=True has no effect, as there is no accelerator that can use it.", stacklevel=4)
            return None
        return cls(torch.accelerator.current_device_index())

    def pin(self, batch: Any) -> Any:
        if isinstance(batch, Pulled):
            return Pulled(self.pin(batch.batch), batch.repeats)
        return torch_workers.pin_memory(batch)

    def in_other_thread(self, batch: Any) -> Any:
        torch.accelerator.set_device_index(self.device)
        return self.pin(batch)
