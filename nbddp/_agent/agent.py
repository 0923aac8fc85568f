"""A node's agent: it does what the kernel would do itself for ranks on its own machine.

It never imports torch or runs users' code, so nothing keeps it from answering a Ping.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import sys
import threading
import time

from .._process import machine, temp_folders
from .._process.supervisor import Supervisor
from .._protocol import node_messages as n
from .._protocol.channel import Channel
from .._protocol.connection import Connection
from .._protocol.ticket import Ticket, node_info
from .._serialization import receivers
from ..errors import NbddpError
from .files import BlobCopies, ModuleMirror
from .ranks import Torchrun

_REACH_SECONDS = 10.0
_PROBE_SECONDS = 2.0


class Agent:
    def __init__(self, ticket: Ticket, channel: Channel) -> None:
        self._ticket = ticket
        channel.end_if_unreachable(ticket.patience)
        self._own_address, kernel = channel.addresses()
        # The kernel's messages, and this node's own Hardware and Failed.
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._cut_off = 0.0
        self._copies, self._mirror = BlobCopies(), ModuleMirror()
        self._kernel = Connection(channel, self._on_message)
        self._send = self._kernel.post
        self._send(node_info(ticket.launcher))
        self._supervisor = Supervisor(self._send)
        self._torchrun = Torchrun((kernel, ticket.port), ticket.key, self._supervisor, self._inbox.put)

    def serve(self) -> None:
        """Returns when the kernel shuts the node down, and raises on any other end. No rank outlives this."""
        try:
            while not isinstance(message := self._inbox.get(), n.Shutdown):
                self._handle(message)
        except NbddpError as error:
            self._send(n.NodeFailed(str(error)))
            raise
        finally:
            self._supervisor.close()
            self._torchrun.close()
            temp_folders.release()

    def _on_message(self, kernel: Connection, message: object) -> None:
        """On the event loop."""
        if isinstance(message, n.Ping):
            self._send(n.Pong(time.time(), self._cut_off))
        elif message is None:
            is_gone = kernel.error is None or isinstance(kernel.error, ConnectionError)
            how = "has gone" if is_gone else f"has been out of reach for {self._ticket.patience:g} s"
            self._inbox.put(n.NodeFailed(f"The kernel {how}, so this node's ranks were ended."))
        else:
            self._inbox.put(message)

    def _probe(self, master: tuple[str, int]) -> None:
        """Ranks would wait for ever over a broken link between nodes, of which the kernel's pings see nothing."""
        while True:
            time.sleep(_PROBE_SECONDS)
            began = time.monotonic()
            try:
                with contextlib.suppress(ConnectionRefusedError):  # Which is an answer too.
                    socket.create_connection(master, _PROBE_SECONDS).close()
                self._cut_off = 0.0
            except OSError:
                self._cut_off += _PROBE_SECONDS + min(_PROBE_SECONDS, time.monotonic() - began)

    def _handle(self, message: object) -> None:
        match message:
            case str(reason) | n.NodeFailed(reason):
                raise NbddpError(reason)
            case n.Hardware():
                self._send(self._resources(message))
                if self._ticket.launcher is None:
                    _say("Joined. This command ends when the notebook stops its ranks.")
            case n.NodeQuery(serial, question):
                try:
                    self._send(n.NodeAnswer(serial, self._answer(question)))
                except OSError as error:
                    self._send(n.NodeAnswer(serial, error=error.strerror or str(error)))
            case n.Start():
                self._torchrun.start(message)
                if message.node_rank:
                    threading.Thread(
                        target=self._probe, args=(message.master,), name="nbddp-probe", daemon=True
                    ).start()
            case n.Kill(rank):
                self._supervisor.kill(rank)
            case n.Discard(path):
                self._copies.discard(path)

    def _answer(self, question: n.Question) -> object:
        match question:
            case n.Listen():
                return self._torchrun.open_store(question)
            case n.Connect(address):
                with socket.create_connection(address, _REACH_SECONDS) as probe:
                    return machine.interface_with(probe.getsockname()[0])
            case n.IdentifyFile(path):
                return receivers.identity(path)
            case n.CheckFolder(folder):
                return os.path.isdir(folder) and os.access(folder, os.X_OK)
            case n.FileChunk():
                return self._copies.add(question)
            case n.Mirror():
                self._mirror.update(question)
            case n.MeasureMemory():
                return self._supervisor.memory()
            case n.FindDescendants():
                self._supervisor.find_descendants()
        return None

    def _resources(self, hardware: n.Hardware) -> n.NodeResources:
        return n.NodeResources(
            hardware,
            machine.usable_cpus(),
            tuple(dict.fromkeys([self._own_address, *machine.addresses()])),
            os.getcwd(),
            tuple(sys.path),
            str(self._mirror.folder),
        )


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The ranks do not depend on the terminal.
        print(f"nbddp: {line}", flush=True)
