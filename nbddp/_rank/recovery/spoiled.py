"""Tensors that a fault left with wrong values, which on hardware can look like any other numbers.

They are neither pulled, saved nor copied to a replica, and a sharded model that has one does not run. Writing to a
tensor, as loading a checkpoint does, ends that.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch

from ... import _model_registry
from ..._compat import torch_sharded, torch_tensors, torch_training
from ..._introspect import heap, notebook, objects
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
    if tensors := list(tensors):
        # A write to a DTensor does not show in the version of its local part.
        wholes = {id(torch_tensors.local_part(each)): each for each in _dtensors(heap.instances(torch.Tensor))}
        marked = [wholes.get(id(tensor), tensor) for tensor in tensors]
        _marked.extend((weakref.ref(tensor), _version(tensor), why) for tensor in marked)


def reason(value: object) -> str | None:
    """Why a tensor that `value` holds is spoiled, if one is."""
    reasons = _reasons()
    return next(filter(None, map(reasons.get, map(_address, _tensors_in(value)))), None) if reasons else None


def shards() -> list[tuple[str, int, str]]:
    """The variables' spoiled DTensors: the variable, which of its DTensors it is, and the reason."""
    reasons = _reasons()
    return [
        (name, index, why)
        for name, value in (_variables() if _dtensors(tensor for tensor, _ in _still_marked()) else ())
        for index, tensor in enumerate(_dtensors(_tensors_in(value)))
        if (why := reasons.get(_address(tensor)))
    ]


def mark_shards(of_others: Iterable[tuple[str, int, str]]) -> None:
    """Given other ranks' `shards()`. Gathering such a DTensor would bring their garbage here."""
    indices = collections.defaultdict(set)
    for name, index, why in set(of_others) - set(shards()):
        indices[name, why].add(index)
    for (name, why), wanted in indices.items():
        own = enumerate(_dtensors(_tensors_in(notebook.lookup(name))))
        mark((tensor for index, tensor in own if index in wanted), why)


def refuse(value: object, what: str) -> None:
    if why := reason(value):
        raise NbddpError(f"{what} is spoiled on this rank: {why}")


def refuse_gathering(value: object, what: str) -> None:
    """On a rank that only helps another to gather a value. It must not wait for one that refuses."""
    if reason(value) and (torch_sharded.is_zero(value) or any(map(_model_registry.is_shard, _tensors_in(value)))):
        refuse(value, what)


def names() -> tuple[str, ...]:
    """The variables that hold garbage, in words. A bare tensor is likelier to be a batch than a model."""
    if not (garbage := [tensor for tensor, why in _still_marked() if why == GARBAGE]):
        return ()
    variables = [(name, value) for name, value in _variables() if not issubclass(type(value), torch.Tensor)]
    found = tuple(f"`{name}`" for name, value in variables if reason(value))
    has_weights = any(isinstance(tensor, torch.nn.Parameter) for tensor in garbage)
    return found or ("the weights that were being trained",) * has_weights


def _variables() -> list[tuple[str, Any]]:
    skipped = (torch.utils.data.Dataset, torch.utils.data.DataLoader)
    variables = [(name, value) for name, value in list(notebook.namespace().items()) if type(name) is str]
    return [(name, value) for name, value in variables if name[:1] != "_" and not issubclass(type(value), skipped)]


def _tensors_in(value: object) -> Iterator[Any]:
    return (part.obj for part in objects.walk(value, _inside) if issubclass(type(part.obj), torch.Tensor))


def _dtensors(tensors: Iterable[Any]) -> list[Any]:
    return list(filter(torch_tensors.is_dtensor, tensors))


def _version(tensor: torch.Tensor) -> int:
    return torch_training.versions([tensor, torch_tensors.local_part(tensor)])


def _reasons() -> dict[int, str]:
    """By the address of the storage."""
    return {address: why for tensor, why in _still_marked() if (address := _address(tensor))}


def _still_marked() -> list[tuple[torch.Tensor, str]]:
    alive = [(tensor, entry) for entry in _marked if (tensor := entry[0]()) is not None]
    kept = [(tensor, entry) for tensor, entry in alive if _version(tensor) == entry[1]]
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
