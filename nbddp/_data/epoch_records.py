"""Remember which samples a loader's latest epoch has delivered, in which order, for `gather`.

An epoch may be endless, so a record has an upper size. That of an ordinary epoch is three numbers and the epoch's
own order, from which the batches can be dealt again.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import lengths
from .epoch_plans import Batch, Shard
from .loader_state import LatestProgress
from .reading import ReadBatch, StreamBatch
from .samplers import EpochOrder

_MOST_RUNS = 2**18
# Of a sampler that cannot be run again, so many indices are kept for each of the dataset's, within these bounds.
_MOST_DRAWS, _LEAST_INDICES, _MOST_INDICES = 8, 2**16, 2**22
_TOO_LONG = "its latest epoch was too long to keep track of."
_NOT_NUMBERS = "its sampler yields keys that are not integers, and so have no order."

_clock = itertools.count()


class UnknownOrder(Exception):
    """The message completes "gather() cannot tell which samples the loader has read: "."""


class EpochRecord:
    def __init__(self, shard: Shard, is_batched: bool) -> None:
        self.shard, self.is_batched = shard, is_batched
        # Why the order is not known, if it is not.
        self.unknown = ""
        # The requests for a batch, and by `_clock` when it first and last took over from another epoch.
        self.requests = self.began = self.resumed = 0
        # Runs of batches that follow each other, as the start, the size of each, and their number.
        self._runs = array("q")

    def batches(self) -> list[Batch]:
        """The indices of those that were delivered, in that order."""
        if self.unknown:
            raise UnknownOrder(self.unknown)
        runs = zip(self._runs[::3], self._runs[1::3], self._runs[2::3], strict=True)
        return self._batches([(start + at * size, size) for start, size, count in runs for at in range(count)])

    def _batches(self, delivered: list[tuple[int, int]]) -> list[Batch]:
        raise NotImplementedError

    def _note(self, start: int, size: int) -> None:
        """An interrupt can make this run twice for one batch."""
        runs = self._runs
        end = runs[-3] + runs[-2] * runs[-1] if runs and runs[-2] == size else None
        if start == end:
            runs[-1] += 1
        elif len(runs) >= 3 * _MOST_RUNS:
            self.unknown = _TOO_LONG
        elif start + size != end:
            runs.extend((start, size, 1))


class MapRecord(EpochRecord):
    def __init__(self, order: EpochOrder, dataset: object) -> None:
        super().__init__(order.batching.shard, not order.batching.single)
        self.shuffle = order.shuffle
        # Otherwise it could hold a generator of the sampler's, which is to end with the epoch.
        self._order = order if order.repeatable else None
        self._most = 0 if order.repeatable else _MOST_DRAWS * lengths.of_map(dataset)
        # Without an order: the indices that were drawn, and for each batch their number and its repeats.
        self._indices, self._counts = array("q"), array("q")

    def noting(self, jobs: Iterator[ReadBatch]) -> Iterator[ReadBatch]:
        return jobs if self._order else map(self._note_drawn, jobs)

    def note(self, job: ReadBatch) -> None:
        self._note(job.step, 1)

    def _note_drawn(self, job: ReadBatch) -> ReadBatch:
        if self.unknown:
            return job
        try:
            indices, repeats = batch_of(job.indices, job.repeats, self.is_batched)
            self._indices.extend(indices)
            self._counts.extend((len(indices), repeats))
            if len(self._indices) + len(self._counts) // 2 > min(_MOST_INDICES, max(_LEAST_INDICES, self._most)):
                self.unknown = _TOO_LONG
        except (TypeError, OverflowError):
            self.unknown = _NOT_NUMBERS
        if self.unknown:
            del self._indices[:], self._counts[:]
        return job

    def _batches(self, delivered: list[tuple[int, int]]) -> list[Batch]:
        if self._order:
            jobs = itertools.islice(self._order.jobs(), max(delivered, default=(-1,))[0] + 1)
            drawn = [batch_of(job.indices, job.repeats, self.is_batched) for job in jobs]
        else:
            indices, counts = iter(self._indices), zip(self._counts[::2], self._counts[1::2], strict=True)
            drawn = [Batch(list(itertools.islice(indices, size)), repeats) for size, repeats in counts]
        return [drawn[step] for step, _ in delivered]


class StreamRecord(EpochRecord):
    """A sample's index is its place in the stream."""

    _padded: tuple[int, int] = (-1, 0)

    def note(self, batch: StreamBatch) -> None:
        if batch.repeats:
            self._padded = batch.start, batch.repeats
        if not self.unknown:
            self._note(batch.start, batch.size)

    def _batches(self, delivered: list[tuple[int, int]]) -> list[Batch]:
        (rank, world, _), (padded, repeats) = self.shard, self._padded
        return [
            Batch(range(rank + start * world, rank + (start + size) * world, world), repeats * (start == padded))
            for start, size in delivered
        ]


class RecentEpochs:
    """A loader's latest epoch, last, and another if values may as well have come from that one."""

    def __init__(self) -> None:
        self.records: list[EpochRecord] = []
        self.progress = LatestProgress()

    def note_request(self, record: EpochRecord) -> None:
        record.requests += 1
        if record.requests > 2 and record in self.records[-1:]:
            return
        record.resumed = next(_clock)
        is_peek = record.requests == 1
        record.began = record.resumed if is_peek else record.began
        # A peek does not replace an epoch, and nor does one that runs beside it, as in zip(loader, loader).
        others = [each for each in self.records if each is not record and each.requests > 1]
        self.records = [*(each for each in others[-1:] if is_peek or each.resumed > record.began), record]


def batch_of(key: Any, repeats: int, is_batched: bool) -> Batch:
    """The indices in what a sampler has yielded. Without a batch size, that can still be several."""
    if is_batched:
        return Batch(key, repeats)
    is_several = isinstance(key, list) or getattr(key, "ndim", 0) == 1
    return Batch(key, repeats * len(key)) if is_several else Batch([key], repeats)


def as_integers(batches: Iterable[Sequence[Any]]) -> array[int]:
    try:
        return array("q", itertools.chain.from_iterable(batches))
    except (TypeError, OverflowError):
        raise UnknownOrder(_NOT_NUMBERS) from None
