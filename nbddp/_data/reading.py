"""Jobs, and how they become batches. The same code runs in workers and, without them, in the training process."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import Subset, default_collate

from .._compat import torch_workers
from . import random_streams
from .cell_state import derive
from .loader_state import StreamSnapshot
from .stream_cursor import ReadNext, StreamCursor
from .vectorized import fast_path


@dataclass(frozen=True)
class ReadBatch:
    """One batch of a map-style dataset. Unless `batched`, `indices` is a single key."""

    indices: Any
    seed: int
    batched: bool
    # Its number among those of the iterator, and how many of its samples are padding.
    step: int
    repeats: int


@dataclass(frozen=True)
class ReadSamples:
    """Some pieces of a fetch, each with its seed. The answer is a list of samples for each."""

    pieces: tuple[tuple[list[Any], int], ...]

    @property
    def indices(self) -> list[Any]:
        return [index for piece, _ in self.pieces for index in piece]


@dataclass(frozen=True)
class Collate:
    """Make a batch of the samples that a fetch has read."""

    samples: Any
    indices: list[Any]
    seed: int


class StreamBatch(NamedTuple):
    """The result of ReadNext. `start` is the place of its first sample in this rank's share of that copy."""

    collated: Any
    repeats: int
    start: int
    size: int
    snapshot: StreamSnapshot | None


Job = ReadBatch | ReadSamples | Collate | ReadNext


class Reader:
    """`root` holds the dataset and collate_fn. `between` is called between the samples of a map-style dataset."""

    def __init__(self, root: dict[str, Any], between: Callable[[], None] | None = None) -> None:
        self._root, self._between = root, between
        self._cursors: dict[int, StreamCursor] = {}
        self._partial = fast_path.PartialReader()
        # The largest so far, so that an epoch's short last batch is read as the others are.
        self._batch_size = 0
        self.held: random_streams.Held = ()
        # What is being done, in words, for an error's message.
        self._doing: tuple[str, Any] = ("", None)

    def whole_batch(self, job: Job) -> Any:
        """The result of `job` if its samples can be read at once, and else None. It leaves the generators alone."""
        if not (type(job) is ReadBatch and job.batched):
            return None
        self._batch_size = max(self._batch_size, operator.length_hint(job.indices))
        pieces = [(job.indices, job.seed)]
        return fast_path.whole_batch(self._root["dataset"], self._root["collate_fn"], pieces, self._batch_size)

    def do(self, job: Job) -> Any:
        """The result of `job`. For ReadNext it is None at the end. Leaves the generators in any state."""
        try:
            if isinstance(job, ReadNext):
                return self._read_next(job)
            if isinstance(job, ReadSamples):
                return [self._samples(*piece) for piece in job.pieces]
            if isinstance(job, Collate):
                random_streams.seed_all(job.seed, self.held)
                return self._collate(job.samples, job.indices)
            if job.batched:
                return self._collate(self._samples(job.indices, job.seed), job.indices)
            random_streams.seed_all(job.seed, self.held)
            self._doing = ("reading index", job.indices)
            return self._collate(self._root["dataset"][job.indices], job.indices)
        except StopIteration as error:
            # It would end the caller's loop as if the epoch were over.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error

    def seeded_by(self, job: Job) -> random_streams.Held:
        """Those of the dataset's generators that the job seeds."""
        return () if isinstance(job, ReadNext) and job.held_seed is None else self.held

    def _collate(self, samples: Any, indices: Any = None) -> Any:
        self._doing = ("collating", None) if indices is None else ("collating indices", indices)
        collate_fn = self._root["collate_fn"]
        if collate_fn is not default_collate:
            return collate_fn(samples)
        # In a worker it would open shared memory for each tensor, which costs more than a small batch does.
        info = torch_workers.swap_worker_info(None)
        try:
            return collate_fn(samples)
        finally:
            torch_workers.swap_worker_info(info)

    def doing(self) -> str:
        """As in "reading index 7"."""
        words, indices = self._doing
        return words if indices is None else f"{words} {in_words(indices)}"

    def _samples(self, indices: list[Any], seed: int) -> Any:
        random_streams.seed_all(seed, self.held)
        dataset = self._root["dataset"]
        if _reads_many(dataset):
            self._doing = ("reading indices", indices)
            return dataset.__getitems__(indices)
        if samples := self._partial.samples(dataset, indices, self._before_sample):
            return samples
        samples, between = [], self._between
        for index in indices:
            # As _before_sample, without the cost of a call.
            if between:
                between()
            self._doing = ("reading index", index)
            samples.append(dataset[index])
        return samples

    def _before_sample(self, index: Any) -> None:
        if self._between:
            self._between()
        self._doing = ("reading index", index)

    def _read_next(self, job: ReadNext) -> StreamBatch | None:
        self._doing = ("iterating over the dataset", None)
        if job.close:
            self._cursors.pop(job.cursor, None)
            return None
        if job.cursor not in self._cursors:
            self._cursors[job.cursor] = StreamCursor(self._root["dataset"], job, self.seeded_by(job))
        cursor = self._cursors[job.cursor]
        if (found := cursor.stream.resume(cursor.advance)) is None:
            return None
        start, (samples, repeats) = found
        # collate_fn must not draw from the dataset's stream, or the copies would stop shuffling alike.
        random_streams.seed_all(derive(job.own_seed, cursor.count), self.seeded_by(job))
        size = len(samples)  # First, since collate_fn may change the list.
        collated = self._collate(samples if job.batch_size else samples[0])
        return StreamBatch(collated, repeats, start, size, cursor.snapshot)


def in_words(indices: Any, most: int = 32) -> str:
    if isinstance(indices, list) and len(indices) > most:
        return f"{str(indices[:most])[:-1]}, and {len(indices) - most:,} more]"
    return str(indices) if isinstance(indices, int | list) else repr(indices)


def _reads_many(dataset: Any) -> bool:
    # Subset always has the method, and it would hide which index failed.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
