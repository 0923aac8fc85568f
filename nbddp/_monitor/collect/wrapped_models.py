"""For the doctor: which wrapped models a run has trained, and checksums by which their replicas are compared."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._compat import torch_compile, torch_tensors, torch_training
from ..._fail_soft import ignoring_own_errors
from ..._model_registry import WrappedModel, models
from .. import current
from ..doctor.evidence import Replica
from . import labels

# The elements of each parameter that a coarse checksum covers.
_SAMPLED = 512
_MOST_DELETED = 16
_INTEGERS = {1: torch.uint8, 2: torch.int16}

# The models that this run has trained, each with the finalizer that takes its last checksums.
_trained: weakref.WeakKeyDictionary[WrappedModel, Any] = weakref.WeakKeyDictionary()
# Those whose wrappers are gone, as a function's own are by its end.
_deleted: list[Replica] = []


def forget_run() -> None:
    for finalizer in list(_trained.values()):
        finalizer.detach()
    _trained.clear()
    _deleted.clear()


def replicas() -> tuple[Replica, ...]:
    return (*(_replica(model) for model in _wrapped() if len(model.ranks) > 1), *_deleted)


def team_of(weights: Sequence[Any]) -> tuple[tuple[int, ...] | None, bool]:
    """The ranks that synchronize these weights, and whether Join lets them have uneven inputs."""
    own = set(map(id, weights))
    for model in _wrapped():
        if not own.isdisjoint(map(id, plain(model.weights))):
            _note_trained(model)
            return model.ranks, torch_training.is_joined(model.wrapper())
    if any(map(torch_tensors.is_sharded_over_all_ranks, weights)):
        return tuple(range(dist.get_world_size())), False
    return None, False


def digest(weights: Sequence[Any]) -> int | None:
    return hash(checksums(weights, _SAMPLED)) if weights and len(plain(weights)) == len(weights) else None


class WeightSample:
    """A few weights of each wrapped model, as they are now."""

    def __init__(self) -> None:
        self._before = {model.key: _last_trained(model) for model in _wrapped()}

    def team_that_moved(self) -> tuple[int, ...] | None:
        for model in _wrapped():
            if model.key in self._before and _last_trained(model) != self._before[model.key]:
                _note_trained(model)
                return model.ranks
        return None


def _wrapped() -> list[WrappedModel]:
    return [model for model in list(models.values()) if model.wrapper() is not None]


def _note_trained(model: WrappedModel) -> None:
    if model not in _trained:
        finalizer = _trained[model] = weakref.finalize(model.wrapper(), _note_deleted, model)
        finalizer.atexit = False


def _note_deleted(model: WrappedModel) -> None:
    was_wrapped_again = models.get(id(model.module()), model) is not model
    if not was_wrapped_again and (seen := current.observation()) and seen.doctor:
        with ignoring_own_errors():  # After a CUDA error.
            _deleted.append(_replica(model))
        del _deleted[:-_MOST_DELETED]


def _replica(model: WrappedModel) -> Replica:
    wrapper, weights = model.wrapper(), plain(model.weights)
    variables = labels.variables(lambda value: torch_compile.uncompiled(value) is wrapper) if wrapper else []
    name = f"`{variables[0]}`" if variables else f"the {model.class_name}"
    coarse = checksums(weights, _SAMPLED)
    is_small = all(weight.numel() <= _SAMPLED for weight in weights)
    fine = None if model not in _trained else coarse if is_small else checksums(weights, None)
    key, names = f"{os.environ.get('TORCHELASTIC_RUN_ID')} {model.key}", [model.names.get(id(w), "?") for w in weights]
    return Replica(key, name, model.ranks, tuple(names), coarse, fine)


def _last_trained(model: WrappedModel) -> tuple[int, ...]:
    return checksums([weight for weight in plain(model.weights) if weight.requires_grad][-1:], _SAMPLED)


def plain(weights: Sequence[Any]) -> list[Any]:
    """Without subclasses, on which even a slice can be a collective."""
    usual = (torch.nn.Parameter, torch.Tensor)
    return [each for each in weights if type(each) in usual and each.layout == torch.strided and not each.is_meta]


def checksums(weights: Sequence[Any], most: int | None) -> tuple[int, ...]:
    """For each `plain` weight, the sum of its bits. Unlike that of its numbers, it is the same on any device."""
    sums = []
    for weight in plain(weights):
        flat = weight.detach().reshape(-1)
        if most and len(flat) > most:
            flat = flat[:: len(flat) // most | 1]
        kind = _INTEGERS.get(flat.itemsize, torch.int32)
        sums.append(flat.contiguous().view(kind).sum(dtype=kind))
    # One wait for the GPU, not one for each.
    return tuple(torch.stack([each.to(sums[0].device, torch.int64) for each in sums]).tolist()) if sums else ()
