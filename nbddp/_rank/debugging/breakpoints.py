"""Make the usual ways of pausing and of reading a line go to the notebook."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch.distributed as dist

from ..._compat import debuggers, stdlib_process
from .keyboard import Keyboard


class Breakpoints:
    def __init__(self, keyboard: Keyboard) -> None:
        self._keyboard = keyboard
        self._calls: collections.Counter[tuple[str, int]] = collections.Counter()
        self._is_tracing = False
        stdlib_process.KEYBOARD.patch(stdlib_process.INPUT, _like_stock(keyboard.input))
        stdlib_process.KEYBOARD.patch(stdlib_process.GETPASS, _like_stock(keyboard.getpass))
        debuggers.replace(_like_stock(self.set_trace), _like_stock(self.break_on_rank))

    def set_trace(self, frame: FrameType | None = None, *, header: str | None = None, **_: object) -> None:
        """In place of pdb's, which `breakpoint()` calls, and of IPython's."""
        self._debugger().set_trace(self._keyboard, frame or sys._getframe(2), header)

    def break_on_rank(self, rank: int = 0, skip: int = 0, timeout_s: object = None) -> None:
        """In place of torch.distributed.breakpoint. No timeout runs during a pause."""
        frame = sys._getframe(2)
        self._calls[place := (frame.f_code.co_filename, frame.f_lineno)] += 1
        if self._calls[place] <= skip:
            return
        if not 0 <= rank < dist.get_world_size():
            raise ValueError(f"The ranks are 0 to {dist.get_world_size() - 1}, but the breakpoint is for rank {rank}.")
        if rank == dist.get_rank():
            self._debugger().pause_in(self._keyboard, frame)
        dist.barrier()

    def get_ready(self) -> None:
        """Before a cell that may pause, so that ranks which come to a breakpoint together also prompt together."""
        self._debugger()

    def end_cell(self) -> None:
        """The user may have stepped past its last line."""
        self._calls.clear()
        if self._is_tracing:
            self._is_tracing = False
            sys.settrace(None)

    def _debugger(self) -> ModuleType:
        self._keyboard.refuse_in_child("breakpoint()")
        from . import debugger

        self._is_tracing = True
        return debugger


def _like_stock(method: Callable[..., Any]) -> Callable[[Any], Any]:
    """Under the name of what it replaces, so that a variable which holds it can still be sent by that name."""

    def wrap(stock: Any) -> Any:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        return functools.wraps(stock)(replacement)

    return wrap
