"""Tensors that a fault left with wrong values, which on hardware can look like any other numbers.

They are neither pulled, saved nor copied to a replica. Writing to a tensor, as loading a checkpoint does, ends that.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

import torch

from ..._compat import torch_tensors, torch_training
from ..._introspect import notebook, objects
from ...errors import NbddpError

GARBAGE = (
    "it was computed from the garbage that an aborted collective left. "
    "Use another rank's, load a checkpoint into it, or make it anew."
)
HALF_COPIED = (
    "a recovery was cut off while it copied another rank's. The next cell that runs in the ranks finishes that."
)

# Each with its version at the time, and the reason.
_marked: list[tuple[weakref.ref[torch.Tensor], int, str]] = []


def mark(tensors: Iterable[torch.Tensor], why: str = GARBAGE) -> None:
    _marked.extend((weakref.ref(tensor), torch_training.versions([tensor]), why) for tensor in tensors)


def reason(value: object) -> str | None:
    """Why a tensor that `value` holds is spoiled, if one is."""
    if not (reasons := {_address(tensor): why for tensor, why in _still_marked()}):
        return None
    tensors = (part.obj for part in objects.walk(value, _inside) if issubclass(type(part.obj), torch.Tensor))
    return next((reasons[address] for address in map(_address, tensors) if address and address in reasons), None)


def refuse(value: object, what: str) -> None:
    if why := reason(value):
        raise NbddpError(f"{what} is spoiled on this rank: {why}")


def names() -> tuple[str, ...]:
    """The variables that hold garbage, in words. A bare tensor is likelier to be a batch than a model."""
    if not (garbage := [tensor for tensor, why in _still_marked() if why == GARBAGE]):
        return ()
    skipped = (torch.Tensor, torch.utils.data.Dataset, torch.utils.data.DataLoader)
    variables = [(name, value) for name, value in list(notebook.namespace().items()) if name[:1] != "_"]
    found = tuple(f"`{name}`" for name, value in variables if not issubclass(type(value), skipped) and reason(value))
    has_weights = any(isinstance(tensor, torch.nn.Parameter) for tensor in garbage)
    return found or ("the weights that were being trained",) * has_weights


def _still_marked() -> list[tuple[torch.Tensor, str]]:
    alive = [(tensor, entry) for entry in _marked if (tensor := entry[0]()) is not None]
    kept = [(tensor, entry) for tensor, entry in alive if torch_training.versions([tensor]) == entry[1]]
    _marked[:] = [entry for _, entry in kept]
    return [(tensor, entry[2]) for tensor, entry in kept]


def _inside(obj: Any) -> Iterable[tuple[objects.Step, Any]]:
    if issubclass(type(obj), torch.nn.Module):
        return [(("attr", name), weight) for name, weight in torch.nn.Module.named_parameters(obj)]
    # Through these, IPython's own variables lead to all the others.
    is_closed = issubclass(type(obj), torch.Tensor | FunctionType | MethodType) or obj is notebook.namespace()
    return () if is_closed else objects.parts(obj)


def _address(tensor: torch.Tensor) -> int:
    local = torch_tensors.local_part(tensor)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return int(local.untyped_storage().data_ptr()) if is_plain else 0
