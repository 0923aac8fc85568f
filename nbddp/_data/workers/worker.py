"""A worker's main loop. One thread reads the pipe, so that the worker hears of urgent work and of its parent's end."""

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
from ..._process.stdio import set_up_for_worker
from ..._serialization.environment import kernel_state
from .. import file_positions, random_streams, reading
from ..live import graph
from . import batch_transfer, worker_errors, worker_payload
from . import worker_messages as m

_GRACE_SECONDS = 1.0


class _Dropped(BaseException):
    """Leaves a job whose result nobody wants."""


def main(
    pipe: Any, spec: m.WorkerSpec, root: dict[str, Any] | None, inherited: list[Any], positions: dict[int, int]
) -> None:
    # Jupyter interrupts the whole process group, and the workers are to stay warm.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    # A collection would touch, and so copy, all that a fork inherited.
    gc.freeze()
    file_positions.separate(positions)
    set_up_for_worker()
    temp_folders.adopt(spec.scratch)
    torch.set_num_threads(1)
    # If the loader has gone already, so have the folder and the pipe.
    with contextlib.suppress(OSError), open(spec.crash_file(), "w") as crashes:
        # If a fork has inherited it as enabled, `enable` would leave a handler that a library has set since.
        faulthandler.disable()
        faulthandler.enable(crashes, all_threads=False)
        _Worker(pipe, spec, root, inherited).serve()


class _Worker:
    def __init__(self, pipe: Any, spec: m.WorkerSpec, root: dict[str, Any] | None, inherited: list[Any]) -> None:
        self._pipe, self._spec, self._inherited = pipe, spec, inherited
        self._root = {} if root is None else root
        self._reader = reading.Reader(self._root, self._between_samples)
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deferred: collections.deque[Any] = collections.deque()
        # Whether the job that it took up last, other than between two samples, is urgent.
        self._urgent = False
        self._started = False

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="nbddp-listen", daemon=True).start()
        m.send(self._pipe, m.Listening())
        failure = None
        while message := (self._deferred.popleft() if self._deferred else self._inbox.get()):
            if failure:  # Ending before the pipe closes would look like a crash.
                continue
            if isinstance(message, m.RunJob):
                self._urgent = message.urgent
                self._run(message, self._reader)
            elif isinstance(message, m.Update):
                m.send(self._pipe, m.Updated(failure := self._update(message)))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put(m.receive(self._pipe))
        self._inbox.put(None)
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    def _update(self, update: m.Update) -> m.WorkerFailure | None:
        doing = "loading the dataset"
        try:
            if update.settings:
                kernel_state.follow(update.settings, 0)
            if self._started:
                find = functools.partial(graph.find, self._root)
                for patch in worker_payload.load(update.payload, find) if update.payload else ():
                    patch.apply()
            else:
                if update.payload:
                    self._root.update(worker_payload.load(update.payload, self._inherited.__getitem__))
                doing = "running worker_init_fn"
                self._start()
            self._reader.held = graph.walk(self._root).generators if self._spec.reseed else ()
        except Exception as error:
            return worker_errors.describe(error, doing)
        return None

    def _start(self) -> None:
        seed = self._spec.seed + self._spec.number
        self._set_worker_info(seed)
        random_streams.seed_all(seed)
        if self._root["worker_init_fn"] is not None:
            self._root["worker_init_fn"](self._spec.number)
        self._started = True

    def _set_worker_info(self, seed: int) -> None:
        spec = self._spec
        info = torch_workers.worker_info(spec.number, spec.workers, seed, self._root["dataset"])
        torch_workers.swap_worker_info(info)

    def _run(self, request: m.RunJob, reader: reading.Reader) -> None:
        outcome: batch_transfer.PackedBatch | m.WorkerFailure | None
        doing = "loading the indices"
        try:
            job = pickle.loads(request.job) if isinstance(request.job, bytes) else worker_payload.load(request.job)
            if isinstance(job, reading.ReadNext):
                self._set_worker_info(job.info_seed(self._spec.number))
            doing = ""
            if (result := reader.whole_batch(job)) is None:
                result = reader.do(job)
            doing = "sending the batch"
            outcome = batch_transfer.pack_batch(result, self._spec.scratch.folders)
        except _Dropped:
            outcome = None
        except Exception as error:
            outcome = worker_errors.describe(error, doing or reader.doing())
        m.send(self._pipe, m.JobDone(request.urgent, outcome))

    def _between_samples(self) -> None:
        while not self._inbox.empty():
            message = self._inbox.get()
            if isinstance(message, m.RunJob) and message.urgent and not self._urgent and not self._deferred:
                reader = reading.Reader(self._root)
                reader.held = self._reader.held
                random_streams.isolated(reader.held, functools.partial(self._run, message, reader))
            elif isinstance(message, m.CancelJob):
                if message.urgent == self._urgent:
                    raise _Dropped
            else:
                self._deferred.append(message)
                if message is None or isinstance(message, m.Update):
                    raise _Dropped
