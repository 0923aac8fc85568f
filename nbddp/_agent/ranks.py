"""The agent's handle on torchrun, and on the ranks that it starts."""

from __future__ import annotations

import contextlib
import hmac
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from .._process import crashes, machine, temp_folders
from .._process.interpreter import start_python
from .._process.process_tree import SessionLeader, detached_descendants, end_sessions
from .._protocol import node_messages as n
from .._protocol.channel import Channel, Listener
from .._protocol.messages import Exited, Forked, RankSpec
from .._protocol.ticket import Ticket


@dataclass(frozen=True)
class VisibleGpus:
    """torchrun's process to the agent, before the Hardware. Which variable lists them depends on torch's build."""

    listed: str | None


class Ranks:
    """Its threads `send` the kernel news of ranks, and `tell` the agent the Hardware, or that all has Failed."""

    def __init__(
        self, kernel: tuple[str, int], key: bytes, send: Callable[[object], None], tell: Callable[[object], None]
    ) -> None:
        self._kernel, self._key, self._send, self._tell = kernel, key, send, tell
        self._reaper, self._scratch = temp_folders.reaper(), temp_folders.current()
        self._start: n.Start | None = None
        self._leaders: dict[int, SessionLeader] = {}
        self._runaways: set[psutil.Process] = set()
        self._ports: queue.SimpleQueue[n.Answer] = queue.SimpleQueue()
        self._closed = False
        self.visible_gpus: str | None = None
        self._keepers = Listener(key, lambda channel: _in_thread(self._tend, channel))
        address, port = self._keepers.address
        (ticket := self._scratch.disk / "keepers").write_text(Ticket((address,), port, key, 0).encode())
        self._log = self._scratch.disk / "torchrun.log"
        ours, theirs = socket.socketpair()
        with theirs, open(self._log, "wb") as log:
            self._process = start_python(
                "nbddp._agent.torchrun",
                *(str(theirs.fileno()), str(ticket)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._torchrun, self._channel = SessionLeader.of(self._process.pid), Channel(ours)
        self._reaper.watch(self._torchrun)
        _in_thread(self._watch_torchrun)

    def open_store(self, question: n.Listen) -> int:
        self._channel.send(question)
        answer = self._ports.get()
        if answer.error:
            raise OSError(answer.error)
        return int(answer.value)

    def start(self, start: n.Start) -> None:
        self._start = start
        crashes.mark()
        with contextlib.suppress(OSError):  # If torchrun has ended, its watcher says so.
            self._channel.send(start)

    def kill(self, rank: int) -> None:
        if leader := self._leaders.get(rank):
            end_sessions([leader])

    def memory(self) -> dict[int, int | None]:
        return {rank: machine.memory_of(leader.pid) for rank, leader in dict(self._leaders).items()}

    def find_runaways(self) -> None:
        self._runaways = detached_descendants(list(self._leaders.values()))

    def close(self) -> None:
        self._closed = True
        end_sessions([self._torchrun, *list(self._leaders.values())], self._runaways)

    def _watch_torchrun(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                match message := self._channel.receive():
                    case n.Answer():
                        self._ports.put(message)
                    case VisibleGpus(listed):
                        self.visible_gpus = listed
                    case _:
                        self._tell(message)
        lines = [f"torchrun {crashes.ending(self._process.wait())}."]
        lines += [f"  {line}" for line in crashes.read_end(self._log, 4000).strip().splitlines()[-12:]]
        self._tell(n.Failed("\n".join(lines)))
        self._ports.put(n.Answer(0, error=lines[0]))

    def _tend(self, keeper: Channel) -> None:
        """Give a keeper its rank's RankSpec, and report on that rank until it has ended."""
        with contextlib.suppress(EOFError, OSError):  # torchrun ends when a keeper does, and that is reported.
            seat = keeper.receive()
            assert isinstance(seat, n.ShimEnvironment) and self._start
            rank = int(seat.environment["RANK"])
            environment = seat.environment | self._start.own[int(seat.environment["LOCAL_RANK"])]
            # The same in all ranks, as on one machine, and yet it has not crossed the network.
            authkey = hmac.digest(self._key, b"multiprocessing", "sha256")
            spec = RankSpec(rank, self._kernel, self._key, authkey, environment, self._scratch, is_remote=True)
            keeper.send(spec)
            forked = keeper.receive()
            assert isinstance(forked, Forked)
            if not forked.pid:
                self._tell(n.Failed(f"Rank {rank} could not be started: {forked.error}"))
            else:
                self._leaders[rank] = SessionLeader.of(forked.pid)
                self._reaper.watch(self._leaders[rank])
                self._send(n.Born(rank, forked.pid))
                exited = keeper.receive()
                assert isinstance(exited, Exited)
                self._bury(spec, exited.exitcode)
            keeper.receive()  # It stays for as long as its channel does.

    def _bury(self, spec: RankSpec, exitcode: int | None) -> None:
        ended = n.Ended(spec.rank, exitcode, time.time(), crashes.crash_report(spec.file, exitcode))
        end_sessions([self._leaders[spec.rank]])
        self._reaper.forget(self._leaders.pop(spec.rank))
        if not self._closed:
            self._send(ended)


def _in_thread(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, name=f"nbddp{function.__name__}", daemon=True).start()
