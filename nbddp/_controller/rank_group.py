"""The state of one group of ranks. The event loop owns it, and other threads only read it."""

from __future__ import annotations

import asyncio
import collections
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from .._protocol import event_loop
from .._protocol import messages as m
from .._protocol.connection import Connection
from .._protocol.keyboard_messages import Found
from .._protocol.output_messages import Output
from .._protocol.process_messages import Hello
from .._protocol.stop_messages import Assigned
from .._wording import name_ranks, on_hosts
from .launch import node
from .launch.hosts import Hosts
from .outcome import Outcome
from .rank_handle import ProcessExit, RankHandle
from .states import GroupState, RankState, checked
from .updates import Updates


class RankGroup:
    # The request in which the ranks first form their process group.
    joining: Future[Outcome]

    def __init__(self, hosts: Hosts) -> None:
        self.hosts, self.owner = hosts, os.getpid()
        self.state = GroupState.STARTING
        self.ranks: list[RankHandle] = []
        # For the cell that waits, and for the view of the background run.
        self.updates = Updates()
        self.background_updates: Updates | None = None
        self.serials = itertools.count(1)
        # The request that went wrong, until the group has recovered from it, and why it cannot.
        self.fault: Outcome | None = None
        self.trouble = ""
        # The ranks that have yet to get their variables, from when their replacement begins.
        self.newcomers: frozenset[int] = frozenset()
        # The ranks' answers, late ones too, until a cell's thread has taken note of the variables in them.
        self.answers: collections.deque[tuple[int, m.Done]] = collections.deque()
        # Set by the request that is under way. It gets a rank and its event, or None and a press of stop or an error.
        self.on_event: Callable[[int | None, object], None] | None = None
        self.request_lock = asyncio.Lock()
        # The same for a background run that is paused. It gets the events that no nested request has use for.
        self.on_paused_event: Callable[[int | None, object], None] | None = None
        # Their numbers are negative, unlike those of a request's polls.
        self._queries: dict[int, Future[Any]] = {}
        self._query_numbers = itertools.count(1)

    # --- In any thread ---

    def in_state(self, state: RankState) -> list[int]:
        return [each.rank for each in self.ranks if each.state is state]

    def unheard(self, seconds: float) -> set[int]:
        """The living ranks whose machine has not answered for so long."""
        return {each.rank for each in self.ranks if each.quiet >= seconds}

    @property
    def silent(self) -> set[int]:
        """The ranks whose machines are not answering. They may yet do so again."""
        fault = self.fault
        return self.unheard(node.SILENT_SECONDS) | (self.unheard(node.QUIET_SECONDS) & fault.silent if fault else set())

    @property
    def to_replace(self) -> frozenset[int]:
        """The ranks that are dead or of no use, and those whose replacement has not come to its end."""
        return self.newcomers.union(each.rank for each in self.ranks if not each.is_usable)

    @property
    def is_connected(self) -> bool:
        """Whether all machines are there, and reach the kernel and each other."""
        return not (self.silent or self.hosts.partition() or any(each.node and each.node.lost for each in self.ranks))

    @property
    def is_whole(self) -> bool:
        """Whether every rank can take a job, at least that of recovering."""
        return not self.to_replace and self.is_connected

    @property
    def is_closed(self) -> bool:
        """In a fork it always is, since the connections are the parent's."""
        return self.state is GroupState.CLOSED or os.getpid() != self.owner

    @property
    def counts_differ(self) -> bool:
        """Whether the members of some process group last reported unequal numbers of collectives."""
        counts: dict[object, int] = {}
        reported = (pair for handle in self.ranks for pair in handle.answer.collectives.items())
        return any(counts.setdefault((name, each.members), each.issued) != each.issued for name, each in reported)

    def name(self, ranks: Iterable[int]) -> str:
        """As in "ranks 2 and 3", or "ranks 2 and 3 on gpu2"."""
        ranks = sorted(ranks)
        return name_ranks(ranks) + on_hosts(self.ranks[rank].host for rank in ranks)

    def interrupt(self) -> None:
        """Do what the stop button does to the request that was last submitted."""
        event_loop.submit(self.tell_request(KeyboardInterrupt()))

    def query(self, ranks: Iterable[int], message: Callable[[int], object], seconds: float) -> dict[int, Any]:
        """The answers that these ranks' listening threads give in time. `message` makes one from its number."""
        numbers = {rank: -next(self._query_numbers) for rank in ranks}
        asked = {rank: self._queries.setdefault(number, Future()) for rank, number in numbers.items()}
        try:
            for rank, number in numbers.items():
                self.ranks[rank].post(message(number))
            futures.wait(asked.values(), seconds)
            return {rank: answer.result() for rank, answer in asked.items() if answer.done()}
        finally:
            for number in numbers.values():
                del self._queries[number]

    # --- On the event loop ---

    @property
    def request_updates(self) -> Updates:
        """For a request that begins now."""
        return self.background_updates if self.background_updates and not self.on_paused_event else self.updates

    def enter(self, state: GroupState) -> None:
        """Once it is CLOSED, a request that is still under way cannot change that."""
        if self.state not in (state, GroupState.CLOSED):
            self.state = checked(self.state, state)
            self.request_updates.debug(f"the group is {state.name}")

    async def tell_request(self, error: BaseException) -> None:
        if self.on_event:
            self.on_event(None, error)
        if self.on_paused_event and self.is_closed:
            self.on_paused_event(None, error)

    def on_first_message(self, connection: Connection, message: object) -> None:
        if isinstance(message, Hello):
            self.ranks[message.rank].connect(connection, message)
        elif isinstance(message, dict):
            self.hosts.admit(connection, message)

    def on_rank_event(self, handle: RankHandle, event: object) -> None:
        match event:
            case RankState():
                self.request_updates.debug(f"rank {handle.rank} is {event.name}")
                if self.state is GroupState.STARTING or handle.rank in self.newcomers:
                    self.updates.wake()
                return
            case m.Log():
                self.request_updates.log(f"rank {handle.rank}", event)
            case m.Position(number) | Found(number) if asked := self._queries.get(number):
                asked.set_result(event)
            case ProcessExit() if self.state is GroupState.READY:
                self.enter(GroupState.FAULTED)
            case Assigned(serial, names):
                self.answers.append((handle.rank, m.Done(serial, assigned=names)))
            case m.Done() if event is handle.answer or self.on_paused_event:
                self.answers.append((handle.rank, event))
                if handle.has_lost_device and self.state is GroupState.READY:
                    self.enter(GroupState.FAULTED)
        listeners = [self.on_paused_event, self.on_event]
        if self.on_paused_event and isinstance(event, Output):
            # A paused run's threads still print, as a progress bar's does.
            listeners = [self.on_event if handle.runs_code else self.on_paused_event]
        for listener in filter(None, listeners):
            listener(handle.rank, event)
