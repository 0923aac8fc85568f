"""While a rank does a job, a thread passes on its output, the line that it is at, and its progress."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from types import CodeType

from .._ship import sources
from .._watch.loaders import LoaderWatch
from .._watch.snapshots import Report
from .._wire.messages import Birth, Progress
from . import frames
from .output import Capture
from .replicas import Replicas

_LOOK_SECONDS = 0.05
_LOOKS_PER_REPORT = 4
_LINE_BYTES = 1024


class Reporter:
    def __init__(self, birth: Birth, capture: Capture, replicas: Replicas, send: Callable[[object], None]) -> None:
        self._capture, self._send = capture, send
        self._pid = os.getpid()
        self._loaders = LoaderWatch(self._report)
        self._busy = threading.Event()
        self._lock = threading.RLock()
        self._line_file = open(birth.file("line"), "wb", buffering=0)  # noqa: SIM115 (open for life)

    def start(self) -> None:
        threading.Thread(target=self._look, name="nbddp-report", daemon=True).start()

    def begin(self, runs_code: bool) -> None:
        if runs_code:
            self._loaders.reset()
        self._write_line("")
        self._busy.set()

    def pause(self) -> None:
        """The job is over."""
        self._busy.clear()

    def conclude(self, failed: bool) -> None:
        """The last report on users' code. None may follow, or a pull would show the cell's bars again."""
        with self._lock:
            self._report()
            self._loaders.reset()

    def mend(self) -> None:
        self._loaders.mend()

    def note_statement(self, code: CodeType) -> None:
        first = next((line for _, _, line in code.co_lines() if line), 0)
        self._write_line(sources.line_in_words(code.co_filename, first))

    def _look(self) -> None:
        while True:
            self._busy.wait()
            for _ in range(_LOOKS_PER_REPORT):
                time.sleep(_LOOK_SECONDS)
                if self._busy.is_set():
                    self._capture.drain()
                    if line := frames.users_line(frames.main_frame()):
                        self._write_line(line)
            if self._busy.is_set():
                self._report()

    def _report(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if loaders := self._loaders.snapshot():
                self._capture.drain()
                self._send(Progress(Report(loaders)))

    def _write_line(self, line: str) -> None:
        """A rank that is killed cannot say where it was, so it keeps that written down."""
        with contextlib.suppress(OSError):
            self._line_file.seek(0)
            self._line_file.write(line.encode()[:_LINE_BYTES].ljust(_LINE_BYTES))
