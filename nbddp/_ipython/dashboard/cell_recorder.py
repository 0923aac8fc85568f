"""Record what the kernel's own cells show, since any of them may turn out to be a run."""

from __future__ import annotations

import io
import math
import os
import sys
import time
from typing import Any

from ..._fail_soft import fail_soft, ignoring_own_errors
from ..._monitor.aggregate.kept_runs import KeptRun, error_text, store
from ..._monitor.in_process import LocalMonitor
from ..._protocol.output_messages import Clear, Display, Output, Text
from . import displays


class CellRecorder:
    """Copies a cell's output to the monitor's transcript, through ipykernel's hooks. Other shells have none.

    What follows a run of the ranks in the cell, such as the value of a `launch`, is kept with that run too.
    """

    def __init__(self, shell: Any, monitor: LocalMonitor) -> None:
        self._shell, self._monitor, self._pid = shell, monitor, os.getpid()
        # Not whichever is in place at the time, since %%capture swaps it, and runs a cell within the cell.
        self._publisher = shell.display_pub
        self._echoes: list[_Echo] = []
        self._started_at = math.inf
        shell.events.register("pre_run_cell", self._start)

    def end_cell(self, result: Any) -> None:
        """`result` is IPython's, or None if it could not run the cell."""
        self._stop()
        error, earlier = KeyboardInterrupt() if result is None else result.error_in_exec, self._run_before()
        with fail_soft("keep the cell's result"):
            if error is not None and earlier and earlier.state == "done":
                earlier.transcript.add(Text("stderr", f"{error_text(error)}\n"))
            elif error is None and result.result is not None and (earlier or self._monitor.has_run):
                formatters = self._shell.display_formatter.formatters
                forms = {kind: formatters[kind](result.result) for kind in ("text/plain", "text/html")}
                self.add(Display({kind: form for kind, form in forms.items() if isinstance(form, str)}, {}))
        self._monitor.end_run(error)
        self._started_at = math.inf

    def add(self, item: Output) -> None:
        # A forked child could wait for ever for a lock that another thread held.
        if os.getpid() == self._pid:
            with ignoring_own_errors():
                self._monitor.transcript.add(item)
                if (earlier := self._run_before()) and not isinstance(item, Clear):
                    earlier.transcript.add(item)

    def close(self) -> None:
        self._stop()
        self._shell.events.unregister("pre_run_cell", self._start)

    def _run_before(self) -> KeptRun | None:
        """The run that this cell has last waited for, unless another has begun."""
        kept = store.last
        is_ours = kept and kept.number and kept.is_over and not kept.in_background and kept.latest_at > self._started_at
        return kept if is_ours else None

    def _start(self, info: Any) -> None:
        # The ranks' output is kept by their view.
        is_for_ranks = (info.raw_cell or "").lstrip().startswith("%%ddp")
        if hasattr(self._publisher, "register_hook") and not (self._echoes or is_for_ranks):
            self._started_at = time.monotonic()
            self._echoes = [_Echo(name, self) for name in ("stdout", "stderr") if hasattr(getattr(sys, name), "echo")]
            if self._echoes:
                self._publisher.register_hook(self._on_display)

    def _stop(self) -> None:
        if self._echoes:
            self._publisher.unregister_hook(self._on_display)
        while self._echoes:
            self._echoes.pop().remove()

    def _on_display(self, message: dict[str, Any]) -> dict[str, Any]:
        kind, content = message["msg_type"], message["content"]
        display_id = (content.get("transient") or {}).get("display_id")
        if kind == "clear_output":
            self.add(Clear(content["wait"]))
        elif "data" in content and not str(display_id).startswith(displays.ID_PREFIX):
            data = {form: value for form, value in content["data"].items() if form != displays.WIDGET}
            self.add(Display(data, content["metadata"], display_id, kind == "update_display_data"))
        return message


class _Echo(io.TextIOBase):
    """ipykernel's streams write all to their `echo` too."""

    def __init__(self, name: str, recorder: CellRecorder) -> None:
        self._name, self._recorder, self._stream = name, recorder, getattr(sys, name)
        self._next, self._stream.echo = self._stream.echo, self

    def write(self, text: str) -> int:
        self._recorder.add(Text(self._name, text))
        if self._next:
            self._next.write(text)
        return len(text)

    def flush(self) -> None:
        if self._next:
            self._next.flush()

    def remove(self) -> None:
        if self._stream.echo is self:
            self._stream.echo = self._next
