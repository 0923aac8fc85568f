"""What a rule takes, which is all ranks' evidence side by side, and what it gives."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .evidence import Audit, Evidence, LoaderTotals, LoopKey, OptimizerProfile, ReplicaChecksums

# One epoch, by rank.
Audits = Mapping[int, Audit]


class DoctorWarning(UserWarning):
    """A finding about a loader or an optimizer in the kernel itself."""

    __module__ = "nbddp"


@dataclass(frozen=True)
class Finding:
    """Something that the doctor found wrong. `message` has the numbers, and its last line the fix."""

    code: str
    message: str
    ranks: tuple[int, ...]
    # The loader, model or optimizer. There is one finding for each code and subject.
    subject: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Problem(NamedTuple):
    """What a rule yields. The doctor adds the rule's code and, for a rule about a loader, the subject."""

    ranks: Iterable[int]
    what: str
    fix: str
    subject: str = ""


def unreported(findings: Iterable[Finding], reported: set[tuple[str, str]]) -> Iterator[Finding]:
    """The first finding for each code and subject that is not in `reported`, to which it is then added."""
    for each in findings:
        if (each.code, each.subject) not in reported:
            reported.add((each.code, each.subject))
            yield each


@dataclass(frozen=True)
class LoaderEvidence:
    """One loader, on all ranks that used it."""

    title: str
    totals: Mapping[int, LoaderTotals]
    audits: Mapping[int, Sequence[Audit]]

    @property
    def name(self) -> str:
        return f"`{self.title}`"

    def first(self, wanted: Callable[[Audit], object] = lambda _: True) -> Audits:
        """Each rank's first epoch of that kind."""
        return {rank: audit for rank, audits in self.audits.items() if (audit := next(filter(wanted, audits), None))}

    @functools.cached_property
    def training(self) -> Audits:
        return self.first(lambda audit: audit.optimizer is not None)

    @functools.cached_property
    def first_epochs(self) -> list[Audits]:
        """The first two, as far as each rank has got in them."""
        found = [{rank: own[at] for rank, own in self.audits.items() if len(own) > at} for at in range(2)]
        return [epoch for epoch in found if epoch and len({audit.epoch for audit in epoch.values()}) == 1]

    @functools.cached_property
    def epochs(self) -> list[Audits]:
        """Those that all of its readers have completed, oldest first."""
        done = {rank: {each.epoch: each for each in audits if each.complete} for rank, audits in self.audits.items()}
        numbers = set.intersection(*map(set, done.values())) if done else ()
        return [{rank: own[number] for rank, own in done.items()} for number in sorted(numbers)]


@dataclass(frozen=True)
class RunEvidence:
    """A run is `ok` once it has ended well on every rank."""

    world_size: int
    evidence: Mapping[int, Evidence]
    loaders: Sequence[LoaderEvidence] = ()
    hosts: Mapping[int, str] = field(default_factory=dict)
    ok: bool = False
    # The wrapped models that this run changed, each by rank.
    replicas: Sequence[Mapping[int, ReplicaChecksums]] = ()

    def optimizers(self, audits: Audits) -> dict[int, OptimizerProfile]:
        """By rank, the optimizer that stepped on the batches of that epoch."""
        pairs = ((rank, each) for rank in audits for each in self.evidence[rank].optimizers)
        return {rank: each for rank, each in pairs if each.serial == audits[rank].optimizer}

    def is_only_iterated(self, loader: LoaderEvidence) -> bool:
        """Whether it serves neither training nor evaluation, as when someone tries it out."""
        evaluating = any(audit.evaluating for audits in loader.audits.values() for audit in audits)
        return not evaluating and not any(each.optimizers for each in self.evidence.values())

    def replica_sets(self, loader: LoaderEvidence) -> list[Audits]:
        """The ranks that train one model on this loader, with their first epochs of that."""
        sets: dict[Hashable, dict[int, Audit]] = collections.defaultdict(dict)
        for rank, optimizer in self.optimizers(loader.training).items():
            # Ranks that exchanged tensors and ended with the same weights have averaged them by hand.
            by_hand = optimizer.digest if self.evidence[rank].may_have_synced else None
            sets[optimizer.replica_set or by_hand][rank] = loader.training[rank]
        return [audits for key, audits in sets.items() if key is not None and len(audits) > 1]


def match(keys: Mapping[int, Iterable[LoopKey]]) -> dict[str, dict[int, LoopKey]]:
    """Which of the ranks' loops are one and the same, by a title for each. Their sizes may differ by rank."""
    holders: dict[LoopKey, list[int]] = collections.defaultdict(list)
    for rank in sorted(keys):
        for key in keys[rank]:
            holders[key].append(rank)
    # Each group's first key, its title, and its keys by rank.
    groups: list[tuple[LoopKey, str, dict[int, LoopKey]]] = []
    for key, ranks in holders.items():
        same_label = [each for each in groups if each[0].label == key.label]
        if fitting := [each for each in same_label if each[2].keys().isdisjoint(ranks)]:
            min(fitting, key=lambda each: abs(each[0].size - key.size))[2].update(dict.fromkeys(ranks, key))
        else:
            title = f"{key.label} ({len(same_label) + 1})" if same_label else key.label
            groups.append((key, title, dict.fromkeys(ranks, key)))
    return {title: dict(sorted(group.items())) for _, title, group in groups}


def splits_in_loop(audits: Audits) -> bool:
    """Whether the loop takes a part of each batch by rank, or skips the batches that are other ranks'."""
    bodies = zip(*(each.with_gradients for each in audits.values()), strict=False)
    slices = {each.slice_digest for each in audits.values()} - {None}
    return len(slices) > 1 or any(len(set(body)) > 1 for body in bodies)


def alike(values: Mapping[int, Hashable]) -> list[int]:
    """The largest set of two or more that have the same value, other than None. Empty if there is none."""
    counts = collections.Counter(value for value in values.values() if value is not None)
    common = [value for value, count in counts.most_common(1) if count > 1]
    return [member for member, value in values.items() if value in common]
