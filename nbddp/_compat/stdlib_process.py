"""The standard library's private names for a rank's start and its end, and its ways of reading the keyboard."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
from typing import NoReturn

from ..errors import NbddpError
from .registry import Feature

SOCKET_FOLDER = Feature(
    "multiprocessing's temp folder",
    "A rank that is killed may leave an empty folder in the temp folder.",
    needs=["multiprocessing.process:BaseProcess._config"],
)
EXIT_HANDLERS = Feature("atexit", "Ranks end without running atexit's handlers.", needs=["atexit:_run_exitfuncs"])
INPUT, GETPASS, BREAKPOINT = "builtins:input", "getpass:getpass", "sys:breakpointhook"
KEYBOARD = Feature(
    "the keyboard", "In ranks and workers, input() fails without a reason.", patches=[INPUT, GETPASS, BREAKPOINT]
)


def refuse_keyboard(what: str, *_: object, **__: object) -> NoReturn:
    raise NbddpError(
        f"{what} cannot be used in a loader's worker or another child process, where nobody can type. "
        "To pause in a dataset, use num_workers=0."
    )


def take_keyboard_away() -> None:
    """In a worker. A fork of a kernel would otherwise use the kernel's own connection to the notebook."""
    for name, what in ((INPUT, "input()"), (GETPASS, "input()"), (BREAKPOINT, "breakpoint()")):
        if name != BREAKPOINT or os.environ.get("PYTHONBREAKPOINT") != "0":
            KEYBOARD.patch(name, lambda _, what=what: functools.partial(refuse_keyboard, what))  # type: ignore[misc]


@SOCKET_FOLDER.or_else(None)
def set_multiprocessing_folder(folder: str) -> None:
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


@EXIT_HANDLERS.or_else(None)
def run_exit_handlers() -> None:
    """A rank ends with `os._exit`, which would skip them."""
    atexit._run_exitfuncs()
