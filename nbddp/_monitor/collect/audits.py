"""Gather the doctor's evidence on one epoch: what it reads, and what the loop does with its batches."""

from __future__ import annotations

import copy
import functools
import time
from typing import Any

import torch

from ..._compat import torch_training
from ..._data import lengths
from ..._introspect import objects
from ..doctor.evidence import Audit, DatasetProfile
from ..reports import LoopSnapshot
from . import digests, labels, loader_profiles
from .index_sets import IndexRecorder
from .observation import LoaderRecord, Observation

_LEAST_CONTENTS, _MOST_BODIES = 4, 8
# Within an epoch, an audit is sent after these batches and after each eighth, unless one just was.
_SENT_AFTER = frozenset(4**power for power in range(2, 32))
_SEND_SECONDS = 0.5
# A batch that is followed by more steps than this was not what they trained on.
_MOST_STEPS_FOR_A_BATCH = 8


class Auditor:
    def __init__(self, seen: Observation, record: LoaderRecord, loader: Any, stats: Any) -> None:
        self._seen, self._totals = seen, record.totals
        dataset, key = loader.dataset, record.totals.key
        root, subsets = loader_profiles.unwrap(dataset)
        size = key.size if root is dataset else lengths.of_map(root)
        sampler, confined = loader_profiles.describe_sampler(loader, key.size, stats.share, record.totals.own)
        self._describe_dataset = functools.cache(
            functools.partial(
                loader_profiles.describe_dataset, dataset, loader.worker_init_fn, root, size, seen.has_peers
            )
        )
        if record.is_due_for_costly_checks():
            # Before any sample is read, since reading may fill a cache, and differently on each rank.
            self._describe_dataset()
        record.audited += 1
        self._audit = Audit(key, record.audited, 0, False, DatasetProfile(), sampler, stats.total)
        self._indices = IndexRecorder(size, subsets, confined)
        iterable = loader_profiles.is_iterable(dataset)
        self._audit.checksum = 0 if seen.has_peers and iterable and not record.totals.completed else None
        self._takes_digests = seen.has_peers or iterable
        # These batches show all that the start of an epoch can.
        self._first_batches = max(_LEAST_CONTENTS, 2 * record.totals.workers)
        eighths = range(0, stats.total + 1, stats.total // 8) if (stats.total or 0) > 64 else ()
        self._send_after = {2, self._first_batches, *eighths, *_SENT_AFTER}
        # The counts of optimizer steps and of autograd's nodes when the loop got its last batch.
        self.counts: tuple[int, int] | None = None
        self._sent_at, self._sent_optimizer = time.monotonic(), False

    def note_batch(self, stats: Any, progress: LoopSnapshot, indices: Any, worker: int | None, batch: Any) -> None:
        audit, seen = self._audit, self._seen
        audit.batches, audit.samples, audit.padding = progress.done, progress.samples, stats.padded
        self._indices.add(indices)
        if audit.batches <= self._first_batches:
            audit.contents += ((worker or 0, digests.of_batch(batch)),) if self._takes_digests else ()
            audit.generator_uses += () if self._totals.own else stats.generator_uses(worker)
        if audit.checksum is not None:
            more = digests.checksum(batch)
            audit.checksum = None if more is None else (audit.checksum + more) % 2**64
        # Ranks that are about to hang or to crash must first have said what they train on.
        urgent = audit.optimizer is not None and not self._sent_optimizer and self._totals.begun == 1
        if urgent or (audit.batches in self._send_after and self._is_due(audit.batches)):
            self.send(complete=False)
            seen.consult(urgent)
        if audit.optimizer is None:
            self.counts = (seen.training.steps, torch_training.autograd_nodes())

    def note_loop_body(self) -> None:
        """What the loop has done since its last batch. There are no `counts` once it has been seen to take a step."""
        counts, self.counts = self.counts, None
        if counts is None:
            return
        audit, training = self._audit, self._seen.training
        with_gradients = torch_training.autograd_nodes() != counts[1]
        audit.with_gradients += (with_gradients,) * (len(audit.with_gradients) < _MOST_BODIES)
        if not torch.is_grad_enabled():
            audit.evaluating = True
        elif 0 < training.steps - counts[0] <= _MOST_STEPS_FOR_A_BATCH:
            audit.optimizer = training.latest
        elif with_gradients and audit.batches <= 2:
            audit.optimizer = training.trained_by_hand(first=audit.batches == 1)
        elif audit.batches == 1:
            audit.evaluating = bool(labels.variables(_is_in_eval_mode))

    def send(self, complete: bool) -> None:
        audit = copy.copy(self._audit)
        audit.epoch, audit.complete, audit.data = self._totals.completed, complete, self._describe_dataset()
        audit.indices, audit.head = self._indices.sets(), self._indices.head
        audit.contents = audit.contents if all(parts for _, parts in audit.contents) else ()
        self._seen.audits[audit.key, audit.serial] = audit
        self._sent_at, self._sent_optimizer = time.monotonic(), audit.optimizer is not None

    def _is_due(self, count: int) -> bool:
        if count <= self._first_batches:
            return count == self._first_batches or (count == 2 and self._totals.begun == 1)
        return time.monotonic() - self._sent_at > _SEND_SECONDS


def _is_in_eval_mode(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module) and objects.variables(value).get("training") is False
