"""Watch the process that has the screen: the kernel, where each cell is a run, or a script, which is one run."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .. import _settings, distributed
from .._introspect import cell_sources
from . import current
from .aggregate.console import ConsoleView
from .collect import hooks, labels
from .doctor.case import DoctorWarning, unheard

if TYPE_CHECKING:
    from .collect.observation import Observation

_TICK_SECONDS = 0.25

_local: Local | None = None


class Local:
    """`screen` makes the boards. Outside a kernel, a board lasts for as long as a `progress` loop does."""

    def __init__(self, screen: Callable[[], ConsoleView], *, in_kernel: bool) -> None:
        self._screen, self._in_kernel = screen, in_kernel
        self._watch: _Watch | None = None
        self._loops = 0

    def install(self) -> None:
        global _local
        _local, current.host = self, self.observation
        hooks.install()

    def uninstall(self) -> None:
        global _local
        self.end_run(ok=True)
        _local = current.host = None
        hooks.uninstall()

    def observation(self) -> Observation:
        if self._watch is None:
            # The doctor would take one rank of a script's own group for all there is.
            doctor = self._in_kernel and _settings.doctor() and distributed.world_size() == 1
            self._watch = _Watch(self._screen, doctor, shows=self._in_kernel)
        return self._watch.seen

    def catch_up(self) -> None:
        if self._watch:
            self._watch.seen.journal.settle(wait=True)
            self._watch.catch_up()

    def end_run(self, ok: bool) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.end(ok)

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        if self._in_kernel or not (watch := self._watch):
            yield
            return
        self._loops += 1
        watch.open_board()
        try:
            yield
        finally:
            self._loops -= 1
            if not self._loops:
                watch.close_board()
                watch.seen.hide_all()


class _Watch:
    """One run."""

    def __init__(self, screen: Callable[[], ConsoleView], doctor: bool, shows: bool) -> None:
        from .aggregate.run import Run
        from .collect.observation import Observation

        self._screen, self._shows = screen, shows
        self._rank, ranked = distributed.rank(), distributed.world_size() > 1
        self.seen = Observation(self, doctor=doctor, shows_all=False, has_peers=False)
        self._run = Run({self._rank: ""}, 1, ranked=ranked)
        self._board: ConsoleView | None = None
        self._lock = threading.RLock()
        self._warned: set[tuple[str, str]] = set()
        self._stop = threading.Event()
        self._pid = os.getpid()

    def appeared(self) -> None:
        self._run.become_last()
        if self._shows:
            self.open_board()

    def consult(self, urgent: bool) -> None:
        self.catch_up()
        self._warn()

    def catch_up(self) -> None:
        with self._lock:
            self._run.hear(self._rank, self.seen.report())
            if self._run.examine(now=True) or self.seen.is_more_than_a_look:
                self._become_last()

    def open_board(self) -> None:
        with self._lock:
            if self._board is None:
                self._board, self._stop = self._screen(), threading.Event()
                self._board.follow(self._run)
                self._refresh()
                threading.Thread(target=self._tick, args=(self._stop,), name="nbddp-board", daemon=True).start()

    def close_board(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._stop.set()
            self._run.hear(self._rank, self.seen.report())
            board, self._board = self._board, None
            if board:
                board.close()

    def end(self, ok: bool) -> None:
        with self._lock:
            self.seen.end(ok)
            self._run.hear(self._rank, self.seen.report())
            self._run.ended(self._rank, "done" if ok else "stopped")
            self._run.conclude()
            if self.seen.is_more_than_a_look:
                self._become_last()
            self.close_board()
        # Here, a filter that makes errors of warnings could only upset IPython.
        with contextlib.suppress(DoctorWarning):
            self._warn()

    def _become_last(self) -> None:
        """Once, so that it does not take the place of ranks' run that came later in the cell."""
        if not self._run.was_last:
            self._run.become_last()

    def _tick(self, stop: threading.Event) -> None:
        while not stop.wait(_TICK_SECONDS):
            with self._lock:
                if not stop.is_set():
                    self._refresh()

    def _refresh(self) -> None:
        self._run.hear(self._rank, self.seen.report("running" if self.seen.waiting_since is None else "waits for data"))
        if self._board:
            self._board.refresh()

    def _warn(self) -> None:
        for finding in unheard(self._run.findings, self._warned):
            frame = labels.users_frame()
            file, line = (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ("nbddp", 0)
            # With no registry, so that it shows again when the cell is run again.
            warnings.warn_explicit(str(finding), DoctorWarning, cell_sources.label(file) or file, line)


def observation() -> Observation | None:
    """For `progress` and `log`, which work in any process."""
    if current.host is None:
        script = Local(ConsoleView, in_kernel=False)
        script.install()
        atexit.register(script.end_run, ok=True)
    return current.observation()


def looping() -> contextlib.AbstractContextManager[None]:
    """Around a `progress` loop."""
    return _local.looping() if _local and current.host == _local.observation else contextlib.nullcontext()


def catch_up() -> None:
    """Have the present run's findings and records include all that has happened."""
    if _local and current.host == _local.observation:
        _local.catch_up()
