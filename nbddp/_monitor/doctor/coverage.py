"""How much of a dataset the ranks read between them in one epoch."""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._wording import counted, listing, name_ranks
from . import overlap
from .case import Audits, LoaderEvidence
from .evidence import Audit

_MOST_COUNTS_NAMED = 4


class Coverage(NamedTuple):
    size: int
    read: int
    # Twice or more.
    twice: int
    # Whether some rank read a sample twice by itself.
    repeats: bool
    # Whether each rank has data of its own, so that the numbers are sums.
    separate: bool
    # Samples that several ranks hold in their subsets, and that not all of them hold.
    shared: int
    disputed: int
    # Whether only some indices were followed.
    estimated: bool

    @property
    def missed(self) -> int:
        return self.size - self.read


def cover(epoch: Audits) -> Coverage | None:
    """None if the samples have no indices, or none that are numbers."""
    return _cover(tuple(epoch.values())) if all(audit.indices for audit in epoch.values()) else None


def is_one_dataset(audits: Sequence[Audit]) -> bool:
    """Whether an index means the same sample on all these ranks."""
    first = audits[0].data
    if any(audit.data.root_size != first.root_size for audit in audits):
        return False
    looks_alike = all(audit.data.digest == first.digest for audit in audits)
    if not looks_alike and first.whole is not None and all(audit.data.whole == first.whole for audit in audits):
        return False
    # A sampler that splits the indices implies one dataset, even if that holds a seed or a path of the rank's.
    return len(audits) == 1 or audits[0].sampler.parts > 1 or (looks_alike and not first.asks_rank)


def cover_by_item(epoch: Audits, shuffled: overlap.Shuffled) -> Coverage | None:
    """Of an epoch whose ranks hold the samples in different orders. None if not all of them have digests."""
    if not shuffled.items or not all(audit.complete and audit.indices for audit in epoch.values()):
        return None
    counts: collections.Counter[int] = collections.Counter()
    for rank, items in shuffled.items.items():
        for bits in map(_unpack, (sets.once, sets.twice) if (sets := epoch[rank].indices) else ()):
            counts.update(item for index, item in enumerate(items) if bits >> index & 1)
    size, twice = epoch[min(epoch)].data.root_size, sum(count > 1 for count in counts.values())
    whole = all(audit.key.size == size for audit in epoch.values())
    return Coverage(size, len(counts), twice, False, False, 0, 0, False) if whole else None


def summary(loader: LoaderEvidence, world_size: int) -> str:
    """As in "1,000 samples: 1,000 read, 0 twice, 0 missed; 5 batches on each rank"."""
    epoch = loader.epochs[-1] if loader.epochs else {rank: audits[-1] for rank, audits in loader.audits.items()}
    batches = batches_in_words({rank: audit.batches for rank, audit in epoch.items()}, world_size)
    batches = batches if loader.epochs else f"left after {batches}"
    resumes = any(audit.sampler.resumes for audit in epoch.values())
    batches = f"resumed, then {batches}" if resumes else batches
    found, kind = cover(epoch), ""
    reads = counted(sum(audit.samples for audit in epoch.values()), "sample")
    for early in loader.first_epochs:
        if shuffled := overlap.shuffled_column(early):
            # An index then means another sample on each rank.
            found, kind = cover_by_item(early, shuffled), " in an order that differs by rank"
            if found is None:
                return f"{reads} read{kind}, so repeats and misses are not counted; {batches}"
    if found is None:
        return f"{reads} read; {batches}"
    size = counted(found.size, "sample") + (kind or " in datasets that differ by rank" * found.separate)
    missed = f", {found.missed:,} missed" if loader.epochs and not resumes else ""
    again = f"{found.twice:,} {how_often(found, epoch)}"
    return f"{size}: {'about ' * found.estimated}{found.read:,} read, {again}{missed}; {batches}"


def how_often(found: Coverage, epoch: Audits) -> str:
    """Which samples came again is recorded, but how often shows only in the number of reads."""
    reads = sum(audit.samples for audit in epoch.values())
    is_twice = not found.twice or reads == found.read + found.twice or (len(epoch) == 2 and not found.repeats)
    return "twice" if is_twice else f"more than once ({reads:,} reads in all)"


def batches_in_words(counts: Mapping[int, int], world_size: int) -> str:
    """As in "5 batches on each rank" or "5 batches on rank 0 and 4 on rank 1"."""
    by_count = collections.defaultdict(list)
    for rank, count in sorted(counts.items()):
        by_count[count].append(rank)
    if len(by_count) > _MOST_COUNTS_NAMED:
        return f"{min(by_count):,} to {max(by_count):,} batches on each rank"
    (count, ranks), *others = by_count.items()
    first = counted(count, "batch", "batches")
    if len(ranks) == world_size:
        return first if world_size == 1 else f"{first} on each rank"
    return listing([f"{first} on {name_ranks(ranks)}", *(f"{n:,} on {name_ranks(rest)}" for n, rest in others)])


@functools.lru_cache(maxsize=128)
def _cover(audits: tuple[Audit, ...]) -> Coverage:
    if is_one_dataset(audits):
        return _together(audits)
    own = [_together((audit,)) for audit in audits]
    size, read, twice = (sum(getattr(each, name) for each in own) for name in ("size", "read", "twice"))
    return Coverage(size, read, twice, twice > 0, True, 0, 0, any(each.estimated for each in own))


def _together(audits: tuple[Audit, ...]) -> Coverage:
    """Integers serve as the bit sets."""
    sets = [audit.indices for audit in audits if audit.indices]
    stride, root_size = sets[0].stride, audits[0].data.root_size
    common = everything = (1 << -(-root_size // stride)) - 1
    read = twice = repeated = held = shared = 0
    for each in sets:
        once, subset = _unpack(each.once), everything if each.subset is None else _unpack(each.subset)
        repeated |= _unpack(each.twice)
        twice |= repeated | (read & once)
        read |= once
        shared |= held & subset
        held |= subset
        common &= subset

    def count(bits: int) -> int:
        return min(root_size, bits.bit_count() * stride)

    disputed = count(held & ~common)
    return Coverage(count(held), count(read), count(twice), bool(repeated), False, count(shared), disputed, stride > 1)


def _unpack(packed: bytes) -> int:
    return int.from_bytes(zlib.decompress(packed), "little")
