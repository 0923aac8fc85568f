"""Gather the doctor's evidence on one epoch: its dataset and sampler, what it reads, and what the loop does."""

from __future__ import annotations

import copy
import functools
import time
import weakref
from typing import Any

import torch
from torch.utils import data

from ..._compat import torch_training
from ..._data import lengths, samplers, splitting
from ..._data.epoch_plans import Shard
from ..._data.live import graph
from ..._introspect import objects
from ..._introspect.notebook import module_of
from ..doctor.evidence import Audit, DatasetProfile, SamplerProfile
from ..reports import LoopSnapshot
from . import digests, generator_checks, labels
from .index_sets import IndexRecorder
from .loop_code import LoopCode
from .observation import LoaderRecord, Observation
from .sample_sketches import SampleRecorder
from .stock_loader import is_iterable

_LEAST_CONTENTS, _MOST_BODIES = 4, 8
# The second epoch too, since some loops shuffle at the end of each.
_ORDERS_COMPARED = 2
# Within an epoch, an audit is sent after these batches and after each eighth, unless one just was.
_SENT_AFTER = frozenset(4**power for power in range(2, 32))
_SEND_SECONDS = 0.5
# A batch that is followed by more steps than this was not what they trained on.
_MOST_STEPS_FOR_A_BATCH = 8
# Other libraries' samplers that split what they are given, and neither add nor drop more than padding.
_COVERING = ("BatchSamplerShard", "SeedableRandomSampler", "UnrepeatedDistributedSampler")


class Auditor:
    def __init__(self, seen: Observation, record: LoaderRecord, loader: Any, stats: Any) -> None:
        self._seen, self._totals = seen, record.totals
        dataset, key = loader.dataset, record.totals.key
        root, subsets = _unwrap(dataset)
        size = key.size if root is dataset else lengths.of_map(root)
        sampler, confined = _describe_sampler(loader, key.size, stats.shard, record.totals.own)
        is_thorough = record.is_due_for_costly_checks()
        compares_order = is_thorough and record.totals.begun < _ORDERS_COMPARED
        describe = functools.partial(_describe_dataset, dataset, loader.worker_init_fn, root, size, seen.has_peers)
        self._describe_dataset = functools.cache(functools.partial(describe, sampler if compares_order else None))
        if is_thorough:
            # Before any sample is read, since reading may fill a cache, and differently on each rank.
            self._describe_dataset()
        record.audited += 1
        self._audit = Audit(key, record.audited, 0, False, DatasetProfile(), sampler, stats.total)
        self._indices = IndexRecorder(size, subsets, confined)
        iterable = is_iterable(dataset)
        self._audit.left_before = record.totals.begun - record.totals.completed
        is_first = seen.has_peers and not record.totals.completed
        self._samples = SampleRecorder(record.totals.workers) if is_first and iterable else None
        self._loader, self._reads_code = weakref.ref(loader), seen.has_peers and is_thorough
        self._code: LoopCode | None = None
        self._audit.is_retuned = seen.training.begin_epoch()
        if issubclass(type(loader.sampler), data.Sampler):
            self._audit.is_new_sampler = record.sampler() is not loader.sampler
            record.sampler = weakref.ref(loader.sampler)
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
        if self._samples:
            self._samples.add(worker or 0, batch)
        if audit.batches == 1 and self._reads_code:
            self._code = LoopCode()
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

    def finish(self, complete: bool) -> None:
        self._seen.training.end_epoch()
        self.send(complete)

    def send(self, complete: bool) -> None:
        self._read_code(complete)
        audit = copy.copy(self._audit)
        if self._samples:
            audit.checksum, audit.sketches = self._samples.checksum, self._samples.sketches()
        audit.epoch, audit.complete, audit.data = self._totals.completed, complete, self._describe_dataset()
        audit.indices, audit.head = self._indices.sets(), self._indices.head
        audit.contents = audit.contents if all(parts for _, parts in audit.contents) else ()
        self._seen.audits[audit.key, audit.serial] = audit
        self._sent_at, self._sent_optimizer = time.monotonic(), audit.optimizer is not None

    def _read_code(self, complete: bool) -> None:
        """Only where the answer could prevent a finding."""
        audit, code = self._audit, self._code
        if code and audit.optimizer is not None:
            self._code = None
            if audit.sampler.parts == 1:
                audit.slice_digest, audit.settings_digest = code.slice_digest(), code.settings_digest()
        elif code and complete and audit.sampler.parts > 1 and (audit.padding or audit.key.size % audit.sampler.parts):
            audit.handles_padding = code.is_lightnings or code.drops_padding(self._loader(), audit.key.size)

    def _is_due(self, count: int) -> bool:
        if count <= self._first_batches:
            return count == self._first_batches or (count == 2 and self._totals.begun == 1)
        return time.monotonic() - self._sent_at > _SEND_SECONDS


