"""The memory that a cell's checkpoints are copied to.

The first write to each page costs several times as much as the copy itself. So the memory is kept from one checkpoint
to the next, and a thread touches it shortly before the first.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
from collections.abc import Iterable, Iterator

import numpy as np
import torch

_Form = tuple[torch.Size, torch.dtype]


class HostMemory:
    def __init__(self) -> None:
        # The tensors of the last copy, and those that wait for a use.
        self._used: list[torch.Tensor] = []
        self._free: dict[_Form, list[torch.Tensor]] = collections.defaultdict(list)
        self._is_needed = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_new(self) -> bool:
        return not (self._thread or self._is_needed.is_set())

    def prepare(self, like: Iterable[torch.Tensor]) -> None:
        forms = [(each.shape, each.dtype) for each in like]
        thread = threading.Thread(target=self._touch, args=(forms,), name="nbddp-prepare", daemon=True)
        thread.start()
        self._thread = thread

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """For one checkpoint's copies, once the last has been written. What they do not need is freed."""
        self._is_needed.set()
        if self._thread:
            self._thread.join()
        while self._used:
            tensor = self._used.pop()
            self._free[tensor.shape, tensor.dtype].append(tensor)
        yield
        self._free.clear()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        free = self._free[tensor.shape, tensor.dtype]
        self._used.append(free.pop() if free else _new(tensor.shape, tensor.dtype, is_touched=False))
        return self._used[-1].copy_(tensor.detach())

    def _touch(self, forms: list[_Form]) -> None:
        with contextlib.suppress(MemoryError):  # The copy will say so.
            for form in forms:
                if not self._is_needed.is_set():
                    self._free[form].append(_new(*form, is_touched=True))


def _new(shape: torch.Size, dtype: torch.dtype, *, is_touched: bool) -> torch.Tensor:
    """Unlike torch, NumPy asks for huge pages, and fills without OpenMP's threads."""
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    if is_touched:
        memory.fill(0)
    with torch.inference_mode(False):
        if not memory.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(memory, dtype=dtype).view(shape)
