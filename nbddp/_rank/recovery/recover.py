"""The steps of a recovery, in order.

An interrupt or an error can cut it off at any line, and at a different one on each rank. The kernel then asks all
ranks again, and each starts from the top. So every step must be safe to repeat, and every wait must be one that an
abort or an interrupt ends. Two things carry over between attempts: the `GroupRebuild`, and each model's `source`.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable

from ... import _log
from ..._fail_soft import fail_soft
from ..._protocol.messages import Recover
from .. import gpu
from ..collectives.process_groups import ProcessGroups
from ..output import hushed
from .rebuild_groups import GroupRebuild
from .replicas import Replicas


class Recovery:
    def __init__(self, groups: ProcessGroups, replicas: Replicas, restart_workers: Callable[[], None]) -> None:
        self._groups, self._replicas, self._restart_workers = groups, replicas, restart_workers
        self._rebuild: GroupRebuild | None = None

    def run(self, job: Recover, raised: bool) -> list[str]:
        """`raised` says whether the fault was this rank's own error. Returns lines for the user."""
        # The fault may be that memory ran out. So all that can be freed is freed first, also for NCCL's buffers.
        self._replicas.drop_gradients()
        gpu.free_cache()
        rebuild = self._rebuild = self._rebuild or GroupRebuild()
        rebuild.retire()
        with hushed():
            self._groups.destroy()
            self._groups.form(job.generation)
            rebuild.create_subgroups(self._groups.creation, job.generation)
        self._replicas.drop_reducers(rebuild.replace_references())
        rebuild.drop_old()
        # Nothing in this rank refers to an old group now, so another attempt can describe the new ones instead.
        self._rebuild = None
        _log.debug("formed the process groups again, as generation %d", job.generation)
        gpu.free_cache()
        lines = self._replicas.resync(job, raised)
        self._replicas.build_reducers()
        with fail_soft("restart a loader's persistent workers"):
            self._restart_workers()
        gpu.wait()
        gpu.free_cache()
        # The old groups' threads and buckets leave holes in glibc's heaps, which would add up over many faults.
        with contextlib.suppress(AttributeError, OSError, TypeError):  # Another C library.
            ctypes.CDLL(None).malloc_trim(0)
        return lines
