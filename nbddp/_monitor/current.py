"""Where the hooks find the present run's Observation, and the step boundaries."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from .._process.fork_hooks import in_each_fork

if TYPE_CHECKING:
    from .collect.observation import Observation


class RequestCounter(Protocol):
    requests: int
    paused_sources: set[int | None]

    def request(self, source: int | None) -> None:
        """A loop asks for a batch, and there is one. This may be a step boundary, and so hold or raise.

        `source` tells loaders apart, and is None for a bar.
        """

    def finish(self, source: int | None) -> None:
        """A loop has come to its end."""


# Set in ranks, and elsewhere by the first nbddp.checkpoint.
boundaries: RequestCounter | None = None
# Set by a rank's reporter, by the extension, or by the first progress() or log() of a script.
get_observation: Callable[[], Observation | None] | None = None


def observation() -> Observation | None:
    """The present run's, or None if this process is not watched."""
    return get_observation() if get_observation else None


def _after_fork() -> None:
    global boundaries, get_observation
    boundaries = get_observation = None


in_each_fork(_after_fork)
