"""What is said to stop a request, or to pause it at a step boundary.

To stop a request:

    kernel ── Pause ──> rank ── NextBoundary, Paused ──> kernel       only for the stop button
    kernel ── Abort ──> rank                                          the main thread is held
    kernel ── Preserve ──> rank ── Preserved ──> kernel               only if a collective can never finish
    kernel ── Release ──> rank                                        it raises KeyboardInterrupt

To steer a background run:

    kernel ── Pause ──> rank ── NextBoundary, Assigned, Paused ──> kernel
    kernel ── Request ──> rank ── Done ──> kernel                     nested requests, done at the step boundary
    kernel ── Proceed ──> rank
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Boundary(NamedTuple):
    """A place in a cell's loops: the optimizer steps so far, and which request for a batch since the last of them."""

    steps: int
    requests: int


@dataclass(frozen=True)
class Pause:
    """Kernel to rank: hold at the first step boundary from `target` on, and say Paused there.

    Without a target, answer with NextBoundary, and pass no boundary until a target comes.
    """

    serial: int
    target: Boundary | None = None
    # Tells a request's pauses apart, since an answer can come after its pause was called off.
    number: int = 0
    # Then only a boundary of the loop that trains will do, and the rank waits for its GPU and takes requests there.
    steers: bool = False


@dataclass(frozen=True)
class NextBoundary:
    """Rank to kernel: the earliest at which it can hold, or None if no loop of its is advancing."""

    serial: int
    boundary: Boundary | None
    number: int = 0


@dataclass(frozen=True)
class Paused:
    """Rank to kernel: it holds at this boundary."""

    serial: int
    boundary: Boundary
    number: int = 0


@dataclass(frozen=True)
class Assigned:
    """Rank to kernel: what Done would say of the names that the request has assigned since the last such message."""

    serial: int
    names: dict[str, bool]


@dataclass(frozen=True)
class Proceed:
    """Kernel to rank: the pause in that request is over, or called off."""

    serial: int


@dataclass(frozen=True)
class Abort:
    """Kernel to rank: if you are still in that request after `delay` seconds, hold there until a Release."""

    serial: int
    delay: float


@dataclass(frozen=True)
class Preserve:
    """Kernel to rank: the collectives are about to be aborted. Copy what that would spoil, and say Preserved."""

    serial: int


@dataclass(frozen=True)
class Preserved:
    """Rank to kernel: it is ready for the abort."""

    serial: int
    # Whether its GPU waits in a collective. Aborted, that sends garbage to the peers.
    in_flight: bool
    # Not where gloo runs on libuv.
    can_close_gloo: bool


@dataclass(frozen=True)
class Release:
    """Kernel to rank: leave that request with a KeyboardInterrupt, after aborting your collectives if `abort`.

    It is `late` for a rank that had not said Preserved, and so may have computed with its peers' garbage.
    """

    serial: int
    abort: bool = False
    late: bool = False


class Phase(Enum):
    """How far a rank's main thread has come with an Abort."""

    RUNNING = auto()
    SIGNALLED = auto()  # It has yet to come back from C code, or to finish what an interrupt would ruin.
    HELD = auto()
    INTERRUPTED = auto()  # The user's handlers run.
