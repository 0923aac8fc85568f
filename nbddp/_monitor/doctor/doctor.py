"""Gather one run's evidence as it comes, and apply the rules."""

from __future__ import annotations

import collections
from collections.abc import Mapping, MutableMapping

from . import coverage, models, randomness, sharding, workers
from .case import Case, Finding, Loader, match, unheard
from .evidence import Audit, Evidence, Key, Replica

_LOADER_RULES = (
    *(sharding.unsharded, sharding.samples_missed, sharding.split_differs, sharding.padded, sharding.uneven_batches),
    *(randomness.same_order, randomness.cloned_rng),
    *(workers.stale_dataset, workers.slow_worker_start, workers.data_bound),
)
_RUN_RULES = (models.diverged, models.unsynced, models.stale_optimizer, models.wrong_device)
# Of each rank's audits of a loader.
_FIRST_KEPT, _LAST_KEPT = 6, 4
_MOST_REMEMBERED = 16

# Each wrapped model's replicas as they were last seen, which may have been in an earlier run.
Memory = MutableMapping[str, dict[int, Replica]]


class Doctor:
    def __init__(self, hosts: Mapping[int, str], world_size: int) -> None:
        self._hosts, self._world_size = hosts, world_size
        self._evidence: dict[int, Evidence] = {}
        self._audits: dict[tuple[int, Key], dict[int, Audit]] = collections.defaultdict(dict)

    def hear(self, rank: int, evidence: Evidence) -> None:
        self._evidence[rank] = evidence
        for audit in evidence.audits:
            kept = self._audits[rank, audit.key]
            kept[audit.serial] = audit
            for serial in sorted(kept)[_FIRST_KEPT:-_LAST_KEPT]:
                del kept[serial]

    def case(self, *, ok: bool = False, memory: Memory | None = None) -> Case:
        evidence = dict(sorted(self._evidence.items()))
        totals = {rank: {each.key: each for each in own.totals} for rank, own in evidence.items()}
        loaders = []
        for title, keys in match(totals).items():
            audits = {rank: self._audits.get((rank, key), {}) for rank, key in keys.items()}
            ordered = {rank: [own[serial] for serial in sorted(own)] for rank, own in audits.items() if own}
            loaders.append(Loader(title, {rank: totals[rank][key] for rank, key in keys.items()}, ordered))
        replicas = [] if memory is None else _changed(evidence, memory)
        return Case(self._world_size, evidence, loaders, self._hosts, ok, replicas)


def examine(case: Case) -> list[Finding]:
    found = [each for loader in case.loaders for rule in _LOADER_RULES for each in rule(case, loader)]
    found += [each for rule in _RUN_RULES for each in rule(case)]
    return list(unheard(found, set()))


def summaries(case: Case) -> dict[str, str]:
    """What each loader covered, by its title."""
    lines = {loader.title: coverage.summary(loader, case.world_size) for loader in case.loaders}
    return {title: line for title, line in lines.items() if line}


def _changed(evidence: Mapping[int, Evidence], memory: Memory) -> list[dict[int, Replica]]:
    """A model that no rank has touched since it was judged is not judged again."""
    changed = set()
    for rank, own in evidence.items():
        for replica in own.replicas:
            known = memory[replica.key] = memory.pop(replica.key, {})
            if replica.fine is not None or rank not in known or known[rank].coarse != replica.coarse:
                changed.add(replica.key)
            known[rank] = replica
    found = [dict(sorted(memory[key].items())) for key in sorted(changed)]
    for key in list(memory)[:-_MOST_REMEMBERED]:
        del memory[key]
    return found
