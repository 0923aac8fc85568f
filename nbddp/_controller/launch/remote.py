"""A crew on other machines. Its ranks dial the kernel like any others, and each node's agent does the rest."""

from __future__ import annotations

import contextlib
import secrets
import socket
import sys
import time
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from dataclasses import replace

import psutil

from ..._process import machine, temp_folders
from ..._protocol import messages as m
from ..._protocol import node_messages as n
from ..._protocol.channel import LOOPBACK, Listener
from ..._protocol.ticket import Ticket
from ..._serialization import receivers
from ..._serialization.environment import kernel_state
from ..._wording import some
from ...errors import NbddpError, OptionError
from ..connection import Link
from ..crew import EXITCODE_SECONDS, Crew, Member, Partition, ProcessExit
from ..view import View
from . import launchers, node, rendezvous
from .host_options import Machines, spread
from .node import Node, OutOfReach
from .node_environment import travelling
from .node_files import Files, OnNodes, Surroundings
from .placement import INTERFACE_VARIABLES, Placement, default_environment, own_environment, rank_environment

_ANSWER_SECONDS = 3.0
_DISMISS_SECONDS = 8.0


class RemoteMember(Member):
    def __init__(self, crew: Crew, rank: int, node: Node) -> None:
        super().__init__(crew, rank, node.name)
        self.node = node

    @property
    def quiet(self) -> float:
        return 0.0 if self.node.lost else self.node.quiet

    def kill(self) -> None:
        self.node.post(n.Kill(self.rank))

    def on_news(self, news: n.Born | n.Ended | None) -> None:
        """With None, its node is lost."""
        if isinstance(news, n.Born):
            self.pid = news.pid
            self._crew.events.put((self.rank, news))
            return
        self._exited.set()
        if news is None:
            if self.link:
                self.link.close()
            self._die(ProcessExit(None, time.time(), self.node.lost, self.host, with_node=True))
        else:
            self._in_background(
                lambda: self._lay_out(news.exitcode, self.node.in_our_time(news.when), news.crash_report)
            )

    def _on_lingering(self) -> None:
        self.kill()


