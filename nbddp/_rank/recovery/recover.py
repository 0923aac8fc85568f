"""The steps of a recovery, in order.

An interrupt or an error can cut it off at any line, and at a different one on each rank. The kernel then asks all
ranks again, and each starts from the top. So every step must be safe to repeat, and every wait must be one that an
abort or an interrupt ends. Three things carry over between attempts: the `GroupRebuild`, each model's `source`,
and the gradients of a sharded optimizer's step that this rank may have missed.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from typing import Any

import torch

from ... import _log, _model_registry
from ..._compat import accelerate, torch_training
from ..._fail_soft import fail_soft
from ..._introspect import heap
from ..._monitor.collect import stock_loader
from ..._protocol.messages import Recover
from .. import gpu
from ..collectives.process_groups import ProcessGroups
from ..output import silenced_stdout
from . import resync_replicas, resync_shards, sharded_models, sharded_steps
from .rebuild_groups import GroupRebuild


class Recovery:
    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._rebuild: GroupRebuild | None = None
        # The request that the models' histories describe, and whether it failed with this rank's own error.
        self._request, self.raised = 0, False
        # The wrappers for which a recovery has failed to build a reducer.
        self._failed: weakref.WeakSet[Any] = weakref.WeakSet()
        sharded_steps.track()
        resync_replicas.track()

    def begin(self, request: int, takes_part: bool = True) -> None:
        self._request, self.raised = request, False
        sharded_steps.restart(takes_part)
        resync_replicas.restart_histories()

    def run(self, job: Recover) -> list[str]:
        """Returns lines for the user."""
        if self._request != job.failed:
            self.begin(job.failed, takes_part=False)
        lines = sharded_models.reset()
        with fail_soft("keep the gradients of a sharded model"):
            sharded_steps.set_gradients_aside()
        # The fault may be that memory ran out. So all that can be freed is freed first, also for NCCL's buffers.
        _drop_gradients()
        gpu.free_cache()
        rebuild = self._rebuild = self._rebuild or GroupRebuild()
        rebuild.note_old()
        with silenced_stdout():
            self._groups.destroy()
            self._groups.form(job.generation)
            rebuild.create_subgroups(self._groups.creation, job.generation)
        new_groups = rebuild.replace_references()
        for ddp in list(_model_registry.wrappers):
            torch_training.drop_reducer(ddp, new_groups)
        rebuild.drop_old()
        # Nothing in this rank refers to an old group now, so another attempt can describe the new ones instead.
        self._rebuild = None
        _log.debug("formed the process groups again, as generation %d", job.generation)
        gpu.free_cache()
        _model_registry.restart_serials(job.generation)
        lines += resync_shards.make_even()
        lines += resync_replicas.make_equal(self.raised, job.unreduced)
        with fail_soft("keep a spoiled model from being used"):
            sharded_models.refuse_spoiled()
        self._build_reducers()
        with fail_soft("restart a loader's persistent workers"):
            stock_loader.restart_failed_workers()
        gpu.wait()
        gpu.free_cache()
        # The old groups' threads and buckets leave holes in glibc's heaps, which would add up over many faults.
        with contextlib.suppress(AttributeError, OSError, TypeError):  # Another C library.
            ctypes.CDLL(None).malloc_trim(0)
        return lines

    def _build_reducers(self) -> None:
        for ddp in list(_model_registry.wrappers):
            try:
                torch_training.build_reducer(ddp)
                self._failed.discard(ddp)
            except Exception:
                # The next attempt may work. If not, one model must not keep the ranks from running any cell.
                if ddp not in self._failed:
                    self._failed.add(ddp)
                    raise
                with fail_soft("reset a DistributedDataParallel, so wrap its `module` again"):
                    raise


def _drop_gradients() -> None:
    """Half-made ones would be added to the next step's, on some ranks only."""
    for model in list(_model_registry.models.values()):
        with fail_soft("clear a model's gradients"):
            model.module().zero_grad(set_to_none=True)  # type: ignore[union-attr]
    with fail_soft("clear a model's gradients"):
        for module in _model_registry.sharded(_model_registry.modules()):
            module.zero_grad(set_to_none=True)
    for scaler in heap.instances(torch.amp.GradScaler):
        torch_training.reset_scaler(scaler)
    accelerate.restart_accumulation(heap.instances)
