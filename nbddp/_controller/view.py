"""Where a request's output and progress are shown. The extension puts a notebook's view in place of this one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from .. import _settings
from .._monitor.aggregate import run as runs
from .._monitor.aggregate import text
from .._monitor.aggregate.console import ConsoleView
from .._protocol.messages import Display, Output, Text


class View(ConsoleView):
    """Plain text, for scripts and terminals."""

    def output(self, item: Output) -> None:
        if isinstance(item, Text):
            self.write(item.stream, item.text)
        elif isinstance(item, Display) and not item.update:
            self.write("stdout", f"{item.data.get('text/plain', '')}\n")

    @contextlib.contextmanager
    def following(self, run: runs.Run) -> Iterator[None]:
        """Around the ranks' run of users' code. At its end come the summary and the doctor's findings."""
        run.become_last()
        self.follow(run)
        try:
            yield
        finally:
            run.conclude()
            self.close()
            self._say(run.findings)

    def diagnosis(self) -> None:
        """Show the last run's findings in full."""
        run = runs.last
        if not _settings.doctor() and not (run and run.has_doctor):
            print("The doctor is off, since NBDDP_DOCTOR is 0.")
        elif run is None:
            print("Nothing has run yet that the doctor could look at.")
        else:
            print(text.diagnosis(run.findings, run.coverage, run.failures))


factory: Callable[[], View] = View
