"""Where a request's output and progress are shown. The extension puts a notebook's view in place of this one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from .. import _settings
from .._fail_soft import fail_soft
from .._monitor.aggregate import run_table, text
from .._monitor.aggregate.console import ConsoleView
from .._monitor.aggregate.kept_runs import NONE_YET, KeptRun, store
from .._monitor.aggregate.run import Run
from .._monitor.aggregate.transcript import Transcript
from .._protocol.output_messages import Display, Output, Text
from .._wording import some

# Each is a message, and the server drops those beyond 1,000 a second.
_MOST_ITEMS = 500


class View(ConsoleView):
    """Plain text, for scripts and terminals. A subclass that shows output in another way overrides `_show`."""

    def __init__(self, *, in_background: bool = False) -> None:
        super().__init__(in_background=in_background)
        self._transcript = Transcript()

    def detached(self, on_stop: Callable[[], None]) -> View:
        """Call this in the cell's thread. One other thread then drives the view that it returns, and closes it.

        All that it shows stays under this cell. Its stop button calls `on_stop`, from any thread.
        """
        return View(in_background=True)

    def output(self, item: Output) -> None:
        self._transcript.add(item)
        self._show(item)

    def note(self, line: str) -> None:
        self.output(Text("stderr", f"nbddp: {line}\n"))

    @contextlib.contextmanager
    def following(self, run: Run, name: str | None = None) -> Iterator[None]:
        """Around the ranks' run of users' code, whose error is the exception that leaves the block.

        At its end come the summary and the doctor's findings.
        """
        kept, error = KeptRun(run, name, in_background=self._in_background, transcript=self._transcript), None
        try:
            self.follow(kept)
            with fail_soft("keep the run"):
                store.begin(kept)
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                run.conclude()
            finally:  # After a press of stop too, or it would be listed as running for good.
                with fail_soft("keep the run"):
                    store.end(kept, error)
                del error  # Its traceback has this frame.
            self.close()
            self._say(run.findings)

    def list_runs(self) -> None:
        print(run_table.table(store.all(), store.dropped))

    def show_runs(self, words: Sequence[str]) -> None:
        """Show one run again, by default the latest, or compare several."""
        runs = list(dict.fromkeys(map(store.find, words))) if words else list(filter(None, [store.latest()]))
        if not runs:
            print(NONE_YET)
        elif len(runs) > 1:
            self._compare(runs)
        else:
            later = [kept.label for kept in store.all() if kept.latest_at > runs[0].latest_at and not kept.has_worked]
            if later and not words:
                self.note(f"Later, but without training or logging: {some(later[::-1], 3)}. `%ddp runs` lists all.")
            self._show_again(runs[0])

    def diagnosis(self) -> None:
        """Show the last run's findings in full."""
        kept = store.latest_examined()
        if not _settings.doctor() and not (kept and kept.run.has_doctor):
            print("The doctor is off, since NBDDP_DOCTOR is 0.")
        elif kept is None:
            print("Nothing has run yet that the doctor could look at.")
        else:
            print(text.diagnosis(kept.run.examine(now=True), kept.run.coverage, kept.run.failures))

    def _show(self, item: Output) -> None:
        if isinstance(item, Text):
            self.write(item.stream, item.text)
        elif isinstance(item, Display) and not item.update:
            self.write("stdout", f"{item.data.get('text/plain', '')}\n")

    def _show_again(self, kept: KeptRun) -> None:
        self._show_dashboard(kept)
        for item in kept.transcript.items(_MOST_ITEMS):
            # Without its id, or it would replace the original too.
            self._show(Display(item.data, item.metadata) if isinstance(item, Display) else item)
        if kept.is_trimmed:
            self.note("To save memory, this run's output and records were dropped.")
        self._say(kept.run.findings)
        if kept.error:
            self._show_error(kept.error)

    def _show_dashboard(self, kept: KeptRun) -> None:
        print(run_table.heading(kept), *text.lines(kept.snapshot()), sep="\n")

    def _show_error(self, error: str) -> None:
        self.write("stderr", f"{run_table.without_colours(error)}\n")

    def _compare(self, runs: Sequence[KeptRun]) -> None:
        print(*text.comparison([(kept.label, kept.snapshot()) for kept in runs]), sep="\n")


factory: Callable[[], View] = View
