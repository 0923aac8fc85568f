"""Which rank reads what, as pure functions.

Orders are consumed lazily, so they may be endless, and may hold an iterable dataset's samples instead of indices.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .vectorized.shuffling import Permutation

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


class Stretch(NamedTuple):
    """So many `batches` on each rank, dealt in one way. Without a `batch_size`, the order has ready-made batches."""

    world_size: int
    batch_size: int | None
    drop_last: bool = False
    pad: bool = False
    batches: int = 0

    def dealt(self, order: Iterable[Any], rank: int, skip: int = 0) -> Iterator[Batch]:
        shard = Shard(rank, self.world_size, self.pad)
        if self.batch_size is None:
            return deal_batches(order, shard, skip)
        return deal(order, self.batch_size, self.drop_last, shard, skip)


def deal(order: Iterable[Any], batch_size: int, drop_last: bool, shard: Shard, skip: int = 0) -> Iterator[Batch]:
    """This rank's batches. All ranks get as many, and each item goes to one of them once, if that can be.

    It leaves out the first `skip` steps, after which at least two must follow, as those may be evened out.
    """
    rank, world, pad = shard
    step = batch_size * world
    if type(order) is Permutation:
        # Steps before the last two are full, and need no look at the other ranks' items.
        full = range(skip, len(order) // step - 2)
        yield from (Batch(order.part(at * step + rank, (at + 1) * step, world)) for at in full)
        skip += len(full)
    first, items = _first_and_from(order, world, skip * step)
    held = list(itertools.islice(items, step))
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


def deal_batches(batches: Iterable[Iterable[Any]], shard: Shard, skip: int = 0) -> Iterator[Batch]:
    """The same for ready-made batches. They are never merged, since a batch sampler has reasons for its groups."""
    rank, world, pad = shard
    first, rest = _first_and_from(batches if type(batches) is list else map(list, batches), world, skip * world)
    first, source = list(map(list, first)), map(list, rest)
    held = list(itertools.islice(source, world))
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


def remaining(order: Iterable[Any], read: Stretch, shift: int = 0) -> Iterator[Any]:
    """What no rank has got in that stretch, in order. With a `shift`, each began so many batches into its share."""
    step, skip = (read.batch_size or 1) * read.world_size, 0 if shift else max(0, read.batches - 1)
    _, items = _first_and_from(order, 0, skip * step)
    # Far enough that steps which are evened out are the same here as in the whole order.
    window = list(itertools.islice(items, (shift + read.batches - skip + 3) * step))
    is_batches = read.batch_size is None
    places = [[(at, each) for each in range(len(batch))] for at, batch in enumerate(window) if is_batches]
    taken = set()
    for rank in range(read.world_size):
        share = list(read.dealt(places if is_batches else range(len(window)), rank))
        start = shift % (len(share) or 1)
        for batch, repeats in (share[start:] + share[:start])[: read.batches - skip]:
            taken.update(batch[: len(batch) - repeats])
    if is_batches:
        yield from filter(
            None, ([window[at][each] for at, each in batch if (at, each) not in taken] for batch in places)
        )
    else:
        yield from (item for at, item in enumerate(window) if at not in taken)
    yield from items


def without_first(read: Sequence[Stretch], batches: int) -> list[Stretch]:
    """The stretches that are left after so many batches. The last is kept in any case."""
    left = list(read)
    while len(left) > 1 and left[0].batches <= batches:
        batches -= left.pop(0).batches
    return [first._replace(batches=first.batches - batches) for first in left[:1]] + left[1:]


def _first_and_from(order: Iterable[Any], count: int, start: int) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` items, and those from `start` on."""
    items: Any = iter(order)
    if isinstance(order, range | list) and type(order) in (range, list):
        items.__setstate__(start)  # As pickle does. It takes no time, however far that is.
        return list(order[:count]), items
    first = list(itertools.islice(items, count))
    if type(order) is Permutation:
        return first, order.starting_at(start)
    return first, itertools.islice(itertools.chain(first, items), start, None)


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
