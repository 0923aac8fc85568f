"""Decide whether a fault left a model's replicas unequal, which one the others should copy, and what to say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..._wording import name_ranks


@dataclass(frozen=True)
class ReplicaStatus:
    """What one rank knows about its copy of a wrapped model."""

    rank: int
    # Optimizer steps that ran to their end.
    steps: int
    # Of those, the ones that its weights have. Fewer only on a GPU, where an abort can release queued steps
    # onto gradients that were never reduced, and those are undone.
    sound_steps: int
    mid_step: bool
    # A few of the weights, after each of the last steps.
    samples: dict[int, str]
    # How far its schedulers and GradScaler have come, and a digest of their state.
    schedule_steps: int
    schedule_digest: str
    # How many optimizers share the steps.
    optimizers: int = 1
    # Digests of its weights at the start of the cell, and now.
    at_start: str = ""
    now: str = ""
    # The rank that raised skipped the rest of its step, so it is the one that is behind.
    raised: bool = False
    # Released steps could not be undone.
    spoiled: bool = False
    # The rank that an earlier attempt at this recovery began to copy from.
    source: int | None = None
    # ZeRO's steps are not counted here. Each ends with equal replicas, so they cannot be meant to differ.
    has_zero: bool = False

    @property
    def clean(self) -> bool:
        return self.sound_steps == self.steps and not self.mid_step and not self.spoiled


def choose_source(replicas: Sequence[ReplicaStatus], unreduced: bool = False) -> ReplicaStatus | None:
    """The replica to copy, or None if they are equal or were meant to differ.

    `unreduced` says that the fault is known to have followed a step without an all-reduce.
    """
    # The others may have been half overwritten since, and their counts no longer describe their weights.
    if earlier := [each for each in replicas if any(other.source == each.rank for other in replicas)]:
        return earlier[0]
    if not (usable := [each for each in replicas if not each.spoiled]):
        return None
    best = max(
        usable,
        key=lambda each: (
            each.clean,
            not each.mid_step,
            each.sound_steps,
            each.schedule_steps,
            not each.raised,
            -each.rank,
        ),
    )
    # The source of an earlier attempt is lost, and only some may have its state.
    if len(replicas) > 1 and any(each.source is not None for each in replicas):
        return best
    began_equal = len({each.at_start for each in replicas}) == 1
    if len(usable) < len(replicas):
        return best if began_equal else None
    if (unreduced or any(each.has_zero for each in replicas)) and _have_diverged(replicas):
        return best
    states = {(each.steps, each.schedule_digest) for each in replicas}
    if len(replicas) < 2 or (len(states) == 1 and all(each.clean for each in replicas)):
        return None
    # Replicas that differed before the fault, as in local SGD, are the user's business. So is one that is
    # further ahead than an all-reduce would have let it get.
    common = min(each.sound_steps for each in replicas)
    before = {each.samples.get(common) for each in replicas}
    lead = max(each.sound_steps - common - each.optimizers for each in replicas)
    # A host that ran far ahead of its GPU no longer has the sample.
    were_equal = len(before - {None}) <= 1 and (None not in before or began_equal)
    return best if were_equal and lead <= 0 else None


def explain(what: str, replicas: Sequence[ReplicaStatus], source: ReplicaStatus | None) -> list[str]:
    """A line for the user, if the model `what` was copied or its replicas now differ."""
    if source is None:
        line = (
            f"The replicas of {what} now differ, though not by a step, and were left as they are. "
            "If that is not meant, wrap the inner model again, which copies rank 0's weights to the others."
        )
        return [line] if _have_diverged(replicas) and not any(each.spoiled for each in replicas) else []
    others = name_ranks({each.rank for each in replicas} - {source.rank})
    line = (
        f"The fault left the replicas of {what} a step apart, so it and its optimizer were copied "
        f"from rank {source.rank} to {others}. Counters of your own were not."
    )
    if all(each.mid_step for each in replicas):
        line = (
            f"The fault came in the middle of a step, so {what} and its optimizer were copied from rank {source.rank}."
        )
    return [f"{line} No rank's last step was whole, so one step may be off." if source.mid_step else line]


def _have_diverged(replicas: Sequence[ReplicaStatus]) -> bool:
    """Whether they were equal when the cell began, and are no longer."""
    return len({each.at_start for each in replicas}) == 1 and len({each.now for each in replicas}) > 1
