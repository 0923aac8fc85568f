"""Make a stock worker's end less mysterious: which worker, which signal, which line, and why."""

from __future__ import annotations

import faulthandler
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from .. import _torch_private
from .._errors import SendError
from .._host import deaths
from .._ship import explain as paths
from .._ship import sources

# Set in ranks: the folder in which a crashing worker writes its stack.
CRASH_FOLDER = "_NBDDP_CRASHES"

_stock_loop: Any = None


def install() -> None:
    global _stock_loop
    _stock_loop = getattr(*_torch_private.loader_hooks()["worker"])
    _torch_private.wrap_loader_hook("worker", lambda _: worker_loop)


def worker_loop(*arguments: Any) -> None:
    """Runs in the worker, in place of torch's loop."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            # Whole lines, so that those of several workers do not mix.
            stream.reconfigure(line_buffering=True, write_through=False)

    def then_record_crashes(stock: Any) -> Any:
        def set_handlers() -> None:
            faulthandler.disable()
            stock()
            faulthandler.enable(crashes, all_threads=False)

        return set_handlers

    path = _crash_file(os.getpid())
    with open(path, "w") as crashes:
        _torch_private.wrap_loader_hook("worker_signals", then_record_crashes)
        try:
            (_stock_loop or getattr(*_torch_private.loader_hooks()["worker"]))(*arguments)
        finally:
            faulthandler.disable()
            path.unlink(missing_ok=True)


def dead(iterator: Any) -> dict[int, Any]:
    """The workers that ended badly, by id."""
    processes = [process for process, _ in _torch_private.loader_workers(iterator)]
    return {worker: process for worker, process in enumerate(processes) if process.exitcode}


def explain(error: Exception, iterator: Any, loader: Any, label: str) -> None:
    """Add what we know to an error of the loader's, or raise a better one."""
    if loader is not None:
        blame_gpu_tensor(error, loader.dataset)
    lines = []
    for worker, process in dead(iterator).items():
        lines.append(f"Worker {worker} of `{label}` {deaths.ending(process.exitcode)}.")
        if line := sources.crash_line(deaths.read_end(_crash_file(process.pid))):
            lines.append(f"Its last line was {line}")
        lines += deaths.hints(process.exitcode)
    if lines and not isinstance(error, RuntimeError):
        # The worker died in the middle of handing over a batch.
        raise RuntimeError("\n".join(lines)) from None
    if lines:
        error.args = ("\n".join([str(error).strip(), *lines]),)


def blame_gpu_tensor(error: Exception, dataset: object) -> None:
    """Raise a SendError if a forked worker failed over a CUDA tensor in the dataset."""
    if re.search("re-initialize CUDA|CUDA error: initialization error", str(error)):
        steps = paths.find(dataset, lambda obj: isinstance(obj, torch.Tensor) and obj.is_cuda)
        if steps is not None:
            raise SendError(
                f"`{paths.describe(dataset, steps, None)[1]}` is on the GPU, which forked workers "
                "cannot use.\nKeep the dataset's tensors on the CPU, or use num_workers=0."
            ) from error


def _crash_file(pid: int) -> Path:
    return Path(os.environ[CRASH_FOLDER], f"worker{pid}.crash")
