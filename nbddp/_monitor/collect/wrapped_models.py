"""The models that DistributedDataParallel keeps in step in this rank, and checksums by which to see that it does."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._compat import torch_compile, torch_tensors, torch_training
from .. import current
from ..doctor.evidence import Replica
from . import labels

# Of each parameter, in a run that did not train it.
_SAMPLED = 512
_MOST_DEPARTED = 16
_INTEGERS = {1: torch.uint8, 2: torch.int16}


class _Model:
    def __init__(self, key: str, ddp: Any) -> None:
        self.key, self.wrapper = key, weakref.ref(ddp)
        self.kind = type(ddp.module).__name__
        self.team = tuple(dist.get_process_group_ranks(ddp.process_group))
        self.weights = _plain(torch_training.ddp_parameters(ddp))
        by_id = {id(weight): name for name, weight in ddp.module.named_parameters()}
        self.names = tuple(by_id.get(id(weight), "?") for weight in self.weights)
        self.trained = False

    def replica(self) -> Replica:
        wrapper = self.wrapper()
        names = labels.variables(lambda value: torch_compile.uncompiled(value) is wrapper) if wrapper else []
        name = f"`{names[0]}`" if names else f"the {self.kind}"
        coarse = checksums(self.weights, _SAMPLED)
        small = all(weight.numel() <= _SAMPLED for weight in self.weights)
        fine = None if not self.trained else coarse if small else checksums(self.weights, None)
        return Replica(self.key, name, self.team, self.names, coarse, fine)


_models: dict[str, _Model] = {}
# Those that were trained in this run and are gone, as a function's own are by its end.
_departed: list[Replica] = []


def add(serial: object, ddp: Any) -> None:
    """`serial` is the same on all ranks that wrap it together."""
    for model in [model for model in _models.values() if (old := model.wrapper()) and old.module is ddp.module]:
        del _models[model.key]
    members = dist.get_process_group_ranks(ddp.process_group)
    key = f"{os.environ.get('TORCHELASTIC_RUN_ID')} {serial} {members}"
    _models[key] = _Model(key, ddp)
    weakref.finalize(ddp, _depart, key).atexit = False


def _depart(key: str) -> None:
    model = _models.pop(key, None)
    seen = current.observation()
    if model and model.trained and seen and seen.doctor:
        with contextlib.suppress(Exception):  # After a CUDA error.
            _departed.append(model.replica())
        del _departed[:-_MOST_DEPARTED]


def forget_run() -> None:
    _departed.clear()
    for model in list(_models.values()):
        model.trained = False


def replicas() -> tuple[Replica, ...]:
    return (*(model.replica() for model in list(_models.values()) if len(model.team) > 1), *_departed)


def team_of(weights: Sequence[Any]) -> tuple[tuple[int, ...] | None, bool]:
    """The ranks that keep these weights in step, and whether Join lets them have uneven inputs."""
    own = set(map(id, weights))
    for model in list(_models.values()):
        if any(id(weight) in own for weight in model.weights):
            model.trained = True
            return model.team, torch_training.is_joined(model.wrapper())
    if any(map(torch_tensors.is_sharded_over_all_ranks, weights)):
        return tuple(range(dist.get_world_size())), False
    return None, False


def digest(weights: Sequence[Any]) -> int | None:
    plain = _plain(weights)
    return hash(checksums(plain, _SAMPLED)) if plain and len(plain) == len(weights) else None


class WeightSample:
    """A few weights of each wrapped model, as they are now."""

    def __init__(self) -> None:
        self._before = {key: _last_trained(model) for key, model in list(_models.items())}

    def team_that_moved(self) -> tuple[int, ...] | None:
        for key, before in self._before.items():
            if (model := _models.get(key)) and _last_trained(model) != before:
                model.trained = True
                return model.team
        return None


def _last_trained(model: _Model) -> tuple[int, ...]:
    return checksums([weight for weight in model.weights if weight.requires_grad][-1:], _SAMPLED)


def _plain(weights: Sequence[Any]) -> list[Any]:
    """Not subclasses, on which even a slice can be a collective."""
    usual = (torch.nn.Parameter, torch.Tensor)
    return [each for each in weights if type(each) in usual and each.layout == torch.strided and not each.is_meta]


def checksums(weights: Sequence[Any], most: int | None) -> tuple[int, ...]:
    """Sums of the bits, which unlike those of the numbers are exact, and the same on any device."""
    sums = []
    for weight in weights:
        flat = weight.detach().reshape(-1)
        if most and len(flat) > most:
            flat = flat[:: len(flat) // most | 1]
        kind = _INTEGERS.get(flat.itemsize, torch.int32)
        sums.append(flat.contiguous().view(kind).sum(dtype=kind))
    # One wait for the GPU, not one for each.
    return tuple(torch.stack([each.to(sums[0].device, torch.int64) for each in sums]).tolist()) if sums else ()
