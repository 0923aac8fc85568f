"""The private name by which a rank, which ends with `os._exit`, runs its exit handlers."""

from __future__ import annotations

import atexit

from .registry import Feature

EXIT_HANDLERS = Feature("atexit", "Ranks end without running atexit's handlers.", needs=["atexit:_run_exitfuncs"])


@EXIT_HANDLERS.or_else(None)
def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
