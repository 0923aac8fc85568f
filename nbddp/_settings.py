"""The NBDDP_* environment variables. They are read at each use, so that `%env` works after loading."""

from __future__ import annotations

import os
import sys

from .errors import NbddpError


def start_method() -> str:
    """How ranks start: "template" or "spawn"."""
    # macOS can fork, but its system libraries do not survive it.
    can_fork = sys.platform.startswith("linux")
    method = _choice("NBDDP_START", "template" if can_fork else "spawn", ("template", "spawn"))
    if method == "template" and not can_fork:
        raise NbddpError("NBDDP_START=template needs Linux. Unset it, or set it to spawn.")
    return method


def progress_mode() -> str:
    """How progress shows: "auto", "widget", "text" or "off"."""
    return _choice("NBDDP_PROGRESS", "auto", ("auto", "widget", "text", "off"))


def doctor() -> bool:
    """Whether the doctor looks on."""
    return _choice("NBDDP_DOCTOR", "1", ("0", "1")) == "1"


def debug() -> bool:
    """Whether the kernel and the ranks log what they do."""
    return _choice("NBDDP_DEBUG", "0", ("0", "1")) == "1"


def prewarm() -> bool:
    """Whether loading the extension starts the fork server."""
    return _choice("NBDDP_PREWARM", "1", ("0", "1")) == "1"


def _choice(name: str, default: str, allowed: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip().lower() or default
    if value not in allowed:
        raise NbddpError(f"{name} is {os.environ[name]!r}, but must be one of: {', '.join(allowed)}.")
    return value
