"""Who, if anyone, watches this process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .observation import Observation

# Set by a rank's reporter, by the extension, or by the first progress() or log() of a script.
host: Callable[[], Observation | None] | None = None


def observation() -> Observation | None:
    """That of the run which is under way."""
    return host() if host else None


def _after_fork() -> None:
    global host
    host = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
