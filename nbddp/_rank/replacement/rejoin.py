"""A recovery in which some ranks are new, and have neither process groups nor models."""

from __future__ import annotations

import torch.distributed as dist

from ... import _model_registry, distributed
from ..._protocol.messages import Recover, Subgroup
from ..recovery import resync_replicas
from ..recovery.rebuild_groups import GroupRebuild
from ..recovery.recover import Recovery
from . import meshes


class _DescribedRebuild(GroupRebuild):
    def __init__(self, subgroups: tuple[Subgroup, ...]) -> None:
        super().__init__()
        for name, ranks, backend, options in subgroups:
            if distributed.rank() in ranks:
                self._members[name], self._options[name] = (ranks, backend), options
        # The default group, of which nobody can tell if no rank has survived.
        self._members.setdefault("0", (tuple(range(distributed.world_size())), ""))

    def subgroups(self: GroupRebuild) -> tuple[Subgroup, ...]:
        # NCCL's own options cannot be pickled.
        options = {name: {**each, "pg_options": None} for name, each in self._options.items()}
        return tuple(
            Subgroup(name, *members, options[name]) for name, members in self._members.items() if name in options
        )


class RecoveryWithNewcomers(Recovery):
    def subgroups(self) -> tuple[Subgroup, ...]:
        return _DescribedRebuild.subgroups(self._rebuild or GroupRebuild())

    def run(self, job: Recover) -> list[str]:
        if distributed.rank() in job.newcomers:
            self._rebuild = _DescribedRebuild(job.subgroups)
        lines = super().run(job)
        if job.newcomers and len(job.subgroups) > 1:
            meshes.unify(job.newcomers)
        return lines + self._resync_survivors(job) if job.newcomers else lines

    def _resync_survivors(self, job: Recover) -> list[str]:
        """A recovery passes over a model that some of its ranks lack, but the others may be a step apart."""
        models = [set(each.ranks) for each in _model_registry.models.values() if job.newcomers & set(each.ranks)]
        remaining = {tuple(sorted(ranks - job.newcomers)) for ranks in models}
        wanted = distributed.from_all_ranks({ranks for ranks in remaining if len(ranks) > 1})
        if not (groups := [dist.new_group(list(ranks)) for ranks in sorted(set().union(*wanted))]):
            return []
        lines = resync_replicas.make_equal(self.raised, job.unreduced, job.newcomers)
        for group in groups:
            dist.destroy_process_group(group)
        return lines
