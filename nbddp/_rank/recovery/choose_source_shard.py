"""Decide which ranks of a sharded model make up a step, what is copied between them, and what to say."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._wording import counted, name_ranks


class StepInputs(NamedTuple):
    # Counts of what has been done to the gradients.
    gradients: tuple[int, ...]
    rates: tuple[float | None, ...]


@dataclass(frozen=True)
class ShardStatus:
    """What one rank knows about its part of a sharded optimizer. The defaults are for one that has none."""

    rank: int
    # The steps that its weights have, and whether its host had gone beyond those.
    steps: int = 0
    ran_ahead: bool = False
    mid_step: bool = False
    # Whether the optimizer still exists.
    is_alive: bool = False
    # Of the last steps, by the number of steps before each, and of the step that it could take now.
    inputs: dict[int, StepInputs] = field(default_factory=dict)
    pending: StepInputs | None = None
    # For each weight: which part of it this is, and its state's count of steps, or None if it lacks state.
    shards: Sequence[Hashable] = ()
    counts: Sequence[float | None] = ()
    # How far its schedulers and GradScaler have come, a digest of that, and what another rank would copy.
    schedule_steps: int = 0
    schedule_digest: str = ""
    schedule: Any = None
    # Why its weights, and its optimizer's state, are spoiled.
    spoiled: tuple[str | None, str | None] = (None, None)


def missed_step(own: ShardStatus, everyone: Sequence[ShardStatus]) -> StepInputs | None:
    """The step that others have taken, if this rank has the very gradients for it."""
    ahead = (each.inputs.get(own.steps) for each in everyone if each.steps > own.steps)
    step = next(filter(None, ahead), None)
    is_ready = step and own.pending and own.pending.gradients == step.gradients and not own.mid_step
    return step if is_ready and not any(any(each.spoiled) for each in everyone) else None


def behind(everyone: Sequence[ShardStatus]) -> set[int]:
    """The ranks that lack some of the last step that any has begun to apply."""
    last = max(each.steps + each.mid_step for each in everyone)
    # A step that calls its parent's counts twice, so a rank that is inside one can be ahead by its count.
    is_any_whole = any(each.steps == last for each in everyone)
    return {each.rank for each in everyone if each.mid_step or each.steps < last or not is_any_whole}


def plan_copies(everyone: Sequence[ShardStatus]) -> tuple[list[tuple[int, int, int]], set[int]]:
    """A weight's index, a source and a receiver for each copy that makes replicas equal, and who is then behind."""
    late = behind(everyone)
    if not late or not all(each.shards and len(each.shards) == len(everyone[0].shards) for each in everyone):
        return [], late
    copies, still_late = [], set()
    for index in range(len(everyone[0].shards)):
        replicas = collections.defaultdict(list)
        for each in everyone:
            replicas[each.shards[index]].append(each)
        for holders in replicas.values():
            source = max(holders, key=lambda each: (each.rank not in late, not each.mid_step, each.steps)).rank
            copies += [(index, source, each.rank) for each in holders if each.rank in late - {source}]
            still_late |= {each.rank for each in holders if source in late}
    return copies, still_late


def schedule_source(everyone: Sequence[ShardStatus]) -> ShardStatus | None:
    """The rank whose schedulers and learning rates the others copy, if they differ."""
    alive = [each for each in everyone if each.is_alive]
    if len({each.schedule_digest for each in alive}) < 2:
        return None
    return max(alive, key=lambda each: (not each.ran_ahead, each.steps, each.schedule_steps))


def explain(what: str, before: Sequence[ShardStatus], after: Sequence[ShardStatus]) -> list[str]:
    """Lines for the user, given the statuses before and after the missed steps were made up."""
    lines = []
    if caught_up := {old.rank for old, new in zip(before, after, strict=True) if new.steps > old.steps}:
        lines.append(
            f"The fault left the shards of {what} a step apart, so that step was made up on {name_ranks(caught_up)}, "
            "from the gradients there. Counters of your own were not advanced."
        )
    copies, late = plan_copies(after)
    if copied := {receiver for _, _, receiver in copies}:
        lines.append(
            f"The weights of {what} that have replicas were copied to {name_ranks(copied)}, to be equal again."
        )
    if late:
        gap = max(each.steps for each in after) - min(each.steps for each in after)
        steps = "the last step" if gap < 2 else f"the last {counted(gap, 'step')}"
        lines.append(
            f"The shards of {what} on {name_ranks(late)} lack all or part of {steps}, which could not be made up. "
            "You can train on, but for weights that all come from one step, load a checkpoint."
        )
    return lines
