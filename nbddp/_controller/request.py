"""One request to the ranks, from sending it until every rank has answered, died or been given up on.

RUNNING ── interrupt ──> PAUSING ── all at one step boundary, or not within 5 s ──┐
   └────── failure, death, silence, time limit or deadlock ──────────────────> STOPPING ── all answer ──> FINISHED
                                                                                  ├─ second interrupt: kill the rest
                                                                                  └─ no answer in time: leave them stuck

All of it runs on the event loop. `steerable_request.py` adds PAUSED.
"""

from __future__ import annotations

import asyncio
import math
import operator
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .._monitor.aggregate.run import Run
from .._protocol import event_loop
from .._protocol import messages as m
from .._protocol.keyboard_messages import LeftDebugger, Prompt
from .._protocol.output_messages import Clear, Display, Text
from .._protocol.stop_messages import Abort, NextBoundary, Pause, Paused, Preserved
from .._wording import name_ranks
from ..errors import NbddpError
from . import prompts
from .launch import node
from .outcome import Outcome, StopReason
from .output_order import OutputOrder
from .rank_group import RankGroup
from .rank_handle import ProcessExit, send_jobs
from .states import RequestState, checked
from .stop import deadlock, pause, stall
from .stop.pause import BoundaryPause
from .stop.polls import Polls
from .stop.release import ReleaseControl, Verdict
from .view import View

_TICK = 0.2
_POLL_SECONDS = 1.0
# Once a rank has finished or a deadlock is suspected.
QUICK_POLL_SECONDS = 0.25
# While all loops advance, in case it is only other threads that advance them.
_RARE_POLL_SECONDS = 10.0
# At first while the ranks are being stopped, since they are held until the kernel has seen where they are.
_STOPPING_POLL_SECONDS = 0.02
_POLL_PATIENCE = 2.0
_DEADLOCKED_ROUNDS = 3
# The others may be about to raise the same error, or to print what explains it.
_GRACE_SECONDS = 0.25
# For so long a stop or a recovery ignores further presses, so that impatience does not cost the model.
_PROTECTED_SECONDS = 2.0
# In a cell that may pause, a rank that is about to has this long before another's failure stops it.
_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class RequestOptions:
    timeout: float | None = None
    # Whether that time starts anew whenever the ranks come to another collective.
    restarts_timeout: bool = False
    output: str = "grouped"
    # Whether one rank's failure leaves the others alone.
    independent: bool = False
    # What to show if it takes long, and what to add if it takes very long.
    doing: str = ""
    advice: str = ""
    # For jobs that run users' code.
    run: Run = field(default_factory=lambda: Run({}, 0))


