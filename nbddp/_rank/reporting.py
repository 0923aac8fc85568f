"""While a rank runs a request, a thread sends its output and its progress, and notes the line that it is at."""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from .. import _settings
from .._compat import torch_distributed
from .._fail_soft import fail_soft
from .._introspect import cell_sources
from .._monitor import current
from .._monitor.collect.observation import Observation
from .._protocol.messages import Progress
from .._protocol.process_messages import RankSpec
from ..errors import NbddpError
from . import main_thread
from .collectives.process_groups import ProcessGroups
from .output import Capture

# Each sample takes the processor from training, and in a step with a collective from all the other ranks too.
_SAMPLE_SECONDS = 0.08
_SAMPLES_PER_REPORT = 6
# The share of time in collectives is that of the last eight seconds, once there are five.
_SAMPLES_KEPT, _FEWEST_SAMPLES = 100, 60
# A rank is said to wait only once it has for most of a second.
_STATE_SAMPLES = 10
_LINE_BYTES = 1024
_SOFTLY = fail_soft("follow a rank's progress")

# Imported in the fork server, rather than in each rank at its first batch.
for _module in ("watched_epoch", "training"):
    importlib.import_module(f"nbddp._monitor.collect.{_module}")


class Reporter:
    def __init__(self, spec: RankSpec, capture: Capture, groups: ProcessGroups, send: Callable[[object], None]) -> None:
        self._capture, self._groups, self._send = capture, groups, send
        self._pid, self._has_peers = os.getpid(), int(spec.environment["WORLD_SIZE"]) > 1
        self._observation: Observation | None = None
        self._serial = 0
        # That of the background run, during requests that are nested in it.
        self._outer: Observation | None = None
        # What the main thread was at in each sample: "data", "ranks" or "own".
        self._samples: collections.deque[str] = collections.deque(maxlen=_SAMPLES_KEPT)
        self._line = ""
        self._busy = threading.Event()
        self._lock = threading.RLock()
        self._line_file = open(spec.file("line"), "wb", buffering=0)  # noqa: SIM115 (open for life)
        current.get_observation = lambda: self._observation

    def start(self) -> None:
        threading.Thread(target=self._run, name="nbddp-report", daemon=True).start()

    def begin(self, serial: int, runs_code: bool) -> None:
        self._serial = serial
        if runs_code:
            self._samples.clear()
            with _SOFTLY:
                self._observation = Observation(
                    self, doctor=_wants_doctor(), shows_all=True, has_peers=self._has_peers, outer=self._outer
                )
        self._write_line("")
        self._busy.set()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For nested requests. What they log is the run's."""
        with self._lock:
            serial, self._outer, self._observation = self._serial, self._observation, None
        try:
            yield
        finally:
            with self._lock:
                self._serial, self._observation, self._outer = serial, self._outer, None
            self._busy.set()

    def pause(self) -> None:
        """The request is over."""
        self._busy.clear()

    def conclude(self, failed: bool) -> None:
        """The last report on users' code. None may follow, or a pull would show the cell's bars again."""
        with self._lock:
            if self._observation:
                with _SOFTLY:
                    self._observation.end(ok=not failed)
            self._report()
            self._observation = None

    def note_statement(self, code: CodeType) -> None:
        first = next((line for _, _, line in code.co_lines() if line), 0)
        self._write_line(cell_sources.line_in_words(code.co_filename, first))

    def appeared(self) -> None:
        # At once, so that the dashboard has the same place among the cell's output in every run.
        self._report()

    def consult(self, urgent: bool) -> None:
        if urgent:
            self._report()

    def _run(self) -> None:
        for count in itertools.count(1):
            self._busy.wait()
            time.sleep(_SAMPLE_SECONDS)
            if self._busy.is_set():
                is_report_due = count % _SAMPLES_PER_REPORT == 0
                self._capture.drain(thoroughly=is_report_due)
                with _SOFTLY:
                    self._sample()
                if is_report_due:
                    self._report()

    def _sample(self) -> None:
        frame, observation = main_thread.main_frame(), self._observation
        if line := main_thread.users_line(frame):
            self._write_line(line)
        waits_for_data = observation and observation.waiting_since
        self._samples.append("data" if waits_for_data else "ranks" if self._is_syncing(frame) else "own")

    def _is_syncing(self, frame: FrameType | None) -> bool:
        if self._groups.uses_nccl:
            # There it is the GPU that waits for the others, and the host for the GPU, at whatever line.
            with contextlib.suppress(RuntimeError):  # The main thread is making a group.
                return torch_distributed.is_in_nccl_collective()
        return next(main_thread.places(frame), ("", ""))[0].startswith(torch_distributed.WAITING_MODULES)

    def _report(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, _SOFTLY:
            if (observation := self._observation) and observation.has_news:
                samples = list(self._samples)
                syncing = samples.count("ranks") / len(samples) if len(samples) >= _FEWEST_SAMPLES else None
                report = observation.report(self._state(samples[-_STATE_SAMPLES:]), syncing)
                self._capture.drain(thoroughly=False)
                self._send(Progress(report, self._serial))

    def _state(self, samples: list[str]) -> str:
        if samples.count("data") > _STATE_SAMPLES // 2:
            return "waits for data"
        # On the CPU a long backward pass looks the same from outside, but has no collective pending.
        if samples.count("ranks") == _STATE_SAMPLES and (self._groups.uses_nccl or self._groups.unfinished()):
            return "waits for ranks"
        return "running"

    def _write_line(self, line: str) -> None:
        """A rank that is killed cannot say where it was, so it keeps that in a file."""
        if line != self._line:
            self._line = line
            with contextlib.suppress(OSError):  # The folder is full.
                self._line_file.seek(0)
                self._line_file.write(line.encode(errors="replace")[:_LINE_BYTES].ljust(_LINE_BYTES))


def _wants_doctor() -> bool:
    with contextlib.suppress(NbddpError):  # The kernel has said what is wrong with the setting.
        return _settings.doctor()
    return True
