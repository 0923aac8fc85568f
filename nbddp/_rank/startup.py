"""Start a rank: from its RankSpec to the server's loop."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib.util
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import threadpoolctl
import torch

from .. import _log, distributed
from .._compat import ipython, registry, stdlib_process, torch_compile
from .._introspect import user_modules
from .._monitor.collect import framework_metrics, hooks, tqdm_bars
from .._multiprocessing import pickling
from .._process import crashes, temp_folders
from .._protocol.channel import dial, proof
from .._protocol.process_messages import Hello, RankSpec
from .._serialization import frameworks
from .._serialization.environment import module_settings
from . import failures, output
from .collectives import process_groups
from .descriptor_reserve import DescriptorReserve
from .server import Server

# The last is what sockets encode host names with.
_LATE_IMPORTS = (
    "nbddp._serialization.tensors",
    "nbddp._serialization.arrays",
    "numpy.random",
    "wrapt",
    "encodings.idna",
)


def main() -> None:
    """The entry point of a rank that starts as a fresh interpreter."""
    spec = pickle.load(sys.stdin.buffer)
    run(lambda: spec)


def warm_up() -> None:
    """Do once, in the fork server, what each rank would otherwise do at its start or its first step."""
    for name in (*torch_compile.SLOW_IMPORTS, *_LATE_IMPORTS):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    process_groups.find_backends()
    # Any change after a fork makes OpenBLAS start all its threads, which spin for a while. One thread needs none.
    _limit_blas(1)
    _server()
    # Their first calls fill caches or empty them, which touches hundreds of pages.
    crashes.mark()
    torch.profiler.record_function("")
    proof(b"", b"", b"")
    torch_compile.clear_rule_caches()
    # This fills the probes' cache, also for features whose modules are yet to be imported.
    for feature in list(registry.FEATURES.values()):
        if sys.modules.get(feature.library):
            feature.probe()
    registry.probe_all()  # A rank repeats its warnings, since nobody reads this process's output.
    # Last, since any import makes it go through all modules again.
    user_modules.imported_files()


def run(await_spec: Callable[[], RankSpec]) -> None:
    """A spare does the first lines before it is needed."""
    inherited = dict(os.environ)
    pickling.enable()  # Not in the fork server, whose own forks need no guard.
    spec = await_spec()
    for name in inherited.keys() - spec.environment.keys():
        del os.environ[name]
    os.environ.update(spec.environment.items() - inherited.items())
    output.redirect(spec)
    reserve = DescriptorReserve()
    _log.forward = lambda *line: None  # Warnings are forwarded once the rank has joined.
    faulthandler.enable(open(spec.file("crash"), "w"))  # noqa: SIM115 (open for life)
    temp_folders.adopt(spec.folders)
    multiprocessing.current_process().authkey = spec.authkey
    # Its sockets go in a folder that is removed even if the rank is killed, if their paths then still fit.
    if len(str(spec.folders.disk)) < 80:
        stdlib_process.set_multiprocessing_folder(str(spec.folders.disk))
    # The libraries read this variable when the fork server imported them, before a rank's share was known.
    with contextlib.suppress(ValueError):
        torch.set_num_threads(max(1, int(os.environ["OMP_NUM_THREADS"])))
    _limit_blas(torch.get_num_threads())
    server, warning = _server()
    # The ranks on one machine have the same IPython, so only the first says so.
    if warning and os.environ["LOCAL_RANK"] == "0":
        print(warning, file=sys.stderr)

    channel = dial(spec.address, spec.key)
    channel.send(Hello(spec.rank, socket.gethostname(), _claim_device()))
    server.serve(spec, channel, reserve)


@functools.cache
def _server() -> tuple[Server, str | None]:
    """With all the patches that are the same for every rank, and what to tell of its shell."""
    shell, warning = _notebook()
    module_settings.listen()
    frameworks.install(in_rank=True)
    hooks.install()
    tqdm_bars.adopt_tqdm()
    framework_metrics.adopt()
    return Server(shell), warning


def _notebook() -> tuple[Any, str | None]:
    """Make an empty `__main__` and, if IPython is installed, a shell on it. Returns the shell, or what to tell."""
    # The old module must live on: its code is what is running.
    sys.modules["_nbddp_start"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    sys.argv[:] = [""]
    if importlib.util.find_spec("IPython") is None:
        return None, None
    try:
        from .shell import RankShell

        return None if ipython.RANK_SHELL.probe() else RankShell.create(main), None
    except Exception as error:
        return None, (
            f"nbddp: The ranks cannot use IPython ({failures.headline(error)}), so they run plain Python, "
            "without magics, `!`, `await` or rich output. Install IPython 7.34 or later, and restart the kernel."
        )


@functools.cache
def _blas_libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _limit_blas(threads: int) -> None:
    if not os.environ.keys() & {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}:
        for library in _blas_libraries():
            if library.num_threads != threads:
                library.set_num_threads(threads)


def _claim_device() -> str | None:
    """Make this rank's GPU current in all its threads. Returns the reason if that fails."""
    device = distributed.device()
    if device.type != "cuda":
        return None
    try:
        torch.cuda.set_device(device)
    except (RuntimeError, AssertionError) as error:
        return str(error)

    # Otherwise a backward pass runs in a thread of autograd's, which no interrupt reaches. One GPU needs only one.
    torch.autograd.set_multithreading_enabled(False)

    def on_first_call(*_: object) -> None:
        sys.setprofile(None)
        with contextlib.suppress(RuntimeError):  # In a forked worker.
            torch.cuda.set_device(device)

    # CUDA's current device is a property of each thread, and a new one starts on GPU 0.
    threading.setprofile(on_first_call)
    return None
