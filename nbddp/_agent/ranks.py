"""The agent's handle on torchrun, and on the shims that torchrun starts."""

from __future__ import annotations

import hmac
import queue
from collections.abc import Callable

from .._process import crashes, temp_folders
from .._process.process_tree import end_sessions
from .._process.service import Service
from .._process.supervisor import Supervisor
from .._protocol import node_messages as n
from .._protocol.connection import Connection, Listener
from .._protocol.messages import Exited, Forked, RankSpec
from .._protocol.ticket import Ticket


class Torchrun:
    """`tell` gets the node's Hardware, and NodeFailed if torchrun ends."""

    def __init__(
        self, kernel: tuple[str, int], key: bytes, supervisor: Supervisor, tell: Callable[[object], None]
    ) -> None:
        self._kernel, self._key, self._supervisor, self._tell = kernel, key, supervisor, tell
        self._folders = temp_folders.current()
        self._own: tuple[dict[str, str], ...] = ()
        self._specs: dict[Connection, RankSpec] = {}
        self._ports: queue.SimpleQueue[n.NodeAnswer] = queue.SimpleQueue()
        address, port = Listener(key, lambda channel: Connection(channel, self._on_shim)).address
        (ticket := self._folders.disk / "shims").write_text(Ticket((address,), port, key, 0).encode())
        self._service = Service("nbddp._agent.torchrun", str(ticket))
        self._connection = Connection(self._service.channel, self._on_torchrun)

    def open_store(self, question: n.Listen) -> int:
        self._connection.post(question)
        answer = self._ports.get()
        if answer.error:
            raise OSError(answer.error)
        return int(answer.value)

    def start(self, start: n.Start) -> None:
        self._own = start.own
        crashes.mark()
        self._connection.post(start)

    def close(self) -> None:
        end_sessions([self._service.leader])

    def _on_torchrun(self, _: Connection, message: object) -> None:
        if message is None:
            reason = self._service.last_words("torchrun")
            self._tell(n.NodeFailed(reason))
            self._ports.put(n.NodeAnswer(0, error=reason.partition("\n")[0]))
        else:
            self._ports.put(message) if isinstance(message, n.NodeAnswer) else self._tell(message)

    def _on_shim(self, shim: Connection, message: object) -> None:
        """If a shim ends, so does torchrun, and that is reported."""
        match message:
            case n.ShimEnvironment(environment):
                environment = environment | self._own[int(environment["LOCAL_RANK"])]
                # The same in all ranks, as on one machine, and yet it has not crossed the network.
                authkey = hmac.digest(self._key, b"multiprocessing", "sha256")
                rank = int(environment["RANK"])
                self._specs[shim] = RankSpec(rank, self._kernel, self._key, authkey, environment, self._folders, True)
                shim.post(self._specs[shim])
            case Forked(None, error):
                self._supervisor.failed_to_start(self._specs[shim], error)
            case Forked(int(pid)):
                self._supervisor.started(self._specs[shim], pid)
            case Exited(_, exitcode):
                self._supervisor.exited(self._specs[shim].rank, exitcode)
