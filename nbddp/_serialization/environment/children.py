"""Give the children that multiprocessing starts as fresh interpreters what a fork would have inherited."""

from __future__ import annotations

import functools
import multiprocessing.process
import os
from collections.abc import Callable
from typing import Any

from ..._compat import stdlib_children
from ..._process import interpreter
from ..functions import CallOnLoad, Reduction
from . import kernel_state

_VARIABLE = "PYTHONHASHSEED"


def enable() -> None:
    stdlib_children.CHILDREN.patch(stdlib_children.START, _with_hash_seed)
    stdlib_children.CHILDREN.patch(stdlib_children.REDUCE, _with_state)


def disable() -> None:
    stdlib_children.CHILDREN.unpatch()


def _with_hash_seed(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(stock)
    def start(process: multiprocessing.process.BaseProcess) -> None:
        before, seed = os.environ.get(_VARIABLE), interpreter.hash_seed()
        if before == seed:
            return stock(process)
        # Not through `os.environ`, which another thread may be going through.
        os.putenv(_VARIABLE, seed)
        try:
            stock(process)
        finally:
            os.unsetenv(_VARIABLE) if before is None else os.putenv(_VARIABLE, before)

    return start


def _with_state(stock: Callable[[Any, int], Reduction]) -> Callable[[Any, int], Reduction]:
    def reduce(process: multiprocessing.process.BaseProcess, protocol: int) -> Reduction:
        reduction, state = stock(process, protocol), kernel_state.capture_for_children()
        if state == kernel_state.KernelState():
            return reduction
        # Arguments load in order, so the state is there before the process's class or its target is imported.
        return _make, (CallOnLoad(kernel_state.follow, (state, 0)), *reduction[:2]), *reduction[2:]

    return reduce


def _make(_: None, function: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    return function(*arguments)
