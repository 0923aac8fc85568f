"""Tensors that were computed from an aborted collective's garbage, and could not be put back.

On hardware the garbage can look like any other number. So they are neither pulled, saved nor copied to a replica.
Writing to a tensor, as loading a checkpoint does, ends that.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._compat import torch_tensors, torch_training
from ..._introspect import notebook
from ...errors import NbddpError

# Each with its version at the time.
_marked: list[tuple[weakref.ref[torch.Tensor], int]] = []


def mark(tensors: Iterable[torch.Tensor]) -> None:
    _marked.extend((weakref.ref(tensor), torch_training.versions([tensor])) for tensor in tensors)


def is_in(value: object) -> bool:
    """Whether a copy of `value` would hold a spoiled tensor."""
    _marked[:] = [
        (ref, at) for ref, at in _marked if (one := ref()) is not None and torch_training.versions([one]) == at
    ]
    if not _marked:
        return False
    with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):  # Whoever copies it will say why not.
        (finder := _Finder(nowhere)).dump(value)
    return not finder.addresses.isdisjoint(_address(one) for ref, _ in _marked if (one := ref()) is not None)


def refuse(value: object, what: str) -> None:
    if is_in(value):
        raise NbddpError(
            f"{what} is spoiled on this rank: it was computed from the garbage that an aborted collective left. "
            "Use another rank's, load a checkpoint into it, or make it anew."
        )


def names() -> tuple[str, ...]:
    """The variables that hold spoiled tensors, in words. A bare tensor is likelier to be a batch than a model."""
    if not is_in([ref() for ref, _ in _marked]):
        return ()
    skipped = (torch.Tensor, torch.utils.data.Dataset, torch.utils.data.DataLoader)
    variables = [(name, value) for name, value in list(notebook.namespace().items()) if name[:1] != "_"]
    found = tuple(f"`{name}`" for name, value in variables if not issubclass(type(value), skipped) and is_in(value))
    has_weights = any(isinstance(ref(), torch.nn.Parameter) for ref, _ in _marked)
    return found or ("the weights that were being trained",) * has_weights


class _Finder(pickle.Pickler):
    """Goes where a copy would, and notes the tensors."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.addresses: set[int] = set()

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, torch.nn.Module):
            self.addresses.update(map(_address, obj.parameters()))
        elif isinstance(obj, torch.Tensor):
            self.addresses.add(_address(obj))
        elif not isinstance(obj, type | FunctionType | ModuleType):
            return None
        return 0


def _address(tensor: torch.Tensor) -> int:
    local = torch_tensors.local_part(tensor)
    return int(local.untyped_storage().data_ptr()) if local.layout == torch.strided else 0
