"""Inside a stock loader's worker: leave word of its start, its state, its random streams and its crash.

The stock loop is handed stand-ins for its two queues, so none of this shows in the traceback of a dataset's error.
"""

from __future__ import annotations

import contextlib
import faulthandler
import inspect
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ..._compat import torch_loader
from ..._fail_soft import raise_if_from_handler
from ..._process.stdio import write_whole_lines

if TYPE_CHECKING:
    from ..doctor.evidence import Draw

_IDLE, _BUSY = b"i", b"b"


@dataclass(frozen=True)
class Orders:
    """Where the workers that are about to start leave word, and whether they look at their generators."""

    folder: Path
    probe: bool


# Set while a watched loader starts its workers.
orders: Orders | None = None


@dataclass(frozen=True)
class Word:
    """What a worker has left. It has `draws` once it has made its first batch."""

    busy: bool
    ready_at: float
    draws: tuple[Draw, ...] = ()


def word_file(folder: Path, pid: int) -> Path:
    return folder / f"worker{pid}.word"


def crash_file(folder: Path, pid: int) -> Path:
    return folder / f"worker{pid}.crash"


def read_word(folder: Path, pid: int) -> Word | None:
    try:
        left = word_file(folder, pid).read_bytes()
        return Word(left[:1] == _BUSY, *pickle.loads(left[1:]))
    except Exception as error:  # It is not there yet, or half written.
        raise_if_from_handler(error)
        return None


class WorkerLoop:
    """Takes the place of torch's function. A fork inherits `orders`, and any other child gets them in the pickle."""

    def __init__(self, stock: Any = None, given: Orders | None = None) -> None:
        self._stock, self._given = stock, given

    def __reduce__(self) -> Any:
        return WorkerLoop, (None, orders)

    def __call__(self, *arguments: Any, **options: Any) -> None:
        global orders
        given, orders = self._given or orders, None
        stock = self._stock or getattr(*torch_loader.loader_hooks()["worker"])
        with contextlib.ExitStack() as stack:
            # Whatever goes wrong here, the worker works.
            with contextlib.suppress(OSError, KeyError, TypeError):
                if given:
                    write_whole_lines()
                    stack.enter_context(_recording_crashes(crash_file(given.folder, os.getpid())))
                    bound = inspect.signature(stock).bind(*arguments, **options)
                    file = stack.enter_context(open(word_file(given.folder, os.getpid()), "wb", buffering=0))
                    _Witness(file, bound.arguments, given.probe)
                    arguments, options = bound.args, bound.kwargs
            stock(*arguments, **options)


class _Witness:
    """Puts itself in the place of both queues in `arguments`."""

    def __init__(self, file: IO[bytes], arguments: dict[str, Any], probe: bool) -> None:
        self._file, self._wants_probe = file, probe
        names = torch_loader.WORKER_ARGUMENTS
        self._jobs, self._results, self._collate_fn = (arguments[name] for name in names)
        self._ready_at: float | None = None
        self._probe: Any = None
        arguments[names[0]] = arguments[names[1]] = self

    def get(self, *arguments: Any, **options: Any) -> Any:
        if self._ready_at is None:
            self._ready_at = time.time()
            self._write(_IDLE + pickle.dumps((self._ready_at,)))
            if self._wants_probe:
                from torch.utils.data import get_worker_info

                from .random_draws import Probe

                if info := get_worker_info():
                    self._probe = Probe(info.dataset, self._collate_fn, info.id)
        job = self._jobs.get(*arguments, **options)
        self._write(_BUSY)
        return job

    def put(self, result: Any) -> None:
        # Before the batch, so that whoever has that finds this.
        probe, self._probe = self._probe, None
        self._write(_IDLE + (pickle.dumps((self._ready_at, probe.finish())) if probe else b""))
        self._results.put(result)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def _write(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._file.seek(0)
            self._file.write(word)


@contextlib.contextmanager
def _recording_crashes(path: Path) -> Iterator[None]:
    owner, name = torch_loader.loader_hooks()["worker_signals"]
    stock = getattr(owner, name)

    def set_handlers() -> None:
        faulthandler.disable()
        stock()
        faulthandler.enable(crashes, all_threads=False)

    with open(path, "w") as crashes:
        setattr(owner, name, set_handlers)
        try:
            yield
        finally:
            faulthandler.disable()
            path.unlink(missing_ok=True)
