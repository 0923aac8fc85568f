"""For the doctor: which wrapped models a run has trained, and checksums by which their replicas are compared."""

from __future__ import annotations

import collections
import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ... import _model_registry
from ..._compat import torch_compile, torch_fsdp, torch_tensors, torch_training
from ..._fail_soft import fail_soft
from ..._model_registry import WrappedModel, models
from ..doctor.evidence import ReplicaChecksums
from ..doctor.models import UnshardedChecksums
from . import labels

# The elements of each parameter that a coarse checksum covers.
_SAMPLED = 512
_MOST_DELETED = 16
_INTEGERS = {1: torch.uint8, 2: torch.int16}


class TrainedModels:
    """The wrapped models that one run has trained."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        # Each with a reference to its wrapper, whose callback takes the last checksums.
        self._trained: dict[WrappedModel, object] = {}
        # Those whose wrappers are gone, as a function's own are by its end.
        self._deleted: collections.deque[ReplicaChecksums] = collections.deque(maxlen=_MOST_DELETED)

    def replica_set_of(self, weights: Sequence[Any]) -> tuple[tuple[int, ...] | None, bool]:
        """The ranks that synchronize these weights, and whether Join lets them have uneven inputs."""
        own = set(map(id, weights))
        for model in _wrapped():
            if not own.isdisjoint(map(id, plain(model.weights))):
                return self._add(model), torch_training.is_joined(model.wrapper())
        if any(map(torch_tensors.is_sharded_over_all_ranks, weights)):
            return tuple(range(dist.get_world_size())), False
        return None, False

    def replica_set_changed_since(self, before: Mapping[object, tuple[int, ...]]) -> tuple[int, ...] | None:
        """The ranks of the first model whose weights differ from an earlier `sample_weights()`."""
        changed = (model for model in _wrapped() if model.key in before and _last_trained(model) != before[model.key])
        return next(map(self._add, changed), None)

    def conclude(self, ok: bool) -> tuple[ReplicaChecksums, ...]:
        """If the run ended well, the checksums of all wrapped models."""
        trained, self._trained = self._trained, {}
        shared = [model for model in _wrapped() if len(model.ranks) > 1]
        return (*(_replica(model, model in trained) for model in shared), *self._deleted) if ok else ()

    def _add(self, model: WrappedModel) -> tuple[int, ...]:
        self._trained[model] = weakref.ref(model.wrapper(), lambda _: self._note_deleted(model))
        return model.ranks

    def _note_deleted(self, model: WrappedModel) -> None:
        was_wrapped_again = models.get(id(model.module()), model) is not model
        if self._trained.pop(model, None) and not was_wrapped_again and os.getpid() == self._pid:
            with fail_soft("examine the models"), contextlib.suppress(RuntimeError):  # After a CUDA error.
                self._deleted.append(_replica(model, True))


def unsharded_layers(optimizers: Sequence[Any]) -> Iterator[ReplicaChecksums]:
    """Of each sharded model that one of these optimizers updates."""
    for name, model in _model_registry.sharded_variables().items():
        named = _model_registry.parameters(model)
        weights = list(named.values())
        ranks = _model_registry.ranks_holding(weights)
        # What FSDP2 has gathered is equal, and what it was told to ignore is meant to differ.
        skipped = {id(each) for module in torch_fsdp.under_fsdp2(model.modules()) for each in module.parameters()}
        own = {key: part for key, each in named.items() if id(each) not in skipped for part in _replica_of(each, ranks)}
        if own and len(ranks) > 1 and any(_model_registry.updates(each, weights) for each in optimizers):
            sums = checksums(list(own.values()), None)
            key = f"{os.environ.get('TORCHELASTIC_RUN_ID')} {name} {ranks} {list(own)}"
            yield UnshardedChecksums(key, f"`{name}`", ranks, tuple(own), sums, sums)


def _replica_of(weight: Any, ranks: tuple[int, ...]) -> list[Any]:
    """Its data, if each of these ranks has all of it."""
    is_split = torch_tensors.is_dtensor(weight) and (
        weight.device_mesh.size() != len(ranks) or not all(each.is_replicate() for each in weight.placements)
    )
    return [] if is_split else plain([torch_tensors.local_part(weight)])


def keys() -> frozenset[object]:
    return frozenset(model.key for model in _wrapped())


def sample_weights() -> dict[object, tuple[int, ...]]:
    return {model.key: _last_trained(model) for model in _wrapped()}


def digest(weights: Sequence[Any]) -> int | None:
    return hash(checksums(weights, _SAMPLED)) if weights and len(plain(weights)) == len(weights) else None


def _wrapped() -> list[WrappedModel]:
    return [model for model in list(models.values()) if model.wrapper() is not None]


def _replica(model: WrappedModel, was_trained: bool) -> ReplicaChecksums:
    wrapper, weights = model.wrapper(), plain(model.weights)
    variables = labels.variables(lambda value: torch_compile.uncompiled(value) is wrapper) if wrapper else []
    name = f"`{variables[0]}`" if variables else f"the {model.class_name}"
    coarse = checksums(weights, _SAMPLED)
    is_small = all(weight.numel() <= _SAMPLED for weight in weights)
    fine = None if not was_trained else coarse if is_small else checksums(weights, None)
    key, names = f"{os.environ.get('TORCHELASTIC_RUN_ID')} {model.key}", [model.names.get(id(w), "?") for w in weights]
    return ReplicaChecksums(key, name, model.ranks, tuple(names), coarse, fine)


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
