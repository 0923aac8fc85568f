"""How much of a dataset the ranks read between them in one pass."""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._wording import counted, listing, name_ranks
from .case import Lap, Loader
from .evidence import Audit

_MOST_COUNTS_NAMED = 4


@dataclass(frozen=True)
class Coverage:
    size: int
    read: int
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


def pack(bits: Any) -> bytes:
    return zlib.compress(np.packbits(bits).tobytes(), 1)


def cover(lap: Lap) -> Coverage | None:
    """None if the samples have no indices, or none that are numbers."""
    return _cover(tuple(lap.values())) if all(audit.marks for audit in lap.values()) else None


def is_one_dataset(audits: Sequence[Audit]) -> bool:
    """Whether an index means the same sample on all these ranks."""
    first = audits[0].data
    if any(audit.data.root_size != first.root_size for audit in audits):
        return False
    looks_alike = all(audit.data.digest == first.digest for audit in audits)
    if not looks_alike and first.whole is not None and all(audit.data.whole == first.whole for audit in audits):
        return False
    # Who splits by index says that it does, and a dataset may well hold a seed or a path of the rank's.
    return len(audits) == 1 or audits[0].order.parts > 1 or (looks_alike and not first.asks_rank)


def summary(loader: Loader, world_size: int) -> str | None:
    """As in "1,000 samples: 1,000 read, 0 twice, 0 missed; 5 batches on each rank"."""
    lap = loader.laps[-1] if loader.laps else {rank: audits[-1] for rank, audits in loader.audits.items()}
    if not lap:
        return None
    batches = batches_in_words({rank: audit.batches for rank, audit in lap.items()}, world_size)
    batches = batches if loader.laps else f"left after {batches}"
    found = cover(lap)
    if found is None:
        return f"{counted(sum(audit.samples for audit in lap.values()), 'sample')} read; {batches}"
    size = f"{counted(found.size, 'sample')}{' in datasets that differ by rank' * found.separate}"
    missed = f", {found.missed:,} missed" if loader.laps else ""
    return f"{size}: {'about ' * found.estimated}{found.read:,} read, {found.twice:,} twice{missed}; {batches}"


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
    marks = [audit.marks for audit in audits if audit.marks]
    stride, root_size = marks[0].stride, audits[0].data.root_size
    everything = np.packbits(np.ones(-(-root_size // stride), bool))
    read, twice, pool, shared = (np.zeros_like(everything) for _ in range(4))
    common, repeats = everything.copy(), False
    for each in marks:
        once, again = _unpack(each.once), _unpack(each.twice)
        held = everything if each.pool is None else _unpack(each.pool)
        repeats |= bool(again.any())
        twice |= again | (read & once)
        read |= once
        shared |= pool & held
        pool |= held
        common &= held

    def count(bits: Any) -> int:
        return min(root_size, int(np.count_nonzero(np.unpackbits(bits))) * stride)

    disputed = count(pool & ~common)
    return Coverage(count(pool), count(read), count(twice), repeats, False, count(shared), disputed, stride > 1)


def _unpack(packed: bytes) -> Any:
    return np.frombuffer(zlib.decompress(packed), np.uint8)
