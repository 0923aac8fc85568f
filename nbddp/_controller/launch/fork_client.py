"""The kernel's handle on the fork server, which all its groups share."""

from __future__ import annotations

import collections
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence

from ..._process.fork_hooks import in_each_fork
from ..._process.interpreter import hash_seed
from ..._process.process_tree import end_sessions
from ..._process.service import Service
from ..._protocol import event_loop
from ..._protocol.connection import Connection
from ..._protocol.process_messages import Exited, Fork, Forked, ForkSpares, RankSpec, Retire

_Tell = Callable[[Forked | Exited], None]
# Variables that libraries read as they are imported. A fork server that had other values is of no use.
_READ_AT_IMPORT = (
    *("ATEN_", "CUDA_MODULE", "DNNL_", "GLIBC_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_", "NPY_", "NUMPY_"),
    *("OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "TMPDIR", "TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_"),
    *("TQDM_", "TRITON_"),
)
# Known to touch neither CUDA nor threads on import. The fork server follows the kernel in importing them.
_FORK_SAFE = ("torchvision",)


class ForkClient:
    """`frozen` has the variables that the server's imports have read."""

    def __init__(self, frozen: dict[str, str]) -> None:
        self.frozen = frozen
        self.has_ended = threading.Event()
        # Whom to tell of the ranks that it has been asked for, in order, and of those that it has forked, by pid.
        self._asked: collections.deque[_Tell] = collections.deque()
        self._forked: dict[int, _Tell] = {}
        self.server = Service("nbddp._process.fork_server", "nbddp._rank.startup")
        self._connection = Connection(self.server.channel, self._on_message)

    def fork(self, specs: Sequence[RankSpec], tell: Callable[[RankSpec, Forked | Exited], None]) -> None:
        request = Fork(tuple(specs), tuple(name for name in _FORK_SAFE if name in sys.modules))
        event_loop.call(self._ask, request, [functools.partial(tell, spec) for spec in specs])

    def fork_spares(self) -> None:
        self._connection.post(ForkSpares())

    def retire(self) -> None:
        """End it now if no rank needs it to report an exit, and otherwise once none does."""
        if event_loop.submit(self._retire()).result():
            end_sessions([self.server.leader])
            self.has_ended.wait()

    async def _retire(self) -> bool:
        self._connection.post(Retire())
        return not self._asked and not self._forked

    def _ask(self, request: Fork, tells: list[_Tell]) -> None:
        self._asked.extend(tells)
        self._on_message(self._connection, None) if self.has_ended.is_set() else self._connection.post(request)

    def _on_message(self, _: Connection, message: object) -> None:
        match message:
            case Forked(pid):
                tell = self._asked.popleft()
                if pid:
                    self._forked[pid] = tell
                tell(message)
            case Exited(pid):
                self._forked.pop(pid)(message)
            case None:
                reason = self.server.last_words("the fork server")
                self.has_ended.set()
                while self._asked:
                    self._asked.popleft()(Forked(None, reason))


_client: ForkClient | None = None
_lock = threading.Lock()


def warm() -> ForkClient:
    """Start a fork server if there is none that fits. Does not wait for its imports."""
    global _client
    frozen = {name: os.environ[name] for name in os.environ if name.startswith(_READ_AT_IMPORT)}
    frozen["PYTHONHASHSEED"] = hash_seed()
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
