"""Record which samples a stream yields, by their digests, in memory that does not depend on its length."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from ..doctor.evidence import Sketch
from . import digests

# For all workers together. The smallest digests are kept, so that all readers keep those of the same samples.
_MOST_KEPT = 4096
_MOST_PENDING = 256


class SampleRecorder:
    """`checksum` is of all samples, whatever their order, or None once a batch has had nothing to digest."""

    def __init__(self, workers: int) -> None:
        self.checksum: int | None = 0
        self._most = max(64, _MOST_KEPT // max(1, workers))
        # By worker: the digests that are kept, and then those of each later batch.
        self._digests: dict[int, list[Any]] = collections.defaultdict(list)
        self._limits: dict[int, int] = {}

    def add(self, worker: int, batch: Any) -> None:
        if self.checksum is None or (found := digests.of_samples(batch)) is None:
            self.checksum = None
            return
        self.checksum = (self.checksum + int(found.sum())) % 2**64
        self._digests[worker].append(found)
        if len(self._digests[worker]) > _MOST_PENDING:
            self._sketch(worker)

    def sketches(self) -> tuple[Sketch, ...]:
        workers = [worker for worker, batches in self._digests.items() if len(batches) > 1]
        return () if self.checksum is None else tuple(map(self._sketch, workers))

    def _sketch(self, worker: int) -> Sketch:
        # Without the latest batch, which may be the last and filled up with repeats.
        *earlier, latest = self._digests[worker]
        kept = np.sort(np.concatenate(earlier))
        if len(kept) > self._most:
            self._limits[worker] = min(int(kept[self._most]), self._limits.get(worker, 2**64))
        self._digests[worker] = [kept[: self._most].copy(), latest]
        return Sketch(kept[: self._most].tobytes(), self._limits.get(worker, 2**64))
