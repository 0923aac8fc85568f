"""Who, if anyone, watches this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._process.fork_hooks import in_each_fork

if TYPE_CHECKING:
    from .collect.batch_requests import RequestCounter
    from .collect.observation import Observation

# Set in ranks.
boundaries: RequestCounter | None = None
# Set by a rank's reporter, by the extension, or by the first progress() or log() of a script.
host: Callable[[], Observation | None] | None = None


def observation() -> Observation | None:
    """That of the run which is under way."""
    return host() if host else None


def _after_fork() -> None:
    global boundaries, host
    boundaries = host = None


in_each_fork(_after_fork)
