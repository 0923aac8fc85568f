"""Describe a loader for the doctor: its dataset, the Subsets on the way to it, and its sampler."""

from __future__ import annotations

import math
from typing import Any

from torch.utils import data

from ..._data import lengths, samplers, splitting
from ..._data.epoch_plans import Share
from ..._data.live import graph
from ..._introspect import objects
from ..._introspect.notebook import module_of
from ..doctor.evidence import DatasetProfile, SamplerProfile
from . import digests, generator_checks

# Other libraries' samplers that deal out what they are given, and neither add nor drop more than padding.
_COVERING = ("BatchSamplerShard", "SeedableRandomSampler", "UnrepeatedDistributedSampler")


def is_iterable(dataset: object) -> bool:
    return isinstance(dataset, data.IterableDataset)


def length(loader: Any) -> int | None:
    """A stock loader's number of batches, if asking for it does nothing else."""
    if not is_iterable(loader.dataset):
        return lengths.if_harmless(samplers.outermost(loader))
    if (samples := lengths.if_harmless(loader.dataset)) is None:
        return None
    return (math.floor if loader.drop_last else math.ceil)(samples / (loader.batch_size or 1))


def unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """The root dataset, and the indices of each Subset on the way, outermost first."""
    if isinstance(dataset, data.Subset):
        root, chain = unwrap(dataset.dataset)
        return root, [dataset.indices, *chain]
    # People wrap a Subset in order to give it a transform.
    inner = [each for each in objects.variables(dataset).values() if issubclass(type(each), data.Dataset)]
    wraps_one = len(inner) == 1 and isinstance(inner[0], data.Subset) and not is_iterable(dataset)
    if wraps_one and lengths.of_map(dataset) == len(inner[0].indices):
        return unwrap(inner[0])
    return dataset, []


def describe_dataset(dataset: Any, worker_init_fn: Any, root: Any, size: int, compare: bool) -> DatasetProfile:
    """`size` is the root's. With `compare`, there are other ranks to compare it with."""
    iterable = is_iterable(dataset)
    if not (compare or iterable):
        return DatasetProfile(id(dataset), iterable, size)
    parts = graph.walk({"dataset": root})
    digest, whole = digests.of_dataset(parts) if compare else (None, None)
    asks = splitting.asks(dataset, worker_init_fn)
    generators = tuple(name for name, _ in generator_checks.held_by(parts))
    by_rank = asks.rank or asks.world_size
    return DatasetProfile(id(dataset), iterable, size, digest, whole, by_rank, asks.worker, generators)


def describe_sampler(loader: Any, size: int, share: Share, own: bool) -> tuple[SamplerProfile, Any]:
    """Also the indices that the sampler is confined to, or None."""
    layers = [] if is_iterable(loader.dataset) else samplers.nested(samplers.outermost(loader))
    splits = [(_splitter(each), *found) for each in layers if (found := _part_of(each))]
    splits += [("nbddp", share.rank, share.world_size)] if share.world_size > 1 else []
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
