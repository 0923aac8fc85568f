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
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._process import temp_folders
from ..._process.orphan_reaper import Reaper
from ..._protocol import node_messages as n
from ..._protocol.connection import Connection
from ..._protocol.output_messages import Text
from ..._protocol.ticket import Ticket, node_info
from ..._wording import counted, some
from ...errors import NbddpError
from ..stop_button import interrupt
from ..view import View
from .host_options import HostOptions, distinct, version_mismatch
from .node import Node, NodeError, answering, ask_each, check
from .ssh_launcher import Launcher, end_launchers

# From starting a launcher until its node dials. Importing torch comes after that, and may take any time.
JOIN_SECONDS = 120.0
_SHUTDOWN_SECONDS, _LAUNCHER_SECONDS = 8.0, 2.0
_TICK = 0.05


class Rendezvous:
    """It must be closed, whatever becomes of the start."""

    def __init__(self, options: HostOptions, logs: Path) -> None:
        self.nodes: list[Node] = []
        self.launchers: list[Launcher] = []
        self._options, self._logs = options, logs
        self._node_info = node_info()
        self._lock = threading.Lock()
        self._mismatch: str | None = None
        self._is_open = True
        self._connections: list[Connection] = []

    def admit(self, connection: Connection, theirs: Mapping[str, Any]) -> None:
        """On the event loop: take in an agent that has said what it is, or tell it why not."""
        with self._lock:
            self._connections.append(connection)
            launcher = self.launchers[theirs["launcher"]] if self.launchers else None
            hostnames = [*(node.node_info["hostname"] for node in self.nodes), theirs["hostname"]]
            name = launcher.host if launcher else distinct(hostnames)[-1]
            is_second = launcher and any(node.launcher is launcher for node in self.nodes)
            if is_second or len(self.nodes) == self._options.count or not self._is_open:
                connection.post("The group has all of its nodes already.")
            elif reason := version_mismatch(name, theirs, self._node_info):
                connection.post(reason)
                self._mismatch = self._mismatch or reason
            else:
                self.nodes.append(Node(name, theirs, connection, launcher))

    def gather(self, ticket: Ticket, view: View) -> list[Node]:
        """All the nodes, in the order of their ranks."""
        with contextlib.nullcontext() if self._options.hosts else _by_hand(ticket, self._options.count, view):
            with self._lock:
                for number, name in enumerate(distinct(self._options.hosts)):
                    prefix, log = self._options.prefix(self._options.hosts[number]), self._logs / f"{number}.log"
                    self.launchers.append(Launcher(name, prefix, replace(ticket, launcher=number), log))
            import torch  # While the nodes do.

            self._node_info["torch"] = torch.__version__
            try:
                self._wait(view)
            except KeyboardInterrupt:
                raise interrupt(self._count(), "Those that had joined were sent away.") from None
        view.status("")
        return sorted(self.nodes, key=lambda node: node.node_info["launcher"] if node.launcher else _natural(node.name))

    def close(self) -> None:
        """Shut the nodes down, and end their launchers."""
        with self._lock:
            self._is_open = False
        for node in self.nodes:
            node.post(n.Shutdown())
        wait([node.disconnected for node in answering(self.nodes)], _SHUTDOWN_SECONDS)
        all_left = len(self.nodes) == len(self.launchers) and all(node.disconnected.done() for node in self.nodes)
        end_launchers(self.launchers, _LAUNCHER_SECONDS if all_left else 0)
        for connection in self._connections:
            connection.close()

    def _wait(self, view: View) -> None:
        started = time.monotonic()
        while True:
            joined = [node for node in self.nodes if node.has_joined]
            for node in joined:
                self._mismatch = self._mismatch or version_mismatch(
                    node.name, {**node.node_info, "torch": node.resources.hardware.torch}, self._node_info
                )
            absent = [each for each in self.launchers if not any(node.launcher is each for node in self.nodes)]
            ended = [each for each in absent if each.exitcode.done()]
            if self._mismatch:
                raise NbddpError(self._mismatch)
            check(self.nodes)
            if ended:
                raise NbddpError(ended[0].why_it_ended())
            if len(joined) == self._options.count:
                return
            if absent and time.monotonic() - started > JOIN_SECONDS:
                raise NbddpError(_never_joined(absent))
            view.status(self._count())
            time.sleep(_TICK)

    def _count(self) -> str:
        joined = [node.name for node in self.nodes if node.has_joined]
        line = f"{len(joined)} of {counted(self._options.count, 'node')} joined"
        if missing := [launcher.host for launcher in self.launchers if launcher.host not in joined]:
            return f"{line}: waiting for {some(missing)}"
        return f"{line}: {some(joined)}" if joined else line


def choose_master(nodes: Sequence[Node]) -> tuple[tuple[str, int], dict[Node, str | None]]:
    """An address of the first node that all can reach, and the interface with which each does."""
    first = nodes[0]
    failures = []
    for address in first.resources.addresses:
        try:
            master = address, ask_each([first], n.NodeTask.OPEN_STORE, address)[first]
            return master, ask_each(nodes, n.NodeTask.CONNECT, master)
        except NodeError as error:
            failures.append((error.host, f"  {error.host} to {address}: {error.reason}"))
    headline = f"{failures[0][0]} reaches the kernel, but not {first.name}."
    advice = "The nodes must be able to connect to each other at any port. Check their firewalls."
    raise NbddpError("\n".join([headline, *(line for _, line in failures), advice]))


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
