"""The view of a run that goes on after its cell has ended.

Front ends take nothing new for a cell that is over, only updates of outputs that it has already. So this takes its
places at once: the panel, one output for all that the run prints and displays, and one for what HTML cannot hold.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from IPython import get_ipython

from ... import _log
from ..._controller.view import View
from ..._monitor.aggregate import run_table
from ..._monitor.aggregate.kept_runs import KeptRun
from ..._monitor.aggregate.run import Run
from ..._monitor.guard import Guard
from ..._protocol.output_messages import Display, Output, Text
from . import displays, run_html
from .displays import Slot
from .panel import TAIL_CHARACTERS, TAIL_DISPLAYS, Panel
from .stop_control import StopControl

# Output is sent at most so often, and the more there is of it, the less often.
_OUTPUT_SECONDS, _BYTES_A_SECOND = 0.5, 200_000


class BackgroundView(View):
    def __init__(self, on_stop: Callable[[], None]) -> None:
        super().__init__(in_background=True)
        self._shell: Any = get_ipython()
        # `%ddp show` comes from the cell's thread.
        self._lock = threading.RLock()
        self._has_widgets = self._mode not in ("text", "off")
        self._stop = self._output_widget = None
        if self._has_widgets:
            self._stop = StopControl(self._shell, on_stop)
            self._output_widget = displays.html_widget()
        above, below = ([self._stop.widget], [self._output_widget]) if self._stop else ([], [])
        self._panel = Panel(text_only=not self._has_widgets, above=above, below=below)
        self._panel.open()
        self._output, self._other = Slot(), Slot()
        self._output_guard = Guard("show the background run's output")
        self._followed: KeptRun | None = None
        self._sent_version, self._send_at = self._transcript.version, 0.0
        self._is_closed = self._repeats = False

    def write(self, stream: str, text: str) -> None:
        if text:
            self.output(Text(stream, text))

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._panel.hurry()
            self.refresh()

    def follow(self, kept: KeptRun) -> None:
        super().follow(kept)
        self._followed, kept.show_live = kept, self._show_here

    @contextlib.contextmanager
    def following(self, run: Run, name: str | None = None) -> Iterator[None]:
        token = _log.writer.set(lambda line: self.write("stderr", line))
        try:
            with super().following(run, name):
                self.refresh()
                yield
        finally:
            _log.writer.reset(token)

    def refresh(self) -> None:
        with self._lock:
            super().refresh()
            if self._transcript.version != self._sent_version and time.monotonic() >= self._send_at:
                self._output_guard(self._send_output)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            super().close()
            if self._stop:
                self._stop.close()
            self._panel.close()
            self._stop = self._output_widget = None
            self._output_guard(self._send_output)

    def _show(self, item: Output) -> None:
        if self._is_closed:
            self._output_guard(self._send_output)

    def _draw(self, kept: KeptRun) -> None:
        if self._mode != "off" and self._panel.is_due:
            self._panel.draw(kept, kept.snapshot(), self._status)

    def _summarize(self, kept: KeptRun) -> None:
        self._panel.summarize(kept)
        self._mark_as_said(kept)

    def _send_output(self) -> None:
        self._sent_version = self._transcript.version
        if self._is_closed:
            items, is_all = self._transcript.items(), True
        else:
            items, is_all = self._transcript.tail(TAIL_CHARACTERS, TAIL_DISPLAYS)
        other = next((each for each in reversed(items) if run_html.needs_front_end(each)), None)
        items = [each for each in items if each is not other]
        error = self._followed.error if self._followed else ""
        cut = "" if is_all else "This is the latest output. The earlier comes when the run is over."
        html = (cut and run_html.remark(cut)) + run_html.outputs(items) + run_html.error(error)
        plain = run_table.without_colours((cut and f"{cut}\n") + run_html.plain(items) + error).rstrip("\n")
        if self._output_widget:
            self._output_widget.value = html
            html = html and run_html.marked(self._panel.mark, html)
        self._output.put({"text/plain": plain, "text/html": html} if html else {})
        self._other.put(other.data, other.metadata) if isinstance(other, Display) else self._other.put({})
        self._send_at = time.monotonic() + max(_OUTPUT_SECONDS, len(html) / _BYTES_A_SECOND)
        if self._is_closed and not self._repeats:
            self._repeats = True
            self._shell.events.register("post_run_cell", self._repeat)

    def _repeat(self, _: object) -> None:
        """nbclient reads nothing between two cells, which is where the run may have ended."""
        with self._lock:
            self._repeats = False
            self._shell.events.unregister("post_run_cell", self._repeat)
            for slot in self._slots():
                slot.send_again()

    def _show_here(self) -> None:
        with self._lock:
            self._panel.hurry()
            self.refresh()
            for slot in self._slots():
                slot.show()

    def _slots(self) -> list[Slot]:
        return [*self._panel.slots, self._output, self._other]
