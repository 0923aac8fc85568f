"""The parts of IPython's shell that a rank's shell overrides or sets. IPython does not promise to keep them."""

from __future__ import annotations

import contextlib
from typing import Any

from .registry import Feature

_SHELL_PARTS = ("run_code", "compiler_class", "builtin_trap", "loop_runner", "showtraceback", "system_piped")

RANK_SHELL = Feature(
    "rank shell",
    "The ranks run plain Python, without magics, `!`, `await` or rich output.",
    needs=[
        *(f"IPython.core.interactiveshell:InteractiveShell.{name}" for name in _SHELL_PARTS),
        "IPython.core.compilerop:CachingCompiler.cache",
    ],
)


DEBUGGER, SHOW_TRACEBACK = (
    f"IPython.core.interactiveshell:InteractiveShell.{n}" for n in ("debugger", "showtraceback")
)
ERROR_DISPLAY = Feature(
    "error display",
    "%debug does not go to the ranks, and a NameError does not say that they have the name.",
    patches=[DEBUGGER, SHOW_TRACEBACK],
)


def stop_recording_output(shell: Any) -> None:
    """IPython 9 keeps all that is printed in memory, and cannot run a cell while `sys.stdout` is None.

    Other versions have no such method, and setting it does nothing there.
    """
    shell._tee = lambda *_, **__: contextlib.nullcontext()
