"""Keep small values from the kernel after a cell has dropped them, with whatever it changed in them.

The kernel may have another variable that holds such a value, and that a later cell sends or pulls.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .._introspect import objects, reach
from .._serialization.merging.shared_objects import SharedObject
from .._serialization.object_ids import Handle

_MOST_VALUES, _MOST_OBJECTS, _MOST_BYTES = 256, 64, 2**16


class RecentValues:
    def __init__(self) -> None:
        # Those that a variable still holds may grow. They are looked at again once none does.
        self._in_use: dict[Handle, Any] = {}
        self._dropped: dict[Handle, Any] = {}

    def add(self, values: Iterable[SharedObject]) -> None:
        # Not any instance: it may come to hold a model, which `del` must then free at once.
        fitting = (each.handle for each in values if each.handle.is_strong or each.is_a(torch.Tensor | np.ndarray))
        self._in_use |= {handle: handle.get() for handle in fitting if _is_small(handle.get())}
        for kept in (self._in_use, self._dropped):
            for handle in list(kept)[:-_MOST_VALUES]:
                del kept[handle]

    def prune(self) -> None:
        self._in_use |= {handle: self._dropped.pop(handle) for handle in list(self._dropped) if handle.references() > 1}
        for handle in [handle for handle in self._in_use if handle.references() <= 1]:
            if _is_small(value := self._in_use.pop(handle)):
                self._dropped[handle] = value


def _is_small(value: object) -> bool:
    """Whether nobody would notice that it has not been freed."""
    held = list(itertools.islice(reach.reachable([value]), _MOST_OBJECTS + 1))
    return len(held) <= _MOST_OBJECTS and all(map(_is_harmless, held))


def _is_harmless(obj: Any) -> bool:
    kind = type(obj)
    if kind is torch.Tensor:
        is_plain = obj.is_cpu and obj.layout is torch.strided and obj.is_leaf
        return bool(is_plain and obj.untyped_storage().nbytes() <= _MOST_BYTES)
    if kind is np.ndarray:
        return bool(obj.nbytes <= _MOST_BYTES and getattr(obj.base, "nbytes", 0) <= _MOST_BYTES)
    if base := objects.container_type(obj):
        return bool(base.__len__(obj) <= _MOST_BYTES // 64)
    finalizes = any("__del__" in objects.variables(each) for each in objects.mro(kind))
    return not finalizes and not issubclass(kind, torch.Tensor | np.ndarray | torch.nn.Module)
