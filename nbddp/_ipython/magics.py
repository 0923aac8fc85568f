"""`%%ddp` and `%ddp`."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from .._controller import view
from .._controller.stop_button import debounced, interrupt
from .._controller.variables.name_rules import check_name
from .._fail_soft import fail_soft
from .._introspect import notebook
from .._monitor.aggregate import kept_runs
from .._serialization import frameworks
from ..errors import NbddpError, OptionError
from . import error_display, options
from .activity import Activity
from .cell_outputs import BackgroundCell, OutputNames

if TYPE_CHECKING:
    from .._controller.controller import Controller

_WAITS = re.compile(r"^\s*%ddp\s+wait\b", re.MULTILINE)


@magics_class
class DdpMagics(Magics):
    def __init__(self, shell: Any, activity: Activity) -> None:
        super().__init__(shell)
        self._activity = activity
        self._group: Controller | None = None
        # As the user gave them, so that `restart` can keep them.
        self._options: dict[str, Any] = dict.fromkeys(options.START_OPTIONS)
        # Whether a start with those was interrupted or failed. A cell must then not start other ranks.
        self._is_start_unfinished = False
        self._stale_check: tuple[Controller, Callable[[], None]] | None = None
        self._background: BackgroundCell | None = None
        activity.before_cell, activity.after_cell = self._before_cell, self._after_cell

    @no_var_expand
    @cell_magic("ddp")  # type: ignore[arg-type]
    def run_on_ranks(self, line: str, cell: str) -> None:
        """Run this cell on every rank, starting the ranks if there are none.

        The names that the cell reads are sent from the kernel, and the ranks keep
        their variables for the next %%ddp cell. torch.distributed is ready to use.

            %%ddp -n 2 -o model
            model = nbddp.wrap(model)
            ...

        Options:
          -n N                 Number of ranks. Default: one for each GPU, else 2.
          --devices 0,1|cpu    A GPU for each rank, counted within CUDA_VISIBLE_DEVICES.
                               Repeat one to share it: 0,0.
          --backend nccl|gloo  Default: nccl if each rank has its own GPU, else gloo.
          -i a,b               Push these names first, replacing the ranks' values.
          -o a,b               Pull these names from rank 0 afterwards, also after an interrupt.
          --ranks 0,1          Run on these ranks only.
          --timeout SECONDS    Stop the cell after this long. Default: no limit.
          --output MODE        grouped: rank 0 live, the others at the end (default);
                               live: all as it comes; rank0: only rank 0.
          --name NAME          Name this run, for %ddp show and nbddp.history.
          --background         Return at once, and leave the ranks running. The next
                               %%ddp cell waits for them, unless it has --now.
          --now                Run between two steps of the background run, which then goes on.

        See %ddp? for several machines, and for stopping, pushing and pulling.
        """
        with self._command():
            given = options.parse_cell(self._expanded(line))
            for name in given.outputs:
                check_name(name)
            if given.name is not None:
                kept_runs.check_name(given.name)
            # The first line is kept, so that line numbers are those of the cell. Another cell magic must come first.
            code = cell if cell.lstrip().startswith("%%") or cell[:1] in " \t" else f"# %%ddp\n{cell}"
            error_display.check_syntax(self.shell, code, self._activity.number or 0)
            if (earlier := self._background) and not (given.now and earlier.is_going):
                self._check_options(given)  # Now, and not after hours of waiting.
                earlier.wait_before_cell()
            pushed = _kernel_values(given.inputs)
            group = self._running(given, for_cell=True)
            label, epoch = self._activity.label, self._activity.epoch
            outputs = OutputNames(group, given.outputs, min(given.ranks or [0]), given.timeout, epoch)
            execute = functools.partial(
                group.execute,
                code,
                label,
                ranks=given.ranks,
                timeout=given.timeout,
                output=given.output,
                pushed=pushed,
                is_cell=True,
                name=given.name,
            )
            with self._in_background(outputs, label) if given.background else outputs.pulled_after():
                if given.now and earlier and group.background:
                    if execute(now=True):
                        return
                    earlier.wait_before_cell()
                if given.now:
                    view.factory().note("No background run is going, so this runs as any %%ddp cell.")
                execute(epoch=epoch(), background=given.background)

    @no_var_expand
    @line_magic("ddp")  # type: ignore[arg-type]
    def manage_ranks(self, line: str) -> None:
        """Start, inspect and stop the ranks that %%ddp cells run on, and move values.

        %ddp start [-n N] [--devices 0,1|cpu] [--backend nccl|gloo]
            Start the ranks. By default there is one for each GPU, else 2.
        %ddp start --hosts a,b [--launcher 'ssh {host}'] [--listen ADDRESS[:PORT]] [-n N ...]
            Start N ranks on each of these machines, with torchrun.
        %ddp start --nnodes M [--listen ADDRESS[:PORT]] [-n N ...]
            Print the command to run on each of M machines, and wait for them.
        %ddp status
            Show each rank's host, pid, device, memory and state. So does a bare %ddp.
        %ddp push a b
            Send these names now, replacing the ranks' values.
        %ddp pull a b [--rank R | --all]
            Bring rank 0's values into the kernel; or rank R's; or a list by rank.
            During a background run, push and pull act between two of its steps.
        %ddp wait
            Wait for the background run, pull its -o names, and raise its error.
        %ddp interrupt
            Stop the background run as the stop button would, and wait for that.
        %ddp runs
            List the runs that trained, logged or failed.
        %ddp show [RUN ...]
            Show a run again, by name or number, or else the latest. For several, compare their curves.
        %ddp doctor
            Show the last run's findings in full, and what each loader covered.
        %ddp restart [--keep] [options of start]
            Replace the ranks with new ones. Their variables are lost, unless --keep carries them over.
        %ddp stop
            End the ranks. Their variables are lost.
        %ddp check [-n N] [--devices 0,1|cpu] [--backend nccl|gloo]
            Test this machine on ranks of its own, and name the fix for each failure.

        See %%ddp? for running a cell.
        """
        with self._command():
            command, given = options.parse_line(self._expanded(line))
            if self._background and command not in ("wait", "interrupt", "stop", "restart"):
                self._background.tell_if_over()
            if command == "start":
                print(f"{self._running(given).placement}.")
            elif command == "restart":
                print(f"{self._restart(given, keep=given.keep).placement}.")
            elif command == "stop":
                self._is_start_unfinished = False
                self.stop()
            elif command == "status" and self._group:
                from .._controller.health import status_table

                print(status_table(self._group.group))
            elif command == "status":
                print("No ranks are running.")
            elif command == "doctor":
                view.factory().diagnosis()
            elif command == "wait" and self._background:
                self._background.wait()
            elif command == "interrupt":
                self._interrupt_background(ranks_stay=True)
            elif command == "runs":
                view.factory().list_runs()
            elif command == "show":
                view.factory().show_runs(given.runs)
            elif command == "check":
                from .._check.watchdog import check

                check(given.nprocs, given.devices, given.backend, in_notebook=True)
            elif command == "push":
                values = _kernel_values(given.names)
                self._existing().push(values)
            elif command == "pull":
                self._existing().pull(given.names, None if given.all else given.rank or 0, bind=True)

    @property
    def group(self) -> Controller | None:
        return self._group if self._group and not self._group.group.is_closed else None

    def _before_cell(self, cell: str) -> None:
        self._stale_check = None
        with contextlib.suppress(KeyboardInterrupt), fail_soft("take the results of the background run"):
            if self._background and not _WAITS.search(cell):
                self._background.tell_if_over()
        with fail_soft("tell whether the kernel's variables are out of date"):
            if self._group and (check := self._group.stale_check(cell)):
                self._stale_check = self._group, check

    def _after_cell(self, error: BaseException | None) -> None:
        with fail_soft("tell whether this error comes from the lack of ranks"):
            if error is not None and not isinstance(error, NbddpError) and (line := frameworks.advice_after(error)):
                view.factory().note(line)
        pending, self._stale_check = self._stale_check, None
        with contextlib.suppress(KeyboardInterrupt), fail_soft("tell whether the kernel's variables are out of date"):
            if pending and pending[0] is self._group:
                pending[1]()

    @contextlib.contextmanager
    def _in_background(self, outputs: OutputNames, label: str) -> Iterator[None]:
        try:
            yield
        finally:  # A press of stop can come just after the run has begun.
            if run := outputs.group.background:
                self._background = BackgroundCell(run, outputs, label)

    def _interrupt_background(self, *, ranks_stay: bool = False) -> None:
        """Also before the ranks end, so that its checkpoint is written and its `-o` names are pulled."""
        if self._background and self._group and not self._group.group.is_closed:
            self._background.interrupt(ranks_stay=ranks_stay)

    def stop(self) -> None:
        self._interrupt_background()
        if self._group:
            self._group.close()
        self._group = self._background = None

    @contextlib.contextmanager
    def _command(self) -> Iterator[None]:
        """Around each magic: finish a stop that was cut short, and keep errors brief."""
        try:
            with debounced(in_cell=hasattr(self.shell, "kernel")):
                if self._group and self._group.group.is_closed:
                    self.stop()
                yield
        except OptionError as error:
            raise UsageError(str(error)) from None

    def _existing(self) -> Controller:
        if self._group is None:
            raise OptionError("No ranks are running. Start them with `%ddp start` or a %%ddp cell.")
        return self._group

    def _expanded(self, line: str) -> str:
        """As IPython would expand variables in a magic's line, with the locals of the magic's caller."""
        assert self.shell
        if not re.search("[${}]", line):
            return line
        # IPython 7 and Colab's shell each put more frames between a magic and its caller.
        between = ("nbddp", "IPython", "decorator", "google")
        packages = (f.f_globals.get("__name__", "").partition(".")[0] for f, _ in traceback.walk_stack(sys._getframe()))
        depth = next((n for n, package in enumerate(packages, 1) if package not in between), 0)
        return options.expand_around_placeholder(line, functools.partial(self.shell.var_expand, depth=depth))

    def _running(self, given: Namespace, *, for_cell: bool = False) -> Controller:
        asked = _start_options(given)
        if self._group is None:
            if for_cell and self._is_start_unfinished and set(asked.values()) == {None}:
                view.factory().note(
                    f"The last start did not finish, so it runs again: {options.as_line(self._options)}."
                )
                asked = self._options
            return self._start(asked)
        if self._group.is_beyond_repair:
            view.factory().note("All ranks had died, so new ones start.")
            return self._restart(given)
        self._check_options(given)
        return self._group

    def _check_options(self, given: Namespace) -> None:
        group = self._group
        if (
            group
            and not group.is_beyond_repair
            and options.contradicts(_start_options(given), self._options, group.placement)
        ):
            raise OptionError(
                f"The running group is {group.placement}. `%ddp restart` with these options replaces it, "
                "and loses the ranks' variables unless you add `--keep`."
            )

    def _restart(self, given: Namespace, *, keep: bool = False) -> Controller:
        chosen = options.for_restart(_start_options(given), self._options)
        if not (keep and (old := self._group)) or old.is_beyond_repair:
            if keep:
                view.factory().note("No ranks were running, so there were no variables to keep.")
            return self._start(chosen)
        from .._controller.controller import Controller
        from .._controller.launch.start import choose_where

        unchanged = f"Nothing was restarted: the group is still {old.placement}, with its variables."
        where, new = choose_where(**chosen), None
        self._interrupt_background()
        try:
            new = Controller(where)
            new.take_over(old)
            self._group, self._options = new, chosen
        except KeyboardInterrupt:
            raise interrupt(*[unchanged] * (self._group is old)) from None
        except NbddpError as error:
            error.args = (f"{error}\n{unchanged}",)
            raise
        finally:
            if unused := new if self._group is old else old:
                unused.close()
        return new

    def _start(self, chosen: dict[str, Any]) -> Controller:
        try:
            # Not at the top, since it would double the time that loading the extension takes.
            from .._controller.controller import Controller
            from .._controller.launch.start import choose_where

            where = choose_where(**chosen)  # First, since bad options must not cost the running ranks.
            self.stop()
            self._group = Controller(where)
        except BaseException as error:
            if self._group and not self._group.group.is_closed:
                if isinstance(error, KeyboardInterrupt):
                    raise interrupt(f"Nothing was restarted: the group is still {self._group.placement}.") from None
            elif not isinstance(error, OptionError):
                self._options, self._is_start_unfinished = chosen, any(chosen.values())
            raise
        self._options, self._is_start_unfinished = chosen, False
        return self._group


def _start_options(given: Namespace) -> dict[str, Any]:
    return {name: getattr(given, name) for name in options.START_OPTIONS}


def _kernel_values(names: list[str]) -> dict[str, object]:
    for name in names:
        check_name(name)
        if notebook.lookup(name) is notebook.MISSING:
            raise OptionError(f"The kernel has no variable `{name}`.")
    return {name: notebook.lookup(name) for name in names}
