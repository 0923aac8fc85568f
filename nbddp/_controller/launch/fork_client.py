"""The kernel's handle on the fork server, which all its groups share."""

from __future__ import annotations

import collections
import os
import sys
import threading
from typing import TYPE_CHECKING

from ..._process.fork_hooks import in_each_fork
from ..._process.process_tree import end_sessions
from ..._process.service import Service
from ..._protocol import event_loop
from ..._protocol.connection import Connection
from ..._protocol.messages import Exited, Fork, Forked, RankSpec, Retire

if TYPE_CHECKING:
    from ..._process.supervisor import Supervisor

# Variables that libraries read as they are imported. A fork server that had other values is of no use.
_READ_AT_IMPORT = (
    *("ATEN_", "CUDA_MODULE", "DNNL_", "GLIBC_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_", "NPY_", "NUMPY_"),
    *("OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TMPDIR", "TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_"),
    "TRITON_",
)
# Known to touch neither CUDA nor threads on import. The fork server follows the kernel in importing them.
_FORK_SAFE = ("torchvision",)


class ForkClient:
    """`frozen` has the variables that the server's imports have read."""

    def __init__(self, frozen: dict[str, str]) -> None:
        self.frozen = frozen
        self.has_ended = threading.Event()
        # The ranks that it has been asked for, in order, and those that it has forked, by pid.
        self._asked: collections.deque[tuple[RankSpec, Supervisor]] = collections.deque()
        self._forked: dict[int, tuple[RankSpec, Supervisor]] = {}
        self.server = Service("nbddp._process.fork_server", "nbddp._rank.startup")
        self._connection = Connection(self.server.channel, self._on_message)

    def fork(self, spec: RankSpec, supervisor: Supervisor) -> None:
        event_loop.call(self._ask, spec, supervisor, tuple(name for name in _FORK_SAFE if name in sys.modules))

    def retire(self) -> None:
        """End it now if no rank needs it to report an exit, and otherwise once none does."""
        if event_loop.submit(self._retire()).result():
            end_sessions([self.server.leader])
            self.has_ended.wait()

    async def _retire(self) -> bool:
        self._connection.post(Retire())
        return not self._asked and not self._forked

    def _ask(self, spec: RankSpec, supervisor: Supervisor, preload: tuple[str, ...]) -> None:
        self._asked.append((spec, supervisor))
        self._on_end() if self.has_ended.is_set() else self._connection.post(Fork(spec, preload))

    def _on_message(self, _: Connection, message: object) -> None:
        match message:
            case Forked(None, error):
                spec, supervisor = self._asked.popleft()
                supervisor.failed_to_start(spec, error)
            case Forked(int(pid)):
                spec, supervisor = self._forked[pid] = self._asked.popleft()
                supervisor.started(spec, pid)
            case Exited(pid, exitcode):
                spec, supervisor = self._forked.pop(pid)
                supervisor.exited(spec.rank, exitcode)
            case None:
                self._on_end()

    def _on_end(self) -> None:
        reason = self.server.last_words("the fork server")
        self.has_ended.set()
        while self._asked:
            spec, supervisor = self._asked.popleft()
            supervisor.failed_to_start(spec, reason)


_client: ForkClient | None = None
_lock = threading.Lock()


def warm() -> ForkClient:
    """Start a fork server if there is none that fits. Does not wait for its imports."""
    global _client
    frozen = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}
    # torch itself sets this one, to its default, when the kernel first imports torch._dynamo.
    if os.path.basename(frozen.get("TORCHINDUCTOR_CACHE_DIR", "")).startswith("torchinductor_"):
        del frozen["TORCHINDUCTOR_CACHE_DIR"]
    # And scikit-learn these, which only Intel's OpenMP reads.
    frozen = {name: value for name, value in frozen.items() if name not in ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")}
    with _lock:
        if _client is None or _client.has_ended.is_set() or _client.frozen != frozen:
            if _client:
                _client.retire()
            _client = ForkClient(frozen)
        return _client


def retire() -> None:
    global _client
    with _lock:
        if _client:
            _client.retire()
        _client = None


def _after_fork() -> None:
    global _client, _lock
    _client, _lock = None, threading.Lock()


in_each_fork(_after_fork)
