"""Count each wrapped model's steps, and after a fault make its replicas equal again."""

from __future__ import annotations

import collections
import ctypes
import gc
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from ... import _log, _model_registry
from ..._compat import torch_distributed
from ..._fail_soft import fail_soft
from ..._introspect import notebook
from ..._model_registry import WrappedModel, models
from ..._monitor.collect import wrapped_models
from ..._serialization import tensors
from ..._step_hooks import step_hooks
from . import choose_source_replica, sharded_steps, spoiled
from .training_state import TrainingState, digest

_STEPS_REMEMBERED = 64
_SAMPLE_SIZE = 16
_Sample = list[bytes | torch.Tensor]


class _FirstElements:
    """Of a weight's memory. They are read at every step, so quickly and without a wait for the GPU."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight, self._address = weight, 0
        self._memory: memoryview | None = None

    def read(self) -> bytes | torch.Tensor:
        weight = self._weight
        if weight.data_ptr() != self._address:
            self._address, self._memory = weight.data_ptr(), None
            if weight.is_cpu and weight.is_contiguous() and self._address:
                size = min(_SAMPLE_SIZE, weight.numel()) * weight.itemsize
                self._memory = memoryview((ctypes.c_char * size).from_address(self._address))
        if self._memory is not None:
            return self._memory.tobytes()
        # Not reshape(-1), which would copy the whole of a weight in channels_last.
        return weight.detach().as_strided((min(_SAMPLE_SIZE, weight.numel()),), (1,)).clone()


class _History:
    """The steps of one wrapped model in the present cell."""

    def __init__(self, weights: list[Any], source: int | None = None) -> None:
        self.steps = self.undone = 0
        self.mid_step = self._has_zero = False
        # The rank that a recovery has begun to copy from.
        self.source = source
        # The ids of the optimizers that have finished a step of it.
        self.stepped_by: set[int] = set()
        self._is_own: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._weights = weights
        trained = [weight for weight in wrapped_models.plain(weights) if weight.requires_grad]
        self._sampled = [_FirstElements(weight) for weight in trained[:1] + trained[-1:]]
        self._at_start = [each.read() for each in self._sampled]
        self._samples = collections.deque([(0, self._at_start)], maxlen=_STEPS_REMEMBERED)

    def begin_step(self, optimizer: Any) -> None:
        if (is_own := self._is_own.get(optimizer)) is None:
            is_own = _model_registry.updates(optimizer, self._weights)
            # After ZeRO's steps, each weight is copied from the rank that updates it.
            if is_own and sharded_steps.follows(optimizer):
                is_own, self._has_zero = False, True
            self._is_own[optimizer] = is_own
        self.mid_step |= is_own

    def end_step(self, optimizer: Any) -> None:
        if self._is_own.get(optimizer):
            self.mid_step = False
            self.steps += 1
            self.stepped_by.add(id(optimizer))
            self._samples.append((self.steps, [each.read() for each in self._sampled]))

    def status(self, training: TrainingState, raised: bool) -> choose_source_replica.ReplicaStatus:
        sound = self.steps - self.undone
        return choose_source_replica.ReplicaStatus(
            dist.get_rank(),
            self.steps,
            sound,
            self.mid_step,
            {step: _digest_sample(values) for step, values in self._samples if step <= sound},
            *training.schedule(),
            optimizers=len(self.stepped_by),
            at_start=_digest_sample(self._at_start),
            now=digest(wrapped_models.checksums(self._weights, None)),
            raised=raised,
            spoiled=bool(spoiled.reason(self._weights)),
            source=self.source,
            has_zero=self._has_zero,
        )


def track() -> None:
    """From now on, each wrapped model has a history, which hears of every optimizer's steps."""

    def begin_step(optimizer: Any) -> None:
        for model in list(models.values()):
            model.history.begin_step(optimizer)

    def end_step(optimizer: Any) -> None:
        for model in list(models.values()):
            model.history.end_step(optimizer)

    _model_registry.track_wrappers(lambda model: setattr(model, "history", _History(model.weights)))
    step_hooks().on_update.append(begin_step)
    step_hooks().on_end.append(end_step)


def restart_histories() -> None:
    """Before a cell, since what earlier cells did is not a fault's doing."""
    for address, model in list(models.items()):
        # A wrapper that was a local variable is gone by the time of a recovery, so its model is kept until now.
        if model.wrapper() is None:
            del models[address]
        else:
            is_half_copied = spoiled.reason(model.weights) == spoiled.HALF_COPIED
            model.history = _History(model.weights, model.history.source if is_half_copied else None)


def note_undone(undone: dict[int, int]) -> None:
    """So many steps were undone, by the optimizer's id."""
    for model in list(models.values()):
        model.history.undone += sum(undone.get(optimizer, 0) for optimizer in model.history.stepped_by)


def make_equal(raised: bool, unreduced: bool, without: Collection[int] = ()) -> list[str]:
    """On all ranks at once, `without` those that are new. Returns lines for the user."""
    gc.collect()  # Optimizers that were replaced must not be found.
    groups = {tuple(dist.get_process_group_ranks(each)): each for each in torch_distributed.process_groups().values()}
    own, statuses = {}, {}
    ranks = {model: tuple(rank for rank in model.ranks if rank not in without) for model in list(models.values())}
    for model in ranks:
        with fail_soft("compare a model's replicas"):
            if ranks[model] in groups:
                own[model.key] = model, (training := TrainingState(model))
                statuses[model.key] = model.history.status(training, raised)
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, statuses)
    lines = []
    for _, (model, training) in sorted(own.items()):
        if all(replicas := [everyone[rank].get(model.key) for rank in ranks[model]]):
            if source := choose_source_replica.choose_source(replicas, unreduced):
                _log.debug("copying a %s from rank %d", model.class_name, source.rank)
                model.history.source = source.rank
                training.copy_from(source.rank, groups[ranks[model]])
            lines += choose_source_replica.explain(_name_of(model), replicas, source)
    return lines


def _digest_sample(values: _Sample) -> str:
    return digest([each if isinstance(each, bytes) else each.tolist() for each in values])


def _name_of(model: WrappedModel) -> str:
    inner = tensors.unwrapped(model.module())
    modules = [each for each in list(notebook.namespace().items()) if issubclass(type(each[1]), torch.nn.Module)]
    names = [name for name, module in modules if tensors.unwrapped(module) is inner]
    return f"`{names[0]}`" if names else f"the {type(inner).__name__}"
