"""After a fault, bring the shards of each model to one step, or say that they are not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ... import _log, _model_registry, _optimizer_state
from ..._compat import torch_sharded, torch_tensors
from ..._fail_soft import fail_soft
from . import choose_source_shard, sharded_steps, spoiled
from .choose_source_shard import ShardStatus
from .sharded_steps import ShardHistory
from .training_state import Schedules


def make_even() -> list[str]:
    """On all ranks at once. Returns lines for the user."""
    own = {each.key: each for each in sharded_steps.histories() or ()}
    before, lines = _compare(), []
    for key, everyone in before.items():
        if key in own and (step := choose_source_shard.missed_step(_own(everyone), everyone)):
            _log.debug("making up a step of %s", own[key].name)
            with fail_soft("make up a sharded optimizer's last step"):
                own[key].take_step(step.rates)
    sharded_steps.drop_gradients()
    for key, everyone in _compare().items() if before else ():
        if key not in own:
            continue
        is_spoiled = any(any(each.spoiled) for each in everyone)
        if (optimizer := own[key].optimizer()) is not None:
            _spoil_alike(optimizer, everyone) if is_spoiled else _copy(optimizer, everyone)
            _copy_schedule(optimizer, everyone)
        if not is_spoiled:
            lines += choose_source_shard.explain(own[key].name, before.get(key, everyone), everyone)
    sharded_steps.release_optimizers()
    return lines


def _compare() -> dict[Any, list[ShardStatus]]:
    """All holders' statuses, for each optimizer that the cell has stepped. The ranks agree on their order."""
    statuses = {}
    for history in (histories := sharded_steps.histories()) or ():
        with fail_soft("compare a model's shards"):
            statuses[history.key] = _status(history)
    answers: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(answers, (None if histories is None else statuses, spoiled.shards()))
    spoiled.mark_shards(shard for _, shards in answers for shard in shards)
    ranks = [theirs for theirs, _ in answers]
    stepped = {key for theirs in ranks for key, each in (theirs or {}).items() if each.inputs}
    # A rank that was left out of the cell, or is new, is not behind by the fault's doing.
    return {
        key: [ranks[rank].get(key, ShardStatus(rank)) for rank in key[1]]
        for key in sorted(stepped)
        if all(ranks[rank] is not None for rank in key[1])
    }


def _own(everyone: Sequence[ShardStatus]) -> ShardStatus:
    return next(each for each in everyone if each.rank == dist.get_rank())


def _status(history: ShardHistory) -> ShardStatus:
    progress = dist.get_rank(), history.steps - history.undone, history.undone > 0, history.mid_step
    if (optimizer := history.optimizer()) is None:
        return ShardStatus(*progress, inputs=history.inputs)
    weights = _model_registry.weights_of(optimizer)
    schedules = Schedules(weights, [optimizer])
    settings = [{key: value for key, value in group.items() if _is_plain(value)} for group in optimizer.param_groups]
    return ShardStatus(
        *progress,
        True,
        history.inputs,
        history.pending,
        history.shards(),
        [] if torch_sharded.is_zero(optimizer) else [_count(optimizer, weight) for weight in weights],
        *schedules.schedule(),
        schedule=(schedules.counters(), settings),
        spoiled=(spoiled.reason(weights), spoiled.reason(_state_tensors(optimizer))),
    )


def _is_plain(setting: object) -> bool:
    return all(isinstance(each, int | float) for each in (setting if isinstance(setting, tuple) else [setting]))


def _count(optimizer: Any, weight: Any) -> float | None:
    # FSDP1 never steps a weight that has nothing in this rank's shard.
    state = optimizer.state.get(weight) or {}
    return float(state.get("step", 0)) if state or not weight.numel() else None


def _state_tensors(optimizer: Any) -> list[Any]:
    return _optimizer_state.tensors_in(list(torch_sharded.local_optimizer(optimizer).state.values()))


def _spoil_alike(optimizer: Any, everyone: Sequence[ShardStatus]) -> None:
    """The whole is spoiled if a part is. ZeRO's weights have replicas, and are copied from a good one."""
    weights = [] if torch_sharded.is_zero(optimizer) else _model_registry.weights_of(optimizer)
    moments = [each for each in _state_tensors(optimizer) if each.dim()]
    for part, tensors in enumerate(([each for each in weights if each.requires_grad], moments)):
        why = next(filter(None, (each.spoiled[part] for each in everyone)), None)
        if why and not _own(everyone).spoiled[part]:
            spoiled.mark(tensors, why)


def _copy(optimizer: Any, everyone: Sequence[ShardStatus]) -> None:
    """Nothing is written on a source, and no history changes, so a copy that was cut off can be repeated."""
    weights = _model_registry.weights_of(optimizer)
    if torch_sharded.is_zero(optimizer):
        if all(each.is_alive for each in everyone):
            torch_sharded.broadcast_own_weights(optimizer)
    elif choose_source_shard.behind(everyone):
        _agree_on_counts(optimizer, everyone)
        for index, source, receiver in choose_source_shard.plan_copies(everyone)[0]:
            _copy_weight(weights[index], optimizer.state.get(weights[index]) or {}, source, receiver)


def _copy_schedule(optimizer: Any, everyone: Sequence[ShardStatus]) -> None:
    if source := choose_source_shard.schedule_source(everyone):
        counters, settings = source.schedule
        Schedules(_model_registry.weights_of(optimizer), [optimizer]).set_counters(counters)
        for group, theirs in zip(optimizer.param_groups, settings, strict=False):
            group.update(theirs)


def _agree_on_counts(optimizer: Any, everyone: Sequence[ShardStatus]) -> None:
    """A checkpoint has one count for all shards of a weight, and cannot be gathered if only some have state."""
    columns = zip(*(each.counts for each in everyone if each.is_alive), strict=False)
    for weight, counts in zip(_model_registry.weights_of(optimizer), columns, strict=False):
        if None in counts:
            optimizer.state.pop(weight, None)
        elif (count := (state := optimizer.state.get(weight) or {}).get("step")) is not None:
            state["step"] = count.fill_(max(counts)) if isinstance(count, torch.Tensor) else type(count)(max(counts))


def _copy_weight(weight: Any, state: dict[str, Any], source: int, receiver: int) -> None:
    """Through the host, where every rank can reach every other."""
    tensors = [torch_tensors.local_part(each).detach() for each in (weight, *_optimizer_state.tensors_in(state))]
    host = torch.device("cpu")
    if dist.get_rank() == source:
        dist.send_object_list([[each.to(host, copy=True) for each in tensors]], receiver, device=host)
    elif dist.get_rank() == receiver:
        box: list[Any] = [None]
        dist.recv_object_list(box, source, device=host)
        for own, theirs in zip(tensors, box[0], strict=False):
            own.copy_(theirs)
