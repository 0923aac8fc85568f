"""Read one copy of an iterable dataset batch by batch, from its start or from where an earlier epoch was left."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._fail_soft import fail_soft
from .._introspect.notebook import module_of
from . import epoch_plans, random_streams
from .epoch_plans import Batch, Stretch
from .loader_state import StreamSnapshot


@dataclass(frozen=True)
class ReadNext:
    """The next batch of one copy of an iterable dataset, in the epoch that `cursor` names."""

    cursor: int
    batch_size: int | None
    drop_last: bool
    shard: epoch_plans.Shard
    # This copy keeps every `stride`th of the rank's batches, from `start` on.
    start: int
    stride: int
    # For the global generators, for those that the dataset holds (None leaves them alone), and for the rest.
    seed: int
    held_seed: int | None
    own_seed: int
    # What was read of this stream before the epoch was resumed. The last stretch goes on.
    read: tuple[Stretch, ...] = (Stretch(1, 1),)
    snapshot: StreamSnapshot | None = None
    # The epoch is over: forget the position, and read nothing.
    close: bool = False

    def info_seed(self, worker: int) -> int:
        """For get_worker_info(). Datasets seed shuffles from it, so it is shared wherever `seed` is."""
        return self.seed if self.seed == self.own_seed else self.seed + worker


class StreamCursor:
    """The position in one copy of an iterable dataset."""

    def __init__(self, dataset: Any, job: ReadNext, held: random_streams.Held) -> None:
        self._dataset, self._job, self._held = dataset, job, held
        self.stream = random_streams.RandomStream(job.seed, held, job.held_seed)
        done = sum(each.batches for each in job.read)
        # The rank's batches that are other copies' before this one's first, and the number of its next.
        self._others = (job.start - done) % job.stride
        self._step = done + self._others
        self.count = self._step // job.stride
        # The latest that is not beyond the last batch.
        self.snapshot = job.snapshot
        self._items: Iterator[Any] | None = None
        self._stateful: _StatefulItems | None = None
        self._batches: Iterator[tuple[int, Batch]] | None = None

    def advance(self) -> tuple[int, Batch] | None:
        job, step = self._job, self._step
        self.count, self._step = self.count + 1, step + job.stride
        # Unset meanwhile: an error ends a generator for good, but the dataset's own iterator may be able to go on.
        batches, self._batches = self._batches, None
        if self._items is None:
            batches = self._begin()
        elif batches is None:
            dealt = epoch_plans.deal(self._items, job.batch_size or 1, job.drop_last, job.shard)
            batches = itertools.islice(_with_starts(dealt), job.start, None, job.stride)
        batch, self._batches = next(batches, None), batches
        if self._stateful:
            self.snapshot = self._stateful.take(step + 1) or self.snapshot
        return batch

    def _begin(self) -> Iterator[tuple[int, Batch]]:
        job, dataset, self._items = self._job, self._dataset, iter(())
        own, iterators, generators = pickle.loads(job.snapshot.states) if job.snapshot else (None, None, None)
        if own is not None:
            dataset.load_state_dict(own)
        iterator = iter(dataset)
        if iterators is not None:
            iterator.load_state_dict(iterators)
        if generators:
            random_streams.set_states(random_streams.with_global(self._held), generators)
        skipped = job.snapshot.steps if job.snapshot else 0
        *earlier, last = epoch_plans.without_first(job.read, skipped)
        if _has_state(dataset) or _has_state(iterator):
            # After other stretches, steps can no longer be told from the number of samples.
            first = None if earlier else skipped + last.batches + 1
            self._items = self._stateful = _StatefulItems(dataset, iterator, self._held, job, first)
        else:
            # Some iterators start again after their end, and not all are iterable themselves.
            self._items = itertools.chain(_Iterable(iterator))
        items: Iterator[Any] = self._items
        for stretch in earlier:
            items = epoch_plans.remaining(items, stretch)
        whole = max(0, last.batches - 1)
        dealt = epoch_plans.deal(items, job.batch_size or 1, job.drop_last, job.shard, whole)
        return itertools.islice(_with_starts(dealt), last.batches - whole + self._others, None, job.stride)


class _StatefulItems(Iterator[Any]):
    """The samples of a dataset that has a state, of which it takes a snapshot after each step from `first` on."""

    def __init__(
        self, dataset: Any, iterator: Any, held: random_streams.Held, job: ReadNext, first: int | None
    ) -> None:
        self._dataset, self._iterator, self._held, self._first = dataset, iterator, held, first
        self._size = (job.batch_size or 1) * job.shard.world_size
        self._count = self._resumed_at = job.snapshot.steps * self._size if job.snapshot else 0
        # Dealing looks ahead, so these can be beyond the last batch.
        self._snapshots: list[StreamSnapshot] = []
        self._is_exhausted = False

    def __next__(self) -> Any:
        if self._is_exhausted:
            raise StopIteration
        try:
            item = next(self._iterator)
        except BaseException as error:
            # The last steps may be evened out, and an error loses samples, so no step ends at a snapshot any more.
            self._is_exhausted, self._first, self._snapshots = isinstance(error, StopIteration), None, []
            raise
        finally:
            if self._count == self._resumed_at > 0 and module_of(type(self._dataset)).startswith("datasets."):
                # Hugging Face's would start every later epoch there too.
                self._dataset.load_state_dict(None)
        self._count += 1
        steps, within = divmod(self._count, self._size)
        if (first := self._first) and steps >= first and not within:
            self._first = None
            with fail_soft("get an iterable dataset's state_dict, so a resumed epoch would read it from further back"):
                self._snapshots.append(StreamSnapshot(steps, self._states()))
                self._first = first
        return item

    def take(self, steps: int) -> StreamSnapshot | None:
        """The latest that is not beyond so many steps."""
        due = [each for each in self._snapshots if each.steps <= steps]
        del self._snapshots[: len(due)]
        return due[-1] if due else None

    def _states(self) -> bytes:
        dataset, iterator = self._dataset, self._iterator
        own = dataset.state_dict() if _has_state(dataset) else None
        iterators = iterator.state_dict() if _has_state(iterator) and iterator is not dataset else None
        generators = [random_streams.state_of(each) for _, each in random_streams.with_global(self._held)]
        # Arrays pickle much faster than tensors.
        return pickle.dumps((own, iterators, [each.numpy() if hasattr(each, "numpy") else each for each in generators]))


class _Iterable:
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator


def _has_state(obj: object) -> bool:
    return all(callable(getattr(type(obj), name, None)) for name in ("state_dict", "load_state_dict"))


def _with_starts(batches: Iterator[Batch]) -> Iterator[tuple[int, Batch]]:
    start = 0
    for batch in batches:
        first, start = start, start + len(batch.items)
        yield first, batch
