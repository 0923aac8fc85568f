"""What follows a `%%ddp` cell's code: pulling its `-o` names, and for a background run, telling how it has ended."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .._controller import view
from .._wording import quoted
from ..errors import NbddpError, RankError

if TYPE_CHECKING:
    from .._controller.background_run import BackgroundRun
    from .._controller.controller import Controller


@dataclass(frozen=True)
class OutputNames:
    group: Controller
    names: list[str]
    rank: int
    timeout: float | None
    epoch: Callable[[], object]

    @contextlib.contextmanager
    def pulled_after(self) -> Iterator[None]:
        """Around the cell's run. They come also after an interrupt, but not after an error."""
        try:
            yield
        except KeyboardInterrupt:
            self._pull_what_there_is()
            raise
        except RankError as error:
            if self.names:
                error.args = (f"{error}\n{_not_pulled(self.names)}",)
            raise
        # A typo in one name must not keep the others from coming.
        there = self.group.held_by(self.rank, self.names)
        for names in filter(None, (there, [name for name in self.names if name not in there])):
            try:
                self.group.pull(names, self.rank, bind=True, timeout=self.timeout, epoch=self.epoch())
            except NbddpError as error:
                if names is there:
                    error.args = (f"{error}\n{_still_in_ranks(self.names)}",)
                raise

    def _pull_what_there_is(self) -> None:
        """The cell may not have come to assign them all."""
        if self.group.background:  # The press has cancelled a wait for that run, or a cell that was nested in it.
            return
        shown, there = view.factory(), self.group.held_by(self.rank, self.names)
        try:
            if there:
                self.group.pull(there, self.rank, bind=True)
                shown.note(f"Pulled {quoted(there)} as of the interrupt.")
        except NbddpError as error:
            shown.note(f"{error}\n{_still_in_ranks(there)}")
        if rest := [name for name in self.names if name not in there]:
            shown.note(_not_pulled(rest))


class BackgroundCell:
    """From a `%%ddp --background` cell until the next one. Its end takes effect only between cells, or in a wait."""

    def __init__(self, run: BackgroundRun, outputs: OutputNames, label: str) -> None:
        self._run, self._outputs, self._label = run, outputs, label
        self._began = outputs.group.variables.table.run_began
        self._is_collected = self._is_told = False
        self._error: BaseException | None = None

    @property
    def is_going(self) -> bool:
        return not self._run.is_over

    def wait(self) -> None:
        """For `%ddp wait`."""
        self._wait()
        if error := self._error:
            self._error = None
            raise error

    def wait_before_cell(self) -> None:
        """The cell must not run after a failure, as in "Run All", unless the user knows of that."""
        self._wait(says_so=True)
        if not self._is_told:
            self.wait()

    def interrupt(self, *, ranks_stay: bool) -> None:
        was_going = self.is_going
        self._wait(stops=True)
        if was_going and isinstance(self._run.error, KeyboardInterrupt):
            lines = getattr(self._run.error, "lines", ()) if ranks_stay else ()
            view.factory().note("\n".join(["Stopped the background run.", *lines]))
        self._tell("")
        self._error = None

    def tell_if_over(self) -> None:
        """Between cells."""
        if self.is_going:
            return
        self._wait()
        self._tell("\n`%ddp wait` raises its error, and `%debug` opens it.")

    def _tell(self, advice: str) -> None:
        if (error := self._error) and not self._is_told:
            self._is_told = True
            vars(sys).update(
                last_type=type(error), last_value=error, last_exc=error, last_traceback=error.__traceback__
            )
            view.factory().note(f"The background run of {self._label} failed: {str(error).splitlines()[0]}{advice}")

    def _still_wanted(self) -> OutputNames:
        """What the kernel has assigned meanwhile is later, as it would be without --background."""
        records, names = self._outputs.group.variables.table.records, self._outputs.names
        later = [n for n in names if (each := records.get(n)) and each.rebound_at >= self._began and each.state.behind]
        if later:
            view.factory().note(
                f"The kernel keeps the {quoted(later)} that it assigned during the background run, in place of the "
                f"run's. Until a %%ddp cell uses it, `%ddp pull {' '.join(later)}` brings the run's."
            )
        return replace(self._outputs, names=[name for name in names if name not in later])

    def _wait(self, **how: bool) -> None:
        was_awaited = self.is_going and not how.get("stops")
        if self._is_collected:
            return
        self._outputs.group.wait(**how)
        self._is_collected = True
        try:
            with self._still_wanted().pulled_after():
                if self._run.error:
                    raise self._run.error
        except NbddpError as error:
            self._error = error
        except KeyboardInterrupt as error:
            # Whoever has stopped the run knows that, but cells that were waiting for it must not go on.
            if error is not self._run.error or was_awaited:
                raise


def _not_pulled(names: list[str]) -> str:
    return f"Nothing was pulled for {quoted(names)}, so the kernel's copy is old. Use `%ddp pull {' '.join(names)}`."


def _still_in_ranks(names: list[str]) -> str:
    others = " `%ddp pull` brings each of the others by itself." if len(names) > 1 else ""
    return f"Nothing was pulled for {quoted(names)}, so the kernel's copy is old. The ranks keep theirs.{others}"
