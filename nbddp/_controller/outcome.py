"""How a request to the ranks has ended."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._protocol import messages as m
from .crew import ProcessExit


@dataclass
class Outcome:
    serial: int
    done: dict[int, m.Done] = field(default_factory=dict)
    deaths: dict[int, ProcessExit] = field(default_factory=dict)
    # Why the ranks were told to stop: "failure", "silence", "rift", "interrupt", "timeout", "deadlock",
    # or "exceeded" for a process group's own timeout, which is then `limit`.
    stopped: str | None = None
    limit: float = 0
    # Whether the ranks' loops failed to reach one step boundary in time, and whether collectives were aborted.
    missed_boundary: bool = False
    aborted: bool = False
    # The ranks that wait in gloo on a system where nothing can end that.
    beyond_release: set[int] = field(default_factory=set)
    # For a timeout or a deadlock: where the ranks were, and the first that the others waited for.
    places: list[str] = field(default_factory=list)
    culprit: int = 0
    killed: set[int] = field(default_factory=set)
    # Where the ranks were that had to be given up on.
    stuck_places: list[str] = field(default_factory=list)
    # The ranks whose machines stopped answering.
    silent: set[int] = field(default_factory=set)

    @property
    def ok(self) -> bool:
        return not (self.stopped or self.deaths or any(done.failure for done in self.done.values()))

    @property
    def at_boundary(self) -> bool:
        """Whether an interrupt ended all ranks' loops at one step boundary, with nothing cut short."""
        places = {done.boundary for done in self.done.values()}
        is_quiet = all(not done.failure or done.failure.kind == "aborted" for done in self.done.values())
        return len(places) == 1 and None not in places and is_quiet and not self.aborted
