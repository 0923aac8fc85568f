"""Count the steps of the optimizers of sharded models and of ZeRO's, so that a rank can make up one that it missed.

A rank that failed between its backward pass and its step still has the gradients for that step. They are the right
ones if as much has been done to them as had been done to the other ranks' when those stepped.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from ... import _model_registry
from ..._compat import torch_distributed, torch_fsdp, torch_sharded, torch_tensors, torch_training
from ..._introspect import heap
from ..._monitor.collect import labels
from ..._step_hooks import step_hooks
from .choose_source_shard import StepInputs
from .training_state import digest

_STEPS_REMEMBERED = 256
_SAMPLE_SIZE = 16


class ShardHistory:
    """The steps of one optimizer in the present cell. `key` is the same on all of `ranks`."""

    def __init__(self, optimizer: Any, name: str, ranks: tuple[int, ...], flat: dict[int, Any]) -> None:
        self.optimizer, self.name, self.ranks = weakref.ref(optimizer), name, ranks
        weights = _model_registry.weights_of(optimizer)
        variables = labels.variables(lambda value: value is optimizer)
        label = variables[0] if variables else f"{type(optimizer).__name__} of {len(weights)} in {name}", ranks
        self.key = (*label, _cell.labels[label])
        _cell.labels[label] += 1
        self.steps = self.undone = 0
        self.mid_step = False
        # What each of the last steps was given, by the number of steps before it.
        self.inputs: dict[int, StepInputs] = {}
        # After a fault: the gradients for the next step, and what had been done to them.
        self.gradients: list[Any] = []
        self.pending: StepInputs | None = None
        self._shards: list[tuple[Hashable, Hashable, Any]] = []
        for weight in () if torch_sharded.is_zero(optimizer) else weights:
            self._shards.append(_shard_of(weight, len(ranks), flat))

    def begin_step(self) -> None:
        self.mid_step = True
        self.inputs[self.steps] = _inputs_of(self.optimizer())
        if len(self.inputs) > _STEPS_REMEMBERED:
            del self.inputs[next(iter(self.inputs))]

    def end_step(self) -> None:
        self.mid_step = False
        self.steps += 1

    def shards(self) -> list[Hashable]:
        """For each weight, a value that is equal on the ranks whose parts of it are replicas of each other.

        Whether the ranks mean a plain weight to be equal shows only in its numbers, and one that begins as zeros
        tells nothing. So all weights that are laid out alike must have been equal before the cell's first step.
        """
        samples = collections.defaultdict(list)
        for layout, _, sample in self._shards:
            samples[layout].append(sample and (sample[0], sample[1].tolist()))
        digests = {layout: digest(each) for layout, each in samples.items()}
        return [(position, digests[layout]) for layout, position, _ in self._shards]

    def take_step(self, rates: tuple[float | None, ...]) -> None:
        """With the gradients that were set aside. A step that has collectives fails, since the others are past it."""
        optimizer: Any = self.optimizer()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group.update({} if rate is None else {"lr": rate})
        for weight, gradient in zip(_model_registry.weights_of(optimizer), self.gradients, strict=True):
            weight.grad = gradient
        try:
            with torch_distributed.refusing_collectives():
                torch_sharded.step_own_weights(optimizer) if torch_sharded.is_zero(optimizer) else optimizer.step()
        finally:
            optimizer.zero_grad(set_to_none=True)


class _Cell:
    def __init__(self, takes_part: bool) -> None:
        self.takes_part = takes_part
        self.histories: list[ShardHistory] = []
        self.labels: collections.Counter[object] = collections.Counter()
        # None for an optimizer that is not sharded. ZeRO's inner one has the history of the outer.
        self.by_optimizer: weakref.WeakKeyDictionary[Any, ShardHistory | None] = weakref.WeakKeyDictionary()
        # The calls that write gradients.
        self.writes_begun = self.writes_ended = 0
        # After an abort on a GPU, a backward pass that has returned may have run on garbage.
        self.trusts_gradients = True
        self.kept: list[Any] = []


_cell = _Cell(False)


def track() -> None:
    def begin_step(optimizer: Any) -> None:
        if (history := _history_of(optimizer)) and not torch_sharded.is_zero(optimizer):
            history.begin_step()

    def end_step(optimizer: Any) -> None:
        if (history := _history_of(optimizer)) and not torch_sharded.is_zero(optimizer):
            history.end_step()

    step_hooks().on_update.append(begin_step)
    step_hooks().on_end.append(end_step)
    for name in torch_training.GRADIENT_WRITES.patches:
        torch_training.GRADIENT_WRITES.patch(name, _counting)


@functools.cache  # A function that has two names must stay one, in order to be pickled by name.
def _counting(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For a backward pass, and for clipping, which does not show in a DTensor's version.

    With shards an interrupt waits for either to end, since by then another rank may have taken its step.
    """

    def count(*args: Any, **kwargs: Any) -> Any:
        _cell.writes_begun += 1
        result = stock(*args, **kwargs)
        _cell.writes_ended += 1
        return result

    @functools.wraps(stock)
    def counted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        if _cell.histories:
            return torch_training.uninterrupted(count, *args, **kwargs)
        return count(*args, **kwargs)

    return counted


def restart(takes_part: bool) -> None:
    """Before a cell, or before a recovery from a fault in whose request this rank ran no code."""
    global _cell
    _cell = _Cell(takes_part)


def follows(optimizer: Any) -> bool:
    return _history_of(optimizer) is not None


def histories() -> list[ShardHistory] | None:
    """None if this rank was not in the cell."""
    return _cell.histories if _cell.takes_part else None


