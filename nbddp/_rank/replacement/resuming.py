"""The last step of a replacement, on all ranks: loaders' positions, checkpoints, and the shards that were lost."""

from __future__ import annotations

import sys

from ... import _model_registry, distributed
from ..._fail_soft import fail_soft
from ..._protocol.messages import Resume
from ..recovery import spoiled
from . import holdings, lost_shards


def registered_checkpoints() -> bytes:
    # Not imported for this, since torch.distributed.checkpoint is slow to import.
    if registration := sys.modules.get("nbddp._checkpoint.registration"):
        with fail_soft("carry nbddp.checkpoint over, so call it again"):
            return bytes(registration.describe())
    return b""


def resume(job: Resume) -> list[str]:
    """Returns lines for the user."""
    lines = holdings.resume(job.positions)
    if job.lost_shards:
        lost_shards.mark()
    if job.checkpoints:
        from ..._checkpoint import registration

        lines += registration.take_over(job.checkpoints)
        models = _model_registry.sharded_variables() if job.lost_shards else {}
        # A new rank may lack some.
        for name in sorted(set.intersection(*distributed.from_all_ranks(set(models)))):
            if any(distributed.from_all_ranks(spoiled.reason(models[name]))):
                registration.restore_folder_of(models[name])
    return lines + (lost_shards.still_lost() if job.lost_shards else [])
