"""IPython and errors: `%debug` goes to the ranks, a NameError names the pull, and syntax errors read as usual."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from .._compat import ipython
from .._controller import post_mortem, view
from .._fail_soft import fail_soft
from ..errors import NbddpError

_IN_CELL = "_nbddp_in_cell"
_TIMING_MAGIC = re.compile(r"\A\s*%%(?=(time|timeit|prun|capture)\b)")
_ENDED = (
    "The ranks that this error came from have ended, so there is nothing to debug. "
    "Those of a %%ddp cell, or of a Group that is still open, keep their frames."
)


def install(where_is: Callable[[str], str | None]) -> None:
    """`where_is` gives a line for a name that only the ranks have."""
    ipython.ERROR_DISPLAY.patch(ipython.DEBUGGER, _debugger)
    ipython.ERROR_DISPLAY.patch(ipython.SHOW_TRACEBACK, functools.partial(_show_traceback, where_is))


def uninstall() -> None:
    ipython.ERROR_DISPLAY.unpatch()


def check_syntax(shell: Any, code: str, number: int) -> None:
    """Raise the error that a plain cell with this code would."""
    code = _TIMING_MAGIC.sub("# %%ddp\n#", code)
    with contextlib.suppress(SyntaxError, ValueError):
        _compile(shell, code, "<cell>")
        return
    from .._introspect.cell_reads import without_magics

    try:
        python = without_magics(code)
        _compile(shell, python, shell.compile.cache(python, number, raw_code=code))
    except SyntaxError as error:
        vars(error)[_IN_CELL] = True
        raise error.with_traceback(None) from None


def _compile(shell: Any, code: str, filename: str) -> None:
    """Statement by statement, as IPython does."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The ranks will give them.
        for statement in shell.compile.ast_parse(code, filename).body:
            compile(ast.Module([statement], []), filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _debugger(stock: Any) -> Any:
    @functools.wraps(stock)
    def debugger(shell: Any, force: bool = False) -> None:
        error = getattr(sys, "last_value", None)
        if not ((force or shell.call_pdb) and error is not None and post_mortem.is_linked(error)):
            stock(shell, force)
            return
        try:
            if not post_mortem.debug(error):
                view.factory().note(_ENDED)
        except (NbddpError, KeyboardInterrupt) as trouble:
            # Under `%pdb on`, this runs while IPython shows the first error, and must not raise another.
            view.factory().note("\n".join(getattr(trouble, "lines", None) or [str(trouble) or "Interrupted."]))

    return debugger


def _show_traceback(where_is: Callable[[str], str | None], stock: Any) -> Any:
    @functools.wraps(stock)
    def showtraceback(shell: Any, *args: Any, **options: Any) -> None:
        kind, error, frames = sys.exc_info()
        with fail_soft("tell whether the ranks have this name"):
            if isinstance(error, SyntaxError):
                # With it, the kernel's own frames would be listed.
                options |= {"running_compiled_code": False} if _IN_CELL in vars(error) else {}
            elif kind is NameError and (line := where_is(getattr(error, "name", None) or "")):
                usual = shell.InteractiveTB.structured_traceback(
                    kind, error, frames, tb_offset=options.get("tb_offset")
                )
                vars(error)["_render_traceback_"] = lambda: [*usual, line]
        stock(shell, *args, **options)

    return showtraceback
