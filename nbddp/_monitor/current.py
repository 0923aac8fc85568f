"""Who, if anyone, watches this process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

from .._process.fork_hooks import in_each_fork

if TYPE_CHECKING:
    from .collect.observation import Observation

_T = TypeVar("_T")


class Boundaries(Protocol):
    requests: int

    def request(self) -> None:
        """A loop asks for a batch, and there is one. This may be a step boundary, and so hold or raise."""


# Set in ranks.
boundaries: Boundaries | None = None
# Set by a rank's reporter, by the extension, or by the first progress() or log() of a script.
host: Callable[[], Observation | None] | None = None


def observation() -> Observation | None:
    """That of the run which is under way."""
    return host() if host else None


def requesting(iterable: Iterable[_T]) -> Iterator[_T]:
    """Its items, each as a request for a batch, unless a loader inside it has made that request already."""
    __tracebackhide__ = True
    if (counter := boundaries) is None:
        yield from iterable
        return
    before = counter.requests
    for item in iterable:
        if counter.requests == before:
            counter.request()
        yield item
        before = counter.requests


def _after_fork() -> None:
    global boundaries, host
    boundaries = host = None


in_each_fork(_after_fork)
