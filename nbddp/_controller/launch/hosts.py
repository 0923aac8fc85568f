"""What a group needs from the machines that its ranks run on, and how the kernel's own provides that."""

from __future__ import annotations

import abc
import functools
import multiprocessing
import os
import secrets
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..._process import interpreter, machine, temp_folders
from ..._process.supervisor import Supervisor, spawn_rank
from ..._protocol import event_loop
from ..._protocol import messages as m
from ..._protocol.channel import LOOPBACK
from ..._protocol.connection import Connection, Listener
from ..._protocol.process_messages import RankEnded, RankSpec, RankStarted
from ..._serialization.environment import kernel_state, seeds
from ..._serialization.receivers import Receivers
from ..view import View
from . import fork_client
from .node import Node
from .placement import Placement, default_environment, own_environment

# How far apart the end of a rank's connection and the news of its exit can be.
EXIT_LAG_SECONDS = 2.0
_USUAL_START_SECONDS = 15.0
# Called on the event loop with a rank and news of its process, or with None if its machine is lost.
OnProcess = Callable[[int, RankStarted | RankEnded | None], None]
WithPayload = TypeVar("WithPayload", m.Deliver, m.Import)
# By port. No group holds its store, since a fork that dropped the group would wait for a thread that it lacks.
_stores: dict[int, Any] = {}


@dataclass(frozen=True)
class Partition:
    """A broken network between nodes that all still answer the kernel."""

    # Those that are cut off from rank 0.
    ranks: frozenset[int]
    # Which hosts, and for how long.
    words: str


class Hosts(abc.ABC):
    """The defaults hold for the kernel's own machine."""

    placement: Placement
    # That of the rendezvous store, which is in no rank, so that any rank can be replaced.
    store_port = 0

    def __init__(self) -> None:
        self._key, self._run_id = secrets.token_bytes(32), uuid.uuid4().hex[:12]
        self._address = self._listen_at = (LOOPBACK, 0)
        self._folders = temp_folders.current().inner()
        # Those of the kernel's variables that the ranks started with, and the names in which they never follow it.
        self.environment: dict[str, str] = {}
        self._own_variables: frozenset[str] = frozenset()
        self._encoded: dict[bytes, bytes] | None = None
        self._decoded: dict[str, str] = {}
        self._hashing, self._seeds = interpreter.hash_environment(), seeds.GroupSeeds()

    # --- Starting, in this order ---

    def listen(self, on_first_message: Callable[[Connection, object], None]) -> Listener:
        """The port is open only until all ranks have connected."""
        listener = Listener(self._key, lambda channel: Connection(channel, on_first_message), self._listen_at)
        self._address = listener.address
        return listener

    def prepare(self, view: View) -> None:  # noqa: B027 (nothing to do here)
        """Settle the placement."""

    def admit(self, connection: Connection, info: Mapping[str, Any]) -> None:
        """On the event loop: an agent has connected."""
        connection.close()

    @abc.abstractmethod
    def start(self, on_process: OnProcess) -> None: ...

    @abc.abstractmethod
    def respawn(self, ranks: Iterable[int]) -> None:
        """Start new processes for ranks that have ended, with the environment that those started with."""

    @abc.abstractmethod
    def while_starting(self, view: View, ready: int, seconds: float) -> None:
        """Called again and again until all ranks are `ready`."""

    # --- Running ---

    def node_of(self, rank: int) -> Node | None:
        return None

    def capture(self, recent: kernel_state.KernelState | None = None) -> kernel_state.KernelState:
        """The kernel's state, as far as these ranks follow it."""
        return kernel_state.capture(self._followed_variables(), self._seeds, recent)

    def _followed_variables(self) -> dict[str, str]:
        # `os.environ` decodes this table each time that it is gone through, which would slow every cell.
        encoded = getattr(sys.modules.get("posix"), "environ", None)
        if encoded is None or encoded != self._encoded:
            self._encoded, self._decoded = dict(encoded or {}), dict(os.environ)
        return {name: value for name, value in self._decoded.items() if name not in self._own_variables}

    def follow(self, changes: kernel_state.Changes, code: str, view: View) -> dict[int, m.Follow]:
        """The jobs, if any, that must be done before `code` runs."""
        return {} if changes == kernel_state.Changes() else dict.fromkeys(range(self.placement.size), m.Follow(changes))

    def followed(self) -> None:  # noqa: B027 (nothing to do here)
        """Those jobs are done."""

    def supply(self, jobs: Mapping[int, WithPayload], view: View) -> Mapping[int, WithPayload]:
        """The same jobs, with every file that they name where the ranks can open it."""
        return jobs

    def receivers(self, view: View) -> Receivers:
        return Receivers()

    def partition(self) -> Partition | None:
        return None

    @abc.abstractmethod
    def memory(self) -> dict[int, int | None]:
        """In bytes, for the ranks that can be measured."""

    # --- Ending ---

    @abc.abstractmethod
    def kill(self, rank: int) -> None: ...

    @abc.abstractmethod
    def prepare_for_exit(self) -> None:
        """The ranks are about to exit, after which their descendants cannot be traced."""

    @abc.abstractmethod
    def close(self, exits: Sequence[threading.Event]) -> None:
        """End whatever is left, and remove the folders. `exits` are set once the ranks that started are gone."""


