"""What a watched pass needs to know from either kind of loader."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._data.epoch_plans import Share
from ..doctor.evidence import Draw

if TYPE_CHECKING:
    from .watched_epoch import Watched


class Worker(NamedTuple):
    pid: int | None
    state: str
    # By time.time().
    ready_at: float | None


class Source:
    """It lives on the iterator, as `_nbddp`, and so goes with it. The defaults are for a loader without workers."""

    own = False

    def __init__(self, iterator: Any) -> None:
        self.iterator = weakref.ref(iterator)
        self.watched: Watched | None = None
        self.total: int | None = None
        # The part that the loader itself takes, and the samples that it has repeated.
        self.share = Share()
        self.padding = 0
        # What has changed without the workers' knowledge.
        self.stale: str | None = None
        vars(iterator)["_nbddp"] = self
        weakref.finalize(iterator, _on_gone, weakref.ref(self)).atexit = False

    def workers(self) -> list[Worker]:
        """From any thread."""
        return []

    def taken(self) -> tuple[Any, int | None]:
        """The indices and the worker of the batch that was just handed over."""
        raise NotImplementedError

    def asking(self) -> None:
        """The loop is about to take a batch."""

    def failed(self, error: BaseException, label: str) -> None:
        """May add to the error, or raise a better one."""

    def draws(self, worker: int | None) -> tuple[Draw, ...]:
        """The generators that the worker's first batch used."""
        return ()


def _on_gone(source: weakref.ref[Source]) -> None:
    if (alive := source()) and alive.watched:
        alive.watched.close()


class OwnSource(Source):
    """nbddp.DataLoader keeps count itself, and has neither stale nor cloned state."""

    own = True

    def __init__(self, iterator: Any) -> None:
        super().__init__(iterator)
        self._tally = iterator.tally
        self.total, self.share = self._tally.total, self._tally.share

    def workers(self) -> list[Worker]:
        return [Worker(*each) for each in self._tally.workers()]

    def taken(self) -> tuple[Any, int | None]:
        self.padding = self._tally.padded
        return self._tally.latest  # type: ignore[no-any-return]
