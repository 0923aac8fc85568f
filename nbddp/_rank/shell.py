"""IPython inside a rank: magics, `!`, `await`, `display()` and figures, with the kernel as its screen."""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import sys
import tokenize
from collections.abc import Callable, Coroutine
from types import CodeType, ModuleType
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .._compat import ipython, ipython_syntax
from .._introspect import cell_sources
from .._protocol.messages import Execute
from .._protocol.output_messages import Clear, Display, Output

_WIDGET = "application/vnd.jupyter.widget-view+json"


class _Publisher(DisplayPublisher):
    shell: Any

    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        # The front end could not reach a widget that lives here.
        data = {kind: _plain(value) for kind, value in data.items() if kind != _WIDGET}
        display_id = (options.get("transient") or {}).get("display_id")
        self.shell.on_output(Display(data, _plain(metadata or {}), display_id, options.get("update", False)))

    def clear_output(self, wait: bool = False) -> None:
        self.shell.on_output(Clear(wait))


class _ResultHook(DisplayHook):
    shell: Any

    def __call__(self, result: object = None) -> None:
        # Unlike the stock hook, this keeps no result in `_` and `Out`, where it would hold GPU memory.
        if result is not None:
            data, metadata = self.shell.display_formatter.format(result)
            if data:
                self.shell.display_pub.publish(data, metadata)


class _Compiler(CachingCompiler):
    source: cell_sources.CellSource | None = None

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        if self.source is None:
            return super().cache(transformed_code, number, raw_code)
        source, self.source = self.source, None
        return source.filename


class RankShell(InteractiveShell):
    on_output: Callable[[Output], None]
    # Called before each top-level statement, and after a shell command, which swallows interrupts.
    on_statement: Callable[[CodeType], None]
    after_command: Callable[[], None]
    _error: BaseException | None = None
    _loop: asyncio.AbstractEventLoop | None = None

    @classmethod
    def create(cls, main: ModuleType) -> RankShell:
        config = Config()
        # The history has a thread, and the fork server must have none.
        config.HistoryManager.enabled = False
        shell = cls.instance(
            config=config,
            user_module=main,
            display_pub_class=_Publisher,
            displayhook_class=_ResultHook,
            compiler_class=_Compiler,
            automagic=False,
        )
        shell.loop_runner = shell._run_to_end
        ipython_syntax.accept_shell_assignments(shell.input_transformer_manager)
        ipython_syntax.keep_line_numbers(shell.input_transformer_manager)
        ipython_syntax.skip_plain_cells(shell.input_transformer_manager)
        ipython.stop_recording_output(shell)
        shell.builtin_trap.__enter__()
        return shell

    def execute(self, job: Execute) -> None:
        """Run a cell, and raise what it raised."""
        self.compile.source = job.source  # type: ignore[attr-defined]
        self.compile.flags |= job.futures
        quiet = not job.show_result or _ends_with_semicolon(job.code)
        self.ast_node_interactivity = "none" if quiet else "last_expr"
        self._error = None
        try:
            result = self.run_cell(job.code)
            self._keep_first(result.error_before_exec, result.error_in_exec)
            result.error_before_exec = result.error_in_exec = None
        except BaseException as late:
            # A signal can raise inside IPython, after the cell has failed already.
            self._keep_first(late)
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None

    async def run_code(self, code_obj: CodeType, result: Any = None, *, async_: bool = False) -> bool:
        try:
            self.on_statement(code_obj)
            # IPython 7 names each statement "<cell line: 3>", which tracebacks and bars would take for a function.
            outcome = eval(code_obj.replace(co_name="<module>"), self.user_global_ns, self.user_ns)
            if async_:
                await outcome
        except BaseException as error:
            self._error = error
        # Some magics, such as %time, catch an error and only show it.
        return self._error is not None

    def showtraceback(self, *_: Any, **__: Any) -> None:
        self._keep_first(sys.exc_info()[1])

    showsyntaxerror = showindentationerror = showtraceback

    def system(self, cmd: str) -> None:
        # Read here, since the stock method looks for the caller's variables a fixed number of frames up.
        self.system_piped(self.var_expand(cmd, depth=1).replace("{", "{{").replace("}", "}}").replace("$", "$$"))
        self.after_command()

    def init_prompts(self) -> None:
        """Leave `sys.ps1` unset. Lightning takes it to mean that it cannot use DDP."""

    def init_virtualenv(self) -> None:
        """Leave `sys.path` alone. It follows the kernel's."""

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no window to run an event loop for."""

    def ask_exit(self) -> None:
        raise SystemExit(0)

    def _keep_first(self, *errors: BaseException | None) -> None:
        # Not with `or`: an exception can be false, or raise when it is asked.
        self._error = next((each for each in (self._error, *errors) if each is not None), None)

    def _run_to_end(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            # An interrupted cell would otherwise go on during the next one that awaits.
            if task.cancel():
                with contextlib.suppress(asyncio.CancelledError):
                    self._loop.run_until_complete(task)


def _ends_with_semicolon(code: str) -> bool:
    if ";" not in code:
        return False
    try:
        tokens = tokenize.generate_tokens(io.StringIO(code).readline)
        return [each.string for each in tokens if each.type != tokenize.COMMENT and each.string.strip()][-1:] == [";"]
    except (SyntaxError, tokenize.TokenError):
        # A shell command need not be made of Python's tokens. A real syntax error is for the compiler to report.
        return code.rstrip().endswith(";")


def _plain(value: Any) -> Any:
    """Without users' classes, which the kernel's reading thread could not load."""
    return bytes(value) if isinstance(value, bytes) else json.loads(json.dumps(value, default=str))
