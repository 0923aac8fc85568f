"""How the ranks' writing threads meet and talk: through the store, and then in a gloo group of their own.

A rank may never come to a checkpoint, and nothing ends a wait in gloo. So the ranks first sign in at the store, where
the last to come says "go", unless one has said "off" before. After "go" all threads are there for good.
The group is unknown to torch.distributed, so a recovery neither aborts nor rebuilds it.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import distributed
from .._compat import torch_group_store
from .._fail_soft import cause

_CONNECTING, _WRITING = timedelta(seconds=60), timedelta(days=1)
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.001, 0.05


class NotWritten(Exception):
    """On all ranks alike. The message says why."""


class WriteGroup:
    """For one cell. `name` is the same on all ranks, and has not been used before."""

    def __init__(self, name: str) -> None:
        has_peers = distributed.has_group() and distributed.world_size() > 1
        self.rank, self.size = (distributed.rank(), distributed.world_size()) if has_peers else (0, 1)
        # torchrun's store outlasts a restart.
        prefix = f"nbddp-checkpoint/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}"
        self._store: Any = (
            dist.PrefixStore(prefix, torch_group_store.default_store()) if has_peers else dist.HashStore()
        )
        self._gloo: Any = None

    def post(self, key: str, number: int) -> None:
        self._store.set(key, str(number))

    def look(self, key: str) -> int | None:
        return int(self._store.get(key)) if self._store.check([key]) else None

    def sign_in(self, attempt: str) -> None:
        if self._store.add(f"{attempt}/ranks", 1) == self.size:
            self._store.compare_set(f"{attempt}/go", "", "1")

    def call_off(self, attempt: str) -> bool:
        """False if it is too late, since all ranks have signed in."""
        with contextlib.suppress(RuntimeError):  # The store has gone.
            return not int(self._store.compare_set(f"{attempt}/go", "", "0"))
        return True

    def await_all(self, attempt: str, is_off: threading.Event, patience: float) -> bool:
        seconds, deadline = _FIRST_POLL_SECONDS, time.monotonic() + patience
        while (go := self.look(f"{attempt}/go")) is None and not is_off.wait(seconds):
            seconds = min(_LAST_POLL_SECONDS, 2 * seconds)
            if time.monotonic() > deadline and self.call_off(attempt):
                break
        if go and self.size > 1 and not self._gloo:
            self._gloo = dist.ProcessGroupGloo(
                dist.PrefixStore(attempt, self._store), self.rank, self.size, _CONNECTING
            )
        return bool(go)

    def exchange(self, make: Callable[[], Any], decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Rank 0 gets what `make` returns on each rank, and `decide` has an answer for each. All fail together."""
        answer = _attempt(make, f" on rank {self.rank}" * (self.size > 1))
        if self.rank:
            self._send(answer, 0)
            answer = self._receive(0)
        else:
            everyone = [answer, *map(self._receive, range(1, self.size))]
            failure = next((each for each in everyone if isinstance(each, NotWritten)), None)
            answers = failure or _attempt(lambda: decide(everyone), "")
            answer, *others = [answers] * self.size if isinstance(answers, NotWritten) else answers
            for rank, each in enumerate(others, 1):
                self._send(each, rank)
        if isinstance(answer, NotWritten):
            raise answer
        return answer

    def _send(self, value: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        # That rank has gone, which shows in what is received from it. The others still need their answers.
        with contextlib.suppress(RuntimeError):
            for tensor in torch.tensor([len(data)], device="cpu"), data:
                self._gloo.send([tensor], rank, 0).wait(_WRITING)

    def _receive(self, rank: int) -> Any:
        try:
            self._gloo.recv([size := torch.zeros(1, dtype=torch.int64, device="cpu")], rank, 0).wait(_WRITING)
            self._gloo.recv([data := torch.empty(int(size), dtype=torch.uint8, device="cpu")], rank, 0).wait(_WRITING)
        except RuntimeError:
            return NotWritten(f"the connection to rank {rank} broke")
        return pickle.loads(data.numpy().tobytes())


def reason(error: BaseException) -> str:
    """torch.save hides a full disk behind an error of its own."""
    found: BaseException | None = error
    while found is not None and not isinstance(found, OSError):
        found = found.__context__
    return (found and found.strerror) or (str(error) if isinstance(error, NotWritten) else cause(error))


def _attempt(work: Callable[[], Any], where: str) -> Any:
    try:
        return work()
    except Exception as error:
        return NotWritten(reason(error).rstrip(".") + where)