class PendingRequest:
    def __init__(self, group: RankGroup, jobs: Mapping[int, m.Job], options: RequestOptions) -> None:
        self._group, self._jobs, self._job, self._options = group, jobs, jobs[min(jobs)], options
        runs_code = isinstance(self._job, m.Execute | m.Call)
        self._outcome, self._updates = Outcome(next(group.serials), ran_code=runs_code), group.request_updates
        # With the time at which it was entered, and what decides the next step if it is PAUSING or STOPPING.
        self._state, self._since = RequestState.RUNNING, time.monotonic()
        self._started_at = self._since
        self._stage: BoundaryPause | ReleaseControl | None = None
        self._awaited = set(jobs)
        # For a Call with preceding jobs: the lines of each rank that has done them.
        self._loaded: dict[int, tuple[str, ...]] = {}
        self._output = OutputOrder(options.output, 0 if options.output == "rank0" else min(jobs), self._updates.output)
        self._polls = Polls(self._outcome.serial, self._post)
        self._prompts = prompts.PromptQueue(self._post, self._ask_user, getattr(self._job, "first", None))
        # When time was last counted, and when a failure is to stop the ranks that may be paused.
        self._counted_at, self._stop_at = self._since, math.inf
        # Where the ranks are, once that has not changed for long.
        self._stall, self._stalls = "", stall.StallWatch()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def serial(self) -> int:
        return self._outcome.serial

    async def run(self) -> Outcome:
        group, serial = self._group, self._outcome.serial
        # An earlier request is still under way if an error, as from a signal's handler, ended the wait for it.
        async with group.request_lock:
            if group.is_closed:
                raise NbddpError("This group is closed.")
            self._updates.debug(f"request {serial} is {type(self._job).__name__}, for {name_ranks(self._jobs)}")
            self._finished: asyncio.Future[Outcome] = event_loop.get().create_future()
            self._since = self._started_at = self._counted_at = time.monotonic()
            group.on_event = self._hear
            try:
                send_jobs(serial, [(group.ranks[rank], job) for rank, job in self._jobs.items()])
                self._set_timer()
                for handle in group.ranks:
                    if handle.exit:
                        self._hear(handle.rank, handle.exit)
                return await self._finished
            finally:
                group.on_event = None

    def _hear(self, rank: int | None, event: object) -> None:
        self._step(lambda: self._on_event(rank, event) if rank is not None else self._on_error(event))

    def _finish(self, error: Exception | None = None) -> None:
        self._enter(RequestState.FINISHED, self._stage)
        try:
            if isinstance(stage := self._stage, ReleaseControl):
                stage.close()
                self._outcome.aborted |= stage.has_aborted
                self._outcome.beyond_release = stage.beyond_release
            for rank in self._jobs:
                self._group.ranks[rank].give_up()
            self._updates.status("")
            self._output.finish()
        finally:
            self._finished.set_exception(error) if error else self._finished.set_result(self._outcome)

    def _step(self, handle: Callable[[], None]) -> None:
        if self._finished.done():
            return
        try:
            self._count_time()
            handle()
            self._advance(time.monotonic())
            is_over = not self._awaited and not self._may_have_left_collectives()
        except Exception as error:  # A bug here must end the cell, and not leave it waiting.
            self._finish(error)
        else:
            if is_over:
                self._finish()

    def _enter(self, state: RequestState, stage: BoundaryPause | ReleaseControl | None) -> None:
        self._state, self._since, self._stage = checked(self._state, state), time.monotonic(), stage
        reason = f" ({self._outcome.stopped.name})" if self._outcome.stopped else ""
        self._updates.debug(f"request {self._outcome.serial} is {state.name}{reason}")
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._state is not RequestState.FINISHED:
            left = self._deadline - time.monotonic()
            delay = _STOPPING_POLL_SECONDS if self._stage else left if 0 < left < _TICK else _TICK
            self._timer = event_loop.get().call_later(delay, self._step, self._on_tick)

    @property
    def _deadline(self) -> float:
        since = max(self._started_at, self._polls.moved_at if self._options.restarts_timeout else 0)
        return math.inf if self._stage or self._options.timeout is None else since + self._options.timeout

    def _count_time(self) -> None:
        """No time limit runs while a rank is paused, and nothing has stalled."""
        before, self._counted_at = self._counted_at, time.monotonic()
        if self._prompts.is_in_use:
            self._started_at += self._counted_at - before
            self._polls.moved_at = self._counted_at

    def _post(self, rank: int, message: object) -> None:
        self._group.ranks[rank].post(message)

    # --- Events ---

    def _on_event(self, rank: int, event: object) -> None:
        run, outcome, stage = self._options.run, self._outcome, self._stage
        match event:
            case Text() | Display() | Clear():
                self._output.add(rank, event)
                if isinstance(event, Text):
                    run.printed(rank, event.text)
            case m.Progress(report, serial) if serial == outcome.serial:
                self._stalls.hear(rank, report)
                if run.hear(rank, report):
                    self._updates.refresh()
            case m.Position() if self._polls.hear(rank, event):
                self._on_position(event)
            case ProcessExit():
                self._polls.asked.discard(rank)
                run.ended(rank, "dead")
                if rank not in outcome.killed and (rank in self._awaited or not self._options.independent):
                    outcome.deaths[rank] = event
                    self._on_failure(event.line(rank))
                self._drop(rank)
            case _ if getattr(event, "serial", None) != outcome.serial or rank not in self._awaited:
                pass
            case m.Loaded(lines=lines):
                self._on_loaded(rank, lines)
            case NextBoundary() | Paused() if isinstance(stage, BoundaryPause):
                stage.hear(rank, event)
            case Preserved() if isinstance(stage, ReleaseControl):
                stage.hear(rank, event)
            case Prompt() if self._state is not RequestState.STOPPING:
                self._on_prompt(rank, event)
            case LeftDebugger(quits=quits):
                self._prompts.drop(rank)
                if quits or isinstance(self._job, m.PostMortem):
                    self._quit()
            case m.Failed(serial, failure):  # Its Done follows, unless its GPU never finishes.
                self._on_answer(rank, m.Done(serial, failure=failure))
            case m.Done(failure=failure):
                self._drop(rank)
                was_stopped = failure and failure.kind in ("aborted", "peer")
                run.ended(rank, "stopped" if was_stopped else "failed" if failure else "done")
                self._on_answer(rank, event)

    def _on_loaded(self, rank: int, lines: tuple[str, ...]) -> None:
        """The call has its own time limit, as it would in a request of its own."""
        for line in lines:
            if not any(line in earlier for earlier in self._loaded.values()):
                self._updates.call(operator.methodcaller("note", line))
        self._loaded[rank], self._started_at = lines, time.monotonic()

    def _on_answer(self, rank: int, done: m.Done) -> None:
        self._outcome.done[rank] = done
        if done.failure and not self._options.independent:
            self._on_failure(f"rank {rank} raised {done.failure.headline.splitlines()[0]}")
        elif not self._stage and (limit := _exceeded(done.collectives)):
            self._outcome.limit, self._outcome.culprit = limit, rank
            self._stop(StopReason.COLLECTIVE_TIMEOUT)

    def _on_failure(self, what: str) -> None:
        """It must not end the pause in which the user is looking for its cause."""
        if self._stage or not (self._prompts.is_in_use or getattr(self._job, "may_pause", False)):
            self._stop(StopReason.FAILURE, _GRACE_SECONDS)
            return
        self._outcome.stopped = self._outcome.stopped or StopReason.FAILURE
        self._stop_at = min(self._stop_at, time.monotonic() + _PAUSE_SECONDS)
        self._prompts.remark(f"Meanwhile, {what}")

    def _drop(self, rank: int) -> None:
        self._awaited.discard(rank)
        self._prompts.drop(rank)
        if self._stage:
            self._stage.drop(rank)

    def _on_error(self, error: object) -> None:
        """A KeyboardInterrupt stands for the stop button, and any other ends the request."""
        if isinstance(error, Exception):
            raise error
        job, stage = self._job, self._stage
        if (
            stage or isinstance(job, m.Recover | m.SaveCheckpoints)
        ) and time.monotonic() - self._since < _PROTECTED_SECONDS:
            return
        if isinstance(stage, ReleaseControl):
            if not stage.is_preserving:
                self._outcome.killed |= (blocking := self._polls.blocking(self._awaited))
                self._since = time.monotonic()
                for rank in blocking:
                    self._group.ranks[rank].kill()
        elif not stage and self._outcome.ran_code and not self._prompts.is_in_use:
            self._outcome.stopped = StopReason.INTERRUPT
            self._enter(RequestState.PAUSING, BoundaryPause(Pause(self._outcome.serial), self._awaited, self._post))
        else:
            self._stop(StopReason.INTERRUPT)
            if isinstance(job, m.Join):  # New ranks have nothing to lose, and may be where nothing can stop them.
                self._awaited.clear()

    def _on_tick(self) -> None:
        self._set_timer()
        self._check_network()
        self._updates.status(self._status(time.monotonic() - self._since))

    def _advance(self, now: float) -> None:
        if not self._stage and self._prompts.is_in_use:
            self._prompts.advance(self._awaited)
        elif not self._stage and self._awaited and now > self._stop_at:
            self._stop(StopReason.FAILURE)
        stage, polls = self._stage, self._polls
        if isinstance(stage, BoundaryPause):
            self._outcome.missed_boundary = now - self._since > pause.SECONDS and not stage.has_met
            if stage.has_met or stage.has_failed or self._outcome.missed_boundary:
                self._stop(StopReason.INTERRUPT)
        elif stage and stage.gives_up_on(self._awaited):
            self._outcome.stuck_places = deadlock.describe(
                polls.answering(self._awaited), {}, polls.unanswering & self._awaited
            )
            self._awaited.clear()
        elif self._awaited and now >= self._deadline:
            # One more poll, so that the error can say where the ranks were.
            if polls.started_at < self._deadline:
                self._start_poll()
            elif not polls.asked or now - polls.started_at > 2 * _GRACE_SECONDS:
                self._outcome.limit = self._options.timeout or 0
                self._stop_at_positions(StopReason.TIMEOUT)
            return
        if (self._awaited or polls.deadlocked_rounds) and now - polls.started_at > self._poll_interval(now):
            self._start_poll()

    def _check_network(self) -> None:
        among = self._awaited if self._options.independent else range(len(self._group.ranks))
        # Ranks that were told to stop are not worth the long wait.
        silent = self._group.unheard(node.QUIET_SECONDS if self._stage else node.SILENT_SECONDS).intersection(among)
        if silent := silent - self._outcome.silent:
            self._stop(StopReason.SILENCE)
            self._outcome.silent |= silent
            # Not dropped from the stage, since they must find their release if they come back.
            self._awaited -= silent
            self._polls.asked -= silent
            for rank in silent:
                self._options.run.ended(rank, "stopped")
        elif not self._options.independent and not self._stage and (partition := self._group.hosts.partition()):
            self._outcome.culprit = min(partition.ranks)
            self._stop(StopReason.PARTITION)

    # --- The keyboard ---

    def _on_prompt(self, rank: int, prompt: Prompt) -> None:
        if self._stage:  # It would come to no step boundary.
            self._stop(StopReason.INTERRUPT)
        else:
            self._prompts.hear(rank, prompt)

    def _ask_user(self, rank: int, prompt: Prompt) -> None:
        def ask(view: View) -> None:
            typed = None
            try:
                if self._state is RequestState.RUNNING:
                    typed = prompts.ask(view, rank, prompt, names_rank=len(self._jobs) > 1)
            finally:
                event_loop.call(self._step, lambda: self._prompts.answer(rank, typed) if typed else self._quit())

        self._output.flush(rank)
        self._updates.call(ask)

    def _quit(self) -> None:
        if isinstance(self._job, m.PostMortem):
            self._prompts.quit_all()
        else:
            self._stop(StopReason.INTERRUPT)

    # --- Polling ---

    def _poll_interval(self, now: float) -> float:
        if self._polls.asked:
            return _POLL_PATIENCE
        if self._state is RequestState.STOPPING and now - self._since < _POLL_SECONDS:
            return _STOPPING_POLL_SECONDS
        if self._polls.deadlocked_rounds or self._outcome.done or self._stage or self._prompts.needs_polls:
            return QUICK_POLL_SECONDS
        # Answering costs a rank milliseconds, and ranks whose loops all advance are in no deadlock.
        is_advancing = not self._stall and now - self._options.run.advanced_at < _POLL_SECONDS
        return _RARE_POLL_SECONDS if is_advancing else _POLL_SECONDS

    def _start_poll(self) -> None:
        polls, stage = self._polls, self._stage
        if isinstance(stage, ReleaseControl) and polls.asked and polls.started_at > self._since:
            stage.on_positions(polls.positions, polls.finished)  # Without those that do not answer.
        elif polls.asked and not stage and (self._outcome.done or deadlock.waits(polls.positions)):
            self._note_stall(polls.asked - self._group.unheard(node.QUIET_SECONDS))
        polls.start({each.rank for each in self._group.ranks if not each.exit} - self._outcome.silent, self._awaited)

    def _on_position(self, position: m.Position) -> None:
        polls, stage = self._polls, self._stage
        if isinstance(stage, ReleaseControl):
            if position.shielded:
                stage.allow_time()
            if not polls.asked:
                stage.on_positions(polls.positions, polls.finished)
        elif not polls.asked:
            if polls.end_round():
                self._on_unmoved()
            if stage or self._prompts.paused():
                polls.deadlocked_rounds *= bool(stage)
                return
            if limit := max(_exceeded(each.collectives) for each in polls.positions.values()):
                self._outcome.limit = limit
                self._stop_at_positions(StopReason.COLLECTIVE_TIMEOUT)
            elif polls.deadlocked_rounds >= _DEADLOCKED_ROUNDS:
                self._stop_at_positions(StopReason.DEADLOCK)
            else:
                self._note_stall(set())

    def _on_unmoved(self) -> None:
        """The ranks are where they were in the last round."""
        if self._stage:
            self._stage.on_positions(self._polls.positions, self._polls.finished)
        elif self._prompts.needs_polls:
            idle = self._polls.finished | self._prompts.paused()
            self._prompts.on_stuck(deadlock.stuck_ranks(self._polls.positions, idle))

    def _note_stall(self, unanswering: set[int]) -> None:
        first = self._stalls.headline(self._polls, unanswering)
        self._stall = first and "\n".join([first, *self._places(unanswering, stacks=True)])

    def _may_have_left_collectives(self) -> bool:
        """A collective that one rank started and never waited for would pair up with one of the next cell."""
        if not self._outcome.ok or self._options.independent or not self._group.counts_differ:
            return False
        polls = self._polls
        if not polls.finished >= self._jobs.keys():
            self._start_poll()
        return bool(polls.deadlocked_rounds or (polls.asked and time.monotonic() - polls.started_at < _POLL_SECONDS))

    # --- Stopping ---

    def _stop(self, reason: StopReason, delay: float = 0) -> None:
        if self._state is not RequestState.STOPPING:
            self._outcome.stopped = self._outcome.stopped or reason
            release = ReleaseControl(self._outcome.serial, self._awaited, len(self._group.ranks), self._post)
            self._enter(RequestState.STOPPING, release)
            for rank in self._awaited:
                self._post(rank, Abort(self._outcome.serial, delay))

    def _stop_at_positions(self, reason: StopReason) -> None:
        self._outcome.places = self._places(self._polls.asked & self._awaited)
        waited_for = [rank for wait in deadlock.waits(self._polls.positions).values() for rank in wait.ranks]
        self._outcome.culprit = min(waited_for or self._awaited or self._jobs)
        self._stop(reason)

    # --- Wording ---

    def _places(self, unanswering: set[int], stacks: bool = False) -> list[str]:
        def ending(done: m.Done | None) -> str:
            return "left out by `ranks`" if done is None else "left by sys.exit()" if done.exited else "finished"

        finished = {rank: ending(self._outcome.done.get(rank)) for rank in self._polls.finished}
        return deadlock.describe(self._polls.positions, finished, unanswering, stacks=stacks)

    def _status(self, seconds: float) -> str:
        """What is being waited for, if this state has lasted for enough `seconds` to say."""
        group, stage, options = self._group, self._stage, self._options
        if isinstance(stage, BoundaryPause):
            return f"Stopping after this step, or in {pause.SECONDS:g} s at the latest." * (seconds > 0.5)
        if stage:
            if seconds < _PROTECTED_SECONDS or not self._awaited:
                return ""
            if stage.is_preserving:
                return "Copying the weights, before the collectives are aborted."
            what = "finish the work that is queued on the GPU" if stage.verdict is Verdict.AWAIT_GPU else "stop"
            ranks = group.name(self._polls.blocking(self._awaited))
            return f"Waiting for {ranks} to {what}. An interrupt now ends the process, and its variables are lost."
        if self._prompts.is_in_use:
            return ""
        quiet = group.unheard(node.QUIET_SECONDS)
        if quiet := quiet & self._awaited if options.independent else quiet:
            return f"No answer from {group.name(quiet)}: {max(group.ranks[rank].quiet for rank in quiet):.0f} s so far."
        if options.advice and seconds > stall.SECONDS:
            return f"{options.doing} takes long: {seconds:.0f} s so far.\n{options.advice}"
        return self._stall or options.doing * (seconds > 1 and len(self._loaded) < len(self._jobs))


def _exceeded(collectives: Mapping[str, m.Collectives]) -> float:
    return max((each.exceeded or 0 for each in collectives.values()), default=0)
