"""Get a group's nodes to join, and find the address at which they can reach each other."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._process import temp_folders
from ..._process.reaper import Reaper
from ..._protocol import node_messages as n
from ..._protocol.messages import Text
from ..._protocol.ticket import Ticket, card
from ..._wording import counted, some
from ...errors import NbddpError
from ..connection import Link
from ..stop_button import interrupt
from ..view import View
from .host_options import Machines, distinct, misfit
from .launchers import Launcher
from .node import Node, NodeError, ask_each, check

# From starting a launcher until its node dials. Importing torch comes after that, and may take any time.
JOIN_SECONDS = 120.0
_TICK = 0.05


class Muster:
    """`nodes` and `launchers` are what must be ended, whatever becomes of the start."""

    def __init__(self, machines: Machines, logs: Path) -> None:
        self.nodes: list[Node] = []
        self.launchers: list[Launcher] = []
        self._machines, self._logs = machines, logs
        self._card = card()
        self._lock = threading.Lock()
        self._misfit: str | None = None
        self._is_open = True

    def admit(self, link: Link, theirs: Mapping[str, Any]) -> Node | None:
        """From the link's thread: take in an agent that has shown its card, or tell it why not."""
        with self._lock:
            launcher = self.launchers[theirs["launcher"]] if self.launchers else None
            name = launcher.host if launcher else distinct([*self._hostnames(), theirs["hostname"]])[-1]
            is_second = launcher and any(node.launcher is launcher for node in self.nodes)
            if is_second or len(self.nodes) == self._machines.count or not self._is_open:
                link.post("The group has all of its nodes already.")
            elif reason := misfit(name, theirs, self._card):
                link.post(reason)
                self._misfit = self._misfit or reason
            else:
                self.nodes.append(Node(name, theirs, link, launcher))
                return self.nodes[-1]
        return None

    def gather(self, ticket: Ticket, view: View) -> list[Node]:
        """All the nodes, in the order of their ranks."""
        with contextlib.nullcontext() if self._machines.hosts else _by_hand(ticket, self._machines.count, view):
            with self._lock:
                for number, name in enumerate(distinct(self._machines.hosts)):
                    prefix, log = self._machines.prefix(self._machines.hosts[number]), self._logs / f"{number}.log"
                    self.launchers.append(Launcher(name, prefix, replace(ticket, launcher=number), log))
            import torch  # While the nodes do.

            self._card["torch"] = torch.__version__
            try:
                self._wait(view)
            except KeyboardInterrupt:
                raise interrupt(self._count(), "Those that had joined were sent away.") from None
        view.status("")
        return sorted(self.nodes, key=lambda node: node.card["launcher"] if self.launchers else _natural(node.name))

    def close(self) -> None:
        with self._lock:
            self._is_open = False

    def _wait(self, view: View) -> None:
        started = time.monotonic()
        while True:
            joined = [node for node in self.nodes if node.facts]
            for node in joined:
                assert node.facts
                self._misfit = self._misfit or misfit(
                    node.name, {**node.card, "torch": node.facts.hardware.torch}, self._card
                )
            absent = [each for each in self.launchers if not any(node.launcher is each for node in self.nodes)]
            ended = [each for each in absent if each.ended.is_set()]
            if self._misfit:
                raise NbddpError(self._misfit)
            check(self.nodes)
            if ended:
                raise NbddpError(ended[0].why_it_ended())
            if len(joined) == self._machines.count:
                return
            if absent and time.monotonic() - started > JOIN_SECONDS:
                raise NbddpError(_never_joined(absent))
            view.status(self._count())
            time.sleep(_TICK)

    def _count(self) -> str:
        joined = [node.name for node in self.nodes if node.facts]
        line = f"{len(joined)} of {counted(self._machines.count, 'node')} joined"
        if missing := [launcher.host for launcher in self.launchers if launcher.host not in joined]:
            return f"{line}: waiting for {some(missing)}"
        return f"{line}: {some(joined)}" if joined else line

    def _hostnames(self) -> list[str]:
        return [node.card["hostname"] for node in self.nodes]


def meet(nodes: Sequence[Node]) -> tuple[tuple[str, int], dict[Node, str | None]]:
    """An address of the first node that all can reach, and the interface with which each does."""
    first = nodes[0]
    assert first.facts
    failures = []
    for address in first.facts.addresses:
        try:
            master = address, ask_each({first: n.Listen(address)})[first]
            return master, ask_each(dict.fromkeys(nodes, n.Reach(master)))
        except NodeError as error:
            failures.append((error.host, f"  {error.host} to {address}: {error.reason}"))
    raise NbddpError(
        "\n".join(
            [
                f"{failures[0][0]} reaches the kernel, but not {first.name}.",
                *(line for _, line in failures),
                "The nodes must be able to connect to each other at any port. Check their firewalls.",
            ]
        )
    )


@contextlib.contextmanager
def _by_hand(ticket: Ticket, count: int, view: View) -> Iterator[None]:
    """Show the command that joins a node. It names a file, since a key in the output would be saved with it."""
    try:
        # Of all folders, the home is the likeliest to be on the nodes too.
        folder = Path(tempfile.mkdtemp(prefix=".nbddp-", dir=Path.home()))
    except (OSError, RuntimeError):
        folder = temp_folders.current().inner().disk
    reaper = Reaper([folder])
    try:
        with open(folder / "ticket", "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(f"{ticket.encode()}\n")
        path = shlex.quote(file.name)
        lines = [
            f"Run this on {'the node' if count == 1 else f'each of the {count} nodes'}:",
            f"    {shlex.quote(sys.executable)} -m nbddp join {path}",
            "Where that file is not shared, copy it there, or give `-` for it and pipe it in.",
        ]
        view.output(Text("stdout", "\n".join(lines) + "\n"))
        yield
    finally:
        reaper.finish()


def _never_joined(absent: Sequence[Launcher]) -> str:
    first = f"{some([launcher.host for launcher in absent])} did not join within {JOIN_SECONDS:g} s."
    output = absent[0].output()
    said = f"The launcher for {absent[0].host} is still running, and has printed {'this:' if output else 'nothing.'}"
    return "\n".join([first, said, *output, absent[0].advice()])


def _natural(name: str) -> list[Any]:
    """Puts gpu2 before gpu10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
