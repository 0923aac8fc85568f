"""Find samples that several readers have by their digests, where an index does not mean one sample everywhere."""

from __future__ import annotations

import array
import collections
import functools
import math
from typing import NamedTuple

from .case import Audits
from .evidence import Column, Sketch

# Fewer items than this can be alike by chance.
_LEAST_SHARED = 12
# Values such as labels are alike in two readers by chance, and then about as often within one.
_OVER_CHANCE = 8


class Shuffled(NamedTuple):
    """A list or array whose items are on several ranks, and at other indices there."""

    name: str
    # By rank, if each has all of them and no two are equal: a digest of the item at each index.
    items: dict[int, array.array[int]] | None


def shuffled_column(epoch: Audits) -> Shuffled | None:
    by_name: dict[str, dict[int, Column]] = collections.defaultdict(dict)
    for rank, audit in epoch.items():
        for column in audit.data.columns:
            by_name[column.name][rank] = column
    for name, columns in by_name.items():
        if _is_shuffled(tuple(columns.values())):
            items = {rank: array.array("I", column.digests) for rank, column in columns.items()}
            size, sets = epoch[min(epoch)].data.root_size, set(map(frozenset, items.values()))
            is_whole = len(items) == len(epoch) and [len(each) for each in sets] == [size]
            return Shuffled(name, items if is_whole else None)
    return None


def shared_in_stream(epoch: Audits) -> float:
    """The share of a stream's samples that came from several ranks, or from several of the workers that split it."""
    some = epoch[min(epoch)]
    if some.data.asks_worker or some.sampler.parts > 1:
        return _shared(tuple((sketch,) for audit in epoch.values() for sketch in audit.sketches))
    return _shared(tuple(audit.sketches for audit in epoch.values() if audit.sketches))


@functools.lru_cache(maxsize=16)
def _is_shuffled(columns: tuple[Column, ...]) -> bool:
    places: dict[int, list[int]] = collections.defaultdict(list)
    repeats = 0
    for column in columns if len(set(columns)) > 1 else ():
        digests = array.array("I", column.digests)
        own = {digest: at * column.step for at, digest in enumerate(digests)}
        repeats += len(digests) - len(own)
        for digest, index in own.items():
            places[digest].append(index)
    return _is_no_chance(sum(math.comb(len(set(indices)), 2) for indices in places.values()), repeats, len(columns))


@functools.lru_cache(maxsize=16)
def _shared(readers: tuple[tuple[Sketch, ...], ...]) -> float:
    limit = min((sketch.limit for reader in readers for sketch in reader), default=0)
    counts: collections.Counter[int] = collections.Counter()
    repeats = 0
    for reader in readers:
        digests = [each for sketch in reader for each in array.array("Q", sketch.digests) if each < limit]
        counts.update(own := set(digests))
        repeats += len(digests) - len(own)
    pairs = sum(math.comb(count, 2) for count in counts.values())
    # One more repeat, since a few equal samples may all have gone to different readers.
    is_real = _is_no_chance(pairs, repeats + 1, len(readers))
    return sum(count > 1 for count in counts.values()) / len(counts) if is_real else 0.0


def _is_no_chance(pairs: int, repeats: int, readers: int) -> bool:
    """`pairs` of equal items are in two readers, and `repeats` within one."""
    return pairs >= _LEAST_SHARED and pairs / math.comb(readers, 2) > _OVER_CHANCE * repeats / readers
