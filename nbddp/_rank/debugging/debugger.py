"""IPython's debugger, or else pdb, with the notebook as its terminal. It is imported at the first use."""

from __future__ import annotations

import io
import pdb
import re
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from ..._introspect import cell_sources, notebook
from ..._protocol.keyboard_messages import PromptKind
from .keyboard import Keyboard

if TYPE_CHECKING or not notebook.shell():
    _Base = pdb.Pdb
else:
    from IPython.core.debugger import Pdb as _Base

# The functions of a rank that call users' code.
_ENTRIES = ("run_code", "_execute", "_call")
_OURS = ("nbddp.", "IPython.")


class _Terminal(io.StringIO):
    """What the debugger writes is sent with its next prompt, so that several ranks' output does not mix."""

    def __init__(self, keyboard: Keyboard) -> None:
        super().__init__()
        self.keyboard = keyboard
        # What has ended the wait for a line. The debugger would print it and let the program go on.
        self.error: BaseException | None = None

    def readline(self, *_: object) -> str:  # type: ignore[override]
        shown, _newline, prompt = self.take().rpartition("\n")
        try:
            return f"{self.keyboard.read(PromptKind.DEBUGGER, prompt, shown + _newline)}\n"
        except BaseException as error:
            self.error = error
            return "quit\n"

    def take(self) -> str:
        text = self.getvalue()
        self.seek(self.truncate(0))
        return re.sub(r"<ddp-\w+>|\S*/ipykernel_\d+/\d+\.py", _label, text)


class _Debugger(_Base):
    stdout: _Terminal
    is_outermost = _has_stopped = _is_quit = _has_left = False

    def interaction(self, frame: FrameType | None, entry: Any) -> None:
        self._has_stopped, self._has_left = True, False
        super().interaction(frame, entry)
        terminal = self.stdout
        if error := terminal.error:
            terminal.error = None
            raise error.with_traceback(None)
        if not self.is_outermost:  # The `debug` command has made it.
            return
        if self._has_left or frame is None:
            terminal.keyboard.leave_debugger(self._is_quit)
        if self._is_quit and frame:
            _await_stop()

    def stop_here(self, frame: FrameType) -> bool:
        return _is_below_cell(frame) and super().stop_here(frame)

    def get_stack(self, frame: FrameType | None, entry: TracebackType | None) -> Any:
        stack, _ = super().get_stack(frame, entry)
        if frame:
            start = next((at for at, (each, _) in enumerate(stack) if _is_entry(each)), 0)
            stack = [each for each in stack[start:] if not _module(each[0]).startswith(_OURS)] or stack
        return stack, len(stack) - 1

    # IPython runs each statement of a cell as a module of its own. Stepping should not show that.

    def user_call(self, frame: FrameType, arguments: Any) -> None:
        if not _is_statement(frame):
            super().user_call(frame, arguments)

    def user_return(self, frame: FrameType, value: Any) -> None:
        if not _is_statement(frame):
            super().user_return(frame, value)
        elif not self._has_stopped:
            self.interaction(frame, None)

    def do_continue(self, arg: str) -> Any:
        """c(ont(inue)): Let this rank go on. The next one that is paused then gets the keyboard."""
        self._has_left = True
        return super().do_continue(arg)

    def do_quit(self, arg: str) -> Any:
        """q(uit), exit: End the cell on all ranks, as the stop button does. They keep their variables."""
        self._is_quit = self._has_left = True
        self.set_continue()
        sys.settrace(None)
        return True

    do_c = do_cont = do_continue
    do_q = do_exit = do_EOF = do_quit

    def do_rank(self, arg: str) -> None:
        """rank N: Move to that rank, if it is paused too."""
        if arg.isdigit():  # The kernel has moved here.
            self.print_stack_entry(self.stack[self.curindex])
        else:  # A variable.
            self.default(f"rank {arg}")


def set_trace(keyboard: Keyboard, frame: FrameType, header: str | None) -> None:
    _new(keyboard, header).set_trace(frame)


def pause_in(keyboard: Keyboard, frame: FrameType) -> None:
    """At once, and not at the frame's next line, since a collective comes before that."""
    debugger = _new(keyboard, None)
    debugger.set_trace(frame)
    # pdb's own frames must not be traced while it reads commands.
    sys.settrace(None)
    debugger.interaction(frame, None)
    sys.settrace(debugger.trace_dispatch if frame.f_trace else None)


def post_mortem(keyboard: Keyboard, entry: TracebackType, header: str) -> None:
    debugger = _new(keyboard, header)
    debugger.reset()
    debugger.interaction(None, entry)


def _new(keyboard: Keyboard, header: str | None) -> _Debugger:
    terminal = _Terminal(keyboard)
    debugger = _Debugger(stdin=terminal, stdout=terminal, nosigint=True)
    debugger.is_outermost = True
    if header:
        debugger.message(header)
    return debugger


def _await_stop() -> None:
    """The kernel now stops all ranks, and its signal raises here. It does not reach another thread."""
    while threading.current_thread() is threading.main_thread():
        time.sleep(0.05)
    raise KeyboardInterrupt


def _is_below_cell(frame: FrameType) -> bool:
    """Whether it is the user's code, or a library that this has called."""
    outermost = frame
    for each, _ in traceback.walk_stack(frame) if not _module(frame).startswith(_OURS) else ():
        if cell_sources.is_users(each.f_code.co_filename):
            return True
        if _module(each).startswith("torch._dynamo."):  # It compiles the rest of a function that has a breakpoint.
            return False
        if _module(each).startswith("nbddp._rank."):
            return _is_entry(each) and not _module(outermost).startswith(_OURS)
        outermost = each
    # A thread of a library's has none of the frames above.
    return outermost is not frame and threading.current_thread() is not threading.main_thread()


def _is_entry(frame: FrameType) -> bool:
    return frame.f_code.co_name in _ENTRIES and _module(frame).startswith("nbddp._rank.")


def _is_statement(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_back is not None and _is_entry(frame.f_back)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _label(found: re.Match[str]) -> str:
    # A colour's code can come just before the path.
    name = found[0][max(0, found[0].find("/")) :]
    return found[0].removesuffix(name) + (cell_sources.label(name) or name)
