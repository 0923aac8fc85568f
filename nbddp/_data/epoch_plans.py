"""Which rank reads what, as pure functions.

Orders are consumed lazily, so they may be endless, and may hold an iterable dataset's samples instead of indices.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_MOST_PIECES = 64


class Batch(NamedTuple):
    """`repeats` of the items are padding: the epoch has them in another batch too."""

    # Indices or samples in a list, or what collate_fn made of them.
    items: Any
    repeats: int = 0


class Shard(NamedTuple):
    """One rank's part. With `pad`, ranks are evened out as DistributedSampler does it."""

    rank: int = 0
    world_size: int = 1
    pad: bool = False


def deal(order: Iterable[Any], batch_size: int, drop_last: bool, shard: Shard) -> Iterator[Batch]:
    """This rank's batches. All ranks get as many, and each item goes to one of them once, if that can be."""
    rank, world, pad = shard
    items, step = iter(order), batch_size * world
    held = list(itertools.islice(items, step))
    first = held[:world]
    # If the last step is too short to give each rank an item, the one before shares with it. So look ahead.
    ahead = 0 if world == 1 or pad or drop_last or batch_size == 1 else 2 * world
    while held:
        held += itertools.islice(items, step + ahead - len(held))
        if len(held) < step + ahead:
            break
        yield Batch(held[rank:step:world])
        del held[:step]
        held += itertools.islice(items, 0 if held else 1)
    if not held:
        return
    steps = -(-len(held) // step)
    if pad or (len(held) < steps * world and not drop_last):
        padding = list(itertools.islice(itertools.cycle(first), -len(held) % world))
        own = (held + padding)[rank::world]
        if len(own) == batch_size or not drop_last:
            yield Batch(own, len(own) - len(held[rank::world]))
    elif not drop_last:
        own = held[rank::world]
        cut = -(-len(own) // steps)
        yield from (Batch(part) for part in (own[:cut], own[cut:]) if part)


def count(samples: int, batch_size: int, drop_last: bool, shard: Shard) -> int:
    """How many batches `deal` gives each rank."""
    if not drop_last:
        return -(-samples // (batch_size * shard.world_size))
    return (-(-samples // shard.world_size) if shard.pad else samples // shard.world_size) // batch_size


def deal_batches(batches: Iterable[Iterable[Any]], shard: Shard) -> Iterator[Batch]:
    """The same for ready-made batches. They are never merged, since a batch sampler has reasons for its groups."""
    rank, world, pad = shard
    source = map(list, batches)
    held = list(itertools.islice(source, world))
    first = held[:]
    ahead = 0 if world == 1 or pad else world
    while True:
        held += itertools.islice(source, world + ahead - len(held))
        if len(held) < world + ahead:
            break
        yield Batch(held[rank])
        del held[:world]
    wanted = len(held) + -len(held) % world
    if not pad and sum(len(batch) or 1 for batch in held) >= wanted:
        # The fewer batches are cut, the better.
        whole = world if len(held) > world and sum(len(batch) or 1 for batch in held[world:]) >= world else 0
        held = held[:whole] + _cut(held[whole:], wanted - whole)
    padding = (Batch(batch, len(batch)) for batch in itertools.islice(itertools.cycle(first), wanted - len(held)))
    yield from [*map(Batch, held), *padding][rank::world]


def pieces(indices: Sequence[Any]) -> list[list[Any]]:
    """A fetch in parts that can be read side by side. They do not depend on the number of workers.

    The first is a single index, which tells a `__getitems__` that returns samples from one that returns columns.
    """
    rest = indices[1:]
    return [list(indices[:1]), *split(rest, min(len(rest), _MOST_PIECES - 1))]


def split(items: Sequence[Any], parts: int) -> list[list[Any]]:
    """Runs whose lengths differ by one at most."""
    return [list(items[len(items) * part // parts : len(items) * (part + 1) // parts]) for part in range(parts)]


def _cut(batches: list[list[Any]], wanted: int) -> list[list[Any]]:
    parts = [1] * len(batches)
    largest = [(-float(len(batch)), at) for at, batch in enumerate(batches)]
    heapq.heapify(largest)
    for _ in range(wanted - len(batches)):
        _, at = heapq.heappop(largest)
        parts[at] += 1
        heapq.heappush(largest, (-len(batches[at]) / parts[at], at))
    return [run for batch, number in zip(batches, parts, strict=True) for run in split(batch, number)]
