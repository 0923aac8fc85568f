"""The kernel's handle on another machine, through the agent there.

    answering ── nothing heard for SILENT_SECONDS ──> silent ── nothing for LOST_SECONDS ──> lost
        ^────────────── anything heard ──────────────────┘

A silent node ends the cell, but its ranks are kept: a network that comes back must not have cost the model.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from ..._protocol import node_messages as n
from ..._protocol.connection import Connection
from ..._protocol.messages import Done
from ..._protocol.process_messages import RankEnded, RankStarted
from ...errors import NbddpError
from .ssh_launcher import Launcher

SILENT_SECONDS = 30.0
LOST_SECONDS = 180.0
# Worth a mention, and reason enough not to wait for a node whose ranks were told to stop.
QUIET_SECONDS = 5.0
_TICK = 0.5
_LAUNCHER_SECONDS = 1.0
_TIMED_PINGS = 20


class NodeUnreachable(BaseException):
    """A node that was asked something is lost or silent. No Exception, so that no pickler blames its value."""


class NodeError(NbddpError):
    """A node could not do what it was asked to."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{node.name}: {reason}")
        self.host, self.reason = node.name, reason


class Node:
    """Made and changed on the event loop. Other threads may `post` and `ask`."""

    # What it has, which is known once it `has_joined`.
    resources: n.NodeResources

    def __init__(self, name: str, info: Mapping[str, Any], connection: Connection, launcher: Launcher | None) -> None:
        self.name, self.node_info, self.launcher = name, info, launcher
        self.has_joined, self.ranks = False, range(0)
        # The kernel's path for each of the node's copies of a module's file.
        self.originals: dict[str, str] = {}
        self.on_process: Callable[[int, RankStarted | RankEnded | None], None] = lambda rank, news: None
        # For how long it has not answered a ping, and for how long it has failed to reach the first node.
        self.quiet = self.cut_off = 0.0
        # Why it was lost, a line each.
        self.lost: tuple[str, ...] = ()
        self.disconnected: Future[None] = Future()
        self.connection, connection.on_message = connection, self._on_message
        self._serials = itertools.count(1)
        self._asked: dict[int, Future[Any]] = {}
        self._pinged: float | None = None
        # The round trips of the last pings, each with how far the node's clock seemed to be ahead.
        self._timings: list[tuple[float, float]] = []
        self._heartbeat = asyncio.create_task(self._ping())

    def post(self, message: object) -> None:
        if not self.lost:
            self.connection.post(message)

    def ask(self, task: n.NodeTask, *args: object) -> Future[Any]:
        """The answer never comes if the node is lost. `answers` sees to that."""
        serial = next(self._serials)
        future = self._asked[serial] = Future()
        self.post(n.NodeQuery(serial, task, args))
        return future

    def localize(self, done: Done) -> Done:
        """With the kernel's times and paths."""
        if not done.failure and not done.modules:
            return done
        failure = done.failure and replace(done.failure, when=self._in_our_time(done.failure.when))
        modules = {name: (self.originals.get(path, path), stamp) for name, (path, stamp) in done.modules.items()}
        return replace(done, failure=failure, modules=modules)

    def _in_our_time(self, moment: float) -> float:
        """The earliest failure is the one to report, and the machines' clocks can be seconds apart."""
        return moment - min(self._timings, default=(0, 0))[1]

    def _on_message(self, _: Connection, message: object) -> None:
        self.quiet = 0.0
        match message:
            case n.Pong(theirs, cut_off) if self._pinged:
                trip = time.time() - self._pinged
                self._timings = [*self._timings[-_TIMED_PINGS:], (trip, theirs - self._pinged - trip / 2)]
                self._pinged, self.cut_off = None, cut_off
            case n.NodeResources():
                self.resources, self.has_joined = message, True
            case n.NodeAnswer(serial, value, error):
                future = self._asked.pop(serial)
                future.set_exception(NodeError(self, error)) if error else future.set_result(value)
            case RankStarted():
                self.on_process(message.rank, message)
            case RankEnded():
                self.on_process(message.rank, replace(message, when=self._in_our_time(message.when)))
            case n.NodeFailed(reason):
                self._lose(*reason.split("\n"))
            case None:
                self.disconnected.set_result(None)

    def _lose(self, *reason: str) -> None:
        if not self.lost:
            self.lost = reason
            for rank in self.ranks:
                self.on_process(rank, None)

    async def _ping(self) -> None:
        disconnected = asyncio.wrap_future(self.disconnected)
        while not disconnected.done():
            # In ticks, not by the clock: time in which the kernel itself was held up does not count.
            if self._pinged:
                self.quiet += _TICK
            else:
                self._pinged = time.time()
                self.post(n.Ping())
            if self.quiet >= LOST_SECONDS:
                self._lose(f"Nothing was heard from it for {LOST_SECONDS:g} s.")
                self.connection.close()
            await asyncio.wait([disconnected], timeout=_TICK)
        if self.launcher and not self.lost:  # It may end a moment after the node.
            await asyncio.wait([asyncio.wrap_future(self.launcher.exitcode)], timeout=_LAUNCHER_SECONDS)
        self._lose("Its connection to the kernel closed.", *(self.launcher.last_words() if self.launcher else ()))


def answering(nodes: Iterable[Node]) -> list[Node]:
    return [each for each in nodes if not each.lost and each.quiet < QUIET_SECONDS]


def answers(asked: Mapping[Node, Future[Any]]) -> dict[Node, Any]:
    """Wait for all of them. Raises NodeError or NodeUnreachable."""
    while wait(asked.values(), _TICK / 2).not_done:
        check(node for node, future in asked.items() if not future.done())
    return {node: future.result() for node, future in asked.items()}


def ask_each(nodes: Iterable[Node], task: n.NodeTask, *args: object) -> dict[Node, Any]:
    return answers({node: node.ask(task, *args) for node in nodes})


def check(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.lost:
            raise NodeUnreachable("\n".join([f"The node {node.name} was lost.", *node.lost]))
        if node.quiet >= SILENT_SECONDS:
            raise NodeUnreachable(f"The node {node.name} has not answered for {node.quiet:.0f} s. Check its network.")
