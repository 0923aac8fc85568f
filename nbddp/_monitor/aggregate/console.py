"""Show a run as plain text, in scripts and terminals."""

from __future__ import annotations

import shutil
import sys
import time
from dataclasses import replace

from ... import _settings
from ..doctor.case import Finding, unreported
from ..guard import Guard
from . import text as wording
from .kept_runs import KeptRun

# Where a line cannot be redrawn, as in a log file, each new one waits twice as long, up to a limit.
_FIRST_SECONDS, _MOST_SECONDS = 2.0, 60.0


class ConsoleView:
    """A subclass that draws in another way overrides `_draw` and `_summarize`. An error in those fails no cell."""

    def __init__(self, *, in_background: bool = False) -> None:
        self._in_background = in_background
        self._mode = _settings.progress_mode()
        _settings.doctor()  # A wrong value is refused here, rather than in each rank.
        self._status = ""
        self._guard = Guard("draw the progress")
        self._kept: KeptRun | None = None
        self._said: set[tuple[str, str]] = set()
        self._pause = _FIRST_SECONDS
        self._due = 0.0
        # Whether the terminal's last line is ours, or else whether it is the start of one of the user's.
        self._is_drawn = self._mid_line = False

    def write(self, stream: str, text: str) -> None:
        if self._is_drawn:
            self._is_drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        if text:
            self._mid_line = not text.endswith("\n")
            print(text, end="", file=getattr(sys, stream), flush=True)

    def note(self, line: str) -> None:
        """Something that the user must not miss, and that stays in the saved notebook."""
        self.write("stderr", f"nbddp: {line}\n")

    def status(self, text: str) -> None:
        """What is being waited for just now, or "" when that is over."""
        # A count that moves after the colon is not worth a new line.
        if text and self._mode != "off" and text.partition(":")[0] != self._status.partition(":")[0]:
            self.note(text)
        self._status = text

    def follow(self, kept: KeptRun) -> None:
        self._kept, self._due = kept, time.monotonic() + self._pause

    def refresh(self) -> None:
        if self._kept:
            self._kept.run.examine()  # Also when nothing is drawn, or its reports would pile up.
            self._guard(self._draw, self._kept)

    def close(self) -> None:
        """The run is over or, in a script, the outermost loop."""
        self.write("stderr", "")
        kept, self._kept = self._kept, None
        if kept and self._mode != "off":
            self._guard(self._summarize, kept)

    def _draw(self, kept: KeptRun) -> None:
        self._say(kept.run.findings)
        # In the background, the terminal's last line is the prompt, or the script's.
        in_terminal = not self._in_background and sys.stderr is not None and sys.stderr.isatty()
        if self._mode == "off" or self._mid_line or not (in_terminal or time.monotonic() >= self._due):
            return
        if not (line := wording.headline(kept.snapshot())):
            return
        if in_terminal:
            self.write("stderr", "")
            print(line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
            self._is_drawn = True
        else:
            self.write("stderr", f"{line}\n")
            self._pause = min(_MOST_SECONDS, 2 * self._pause)
            self._due = time.monotonic() + self._pause

    def _summarize(self, kept: KeptRun) -> None:
        if lines := wording.lines(replace(kept.snapshot(), over=True)):
            self.write("stderr", "\n" * self._mid_line + "".join(f"{line}\n" for line in lines))

    def _mark_as_said(self, kept: KeptRun) -> None:
        """For a view that has shown the findings in its own way."""
        list(unreported(kept.run.findings, self._said))

    def _say(self, findings: tuple[Finding, ...]) -> None:
        for finding in unreported(findings, self._said):
            self.write("stderr", f"nbddp doctor, {finding}\n")
