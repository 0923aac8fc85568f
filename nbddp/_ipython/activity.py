"""Follow what runs in the kernel, so that groups know when its variables can have changed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from .._controller import open_groups
from .._introspect import assignments, notebook
from .._multiprocessing import temp_modules

_ONLY_A_MAGIC = re.compile(r"\s*(%%ddp\b.*|%ddp\b[^\n]*\s*)", re.DOTALL)


class Activity:
    """`on_cell_end` gets IPython's result of each cell."""

    def __init__(self, shell: Any, on_cell_end: Callable[[Any], None]) -> None:
        self._shell, self._end_run = shell, on_cell_end
        # Around each cell that has code of its own.
        self.before_cell: Callable[[str], None] = lambda _: None
        self.after_cell: Callable[[BaseException | None], None] = lambda _: None
        self._epoch = 0
        self._quiet = False
        self.number: int | None = None
        self._marker = assignments.Marker(open_groups.contested)
        self._events: dict[str, Callable[..., None]] = {
            "pre_execute": self._on_execute,
            "pre_run_cell": self._on_cell,
            "post_execute": self._on_end,
            "post_run_cell": self._on_cell_end,
        }
        shell.ast_transformers.append(self._marker)
        for event, callback in self._events.items():
            shell.events.register(event, callback)

    @property
    def label(self) -> str:
        """What tracebacks call the running cell."""
        return "Cell" if self.number is None else f"Cell In[{self.number}]"

    def epoch(self) -> int | None:
        """The same for as long as no code has run in the kernel. None in a cell that has code of its own."""
        return self._epoch if self._quiet else None

    def close(self) -> None:
        self._shell.ast_transformers.remove(self._marker)
        for event, callback in self._events.items():
            self._shell.events.unregister(event, callback)

    def _on_execute(self) -> None:
        # Widgets' callbacks and silent requests come this way too, and never reach _on_cell.
        self._epoch += 1
        # %reset and %run remove this, and multiprocessing cannot start a fresh interpreter without it.
        notebook.namespace().setdefault("__spec__", None)
        self._quiet = False

    def _on_cell(self, info: Any) -> None:
        self._quiet = bool(_ONLY_A_MAGIC.fullmatch(info.raw_cell or ""))
        self._epoch -= self._quiet
        self.number = len(self._shell.history_manager.input_hist_raw) if info.store_history else None
        if not self._quiet:
            self.before_cell(info.raw_cell or "")

    def _on_cell_end(self, result: Any) -> None:
        self.after_cell(result and result.error_in_exec)
        self._end_run(result)

    def _on_end(self) -> None:
        self._quiet = False
        # Now rather than at the next send: after `del model`, nothing of ours may keep it in memory.
        open_groups.notice(assignments.take())
        temp_modules.sweep()