def _is_in_eval_mode(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module) and objects.variables(value).get("training") is False


def _unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """The root dataset, and the indices of each Subset on the way, outermost first."""
    if isinstance(dataset, data.Subset):
        root, chain = _unwrap(dataset.dataset)
        return root, [dataset.indices, *chain]
    # People wrap a Subset in order to give it a transform.
    inner = [each for each in objects.variables(dataset).values() if issubclass(type(each), data.Dataset)]
    wraps_one = len(inner) == 1 and isinstance(inner[0], data.Subset) and not is_iterable(dataset)
    if wraps_one and lengths.of_map(dataset) == len(inner[0].indices):
        return _unwrap(inner[0])
    return dataset, []


def _describe_dataset(
    dataset: Any, worker_init_fn: Any, root: Any, size: int, compare: bool, sampler: SamplerProfile | None
) -> DatasetProfile:
    """`size` is the root's. With `compare`, there are other ranks. With a `sampler`, its order is compared too."""
    iterable = is_iterable(dataset)
    if not (compare or iterable):
        return DatasetProfile(id(root), iterable, size)
    parts = graph.walk({"dataset": root})
    digest, whole = digests.of_dataset(parts) if compare else (None, None)
    queries = splitting.queries(dataset, worker_init_fn)
    generators = tuple(name for name, _ in generator_checks.held_by(parts))
    by_rank = queries.rank or queries.world_size
    columns = digests.columns(parts, size, sampler.parts > 1) if compare and sampler else ()
    return DatasetProfile(
        id(root), iterable, size, digest, whole, by_rank, queries.worker, generators, columns, queries.world_size
    )


def _describe_sampler(loader: Any, size: int, shard: Shard, own: bool) -> tuple[SamplerProfile, Any]:
    """Also the indices that the sampler is confined to, or None."""
    layers = [] if is_iterable(loader.dataset) else samplers.nested(samplers.outermost(loader))
    splits = [(_splitter(each), *found) for each in layers if (found := _part_of(each))]
    splits += [("nbddp", shard.rank, shard.world_size)] if shard.world_size > 1 else []
    part, parts = 0, 1
    for _, own_part, own_parts in splits:
        part, parts = part * own_parts + own_part, parts * own_parts
    named = next((each for each in layers if isinstance(each, data.DistributedSampler)), layers[-1] if layers else None)
    words = type(named).__name__
    if isinstance(named, data.DistributedSampler):
        words += f"(num_replicas={named.num_replicas}, rank={named.rank})"
    verdicts = {_covers(each, loader.dataset, size) for each in layers}
    epochs = [epoch for each in layers if isinstance(epoch := objects.variables(each).get("epoch"), int)]
    profile = SamplerProfile(
        words=words,
        splitters=tuple(name for name, _, count in splits if count > 1 or len(splits) == 1),
        part=part,
        parts=parts,
        shuffles=any(type(each) in samplers.RANDOM or getattr(each, "shuffle", False) is True for each in layers),
        covers=False if False in verdicts else None if None in verdicts else True,
        slack=sum(int(getattr(each, "batch_size", None) or 1) for each in layers if getattr(each, "drop_last", False)),
        epoch=int(epochs[0]) if epochs else None,
        own=own,
        unsplit=own and loader.shard is False,
        resumes=any(type(count := objects.variables(each).get("skip_batches")) is int and count for each in layers),
    )
    return profile, next((each.indices for each in layers if isinstance(each, data.SubsetRandomSampler)), None)


def _part_of(sampler: Any) -> tuple[int, int] | None:
    part, parts = samplers.split_marks(sampler) or (None, None)
    return (part, parts) if isinstance(part, int) and isinstance(parts, int) and 0 <= part < parts else None


def _splitter(sampler: Any) -> str:
    if isinstance(sampler, data.DistributedSampler):
        return "DistributedSampler"
    return "accelerate" if module_of(type(sampler)).startswith("accelerate.") else type(sampler).__name__


def _covers(sampler: Any, dataset: Any, size: int) -> bool | None:
    kind = type(sampler)
    if getattr(sampler, "replacement", False) or kind is data.WeightedRandomSampler:
        return False
    if kind is data.DistributedSampler:
        return sampler.dataset is dataset or lengths.if_harmless(sampler.dataset) == size
    if kind in (data.SequentialSampler, data.RandomSampler):
        return lengths.if_harmless(sampler) == size
    return True if kind in (data.BatchSampler, data.SubsetRandomSampler) or kind.__name__ in _COVERING else None
