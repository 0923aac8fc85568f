"""The kernel's handle on another machine, through the agent there.

    answering ── nothing heard for SILENT_SECONDS ──> silent ── nothing for LOST_SECONDS ──> lost
        ^────────────── anything heard ──────────────────┘

A silent node ends the cell, but its ranks are kept: a network that comes back must not have cost the model.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ..._protocol import node_messages as n
from ...errors import NbddpError
from ..connection import Link
from .launchers import Launcher

SILENT_SECONDS = 30.0
LOST_SECONDS = 180.0
# Worth a mention, and reason enough not to wait for a node whose ranks were told to stop.
QUIET_SECONDS = 5.0
_TICK = 0.5
_LAUNCHER_SECONDS = 1.0
_TIMED_PINGS = 20


class OutOfReach(BaseException):
    """A node that was asked something is lost or silent. No Exception, so that no pickler blames its value."""


class NodeError(NbddpError):
    """A node could not do what it was asked to."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{node.name}: {reason}")
        self.host, self.reason = node.name, reason


class Node:
    """`on_news` is called from other threads, with what concerns the node's ranks."""

    def __init__(self, name: str, card: Mapping[str, Any], link: Link, launcher: Launcher | None) -> None:
        self.name, self.card, self.launcher = name, card, launcher
        self.on_news: Callable[[Node, n.Born | n.Ended | None], None] = lambda node, news: None
        self.facts: n.Facts | None = None
        self.ranks = range(0)
        # For how long it has owed a sign of life.
        self.quiet = 0.0
        # For how long it has failed to reach the first node, as of its last answer.
        self.cut_off = 0.0
        # Why it was lost, a line each.
        self.lost: tuple[str, ...] = ()
        self.gone = threading.Event()
        self._link = link
        self._lock = threading.Lock()
        self._serials = itertools.count(1)
        self._asked: dict[int, Future[Any]] = {}
        self._pinged: float | None = None
        # The round trips of the last pings, each with how far the node's clock seemed to be ahead.
        self._timings: list[tuple[float, float]] = []
        threading.Thread(target=self._watch, name="nbddp-watch-node", daemon=True).start()

    @property
    def is_silent(self) -> bool:
        return self.quiet >= SILENT_SECONDS and not self.lost

    def post(self, message: object) -> None:
        if not self.lost:
            self._link.post(message)

    def ask(self, question: n.Question) -> Future[Any]:
        """The answer never comes if the node is lost. `await_any` sees to that."""
        serial = next(self._serials)
        future = self._asked[serial] = Future()
        self.post(n.Ask(serial, question))
        return future

    def in_our_time(self, moment: float) -> float:
        """The earliest failure is the one to report, and the machines' clocks can be seconds apart."""
        return moment - min(self._timings, default=(0, 0))[1]

    def hear(self, message: object) -> None:
        self.quiet = 0.0
        match message:
            case n.Pong(theirs, cut_off) if self._pinged:
                self.cut_off = cut_off
                trip = time.time() - self._pinged
                self._timings = [*self._timings[-_TIMED_PINGS:], (trip, theirs - self._pinged - trip / 2)]
                self._pinged = None
            case n.Facts():
                self.facts = message
            case n.Answer(serial, value, error):
                future = self._asked.pop(serial)
                future.set_exception(NodeError(self, error)) if error else future.set_result(value)
            case n.Born() | n.Ended():
                self.on_news(self, message)
            case n.Failed(reason):
                self.lose(*reason.split("\n"))
            case None:
                self.gone.set()

    def lose(self, *reason: str) -> None:
        with self._lock:
            if self.lost:
                return
            self.lost = reason
        self.on_news(self, None)

    def hang_up(self) -> None:
        self._link.close()

    def _watch(self) -> None:
        while not self.lost:
            # In ticks, not by the clock: time in which the kernel itself was held up does not count.
            if self._pinged:
                self.quiet += _TICK * self._link.is_heard
            else:
                self._pinged = time.time()
                self.post(n.Ping())
            if self.quiet >= LOST_SECONDS:
                self.lose(f"Nothing was heard from it for {LOST_SECONDS:g} s.")
                self.hang_up()
            if self.gone.wait(_TICK):
                words = self.launcher.last_words(_LAUNCHER_SECONDS) if self.launcher and not self.lost else []
                self.lose("Its connection to the kernel closed.", *words)


def await_any(asked: Mapping[Future[Any], Node]) -> set[Future[Any]]:
    """Wait for at least one answer."""
    while not (done := wait(asked, _TICK / 2, FIRST_COMPLETED).done):
        check(asked.values())
    return done


def ask_each(questions: Mapping[Node, n.Question]) -> dict[Node, Any]:
    """Raises NodeError or OutOfReach."""
    futures = {node: node.ask(question) for node, question in questions.items()}
    while asked := {future: node for node, future in futures.items() if not future.done()}:
        await_any(asked)
    return {node: future.result() for node, future in futures.items()}


def check(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.lost:
            raise OutOfReach("\n".join([f"The node {node.name} was lost.", *node.lost]))
        if node.is_silent:
            raise OutOfReach(f"The node {node.name} has not answered for {node.quiet:.0f} s. Check its network.")
