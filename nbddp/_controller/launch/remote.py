"""Ranks on other machines. They dial the kernel like any others, and each node's agent does the rest."""

from __future__ import annotations

import socket
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

import psutil

from ..._process import machine
from ..._protocol import messages as m
from ..._protocol import node_messages as n
from ..._protocol.channel import LOOPBACK
from ..._protocol.connection import Connection, Listener
from ..._protocol.ticket import Ticket
from ..._serialization.environment import kernel_state
from ..._serialization.receivers import Receivers
from ..._wording import some
from ...errors import NbddpError, OptionError
from ..view import View
from . import node, rendezvous
from .host_options import HostOptions, place_on_nodes
from .hosts import Hosts, OnProcess, Partition, WithPayload
from .node import Node, answering
from .node_files import BlobCache, ModuleCache, NodeReceivers
from .placement import INTERFACE_VARIABLES, Placement, default_environment, forwarded, own_environment, rank_environment

_ANSWER_SECONDS = 3.0


class RemoteHosts(Hosts):
    def __init__(self, options: HostOptions) -> None:
        super().__init__()
        self._options = options
        self._rendezvous = rendezvous.Rendezvous(options, self._folders.disk)
        # In the order of their ranks, with the placement of those.
        self._nodes: dict[Node, Placement] = {}
        self._node_of: list[Node] = []
        self._blobs = BlobCache()
        self._at_start = psutil.Process().environ()

    def listen(self, on_first_message: Callable[[Connection, object], None]) -> Listener:
        address, port = self._options.listen
        try:
            numeric = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM) if address else []
            self._listen_at = (address := str(min(numeric)[4][0]) if numeric else ""), port
            return super().listen(on_first_message)
        except (OSError, UnicodeError) as error:
            raise OptionError(
                f"The kernel cannot listen at {address}:{port}: {str(error).partition(' (while')[0]}. "
                f"Its addresses are {', '.join(machine.addresses())}."
            ) from None

    def prepare(self, view: View) -> None:
        bound, port = self._address
        addresses = (bound,) if self._options.listen[0] else tuple(machine.addresses() or [LOOPBACK])
        nodes = self._rendezvous.gather(Ticket(addresses, port, self._key, node.LOST_SECONDS), view)
        resources = {each.name: each.resources for each in nodes}
        parts = place_on_nodes(self._options, resources, [each.node_info["hostname"] for each in nodes])
        self._nodes, first = dict(zip(nodes, parts, strict=True)), parts[0]
        size = first.size * len(nodes)
        self.placement = Placement(size, first.backend, first.gpus * len(nodes), "", tuple(resources))
        _allow_descriptors(size + 2 * len(nodes))
        # torchrun numbers the ranks by node, and then within each.
        self._node_of = [each for each in nodes for _ in range(first.size)]
        for number, each in enumerate(nodes):
            each.ranks = range(number * first.size, (number + 1) * first.size)
        self._own_variables = frozenset(own_environment(first, 0, self._run_id) | self._hashing)
        self._modules, self._receivers = ModuleCache(nodes), NodeReceivers(nodes)

    def admit(self, connection: Connection, info: Mapping[str, Any]) -> None:
        self._rendezvous.admit(connection, info)

    def start(self, on_process: OnProcess) -> None:
        master, interfaces = rendezvous.choose_master(list(self._nodes))
        self.store_port, environment = master[1], self._followed_variables()
        for number, (each, part) in enumerate(self._nodes.items()):
            defaults = default_environment(part, each.resources.cpus, environment)
            if interface := interfaces[each]:
                # gloo would go by the host's name, which often stands for loopback. NCCL chooses well, but never that.
                names = INTERFACE_VARIABLES if master[0].startswith("127.") else ["GLOO_SOCKET_IFNAME"]
                defaults |= dict.fromkeys(names, interface)
            own = tuple(rank_environment(part, local) | self._hashing for local in range(part.size))
            each.on_process = on_process
            each.post(n.Start(number, len(self._nodes), master, self._run_id, defaults, environment, own))

    def respawn(self, ranks: Iterable[int]) -> None:
        self._modules.has_changed = True  # The new ranks have yet to hear where the copies are.
        for rank in ranks:
            self._node_of[rank].ask(n.NodeTask.RESPAWN, rank, self._address[1])

    def while_starting(self, view: View, ready: int, seconds: float) -> None:
        node.check(self._nodes)
        if seconds > 1:
            view.status(f"Starting the ranks: {ready} of {self.placement.size} have imported torch")

    def node_of(self, rank: int) -> Node:
        return self._node_of[rank]

    def _followed_variables(self) -> dict[str, str]:
        self.environment = forwarded(super()._followed_variables(), self._at_start, self.environment)
        return self.environment

    def follow(self, changes: kernel_state.Changes, code: str, view: View) -> dict[int, m.Follow]:
        self._modules.collector.hear([code])
        self._modules.send_modules(view)
        if changes == kernel_state.Changes() and not self._modules.has_changed:
            return {}
        by_node = self._modules.adapt(changes, view)
        return {rank: m.Follow(by_node[each]) for rank, each in enumerate(self._node_of)}

    def followed(self) -> None:
        self._modules.has_changed = False

    def supply(self, jobs: Mapping[int, WithPayload], view: View) -> Mapping[int, WithPayload]:
        cells = {source for job in jobs.values() for source in job.payload.sources}
        if self._modules.collector.hear("".join(source.lines) for source in cells):
            self._modules.send_modules(view)
        payloads = {each: [jobs[rank].payload for rank in each.ranks if rank in jobs] for each in self._nodes}
        self._blobs.send(payloads, view)
        seen = self._blobs.as_seen_from
        return {rank: replace(job, payload=seen(self._node_of[rank], job.payload)) for rank, job in jobs.items()}

    def receivers(self, view: View) -> Receivers:
        self._receivers.view = view
        return self._receivers

    def partition(self) -> Partition | None:
        first, heard = self._node_of[0], answering(self._nodes)
        apart = [each for each in heard if each.cut_off >= node.SILENT_SECONDS]
        if not apart or first not in heard:
            return None
        hosts, seconds = some(each.name for each in apart), max(each.cut_off for each in apart)
        words = f"{hosts} could not reach {first.name} for {seconds:.0f} s, though the kernel reaches both."
        return Partition(frozenset(rank for each in apart for rank in each.ranks), words)

    def memory(self) -> dict[int, int | None]:
        done, _ = wait([each.ask(n.NodeTask.MEASURE_MEMORY) for each in answering(self._nodes)], _ANSWER_SECONDS)
        return {rank: nbytes for future in done for rank, nbytes in future.result().items()}

    def kill(self, rank: int) -> None:
        self._node_of[rank].ask(n.NodeTask.KILL, rank)

    def prepare_for_exit(self) -> None:
        wait([each.ask(n.NodeTask.FIND_DESCENDANTS) for each in answering(self._nodes)], _ANSWER_SECONDS)

    def close(self, exits: Sequence[threading.Event]) -> None:
        self._rendezvous.close()
        self._folders.remove()


def _allow_descriptors(count: int) -> None:
    """Each rank takes one in the kernel, and the usual limit of 1,024 is one that a process may lift."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + count + 64
    if 0 <= hard < needed:
        raise NbddpError(f"The kernel may open {hard} files, but needs {needed} for these ranks. Raise `ulimit -n`.")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
