"""How a request to the ranks has ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from .._protocol import messages as m
from .rank_handle import ProcessExit


class StopReason(Enum):
    FAILURE = auto()
    INTERRUPT = auto()
    TIMEOUT = auto()
    COLLECTIVE_TIMEOUT = auto()  # A process group's own.
    DEADLOCK = auto()
    SILENCE = auto()  # A machine stopped answering the kernel.
    PARTITION = auto()  # The machines answer the kernel, but cannot reach each other.
    NESTED_FAULT = auto()  # A request that ran at a step boundary of this one has broken the process group.


@dataclass
class Outcome:
    serial: int
    done: dict[int, m.Done] = field(default_factory=dict)
    deaths: dict[int, ProcessExit] = field(default_factory=dict)
    stopped: StopReason | None = None
    # The timeout that passed, in seconds.
    limit: float = 0
    # Whether the ranks' loops failed to reach one step boundary in time, and whether collectives were aborted.
    missed_boundary: bool = False
    aborted: bool = False
    # For a timeout or a deadlock: where the ranks were, and the first that the others waited for.
    places: list[str] = field(default_factory=list)
    culprit: int = 0
    # The ranks that an interrupt ended, those whose machines stopped answering, and those that wait in gloo on a
    # system where nothing can end that.
    killed: set[int] = field(default_factory=set)
    silent: set[int] = field(default_factory=set)
    beyond_release: set[int] = field(default_factory=set)
    # Where the ranks were that had to be given up on.
    stuck_places: list[str] = field(default_factory=list)
    # What became of the ranks after a fault, a line each.
    aftermath: list[str] = field(default_factory=list)
    ran_code: bool = False

    @property
    def failures(self) -> dict[int, m.Failure]:
        return {rank: done.failure for rank, done in sorted(self.done.items()) if done.failure}

    @property
    def ok(self) -> bool:
        return not (self.stopped or self.deaths or self.failures)

    @property
    def lines(self) -> list[str]:
        """Of a job that answers with lines for the user: each of them once."""
        return list(dict.fromkeys(line for rank in sorted(self.done) for line in self.done[rank].value or ()))

    @property
    def at_boundary(self) -> bool:
        """Whether an interrupt ended all ranks' loops at one step boundary, with nothing cut short."""
        places = {done.boundary for done in self.done.values()}
        only_interrupted = all(failure.kind == "aborted" for failure in self.failures.values())
        return len(places) == 1 and None not in places and only_interrupted and not self.aborted
