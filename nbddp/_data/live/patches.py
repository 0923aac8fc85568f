"""Changes to a dataset, in the form in which a worker makes them in its copy."""

from __future__ import annotations

import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._introspect import notebook, objects
from .graph import HolderKind


@dataclass(frozen=True)
class Patch:
    """Assign and delete these keys of `target`. Without `how`, `values` is all of its new contents."""

    target: Any
    how: HolderKind | None
    values: Any
    deleted: tuple[Any, ...] = ()

    def apply(self) -> None:
        target = self.target
        if self.how is None:
            _refill(target, self.values)
        elif self.how is HolderKind.FIELDS or isinstance(target, type):
            base: Any = type if isinstance(target, type) else object
            for name in self.deleted:
                base.__delattr__(target, name)
            for name, value in self.values.items():
                base.__setattr__(target, name, value)
        else:
            contents: Any = target if self.how is HolderKind.MAPPING else objects.variables(target)
            for key in self.deleted:
                contents.pop(key, None)
            for key, value in self.values.items():
                contents[key] = value

    def is_reload(self) -> bool:
        """Whether it gives a module new code, which pickle would send as a mere name."""
        owner = self.target
        if self.how is None or not isinstance(owner, type | types.ModuleType):
            return False
        imported = notebook.importable(owner) if isinstance(owner, type) else owner.__name__ != "__main__"
        return imported and any(isinstance(value, type | types.FunctionType) for value in self.values.values())


def without_private(patches: Iterable[Patch]) -> list[Patch]:
    """Without the attributes that `__getstate__` leaves out, such as a file that each process opens for itself."""
    kept = []
    for patch in patches:
        getstate = getattr(type(patch.target), "__getstate__", None)
        if patch.how is HolderKind.VARS and isinstance(getstate, types.FunctionType):
            state = getstate(patch.target)
            if isinstance(state, dict):
                values = {key: new for key, new in patch.values.items() if new is None or state.get(key) is not None}
                patch = Patch(patch.target, patch.how, values, patch.deleted)
        kept.append(patch)
    return kept


def _refill(target: Any, values: Any) -> None:
    if isinstance(target, torch.Tensor | np.ndarray):
        if (target.shape, target.dtype) != (values.shape, values.dtype):
            raise ValueError("the array has another shape or type now")
        if isinstance(target, np.ndarray):
            target[...] = values
        elif not target.is_shared():
            target.data.copy_(values)
    else:
        target.clear()
        if isinstance(target, dict):
            for key, value in values.items():
                target[key] = value
        else:
            (target.update if isinstance(target, set) else target.extend)(values)
