"""Watch the process that has the screen: the kernel, where each cell is a run, or a script, which is one run."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from .. import _settings, distributed
from .._introspect import cell_sources
from . import current
from .aggregate.console import ConsoleView
from .aggregate.kept_runs import KeptRun, ending, store
from .aggregate.run import Run
from .aggregate.transcript import Transcript
from .collect import hooks, labels
from .collect.observation import Observation
from .doctor.case import DoctorWarning, unreported
from .guard import Guard

_REFRESH_SECONDS = 0.25


class LocalMonitor:
    """Begins a run when something first asks for its observation."""

    def __init__(self, make_view: Callable[[], ConsoleView], *, in_kernel: bool) -> None:
        self._make_view, self._in_kernel = make_view, in_kernel
        self._run: LocalRun | None = None
        self._guard = Guard("watch this run")
        # What the present cell has shown, where that is known.
        self.transcript = Transcript()

    @property
    def has_run(self) -> bool:
        return self._run is not None and self._run.seen.is_a_run

    def install(self) -> None:
        current.get_observation = self._observation
        hooks.install()

    def uninstall(self) -> None:
        self.end_run()
        current.get_observation = None
        hooks.uninstall()

    def end_run(self, error: BaseException | None = None) -> None:
        run, self._run = self._run, None
        # Here, a filter that makes errors of warnings could only upset IPython.
        with contextlib.suppress(DoctorWarning):
            if run:
                self._guard(run.end, error)
        if run:
            run.stop_drawing()
        self._guard, self.transcript = Guard("watch this run"), Transcript()

    def _observation(self) -> Observation | None:
        run = self._run = self._run or self._guard(LocalRun, self._make_view, self._in_kernel, self.transcript)
        return run.seen if run else None


class LocalRun:
    """Passes reports from the observation to the Run and its view. In a script, a view lasts as long as a loop."""

    def __init__(self, make_view: Callable[[], ConsoleView], in_kernel: bool, transcript: Transcript) -> None:
        self._make_view, self.in_kernel = make_view, in_kernel
        self._rank, self._pid, ranked = distributed.rank(), os.getpid(), distributed.world_size() > 1
        # The doctor would take one rank of a script's own group for all there is.
        doctor = in_kernel and _settings.doctor() and not ranked
        self.seen = Observation(self, doctor=doctor, shows_all=False, has_peers=False)
        self.guard = Guard("watch this run")
        self._run = Run({self._rank: ""}, 1, ranked=ranked)
        self._kept = KeptRun(self._run, transcript=transcript)
        self._has_begun = False
        self._view: ConsoleView | None = None
        self._lock = threading.RLock()
        self._warned: set[tuple[str, str]] = set()
        self._loops = 0

    def appeared(self) -> None:
        self._begin()
        if self.in_kernel:
            self._open_view()

    def consult(self, urgent: bool) -> None:
        self.guard(self.catch_up)
        self.guard(self._warn)

    def catch_up(self) -> None:
        with self._lock:
            self._report()
            if self._run.examine(now=True) or self.seen.is_a_run:
                self._begin()

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self._loops += 1
        try:
            self.guard(self._open_view)
            yield
        finally:
            self._loops -= 1
            if not self._loops:
                self.guard(self._close_view)
                self.seen.shown.clear()

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            try:
                self.seen.end(error is None)
                self.catch_up()
                self._run.ended(self._rank, ending(error))
                self._run.conclude()
            finally:
                if self._has_begun:
                    store.end(self._kept, error)
            self._close_view()
        self._warn()

    def stop_drawing(self) -> None:
        """If `end` has failed, the view's thread would go on for ever."""
        self._view = None

    def _begin(self) -> None:
        # Only once, so that it does not take the place of a run of the ranks that came later in the cell.
        with self._lock:
            if not self._has_begun:
                self._has_begun = True
                store.begin(self._kept)

    def _open_view(self) -> None:
        with self._lock:
            if self._view is None:
                self._view = view = self._make_view()
                view.follow(self._kept)
                self._refresh(view)
                threading.Thread(target=self.guard, args=(self._animate, view), name="nbddp-view", daemon=True).start()

    def _close_view(self) -> None:
        # A forked child must not print the summary, nor wait for a lock that its parent held.
        if os.getpid() == self._pid:
            with self._lock:
                self._report()
                view, self._view = self._view, None
                if view:
                    view.close()

    def _animate(self, view: ConsoleView) -> None:
        while self._view is view:
            time.sleep(_REFRESH_SECONDS)
            self._refresh(view)

    def _refresh(self, view: ConsoleView) -> None:
        with self._lock:
            if self._view is view:
                self._report()
                view.refresh()

    def _report(self) -> None:
        report = self.seen.report("waits for data" if self.seen.waiting_since else "running")
        self._run.hear(self._rank, report)
        if report.tables:
            self._kept.logged_at = time.monotonic()

    def _warn(self) -> None:
        for finding in unreported(self._run.findings, self._warned):
            frame = labels.users_frame()
            file, line = (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ("nbddp", 0)
            # With no registry, so that it shows again when the cell is run again.
            warnings.warn_explicit(str(finding), DoctorWarning, cell_sources.label(file) or file, line)


def observation() -> Observation | None:
    """For `progress` and `log`, which work in any process."""
    if current.get_observation is None:
        script = LocalMonitor(ConsoleView, in_kernel=False)
        script.install()
        atexit.register(script.end_run)
    return current.observation()


def looping(seen: Observation) -> contextlib.AbstractContextManager[None]:
    """Around a `progress` loop."""
    run = seen.listener
    return run.looping() if isinstance(run, LocalRun) and not run.in_kernel else contextlib.nullcontext()


def catch_up() -> None:
    """Have the present run's findings and records include all that has happened."""
    if seen := current.observation():
        seen.metrics.settle(wait=True)
        if isinstance(seen.listener, LocalRun):
            seen.listener.guard(seen.listener.catch_up)
