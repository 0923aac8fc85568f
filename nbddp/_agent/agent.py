"""A node's agent: it does what the kernel would do itself for ranks on its own machine.

It never imports torch or runs users' code, so nothing keeps it from answering a Ping.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._process import crashes, machine, temp_folders
from .._process.process_tree import end_sessions
from .._process.service import Service
from .._process.supervisor import Supervisor
from .._protocol import node_messages as n
from .._protocol.channel import Channel
from .._protocol.connection import Connection, Listener
from .._protocol.process_messages import RankSpec
from .._protocol.ticket import Ticket, node_info
from .._serialization import receivers
from ..errors import NbddpError
from .files import BlobCopies, ModuleMirror

_REACH_SECONDS = 10.0
_PROBE_SECONDS = 2.0


class Agent:
    def __init__(self, ticket: Ticket, channel: Channel) -> None:
        self._ticket = ticket
        channel.end_if_unreachable(ticket.patience)
        self._own_address, self._kernel_address = channel.addresses()
        # What the kernel and torchrun's process say, on its way from the event loop to the main thread.
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._cut_off = 0.0
        self._send = Connection(channel, self._on_kernel).post
        self._send(node_info(ticket.launcher))
        self._folders, self._supervisor = temp_folders.current(), Supervisor(self._send)
        copies, self._mirror = BlobCopies(), ModuleMirror()
        self._tasks: dict[n.NodeTask, Callable[..., object]] = {
            n.NodeTask.CONNECT: _interface_towards,
            n.NodeTask.IDENTIFY_FILE: receivers.identity,
            n.NodeTask.CHECK_FOLDER: lambda folder: os.path.isdir(folder) and os.access(folder, os.X_OK),
            n.NodeTask.ADD_TO_BLOB: copies.add,
            n.NodeTask.DISCARD_BLOB: copies.discard,
            n.NodeTask.UPDATE_MODULES: self._mirror.update,
            n.NodeTask.MEASURE_MEMORY: self._supervisor.memory,
            n.NodeTask.FIND_DESCENDANTS: self._supervisor.find_descendants,
            n.NodeTask.KILL: self._supervisor.kill,
            n.NodeTask.RESPAWN: self._respawn,
        }
        self._shims: dict[int, tuple[Connection, RankSpec]] = {}
        # For each rank of this node, the variables that overrule torchrun's.
        self._own_variables: tuple[dict[str, str], ...] = ()
        address, port = Listener(ticket.key, lambda channel: Connection(channel, self._on_shim)).address
        (for_shims := self._folders.disk / "shims").write_text(Ticket((address,), port, ticket.key, 0).encode())
        self._torchrun = Service("nbddp._agent.torchrun", str(for_shims))
        self._tell_torchrun = Connection(self._torchrun.channel, self._on_torchrun).post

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
            end_sessions([self._torchrun.leader])
            temp_folders.release()

    def _handle(self, message: object) -> None:
        match message:
            case str(reason) | n.NodeFailed(reason):
                raise NbddpError(reason)
            case n.Hardware():
                addresses = tuple(dict.fromkeys([self._own_address, *machine.addresses()]))
                cpus, mirror = machine.usable_cpus(), str(self._mirror.folder)
                self._send(n.NodeResources(message, cpus, addresses, os.getcwd(), tuple(sys.path), mirror))
                if self._ticket.launcher is None:
                    with contextlib.suppress(OSError):  # The ranks do not depend on the terminal.
                        print("nbddp: Joined. This command ends when the notebook stops its ranks.", flush=True)
            case n.NodeQuery(task=n.NodeTask.OPEN_STORE):
                self._tell_torchrun(message)
            case n.NodeAnswer():
                self._send(message)
            case n.NodeQuery(serial, task, args):
                try:
                    self._send(n.NodeAnswer(serial, self._tasks[task](*args)))
                except OSError as error:
                    self._send(n.NodeAnswer(serial, error=error.strerror or str(error)))
            case n.Start(master=master):
                self._own_variables = message.own
                crashes.mark()
                self._tell_torchrun(message)
                if message.node_rank:
                    threading.Thread(target=self._probe, args=(master,), name="nbddp-probe", daemon=True).start()

    def _respawn(self, rank: int, port: int) -> None:
        """In the place of one that has ended. The kernel now listens at `port`."""
        shim, spec = self._shims[rank]
        spec.remove_files()
        crashes.mark()
        shim.post(replace(spec, address=(self._kernel_address, port)))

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

    # --- On the event loop ---

    def _on_kernel(self, kernel: Connection, message: object) -> None:
        if isinstance(message, n.Ping):
            self._send(n.Pong(time.time(), self._cut_off))
        elif message is None:
            is_gone = kernel.error is None or isinstance(kernel.error, ConnectionError)
            how = "has gone" if is_gone else f"has been out of reach for {self._ticket.patience:g} s"
            self._inbox.put(n.NodeFailed(f"The kernel {how}, so this node's ranks were ended."))
        else:
            self._inbox.put(message)

    def _on_torchrun(self, _: Connection, message: object) -> None:
        self._inbox.put(message or n.NodeFailed(self._torchrun.last_words("torchrun")))

    def _on_shim(self, shim: Connection, environment: Any) -> None:
        """For its first message. If a shim ends, so does torchrun, and that is reported."""
        if environment:
            environment |= self._own_variables[int(environment["LOCAL_RANK"])]
            key, kernel = self._ticket.key, (self._kernel_address, self._ticket.port)
            # The same in all ranks, as on one machine, and yet it has not crossed the network.
            authkey = hmac.digest(key, b"multiprocessing", "sha256")
            spec = RankSpec(int(environment["RANK"]), kernel, key, authkey, environment, self._folders, True)
            shim.on_message = lambda _, news: self._supervisor.hear(spec, news)
            self._shims[spec.rank] = shim, spec
            shim.post(spec)


def _interface_towards(address: tuple[str, int]) -> str | None:
    with socket.create_connection(address, _REACH_SECONDS) as probe:
        return machine.interface_with(probe.getsockname()[0])
