"""What `Group` and the magics do with a group: run code, and push and pull values.

    a cell's thread ── submit ──> event loop ── request.py ══ rank_handle.py ══ ranks
          │                            └─ after a fault: recovery_request.py
          └─ waits on the future <── updates.py: output and statuses

Each command is a few requests in a row: follow the kernel's environment, compare and send variables, run, pull.
Users' values and the screen belong to the cell's thread, and the group's state to the event loop.
During a background run, a command either waits for its end, or has its requests nested in it at a step boundary.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch
import xxhash

from .._data import cell_state
from .._introspect import assignments, cell_sources, notebook, user_modules
from .._introspect.cell_reads import Reads, find_reads, plain_python
from .._monitor.aggregate.run import Run
from .._monitor.doctor import doctor
from .._protocol import event_loop
from .._protocol import messages as m
from .._serialization import receivers, return_values
from .._serialization.environment import kernel_state
from ..errors import NbddpError, OptionError, RankError, SendError
from . import after_training, error_report, health, open_groups, post_mortem, recovery_request, stop_button, view
from .background_run import BackgroundRun
from .launch import node, start
from .launch.host_options import HostOptions
from .launch.placement import Placement
from .outcome import Outcome
from .replacement import Replacement
from .request import PendingRequest, RequestOptions
from .states import GroupState, RankState
from .variables import during_run, pull, stale_copies
from .variables.name_rules import Ranks, check_name
from .variables.stale_copies import StaleCheck
from .variables.sync import VariableSync
from .view import View

# For so long an ordinary cell waits to hear whether its variables are out of date.
_STALE_SECONDS = 10.0
_PAUSING = frozenset({"breakpoint", "input", "getpass", "set_trace", "pdb"})


class Controller:
    """Starts a group, which ends when this is closed or collected."""

    # Whether the ranks get more than one call, and so recover from faults.
    lasting = True

    def __init__(self, where: Placement | HostOptions) -> None:
        self._lock = threading.Lock()
        self._timeout: float | None = None
        self._cells = cell_state.EpochRegistry()
        # What the last code could read, for an answer that comes late, and what the background run can.
        self._last_reads = self._background_reads = (Reads(), frozenset[str]())
        self.background: BackgroundRun | None = None
        # The user's modules that the ranks have imported, and those that they have yet to reload.
        self._ranks_modules: dict[str, tuple[str, int | None]] = {}
        self._reloaded: list[str] = []
        # The kernel's state as last read, by the epoch of that reading.
        self._captured: dict[object, kernel_state.KernelState] = {}
        with stop_button.debounced(), contextlib.ExitStack() as on_failure:
            with contextlib.closing(view.factory()) as shown:
                self.group = start.start_group(where, shown)
                on_failure.callback(start.close_group, self.group, gently=False)
                if self.lasting:
                    start.await_join(self.group, shown)
            self._modules = user_modules.Watcher()
            self.placement = self.group.hosts.placement
            # Through a proxy, so that dropping a Group ends its ranks at once.
            self.variables = VariableSync(self.placement.size, len(set(self.placement.gpus)), weakref.proxy(self))
            # The kernel's state as the ranks have it.
            self._at_start = self._followed = kernel_state.KernelState(self.group.hosts.environment)
            self._replacement = Replacement(self.group, self.variables, weakref.proxy(self))
            self._finalizer = weakref.finalize(self, start.close_group, self.group)
            open_groups.add(self.variables.table, self._finalizer)
            on_failure.pop_all()

    def call(
        self, call: Mapping[str, Any], *, ranks: Iterable[int] | None, timeout: float | None, background: bool = False
    ) -> Any:
        """`call` has the function and its arguments. Returns the ranks' results, or in the `background` a future."""

        def results(answers: Mapping[int, m.Done]) -> list[Any]:
            payloads = [answers[rank].value for rank in sorted(chosen)]
            return [payload and return_values.unpack_result(payload)[0] for payload in payloads]

        chosen = self._chosen(ranks)
        with self._command(timeout) as shown:
            self._prepare(shown)
            reachable = self.variables.send(shown, pushed={m.CALL: call}, ranks=chosen)
            touched, may_pause = reachable if self.lasting else None, not _PAUSING.isdisjoint(reachable)
            job = m.Call(self.variables.table.shared_names(), self.next_cell(), touched, may_pause)
            run = self._begin_run(chosen, Reads(), reachable, shown)
            return self._run(job, chosen, shown, results, background=background, run=run)

    def execute(
        self,
        code: str,
        label: str,
        *,
        ranks: Iterable[int] | None = None,
        timeout: float | None = None,
        output: str = "grouped",
        pushed: dict[str, object] | None = None,
        epoch: object = None,
        is_cell: bool = False,
        name: str | None = None,
        background: bool = False,
        now: bool = False,
    ) -> bool:
        """Returns False, and does nothing, if it is to run `now` and the background run ends first."""
        chosen = self._chosen(ranks)
        filename = f"<ddp-{xxhash.xxh3_64_hexdigest((label + code).encode(errors='replace'))}>"
        source = cell_sources.CellSource(filename, label, tuple(f"{line}\n" for line in code.split("\n")))
        cell_sources.install(source)
        reads = find_reads(plain_python(code))
        with self._command(timeout, steers=now) as shown:
            if now and not self.background:
                return False
            self._prepare(shown, code, epoch)
            reachable = self.variables.send(shown, reads=reads, pushed=pushed, epoch=epoch)
            contested = self.variables.table.contested_in_ranks(reads.binds)
            touched = reachable.union(reads.names, reads.binds)
            # A nested cell has the run's seeds, and leaves those of later cells as they would be without it.
            seeds = None if self.background else self.next_cell()
            may_pause = not _PAUSING.isdisjoint(touched.union(reads.attributes, *reads.deferred.values()) - reads.binds)
            job = m.Execute(code, source, contested, is_cell, seeds, notebook.futures(), touched, may_pause)
            run = self._begin_run(chosen, reads, reachable, shown)
            self._run(job, chosen, shown, lambda _: None, name, background=background, run=run, output=output)
            return True

    def wait(self, **how: bool) -> None:
        """For the end of the background run, if there is one. See `BackgroundRun.wait`."""
        if run := self.background:
            with contextlib.closing(view.factory()) as shown:
                run.wait(shown, **how)
            with self.uninterrupted():
                self._take_answers()

    def push(self, values: dict[str, object]) -> None:
        for name in values:
            check_name(name)
        with self._command(steers=True) as shown:
            if any(not self.group.ranks[rank].exit for rank in self.group.to_replace - self.group.newcomers):
                health.require_ready(self.group)  # Only a cell ends a rank that lives.
            self._prepare(shown)
            self.variables.send(shown, pushed=values)

    def take_over(self, old: Controller) -> None:
        """Give these new ranks the variables of another group's. If that fails, those are as they were."""
        with old._command() as shown:
            if not old.group.trouble:
                old._recover(shown)
            saved = old._replacement.export_all(self.placement.size, shown)
        # What the ranks' objects are known by must stay unique.
        self.group.serials, self._cells = old.group.serials, old._cells
        with self._command() as shown:
            self._prepare(shown)
            try:
                self._replacement.import_all(saved, old.variables, shown)
            except torch.OutOfMemoryError:
                old._replacement.park(shown)
                self._replacement.import_all(saved, old.variables, shown)
        # They now have the old ranks' settings and streams, so what the kernel has changed since is still to be sent.
        then, now = old._followed, self._followed
        seeds = {name: seed for name, seed in now.seeds.items() if then.seeds.get(name, seed)[1] == seed[1]}
        self._followed = replace(now, folder=then.folder, path=then.path, torch=then.torch, seeds=seeds)

    def pull(
        self, names: Sequence[str], rank: int | None, *, bind: bool, timeout: float | None = None, epoch: object = None
    ) -> dict[str, Any]:
        for name in names:
            check_name(name)
        if rank is not None:
            self._chosen([rank])
        with self._command(timeout, steers=True) as shown:
            # Sharded values need the process group. But a recovery that keeps failing must not block the pull.
            if not self.group.trouble:
                self._recover(shown)
            pulling = pull.VariablePull(self.group, self.variables, self.ask, shown, epoch)
            if bind and self._is_ready() and (first := pulling.to_send_first(names)).names:
                try:
                    self._prepare(shown)
                    self.variables.send(shown, reads=first, epoch=epoch)
                except (RankError, SendError) as error:  # Nothing may keep a model in the ranks.
                    shown.note(f"The kernel's changes could not be sent before the pull: {str(error).splitlines()[0]}")
            return pulling.run(names, rank, bind)

    def debug(self, serial: int, rank: int | None) -> bool:
        """See `post_mortem.Debuggable`."""
        if self.group.is_closed:
            return False
        with self._command(steers=True) as shown:
            free = self.group.in_state(RankState.IDLE) + self.group.in_state(RankState.PAUSED)
            if not (ranks := set(free) - self.group.silent - self.group.newcomers):
                return False
            if rank is not None and rank not in ranks:
                shown.note(f"Rank {rank} is dead or does not answer, so this is rank {min(ranks)}.")
            job = m.PostMortem(serial, rank if rank in ranks and rank is not None else min(ranks))
            self.variables.table.runs += 1  # The user can change anything there.
            answers = self.ask(dict.fromkeys(ranks, job), shown, independent=True)
            for line in {done.failure.headline for done in answers.values() if done.failure}:
                shown.note(line.removeprefix("nbddp.NbddpError: ").replace("breakpoint()", "%debug"))
            return True

    def stale_check(self, cell: str) -> Callable[[], None] | None:
        """Before an ordinary cell. Returns what to call after it, unless it uses nothing that the ranks can change."""
        table = self.variables.table
        if not self.background:
            check = stale_copies.check_for(table, plain_python(cell))
            return functools.partial(self._finish_stale_check, check) if check else None
        names = during_run.stale_names(table, plain_python(cell))
        return lambda: view.factory().note(line) if (line := during_run.stale_line(table, names)) else None

    def _finish_stale_check(self, check: StaleCheck) -> None:
        """Ranks that cannot answer at once are left alone."""

        def inspect(job: m.Inspect) -> dict[int, m.Inspection]:
            jobs = dict.fromkeys(self.variables.table.everyone, job)
            future, deadline = self.submit(jobs, RequestOptions(independent=True)), time.monotonic() + _STALE_SECONDS
            future.add_done_callback(self.group.updates.wake)
            self.group.updates.show_until(lambda: future.done() or time.monotonic() > deadline, shown)
            return {rank: done.value for rank, done in future.result(0).done.items() if done.value}

        if self._is_ready() and not self._lock.locked() and not self.background:
            with self._command() as shown:
                for line in check.lines(inspect):
                    shown.note(line)

    @property
    def is_beyond_repair(self) -> bool:
        """Whether nothing is left of any rank."""
        return all(each.exit for each in self.group.ranks) and not self._replacement.has_saved

    def held_by(self, rank: int, names: Iterable[str]) -> list[str]:
        """Those of the names that the rank has been sent or has assigned."""
        states = {name: record.state for name in names if (record := self.variables.table.records.get(name))}
        return [name for name, state in states.items() if rank in state.own | state.copies]

    def close(self) -> None:
        if self._finalizer.alive:
            with stop_button.debounced():
                start.close_group(self.group)
            self._finalizer.detach()
        self.variables.table.clear()

    # --- Requests ---

    def submit(self, jobs: Mapping[int, m.Job], options: RequestOptions) -> Future[Outcome]:
        """Give each rank its job. After a fault, the future also waits for the recovery."""

        async def run() -> Outcome:
            paused = self.background if self.group.on_paused_event else None
            outcome = await PendingRequest(self.group, jobs, options).run()
            if not paused:
                return await self._follow_up(outcome)
            if outcome.stopped:
                outcome.aftermath = await paused.after_nested_fault(outcome)
            return outcome

        return event_loop.submit(run())

    def ask(self, jobs: Mapping[int, m.Job], shown: View, **options: Any) -> dict[int, m.Done]:
        """Submit, wait, and return the answers. Raises the one error if that goes wrong."""
        chosen = RequestOptions(self._timeout, **options)
        with self.uninterrupted():
            outcome = self._wait(self.submit(jobs, chosen), shown)
            self._take_answers()
            return self._answers(outcome, chosen)

    async def _follow_up(self, outcome: Outcome) -> Outcome:
        if outcome.stopped and self.lasting:
            outcome.aftermath = await recovery_request.after_fault(self.group, outcome)
        return await after_training.finish(self.group, outcome, self.lasting)

    def _answers(self, outcome: Outcome, options: RequestOptions) -> dict[int, m.Done]:
        if not outcome.stopped:
            return outcome.done
        options.run.was_stopped = True
        why_absent = self.variables.table.why_absent
        error = error_report.error_for(outcome, self.group.name, self.variables.unsent, why_absent)
        raise post_mortem.linked(error, self, outcome.serial) if outcome.ran_code else error

    def next_cell(self) -> cell_state.CellSeeds:
        return self._cells.next_cell(self._followed.seeding)

    def catch_up(self, ranks: Ranks, shown: View) -> dict[int, m.Job]:
        """The jobs with which new processes follow the kernel as far as the other ranks have."""
        jobs = self.group.hosts.follow(kernel_state.changes(self._at_start, self._followed), "", shown)
        first = next(self.group.serials) * self.placement.size
        return {rank: m.Follow(job.changes, first + rank) for rank, job in jobs.items() if rank in ranks}

    def uninterrupted(self) -> contextlib.AbstractContextManager[Any]:
        return self.group.updates.uninterrupted()

    # --- The steps of a command ---

    @contextlib.contextmanager
    def _command(self, timeout: float | None = None, *, steers: bool = False) -> Iterator[View]:
        """`timeout` is for each request by itself. If there still is a background run inside, it is paused."""
        check_timeout(timeout)
        if self.group.is_closed:
            raise NbddpError("This group is closed.")
        with stop_button.debounced(), contextlib.ExitStack() as stack:
            with self.uninterrupted():
                if not self._lock.acquire(blocking=False):
                    raise NbddpError("This group is busy with a call from another thread.")
                stack.callback(self._lock.release)
                self._timeout = timeout
                # Now, or an assignment earlier in this cell would count as later than the command.
                if assigned := assignments.take():
                    open_groups.notice(assigned)
                self._take_answers()
            shown = stack.enter_context(contextlib.closing(view.factory()))
            if run := self.background:
                if not (steers and stack.enter_context(run.paused(shown))):
                    run.wait(shown, says_so=not steers)
                self._take_answers()
            try:
                with receivers.towards(self.group.hosts.receivers(shown)):
                    yield shown
            except node.NodeUnreachable as trouble:
                health.require_ready(self.group)
                raise NbddpError(str(trouble)) from None

    def _is_ready(self) -> bool:
        return self.group.is_whole and self.group.state is GroupState.READY

    def _wait(self, future: Future[Outcome], shown: View) -> Outcome:
        return self.group.updates.wait(future, shown, self.group.interrupt)

    def _recover(self, shown: View) -> None:
        if self.group.state is GroupState.FAULTED:
            with self.uninterrupted():
                for line in self._wait(event_loop.submit(recovery_request.recover(self.group)), shown).aftermath:
                    shown.note(line)

    def _make_ready(self, shown: View) -> None:
        if self.group.to_replace and self.group.is_connected:
            self._replacement.run(shown)
        self._recover(shown)
        health.require_ready(self.group)

    def _prepare(self, shown: View, code: str = "", epoch: object = None) -> None:
        """Make the ranks ready to run `code`, or raise with the reason why they cannot."""
        self._make_ready(shown)
        hosts = self.group.hosts
        if self.background:  # The kernel's settings, seeds and modules must not change under a running loop.
            if jobs := hosts.follow(kernel_state.Changes(), code, shown):
                self.ask(jobs, shown)
            return
        now = hosts.capture(self._captured.get(epoch))
        self._captured = {} if epoch is None else {epoch: now}
        # Kept until the ranks are asked, since the watcher tells of each only once.
        self._reloaded += self._modules.look() + self._modules.edited(self._ranks_modules)
        changes = kernel_state.changes(self._followed, now, user_modules.reloads(list(dict.fromkeys(self._reloaded))))
        if jobs := hosts.follow(changes, code, shown):
            self._reloaded = []
            self.ask(jobs, shown)
            self._followed = now
            hosts.followed()

    def _begin_run(self, ranks: Ranks, reads: Reads, reachable: frozenset[str], shown: View) -> Run:
        self._last_reads = reads, reachable
        self.variables.about_to_run(reads, reachable)
        if self.background:
            doctor.forget_replicas()
        return Run({rank: self.group.ranks[rank].hostname for rank in sorted(ranks)}, self.placement.size)

    def _run(
        self,
        job: m.Execute | m.Call,
        ranks: Ranks,
        shown: View,
        results: Callable[[Mapping[int, m.Done]], Any],
        name: str | None = None,
        *,
        background: bool,
        **options: Any,
    ) -> Any:
        """Returns the `results` of the ranks' answers, or in the `background` a future of them."""
        jobs, chosen = dict.fromkeys(sorted(ranks), job), RequestOptions(self._timeout, **options)
        if not background:
            with shown.following(chosen.run, name):
                answers = self.ask(jobs, shown, **options)
            return results(answers)
        reads, _ = self._background_reads = self._last_reads
        with self.uninterrupted():
            in_use = (job.touched or frozenset()).union(*reads.deferred.values())
            self.variables.table.begin_background_run(in_use, reads.binds)
            run = self.background = BackgroundRun(self.group, jobs, chosen, self._follow_up)
            run.show(shown.detached(run.interrupt), name, lambda outcome: results(self._answers(outcome, chosen)))
            return run.result

    def _take_answers(self) -> None:
        run = self.background
        is_over = run and run.is_over  # Before the answers are taken, since its last ones may be on their way.
        while self.group.answers:
            rank, done = self.group.answers.popleft()
            self._ranks_modules = done.modules | self._ranks_modules
            self._cells.hear(done.serial, done.epochs)
            if done.assigned:
                is_runs = run is not None and done.serial == run.serial
                reads = self._background_reads if is_runs else self._last_reads
                self.variables.assigned(rank, done.assigned, *reads, in_background=is_runs)
        if is_over:
            self.background = None
            self.variables.table.end_background_run()
            self.variables.table.runs += 1  # It has gone on since the kernel last looked.

    def _chosen(self, ranks: Iterable[int] | None) -> Ranks:
        everyone = frozenset(range(self.placement.size))
        chosen = everyone if ranks is None else frozenset(ranks if isinstance(ranks, Iterable) else [ranks])
        if not chosen or not chosen <= everyone:
            raise OptionError(f"The ranks are 0 to {len(everyone) - 1}, but {list(chosen)} was asked for.")
        return chosen


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= math.inf):
        raise OptionError(f"The timeout must be a number of seconds above 0, but is {timeout!r}.")
