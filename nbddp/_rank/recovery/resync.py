"""Decide whether a fault left a model's replicas apart, and which one the others should copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Replica:
    """One rank's account of its copy of a wrapped model."""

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
    followers: int
    followers_digest: str
    # How many optimizers share the steps.
    optimizers: int = 1
    # Digests of its weights at the start of the cell, and now.
    at_start: str = ""
    now: str = ""
    # The rank that raised skipped the rest of its step, so it is the one that is behind.
    raised: bool = False
    # Released steps could not be undone.
    spoiled: bool = False

    @property
    def clean(self) -> bool:
        return self.sound_steps == self.steps and not self.mid_step and not self.spoiled


def choose_source(replicas: Sequence[Replica], unreduced: bool = False) -> Replica | None:
    """The replica to copy, or None if they are level or were meant to differ.

    `unreduced` says that the fault is known to have followed a step without an all-reduce.
    """
    if not (usable := [each for each in replicas if not each.spoiled]):
        return None
    best = max(
        usable,
        key=lambda each: (each.clean, not each.mid_step, each.sound_steps, each.followers, not each.raised, -each.rank),
    )
    began_equal = len({each.at_start for each in replicas}) == 1
    if len(usable) < len(replicas):
        return best if began_equal else None
    if unreduced and have_parted(replicas):
        return best
    states = {(each.steps, each.followers_digest) for each in replicas}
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


def have_parted(replicas: Sequence[Replica]) -> bool:
    """Whether they were equal when the cell began, and are no longer."""
    return len({each.at_start for each in replicas}) == 1 and len({each.now for each in replicas}) > 1