def keep_optimizers() -> None:
    """At an error. Those that are local variables would be gone by the time of the recovery."""
    _cell.kept = [history.optimizer() for history in _cell.histories]


def note_abort(undone: dict[int, int], half_way: list[Any]) -> None:
    """So many steps were undone, by the optimizer's id. The GPU had done a part of a step of those in `half_way`."""
    _cell.trusts_gradients = False
    for history in _cell.histories:
        if (optimizer := history.optimizer()) is not None:
            local = torch_sharded.local_optimizer(optimizer)
            history.undone += undone.get(id(local), 0)
            history.mid_step = (history.mid_step and id(local) not in undone) or any(each is local for each in half_way)


def set_gradients_aside() -> None:
    """Before a recovery clears them. It also begins the history of each optimizer that is yet to step here."""
    for optimizer in sorted(_model_registry.optimizers(), key=torch_sharded.is_zero, reverse=True):
        _history_of(optimizer)
    alive = [(history, optimizer) for history in _cell.histories if (optimizer := history.optimizer()) is not None]
    # Unscaling shows nowhere, and a step on scaled gradients would ruin the weights.
    is_scaled = alive and any(map(torch_training.scaler_tensors, heap.instances(torch.amp.GradScaler)))
    is_known = _cell.trusts_gradients and not is_scaled and torch_training.GRADIENT_WRITES.is_on
    # Of two that are alike and have no variable, nothing tells which one the other ranks stepped first.
    unused = collections.Counter(history.key[:2] for history, _ in alive if not history.inputs)
    for history, optimizer in alive:
        is_matched = history.inputs or unused[history.key[:2]] == 1
        gradients = [weight.grad for weight in _model_registry.weights_of(optimizer)]
        if is_known and is_matched and not history.mid_step and any(each is not None for each in gradients):
            history.gradients, history.pending = gradients, _inputs_of(optimizer)
    for _, optimizer in alive:
        optimizer.zero_grad(set_to_none=True)


def drop_gradients() -> None:
    for history in _cell.histories:
        history.gradients, history.pending = [], None


def release_optimizers() -> None:
    _cell.kept = []


def _history_of(optimizer: Any) -> ShardHistory | None:
    try:
        return _cell.by_optimizer[optimizer]
    except KeyError:
        _cell.by_optimizer[optimizer] = None
    if history := _new_history(optimizer):
        _cell.histories.append(history)
        _cell.by_optimizer.update({optimizer: history, torch_sharded.local_optimizer(optimizer): history})
    return history


def _new_history(optimizer: Any) -> ShardHistory | None:
    weights, wrapped = _model_registry.weights_of(optimizer), list(_model_registry.models.values())
    replicated = next((model for model in wrapped if _model_registry.updates(optimizer, model.weights)), None)
    if torch_sharded.is_zero(optimizer):
        if torch_sharded.local_optimizer(optimizer) is optimizer or torch_sharded.steps_in_backward(optimizer):
            return None
        ranks = tuple(sorted(dist.get_process_group_ranks(optimizer.process_group)))
        names = labels.variables(lambda value: replicated and value is replicated.wrapper() is not None)
        return ShardHistory(optimizer, f"`{names[0]}`" if names else "a model under ZeRO", ranks, {})
    if replicated:
        return None
    # The layers that are not sharded may have an optimizer of their own.
    name = "a sharded model"
    for variable, model in _model_registry.sharded_variables().items():
        if _model_registry.updates(optimizer, all_weights := list(_model_registry.parameters(model).values())):
            name, weights = f"`{variable}`", weights + all_weights
            break
    is_flat = any(map(torch_fsdp.is_flat, weights))
    flat = torch_fsdp.fsdp1_layouts(torch_fsdp.under_fsdp1(_model_registry.modules())) if is_flat else {}
    holders = {rank for weight in weights if id(weight) in flat for rank in flat[id(weight)][0]}
    ranks = tuple(sorted(holders.union(_model_registry.ranks_holding(weights))))
    return ShardHistory(optimizer, name, ranks, flat) if ranks else None


def _shard_of(weight: Any, size: int, flat: dict[int, Any]) -> tuple[Hashable, Hashable, Any]:
    """How it is laid out over `size` ranks, which part this one has and, if others may have that too, a sample."""
    if torch_fsdp.is_flat(weight):
        return "flat", flat[id(weight)][1], None
    layout, position = None, ()
    if torch_tensors.is_dtensor(weight):
        mesh = weight.device_mesh
        split = [dim for dim, placement in enumerate(weight.placements) if not placement.is_replicate()]
        layout = mesh.shape, mesh.mesh_dim_names, tuple(split)
        position = tuple(mesh.get_local_rank(dim) for dim in split)
        if math.prod(map(mesh.size, split)) == size:
            return layout, position, None
    local = torch_tensors.local_part(weight).detach()
    return layout, position, (weight.shape, local.as_strided((min(_SAMPLE_SIZE, local.numel()),), (1,)).clone())


def _inputs_of(optimizer: Any) -> StepInputs:
    weights = _model_registry.weights_of(optimizer)
    # FSDP1 gives no gradient to a weight that has nothing in this rank's shard.
    gradients = [each.grad for each in weights if each.grad is not None]
    if any(map(torch_fsdp.is_flat, weights)):
        marks: tuple[int, ...] = tuple({torch_training.versions([each]) for each in gradients})
    else:
        marks = len(gradients), torch_training.versions(gradients)
    rates = tuple(rate if isinstance(rate := group.get("lr"), float) else None for group in optimizer.param_groups)
    return StepInputs((_cell.writes_begun, _cell.writes_ended, *marks), rates)