class Cluster(Crew):
    def __init__(self, machines: Machines, view: View) -> None:
        super().__init__()
        self._scratch = temp_folders.current().inner()
        self._muster = rendezvous.Muster(machines, self._scratch.disk)
        self._agents: dict[Link, Node | None] = {}
        self._nodes: list[Node] = []
        self._node_of: list[Node] = []
        self._files = Files()
        self._at_start = psutil.Process().environ()
        try:
            self._start(machines, view)
        except BaseException as error:
            self.close(gently=False)
            if isinstance(error, OutOfReach):
                raise NbddpError(f"The ranks could not be started. {error}") from None
            raise

    def capture(self) -> kernel_state.KernelState:
        now = super().capture()
        self.environment = travelling(now.environment, self._at_start, self.environment)
        return replace(now, environment=self.environment)

    def follow(self, changes: kernel_state.Changes, code: str, view: View) -> dict[int, m.Follow]:
        self._surroundings.hear([code])
        self._surroundings.send_modules(view)
        if changes == kernel_state.Changes() and not self._surroundings.is_news:
            return {}
        each = self._surroundings.adapt(changes, view)
        return {rank: m.Follow(each[node]) for rank, node in enumerate(self._node_of)}

    def followed(self) -> None:
        self._surroundings.is_news = False

    def supply(self, jobs: Mapping[int, m.Deliver], view: View) -> Mapping[int, m.Deliver]:
        cells = {source for job in jobs.values() for source in job.payload.sources}
        if self._surroundings.hear("".join(source.lines) for source in cells):
            self._surroundings.send_modules(view)
        payloads = {node: [jobs[rank].payload for rank in node.ranks if rank in jobs] for node in self._nodes}
        self._files.send(payloads, view)
        seen = self._files.as_seen_from
        return {rank: replace(job, payload=seen(self._node_of[rank], job.payload)) for rank, job in jobs.items()}

    def receivers(self, view: View) -> receivers.Reach:
        self._receivers.view = view
        return self._receivers

    def rift(self) -> Partition | None:
        first, answering = self._nodes[0], _answering(self._nodes)
        apart = [each for each in answering if each.cut_off >= node.SILENT_SECONDS]
        if not apart or first not in answering:
            return None
        hosts, seconds = some(each.name for each in apart), max(each.cut_off for each in apart)
        words = f"{hosts} could not reach {first.name} for {seconds:.0f} s, though the kernel reaches both."
        return Partition(frozenset(rank for each in apart for rank in each.ranks), words)

    def memory(self) -> dict[int, int | None]:
        done, _ = wait([each.ask(n.Measure()) for each in _answering(self._nodes)], _ANSWER_SECONDS)
        return {rank: nbytes for future in done for rank, nbytes in future.result().items()}

    def _start(self, machines: Machines, view: View) -> None:
        key = secrets.token_bytes(32)
        # It is open only until all have joined.
        with contextlib.closing(self._listen(key, *machines.listen)) as listener:
            bound, port = listener.address
            addresses = (bound,) if machines.listen[0] else tuple(machine.addresses() or [LOOPBACK])
            self._nodes = self._muster.gather(Ticket(addresses, port, key, node.LOST_SECONDS), view)
            facts = {each.name: each.facts for each in self._nodes if each.facts}
            parts = spread(machines, facts, [each.card["hostname"] for each in self._nodes])
            self._seat(parts[0])
            self._start_torchrun(parts)
            started = time.monotonic()

            def on_wait() -> None:
                node.check(self._nodes)
                if time.monotonic() - started > 1:
                    ready = sum(bool(member.hello) for member in self.members)
                    view.status(f"Starting the ranks: {ready} of {len(self.members)} have imported torch")

            self._await_hellos(on_wait)
        self._surroundings, self._receivers = Surroundings(self._nodes), OnNodes(self._nodes)

    def _listen(self, key: bytes, address: str, port: int) -> Listener:
        try:
            numeric = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM) if address else []
            address = str(min(numeric)[4][0]) if numeric else ""
            return Listener(key, lambda channel: Link(channel, self._on_message), (address, port))
        except (OSError, UnicodeError) as error:
            raise OptionError(
                f"The kernel cannot listen at {address}:{port}: {str(error).partition(' (while')[0]}. "
                f"Its addresses are {', '.join(machine.addresses())}."
            ) from None

    def _seat(self, each: Placement) -> None:
        """torchrun numbers the ranks by node, and then within each."""
        count, hosts = len(self._nodes), tuple(node.name for node in self._nodes)
        self.placement = Placement(each.size * count, each.backend, each.gpus * count, "", hosts)
        _allow_descriptors(self.placement.size + 2 * count)
        self._node_of = [node for node in self._nodes for _ in range(each.size)]
        members = [RemoteMember(self, rank, node) for rank, node in enumerate(self._node_of)]
        self.members = list(members)

        def on_news(node: Node, news: n.Born | n.Ended | None) -> None:
            for rank in node.ranks if news is None else [news.rank]:
                members[rank].on_news(news)

        for number, one in enumerate(self._nodes):
            one.ranks, one.on_news = range(number * each.size, (number + 1) * each.size), on_news

    def _start_torchrun(self, parts: list[Placement]) -> None:
        master, interfaces = rendezvous.meet(self._nodes)
        run_id = uuid.uuid4().hex[:12]
        self._own_variables = frozenset(own_environment(parts[0], 0, run_id))
        environment = self.capture().environment
        for number, (each, part) in enumerate(zip(self._nodes, parts, strict=True)):
            assert each.facts
            defaults = default_environment(part, each.facts.cpus, environment)
            if interface := interfaces[each]:
                # gloo would go by the host's name, which often stands for loopback. NCCL chooses well, but never that.
                names = INTERFACE_VARIABLES if master[0].startswith("127.") else ["GLOO_SOCKET_IFNAME"]
                defaults |= dict.fromkeys(names, interface)
            own = tuple(rank_environment(part, local) for local in range(part.size))
            each.post(n.Start(number, len(parts), master, run_id, defaults, environment, own))

    def _on_message(self, link: Link, message: object) -> None:
        if isinstance(message, dict):
            self._agents[link] = self._muster.admit(link, message)
        elif link not in self._agents:
            super()._on_message(link, self._in_our_terms(link, message))
        elif agent := self._agents[link]:
            agent.hear(message)

    def _in_our_terms(self, link: Link, message: object) -> object:
        if isinstance(message, m.Hello):
            return replace(message, host=self._node_of[message.rank].name)
        if isinstance(message, m.Done) and (message.failure or message.modules):
            sender = self._node_of[self._ranks[link].rank]
            failure = message.failure and replace(message.failure, when=sender.in_our_time(message.failure.when))
            modules = {name: (self._surroundings.origin(sender, at), t) for name, (at, t) in message.modules.items()}
            return replace(message, failure=failure, modules=modules)
        return message

    def _before_stop(self) -> None:
        wait([each.ask(n.Closing()) for each in _answering(self._nodes)], _ANSWER_SECONDS)

    def _end_the_rest(self) -> None:
        self._muster.close()
        nodes, started = self._muster.nodes, self._muster.launchers
        for each in nodes:
            each.post(n.Dismiss())
        deadline = time.monotonic() + _DISMISS_SECONDS
        for each in _answering(nodes):
            each.gone.wait(deadline - time.monotonic())
        all_left = len(nodes) == len(started) and all(each.gone.is_set() for each in nodes)
        launchers.end(started, EXITCODE_SECONDS if all_left else 0)
        for link in list(self._agents):
            link.close()
        self._scratch.remove()


def _answering(nodes: Iterable[Node]) -> list[Node]:
    return [each for each in nodes if not each.lost and each.quiet < node.QUIET_SECONDS]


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
