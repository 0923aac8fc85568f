"""Gather one run's evidence as it comes, and apply the rules."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..guard import Guard
from . import models, ordering, randomness, sharding, workers
from .case import Finding, LoaderEvidence, Problem, RunEvidence, match, unreported
from .evidence import Audit, Evidence, LoopKey, ReplicaChecksums


def _code(rule: Callable[..., object]) -> str:
    return rule.__name__.replace("_", "-")


_LOADER_RULES = (
    *(sharding.unsharded, sharding.samples_missed, sharding.split_differs, sharding.padded, sharding.uneven_batches),
    *(ordering.order_differs, randomness.same_order, randomness.cloned_rng),
    *(workers.stale_dataset, workers.shared_file, workers.slow_worker_start, workers.data_bound),
)
_RUN_RULES = (models.diverged, models.unsynced, models.stale_optimizer, models.wrong_device)
CODES = frozenset([*map(_code, _LOADER_RULES), *map(_code, _RUN_RULES)])
# Of each rank's audits of a loader.
_FIRST_KEPT, _LAST_KEPT = 6, 4
_MOST_MODELS = 16

# Each wrapped model's replicas as they were last seen, which may have been in an earlier run.
_known_replicas: dict[str, dict[int, ReplicaChecksums]] = {}


class Doctor:
    """Findings with the `ignored` codes are left out, as are those that any rank has silenced."""

    def __init__(self, hosts: Mapping[int, str], world_size: int, ignored: frozenset[str] = frozenset()) -> None:
        self._hosts, self._world_size, self._ignored = hosts, world_size, ignored
        # The codes that the last examination found and left out.
        self.silenced: set[str] = set()
        self.evidence: dict[int, Evidence] = {}
        self._audits: dict[tuple[int, LoopKey], list[Audit]] = collections.defaultdict(list)
        # By code, so that a rule which fails costs no other's findings.
        self.guards: dict[str, Guard] = collections.defaultdict(lambda: Guard("examine the run"))

    @property
    def nbytes(self) -> int:
        """What the audits' bit sets and sketches take."""
        audits = [audit for kept in self._audits.values() for audit in kept]
        sets = [len(own.once) + len(own.twice) + len(own.subset or b"") for each in audits if (own := each.indices)]
        return sum(sets) + sum(len(sketch.digests) for audit in audits for sketch in audit.sketches)

    def drop_audits(self) -> None:
        """Once nothing more is to be examined."""
        self._audits.clear()
        self.evidence = {rank: dataclasses.replace(each, audits=()) for rank, each in self.evidence.items()}

    def add(self, rank: int, evidence: Evidence) -> None:
        self.evidence[rank] = evidence
        for audit in evidence.audits:
            kept = self._audits[rank, audit.key]
            others = [each for each in kept if each.serial != audit.serial]
            kept[:] = sorted([*others, audit], key=lambda each: each.serial)
            del kept[_FIRST_KEPT:-_LAST_KEPT]

    def gathered(self, ok: bool | None = None) -> RunEvidence:
        """`ok` is None until the run is over, and only then are its models compared."""
        evidence = dict(sorted(self.evidence.items()))
        totals = {rank: {each.key: each for each in own.totals} for rank, own in evidence.items()}
        loaders = []
        for title, keys in match(totals).items():
            audits = {rank: tuple(kept) for rank, key in keys.items() if (kept := self._audits[rank, key])}
            loaders.append(LoaderEvidence(title, {rank: totals[rank][key] for rank, key in keys.items()}, audits))
        if ok is False:
            forget_replicas()  # Recovery may change them.
        replicas = [] if ok is None else _changed_replicas(evidence)
        return RunEvidence(self._world_size, evidence, loaders, self._hosts, bool(ok), replicas)

    def examine(self, run: RunEvidence) -> tuple[Finding, ...]:
        def apply(
            rule: Callable[..., Iterator[Problem]], ignored: Iterable[frozenset[str]], subject: str = "", *more: object
        ) -> Iterator[Finding]:
            code = _code(rule)
            problems = self.guards[code](lambda: list(rule(run, *more))) or []
            if problems and code in everywhere.union(*ignored):
                silenced.add(code)
                return
            for each in problems:
                yield Finding(code, f"{each.what}\nFix: {each.fix}", tuple(sorted(each.ranks)), subject or each.subject)

        everywhere, silenced = self._ignored.union(*(each.ignored for each in run.evidence.values())), set[str]()
        results = [
            apply(rule, [totals.ignored for totals in each.totals.values()], each.title, each)
            for each in run.loaders
            for rule in _LOADER_RULES
        ]
        results += [apply(rule, [each.ever_ignored for each in run.evidence.values()]) for rule in _RUN_RULES]
        findings = tuple(unreported((finding for result in results for finding in result), set()))
        self.silenced = silenced
        return findings


def forget_replicas() -> None:
    """They have changed outside of any run that has ended, so one rank's cannot be compared with another's last."""
    _known_replicas.clear()


def _changed_replicas(evidence: Mapping[int, Evidence]) -> list[dict[int, ReplicaChecksums]]:
    """A model that no rank has touched since it was compared is not compared again."""
    changed = set()
    for rank, own in evidence.items():
        for replica in own.replicas:
            known = _known_replicas[replica.key] = _known_replicas.pop(replica.key, {})
            if replica.fine is not None or rank not in known or known[rank].coarse != replica.coarse:
                changed.add(replica.key)
            known[rank] = replica
    found = [dict(sorted(_known_replicas[key].items())) for key in sorted(changed)]
    for key in list(_known_replicas)[:-_MOST_MODELS]:
        del _known_replicas[key]
    return found
