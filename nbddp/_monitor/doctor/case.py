"""All ranks' evidence side by side, and the findings that rules make of it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .evidence import Audit, Evidence, Key, Replica, Totals, TrackedOptimizer

# One pass, by rank.
Lap = Mapping[int, Audit]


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


def unheard(findings: Iterable[Finding], heard: set[tuple[str, str]]) -> Iterator[Finding]:
    """The first finding for each code and subject that is not in `heard`, to which it is then added."""
    for each in findings:
        if (each.code, each.subject) not in heard:
            heard.add((each.code, each.subject))
            yield each


def finding(code: str, subject: str, ranks: Iterable[int], what: str, fix: str) -> Finding:
    return Finding(code, f"{what}\nFix: {fix}", tuple(sorted(ranks)), subject)


@dataclass(frozen=True)
class Loader:
    """One loader, on all ranks that used it."""

    title: str
    totals: Mapping[int, Totals]
    audits: Mapping[int, Sequence[Audit]]

    @property
    def name(self) -> str:
        return f"`{self.title}`"

    def first(self, wanted: Callable[[Audit], object] = lambda _: True) -> Lap:
        """Each rank's first pass of that kind."""
        found = {rank: next(filter(wanted, audits), None) for rank, audits in self.audits.items()}
        return {rank: audit for rank, audit in found.items() if audit}

    @functools.cached_property
    def training(self) -> Lap:
        return self.first(lambda audit: audit.trainee is not None)

    @functools.cached_property
    def laps(self) -> list[Lap]:
        """The passes that all of its readers have completed, oldest first."""
        by_number: dict[int, dict[int, Audit]] = collections.defaultdict(dict)
        for rank, audits in self.audits.items():
            for audit in audits:
                if audit.complete:
                    by_number[audit.lap][rank] = audit
        return [lap for _, lap in sorted(by_number.items()) if len(lap) == len(self.audits)]


@dataclass(frozen=True)
class Case:
    """A run. It is `ok` once it has ended well on every rank."""

    world_size: int
    evidence: Mapping[int, Evidence]
    loaders: Sequence[Loader] = ()
    hosts: Mapping[int, str] = field(default_factory=dict)
    ok: bool = False
    # The wrapped models that this run changed, each by rank.
    replicas: Sequence[Mapping[int, Replica]] = ()

    def trainee(self, rank: int, audit: Audit) -> TrackedOptimizer | None:
        return next((each for each in self.evidence[rank].trainees if each.serial == audit.trainee), None)

    def is_only_iterated(self, loader: Loader) -> bool:
        """Whether it serves neither training nor evaluation, as when someone tries it out."""
        evaluating = any(audit.evaluating for audits in loader.audits.values() for audit in audits)
        return not evaluating and not any(each.trainees for each in self.evidence.values())

    def teams(self, loader: Loader) -> list[Lap]:
        """The ranks that train one model on this loader, with their first such passes."""
        teams: dict[Hashable, dict[int, Audit]] = collections.defaultdict(dict)
        for rank, audit in loader.training.items():
            trainee, evidence = self.trainee(rank, audit), self.evidence[rank]
            if trainee and trainee.team:
                teams[trainee.team][rank] = audit
            elif trainee and trainee.digest is not None and evidence.may_have_synced:
                # Nothing of torch's keeps them in step, yet they talked and ended with the same weights.
                teams[trainee.digest][rank] = audit
        return [team for team in teams.values() if len(team) > 1]


def match(keys: Mapping[int, Iterable[Key]]) -> dict[str, dict[int, Key]]:
    """Which of the ranks' loops are one and the same, by a title for each. Their sizes may differ by rank."""
    holders: dict[Key, list[int]] = collections.defaultdict(list)
    for rank in sorted(keys):
        for key in keys[rank]:
            holders[key].append(rank)
    groups: list[tuple[Key, dict[int, Key]]] = []
    for key, ranks in holders.items():
        fitting = [each for each in groups if each[0].label == key.label and each[1].keys().isdisjoint(ranks)]
        if not fitting:
            groups.append((key, {}))
        _, group = min(fitting or groups[-1:], key=lambda each: abs(each[0].size - key.size))
        group.update(dict.fromkeys(ranks, key))
    seen: collections.Counter[str] = collections.Counter()
    titled = {}
    for key, group in groups:
        seen[key.label] += 1
        titled[key.label if seen[key.label] == 1 else f"{key.label} ({seen[key.label]})"] = dict(sorted(group.items()))
    return titled


def alike(values: Mapping[int, Hashable]) -> list[int]:
    """The largest set of two or more that have the same value, other than None. Empty if there is none."""
    groups = collections.defaultdict(list)
    for member, value in values.items():
        if value is not None:
            groups[value].append(member)
    most = max(groups.values(), key=len, default=[])
    return most if len(most) > 1 else []
