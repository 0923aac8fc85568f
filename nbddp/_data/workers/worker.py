"""A worker's life. One thread reads the pipe, so that the worker hears of urgent work and of its parent's end."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import queue
import signal
import threading
import time
from typing import Any

import torch

from ..._compat import torch_workers
from ..._process import temp_folders
from ..._process.stdio import write_whole_lines
from ..._serialization.environment import kernel_state
from .. import random_streams, reading
from ..live import graph
from . import batch_transfer, worker_errors, worker_payload
from . import worker_messages as p

_GRACE_SECONDS = 1.0


class _Dropped(BaseException):
    """Leaves a job whose result nobody wants."""


def main(pipe: Any, identity: p.Identity, root: dict[str, Any] | None, inherited: list[Any]) -> None:
    # Jupyter interrupts the whole process group, and the workers are to stay warm.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    # A collection would touch, and so copy, all that a fork inherited.
    gc.freeze()
    write_whole_lines()
    temp_folders.adopt(identity.scratch)
    torch.set_num_threads(1)
    # If the loader has gone already, so have the folder and the pipe.
    with contextlib.suppress(OSError), open(identity.crash_file(), "w") as crashes:
        faulthandler.enable(crashes, all_threads=False)
        _Worker(pipe, identity, root, inherited).serve()


class _Worker:
    def __init__(self, pipe: Any, identity: p.Identity, root: dict[str, Any] | None, inherited: list[Any]) -> None:
        self._pipe, self._identity, self._inherited = pipe, identity, inherited
        self._root = {} if root is None else root
        self._reader = reading.Reader(self._root, self._between_samples)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._put_off: collections.deque[Any] = collections.deque()
        self._order: p.Order | None = None
        self._started = self._refused = False

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="nbddp-listen", daemon=True).start()
        p.send(self._pipe, p.Hello())
        while message := (self._put_off.popleft() if self._put_off else self._inbox.get()):
            if self._refused:
                continue
            if isinstance(message, p.Order):
                self._answer(message, self._reader)
            elif isinstance(message, p.Update):
                self._update(message)
            elif isinstance(message, p.Forget):
                self._reader.forget(message.cursor)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put(p.receive(self._pipe))
        self._inbox.put(None)
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    def _update(self, update: p.Update) -> None:
        doing = "loading the dataset"
        try:
            if update.ambient:
                kernel_state.follow(update.ambient, 0)
            if self._started:
                find = functools.partial(graph.find, self._root)
                for patch in worker_payload.load(update.payload, find) if update.payload else ():
                    patch.apply()
            else:
                self._root.update(
                    worker_payload.load(update.payload, self._inherited.__getitem__) if update.payload else {}
                )
                doing = "running worker_init_fn"
                self._start()
            self._reader.held = graph.walk(self._root).generators if self._identity.reseed else ()
        except Exception as error:
            self._refused = True
            p.send(self._pipe, p.Refused(worker_errors.describe(error, doing)))
        else:
            p.send(self._pipe, p.Applied())

    def _start(self) -> None:
        seed = self._identity.seed + self._identity.number
        self._introduce(seed)
        random_streams.seed_all(seed)
        if self._root["worker_init_fn"] is not None:
            self._root["worker_init_fn"](self._identity.number)
        self._started = True

    def _introduce(self, seed: int) -> None:
        identity = self._identity
        info = torch_workers.worker_info(identity.number, identity.workers, seed, self._root["dataset"])
        torch_workers.swap_worker_info(info)

    def _answer(self, order: p.Order, reader: reading.Reader) -> None:
        outer, self._order = self._order, order
        outcome: batch_transfer.Sealed | p.Failure | None
        doing = "loading the indices"
        try:
            job = pickle.loads(order.job) if isinstance(order.job, bytes) else worker_payload.load(order.job)
            if isinstance(job, reading.Pull):
                self._introduce(job.info_seed(self._identity.number))
            doing = ""
            result = reader.do(job)
            doing = "sending the batch"
            outcome = batch_transfer.seal(result, self._identity.scratch.folders)
        except _Dropped:
            outcome = None
        except Exception as error:
            outcome = worker_errors.describe(error, doing or reader.doing())
        self._order = outer
        p.send(self._pipe, p.Answer(order.serial, outcome))

    def _between_samples(self) -> None:
        while not self._inbox.empty():
            message = self._inbox.get()
            assert self._order
            if isinstance(message, p.Order) and message.urgent and not self._order.urgent and not self._put_off:
                aside = reading.Reader(self._root)
                aside.held = self._reader.held
                random_streams.apart(aside.held, functools.partial(self._answer, message, aside))
            elif isinstance(message, p.Cancel):
                if message.serial == self._order.serial:
                    raise _Dropped
            else:
                self._put_off.append(message)
                if message is None or isinstance(message, p.Update):
                    raise _Dropped