class LocalHost(Hosts):
    """With `forks` the fork server starts them, and else each is a fresh interpreter."""

    def __init__(self, placement: Placement, forks: bool) -> None:
        super().__init__()
        self.placement, self._forks = placement, forks
        self._fork_server: fork_client.ForkClient | None = None
        self._supervisor = Supervisor(lambda news: event_loop.call(self._on_process, news.rank, news))

    def start(self, on_process: OnProcess) -> None:
        self._on_process = on_process
        loopback = _loopback_interface()
        own = [own_environment(self.placement, rank, self._run_id, loopback) for rank in range(self.placement.size)]
        self._own_variables = frozenset(own[0] | self._hashing)
        self.environment = self._followed_variables()
        common = default_environment(self.placement, machine.usable_cpus(), self.environment) | self.environment
        common |= self._hashing
        authkey = bytes(multiprocessing.current_process().authkey)
        self._specs = [
            RankSpec(rank, self._address, self._key, authkey, common | variables, self._folders)
            for rank, variables in enumerate(own)
        ]
        self._fork_server = fork_client.warm() if self._forks else None
        self._spawn(self._specs)
        from ..._compat import torch_store

        listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        self.store_port = listener.getsockname()[1]
        _stores[self.store_port] = torch_store.serve(listener)

    def respawn(self, ranks: Iterable[int]) -> None:
        specs = [replace(self._specs[rank], address=self._address) for rank in ranks]
        for spec in specs:
            spec.remove_files()
        # A new fork server would have imported torch under other variables than the other ranks'.
        if self._fork_server and self._fork_server.has_ended.is_set():
            self._fork_server = None
        self._spawn(specs)

    def _spawn(self, specs: Sequence[RankSpec]) -> None:
        if self._fork_server and specs:
            self._fork_server.fork(specs, self._supervisor.hear)
        else:
            for spec in specs:
                spawn_rank(spec, functools.partial(self._supervisor.hear, spec))

    def while_starting(self, view: View, ready: int, seconds: float) -> None:
        if seconds > _USUAL_START_SECONDS:
            view.status("Starting the ranks, which are still importing torch")

    def memory(self) -> dict[int, int | None]:
        return self._supervisor.memory()

    def kill(self, rank: int) -> None:
        self._supervisor.kill(rank)

    def prepare_for_exit(self) -> None:
        if self._fork_server:
            self._fork_server.fork_spares()
        self._supervisor.find_descendants()

    def close(self, exits: Sequence[threading.Event]) -> None:
        self._supervisor.close()
        for each in exits:  # Until its parent has waited for it, a rank is a zombie.
            each.wait(EXIT_LAG_SECONDS)
        _stores.pop(self.store_port, None)
        self._folders.remove()


@functools.cache
def _loopback_interface() -> str | None:
    """It is "lo" on Linux and "lo0" on macOS. On Windows its name depends on the language."""
    return machine.interface_with(LOOPBACK)
