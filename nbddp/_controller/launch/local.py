"""Ranks on the kernel's own machine."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Sequence

from ..._process import machine
from ..._process.supervisor import Supervisor
from ..._protocol import event_loop
from ..._protocol.channel import LOOPBACK
from ..._protocol.messages import RankSpec
from ..view import View
from . import fork_client
from .hosts import EXIT_LAG_SECONDS, Hosts, OnProcess
from .placement import Placement, default_environment, own_environment

_USUAL_START_SECONDS = 15.0


class LocalHost(Hosts):
    """With `forks` the fork server starts them, and else each is a fresh interpreter."""

    def __init__(self, placement: Placement, forks: bool) -> None:
        super().__init__()
        self.placement, self._forks = placement, forks
        self._supervisor = Supervisor(lambda news: event_loop.call(self._on_process, news.rank, news))

    def start(self, on_process: OnProcess) -> None:
        self._on_process = on_process
        # "lo" on Linux and "lo0" on macOS. On Windows its name depends on the language.
        loopback = machine.interface_with(LOOPBACK)
        own = [own_environment(self.placement, rank, self._run_id, loopback) for rank in range(self.placement.size)]
        self._own_variables = frozenset(own[0])
        self.environment = self.capture().environment
        common = default_environment(self.placement, machine.usable_cpus(), self.environment) | self.environment
        authkey = bytes(multiprocessing.current_process().authkey)
        for rank, variables in enumerate(own):
            spec = RankSpec(rank, self._address, self._key, authkey, common | variables, self._folders)
            fork_client.warm().fork(spec, self._supervisor) if self._forks else self._supervisor.spawn(spec)

    def while_starting(self, view: View, ready: int, seconds: float) -> None:
        if seconds > _USUAL_START_SECONDS:
            view.status("Starting the ranks, which are still importing torch")

    def memory(self) -> dict[int, int | None]:
        return self._supervisor.memory()

    def kill(self, rank: int) -> None:
        self._supervisor.kill(rank)

    def find_descendants(self) -> None:
        self._supervisor.find_descendants()

    def close(self, exits: Sequence[threading.Event]) -> None:
        self._supervisor.close()
        for each in exits:  # Until its parent has waited for it, a rank is a zombie.
            each.wait(EXIT_LAG_SECONDS)
        self._folders.remove()
