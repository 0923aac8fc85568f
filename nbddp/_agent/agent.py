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
from .._protocol import node_messages as n
from .._protocol.channel import Channel
from .._protocol.ticket import Ticket, card
from .._serialization import receivers
from ..errors import NbddpError
from .files import Copies, ModuleMirror
from .ranks import Ranks

_REACH_SECONDS = 10.0
_PROBE_SECONDS = 2.0


class Agent:
    def __init__(self, ticket: Ticket, channel: Channel) -> None:
        self._ticket, self._channel = ticket, channel
        self._own_address, kernel = channel.addresses()
        # The kernel's messages, and this node's own Hardware and Failed.
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._cut_off = 0.0
        self._copies, self._mirror = Copies(), ModuleMirror()
        self._ranks = Ranks((kernel, ticket.port), ticket.key, self._send, self._inbox.put)

    def serve(self) -> None:
        """Returns when the kernel dismisses the node, and raises on any other end. No rank outlives this."""
        try:
            self._channel.end_if_unreachable(self._ticket.patience)
            self._send(card(self._ticket.launcher))
            threading.Thread(target=self._listen, name="nbddp-listen", daemon=True).start()
            while not isinstance(message := self._inbox.get(), n.Dismiss):
                self._handle(message)
        except NbddpError as error:
            self._send(n.Failed(str(error)))
            raise
        finally:
            self._ranks.close()
            temp_folders.release()

    def _listen(self) -> None:
        try:
            while True:
                message = self._channel.receive()
                if isinstance(message, n.Ping):
                    self._send(n.Pong(time.time(), self._cut_off))
                else:
                    self._inbox.put(message)
        except EOFError as error:
            cause = error.__cause__
            is_gone = cause is None or isinstance(cause, ConnectionError)
            how = "has gone" if is_gone else f"has been out of reach for {self._ticket.patience:g} s"
            self._inbox.put(n.Failed(f"The kernel {how}, so this node's ranks were ended."))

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
            case str(reason) | n.Failed(reason):
                raise NbddpError(reason)
            case n.Hardware():
                self._send(self._facts(message))
                if self._ticket.launcher is None:
                    _say("Joined. This command ends when the notebook stops its ranks.")
            case n.Ask(serial, question):
                try:
                    self._send(n.Answer(serial, self._answer(question)))
                except OSError as error:
                    self._send(n.Answer(serial, error=error.strerror or str(error)))
            case n.Start():
                self._ranks.start(message)
                if message.node_rank:
                    threading.Thread(
                        target=self._probe, args=(message.master,), name="nbddp-probe", daemon=True
                    ).start()
            case n.Kill(rank):
                self._ranks.kill(rank)
            case n.Discard(path):
                self._copies.discard(path)

    def _answer(self, question: n.Question) -> object:
        match question:
            case n.Listen():
                return self._ranks.open_store(question)
            case n.Reach(address):
                with socket.create_connection(address, _REACH_SECONDS) as probe:
                    return machine.interface_with(probe.getsockname()[0])
            case n.Identify(path):
                return receivers.identity(path)
            case n.Enter(folder):
                return os.path.isdir(folder) and os.access(folder, os.X_OK)
            case n.Piece():
                return self._copies.add(question)
            case n.Mirror():
                self._mirror.update(question)
            case n.Measure():
                return self._ranks.memory()
            case n.Closing():
                self._ranks.find_runaways()
        return None

    def _facts(self, hardware: n.Hardware) -> n.Facts:
        return n.Facts(
            hardware,
            machine.usable_cpus(),
            self._ranks.visible_gpus,
            tuple(dict.fromkeys([self._own_address, *machine.addresses()])),
            os.getcwd(),
            tuple(sys.path),
            str(self._mirror.folder),
        )

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The listening thread sees that the kernel has gone.
            self._channel.send(message)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The ranks do not depend on the terminal.
        print(f"nbddp: {line}", flush=True)
