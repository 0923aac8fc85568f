"""Inside a stock loader's worker: keep its status, and its stack if it crashes, in files that the parent reads.

The stock loop is handed a stand-in for its two queues, so none of this shows in the traceback of a dataset's error.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import inspect
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ... import _log
from ..._compat import torch_loader
from ..._fail_soft import fail_soft
from ..._process.stdio import set_up_for_worker
from ..doctor.evidence import GeneratorUse
from ..guard import Guard

if TYPE_CHECKING:
    from .shared_files import InheritedFile

# The file's first byte, which alone is written for each batch. The pickled status follows it.
_IDLE, _BUSY = b"i", b"b"


class StatusSettings(NamedTuple):
    folder: Path
    checks_generators: bool
    # Only for forked workers, so these are never pickled.
    files: tuple[InheritedFile, ...] = ()


# Set while a watched loader starts its workers.
settings: StatusSettings | None = None


class WorkerStatus(NamedTuple):
    state: str = "starting"
    ready_at: float | None = None
    # Once it has made its first batch.
    generator_uses: tuple[GeneratorUse, ...] = ()
    file_read: str | None = None
    # For the parent to show, so that all workers of all epochs cost the user one line.
    warning: str = ""


def file_of(folder: Path, pid: int, kind: str = "status") -> Path:
    return folder / f"worker{pid}.{kind}"


def read_status(folder: Path | None, pid: int) -> WorkerStatus:
    try:
        content = file_of(folder, pid).read_bytes() if folder else b""
        status: WorkerStatus = pickle.loads(content[1:])
    except (OSError, EOFError, pickle.UnpicklingError):  # It is missing or half written, or no descriptor is free.
        return WorkerStatus()
    if status.warning:
        _log.warn_once(status.warning)
    return status._replace(state="working" if content[:1] == _BUSY else "idle")


def remove_statuses(folder: Path | None, pids: list[int]) -> None:
    for path in [file_of(folder, pid) for pid in pids] if folder else ():
        with contextlib.suppress(OSError):
            path.unlink()


class WorkerLoop:
    """Takes the place of torch's function. A fork inherits `settings`, and any other child gets them in the pickle."""

    def __init__(self, stock: Any = None, given: StatusSettings | None = None) -> None:
        self._stock, self._given = stock, given

    def __reduce__(self) -> Any:
        return WorkerLoop, (None, settings)

    def __call__(self, *arguments: Any, **options: Any) -> None:
        global settings
        given, settings = self._given or settings, None
        stock = self._stock or torch_loader.worker_loop()
        with contextlib.ExitStack() as stack:
            with fail_soft("watch a loader's workers"), contextlib.suppress(OSError):  # The folder is full.
                if given:
                    set_up_for_worker()
                    queues = _Queues(stack.enter_context(open(file_of(given.folder, os.getpid()), "wb", 0)))
                    stack.enter_context(_recording_crashes(file_of(given.folder, os.getpid(), "crash")))
                    call = inspect.signature(stock).bind(*arguments, **options)
                    queues.stand_in(call.arguments, given)
                    arguments, options = call.args, call.kwargs
            stock(*arguments, **options)


class _Queues:
    """Stands in for both of the worker's queues, and so knows when it is ready, idle and busy."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._status = file, WorkerStatus()
        self._guard, self._check_guard = Guard("watch a loader's workers"), Guard("examine a worker's generators")
        self._check: Any = None
        _log.forward = self._forward

    def stand_in(self, arguments: dict[str, Any], given: StatusSettings) -> None:
        jobs, results, collate_fn = torch_loader.WORKER_ARGUMENTS
        self._jobs, self._results = arguments[jobs], arguments[results]
        self._start_check = functools.partial(_start_check, arguments[collate_fn]) if given.checks_generators else None
        self._files = given.files
        arguments[jobs] = arguments[results] = self

    def get(self, *arguments: Any, **options: Any) -> Any:
        if self._status.ready_at is None:
            self._guard(self._write, _IDLE, {"ready_at": time.time()})
            self._check, self._start_check = self._start_check and self._check_guard(self._start_check), None
        job = self._jobs.get(*arguments, **options)
        self._guard(self._write, _BUSY)
        return job

    def put(self, *arguments: Any, **options: Any) -> None:
        # Before the batch, so that the parent finds this once it has that.
        check, self._check = self._check, None
        self._guard(self._write, _IDLE, check and self._check_guard(self._after_first_batch, check))
        self._results.put(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def _after_first_batch(self, check: Any) -> dict[str, Any]:
        read = next((each.name for each in self._files if each.was_read_here()), None)
        return {"generator_uses": check.finish(), "file_read": read}

    def _forward(self, text: str, when: float, is_warning: bool) -> None:
        self._write(_IDLE, {"warning": text}) if is_warning else _log.emit(f"worker {os.getpid()}", text, when)

    def _write(self, state: bytes, changes: dict[str, Any] | None = None) -> None:
        self._status = self._status._replace(**changes) if changes else self._status
        with contextlib.suppress(OSError):  # The folder is full.
            self._file.seek(0)
            self._file.write(state + pickle.dumps(self._status) if changes else state)


def _start_check(collate_fn: object) -> Any:
    from torch.utils.data import get_worker_info

    from .generator_checks import GeneratorCheck

    return (info := get_worker_info()) and GeneratorCheck(info.dataset, collate_fn, info.id)


@contextlib.contextmanager
def _recording_crashes(path: Path) -> Iterator[None]:
    def set_handlers(stock: Callable[[], None]) -> None:
        faulthandler.disable()
        stock()
        faulthandler.enable(crashes, all_threads=False)

    with open(path, "w") as crashes:
        torch_loader.WATCHING.patch(torch_loader.WORKER_SIGNALS, lambda stock: functools.partial(set_handlers, stock))
        try:
            yield
        finally:
            faulthandler.disable()
            path.unlink(missing_ok=True)
