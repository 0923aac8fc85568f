"""The standard library's private names for a rank's start and its end, and its ways of reading the keyboard."""

from __future__ import annotations

import atexit
import multiprocessing

from .registry import Feature

SOCKET_FOLDER = Feature(
    "multiprocessing's temp folder",
    "A rank that is killed may leave an empty folder in the temp folder.",
    needs=["multiprocessing.process:BaseProcess._config"],
)
EXIT_HANDLERS = Feature("atexit", "Ranks end without running atexit's handlers.", needs=["atexit:_run_exitfuncs"])
INPUT, GETPASS, BREAKPOINT = "builtins:input", "getpass:getpass", "sys:breakpointhook"
KEYBOARD = Feature(
    "the keyboard", "In a rank, input() and breakpoint() fail without a reason.", patches=[INPUT, GETPASS, BREAKPOINT]
)


@SOCKET_FOLDER.or_else(None)
def set_multiprocessing_folder(folder: str) -> None:
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


@EXIT_HANDLERS.or_else(None)
def run_exit_handlers() -> None:
    """A rank ends with `os._exit`, which would skip them."""
    atexit._run_exitfuncs()
