"""A worker's exception or death, as an error in the training process."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import Any

import torch

from ..._fail_soft import ignoring_own_errors
from ..._introspect import cell_sources
from ..._process import crashes
from ..._serialization import explain
from ...errors import SendError
from .. import reading
from . import batch_transfer
from .worker_messages import WorkerFailure, WorkerSpec

_OURS = str(Path(__file__).parents[1])


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def trimmed(error: Exception) -> Exception:
    """Without the loader's own frames, but for the one that raised."""
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_code.co_filename.startswith(_OURS):
        entry = entry.tb_next
    return error.with_traceback(entry)


def describe(error: Exception, doing: str) -> WorkerFailure:
    """In the worker."""
    text = "".join(traceback.format_exception(trimmed(error)))
    headline, packed = type(error).__name__, None
    with ignoring_own_errors():  # The exception's own code may fail at either step.
        packed = batch_transfer.pack_batch(error)
    with ignoring_own_errors():
        headline += f": {error}"
    return WorkerFailure(packed, headline, text, doing)


def rebuild(failure: WorkerFailure, worker: int) -> Exception:
    """The worker's own exception if it can be had, so that `except` clauses work, with where it came from."""
    text = cell_sources.with_labels(failure.traceback)
    where = f"Raised in DataLoader worker {worker} while {failure.doing}.\n{text.rstrip()}"
    error: Exception = RuntimeError(failure.headline)
    if failure.exception:
        with ignoring_own_errors():
            error = batch_transfer.receive(failure.exception).load()
    if len(error.args) <= 1 and type(error).__str__ in (BaseException.__str__, KeyError.__str__):
        error.args = (_Verbatim(f"{error}\n{where}".lstrip()),)
    else:
        add_note(error, where)
    return error


def add_note(error: BaseException, note: str) -> None:
    # Not error.add_note, which Python 3.10 lacks.
    vars(error).setdefault("__notes__", []).append(note)


def death(spec: WorkerSpec, pid: int | None, exitcode: int | None, jobs: list[reading.Job] | None) -> str:
    """The message for a worker that died. `jobs` is None if it had not finished starting."""
    when = "starting" if jobs is None else doing(jobs)
    lines = [f"DataLoader worker {spec.number} (pid {pid}) {crashes.ending(exitcode)} while {when}."]
    dump = crashes.read_end(spec.crash_file())
    for source in cell_sources.collect(set(re.findall(r'File "(.*)", line', dump))):
        cell_sources.install(source)
    if line := cell_sources.crash_line(dump):
        lines.append(f"Its last line was {line}")
    return "\n".join([*lines, *crashes.hints(exitcode), "The loader starts new workers when it is next used."])


def blame_gpu_tensor(error: BaseException, dataset: object) -> None:
    """Raise a SendError if a forked worker failed over a CUDA tensor in the dataset."""
    if re.search("re-initialize CUDA|CUDA error: initialization error", str(error)):
        steps = explain.find(dataset, lambda obj: issubclass(type(obj), torch.Tensor) and obj.is_cuda)
        if steps is not None:
            raise SendError(
                f"`{explain.describe(dataset, steps, None)[1]}` is on the GPU, which forked workers "
                "cannot use.\nKeep the dataset's tensors on the CPU, or use num_workers=0."
            ) from error


def doing(jobs: list[reading.Job]) -> str:
    """As in "reading indices [4, 5]"."""
    if not jobs:
        return "it had no batch to read"
    if isinstance(jobs[-1], reading.ReadNext):
        return "iterating over the dataset"
    return f"reading indices {reading.in_words(jobs[-1].indices, most=1024)}"
