"""Step boundaries and the ends of cells in a process that no kernel leads: the kernel itself, or a script."""

from __future__ import annotations

import itertools
import multiprocessing.util
import os
import signal
import sys
import threading
from typing import Any

from .._fail_soft import fail_soft
from .._introspect import notebook
from .._monitor import current
from .._monitor.boundary_counter import BoundaryCounter
from .._monitor.collect import hooks
from .._protocol.stop_messages import Boundary

_STOP_SECONDS = 5.0


class LocalBoundaries(BoundaryCounter):
    """In a kernel, the stop button waits for the next boundary, as in ranks, so that a checkpoint can follow."""

    def __init__(self) -> None:
        self._serials, self._shell = itertools.count(1), notebook.shell()
        self._timer: threading.Timer | None = None
        super().__init__()
        current.boundaries = self
        hooks.install()
        if self._shell:
            self._shell.events.register("post_run_cell", self._end_cell)
        else:
            # Unlike atexit, this also runs at the end of a process of mp.spawn.
            multiprocessing.util.Finalize(None, self._end_script, exitpriority=100)

    def put_off_interrupts(self) -> None:
        """For the rest of this cell."""
        is_main = threading.current_thread() is threading.main_thread()
        if self._shell and is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_interrupt)

    @property
    def _is_pausing(self) -> bool:
        return self._timer is not None

    def _hold(self, here: Boundary, follows_step: bool) -> None:
        self._drop_timer()
        self.stopped_at = here
        raise KeyboardInterrupt

    def _on_interrupt(self, *_: object) -> None:
        if self._drop_timer() or not self._is_advancing or self.is_loop_over or current.boundaries is not self:
            raise KeyboardInterrupt
        self._timer = threading.Timer(_STOP_SECONDS, _interrupt_main_thread)
        self._timer.start()

    def _drop_timer(self) -> bool:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
        return bool(timer)

    def _end_cell(self, result: Any) -> None:
        self._drop_timer()
        if signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self._end(result is None or not result.success)
        finally:
            self.begin(next(self._serials))

    def _end_script(self) -> None:
        self._end(hasattr(sys, "last_value") or sys.exc_info()[1] is not None)

    def _end(self, has_failed: bool) -> None:
        with fail_soft("save a checkpoint"):
            self._catch_up()
            if self.listener and current.boundaries is self and self.listener.end(has_failed):
                self.listener.save_at_end()


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or os.getpid(), signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)
