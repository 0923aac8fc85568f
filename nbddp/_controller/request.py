"""One request to the ranks, from sending it until every rank has answered, died or been given up on.

running ── interrupt ──> meeting at a step boundary ── met, or not within 5 s ──┐
   └────── failure, death, silence, time limit or deadlock ──────────────────> halted ── all answer ──> over
                                                                                ├─ second interrupt: kill the rest
                                                                                └─ no answer in time: leave them stuck
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Mapping

from .. import _log
from .._monitor.aggregate.run import Run
from .._protocol import messages as m
from .crew import Crew, ProcessExit
from .launch import node
from .outcome import Outcome
from .stop import deadlock, pause
from .stop.pause import BoundaryPause
from .stop.polls import Polls
from .stop.release import Release, Verdict
from .stop_button import Interrupts
from .transcript import Transcript
from .view import View

_TICK = 0.2
_POLL_SECONDS = 1.0
# Once a rank has finished or a deadlock is suspected.
_QUICK_POLL_SECONDS = 0.25
# While all loops advance, in case it is only other threads that advance them.
_RARE_POLL_SECONDS = 10.0
# At first while the ranks are being stopped, since they are held until the kernel has seen where they are.
_STOPPING_POLL_SECONDS = 0.02
_POLL_PATIENCE = 2.0
_SIGHTINGS = 3
_STALL_SECONDS = 10.0
# The others may be about to raise the same error, or to print what explains it.
_GRACE_SECONDS = 0.25
# A double click on the stop button must not cost the model.
_KILL_AFTER_SECONDS = 2.0
GIVE_UP_SECONDS = 10.0


class Exchange:
    def __init__(
        self,
        crew: Crew,
        serial: int,
        jobs: Mapping[int, m.Job],
        view: View,
        interrupts: Interrupts,
        *,
        output: str = "grouped",
        timeout: float | None = None,
        independent: bool = False,
        doing: str = "",
        advice: str = "",
        run: Run | None = None,
    ) -> None:
        """With `independent`, one rank's failure does not stop the others. `doing` is shown if it takes long,
        and `advice` if it takes very long.

        `run` is kept informed of jobs that run users' code.
        """
        self._run = run or Run({}, 0)
        self._crew, self._serial, self._jobs, self._view, self._interrupts = (crew, serial, jobs, view, interrupts)
        self._timeout, self._independent, self._doing, self._advice = timeout, independent, doing, advice
        self._transcript = Transcript(output, 0 if output == "rank0" else min(jobs), view.output)
        self._outcome = Outcome(serial)
        self._awaited = set(jobs)
        self._heard = interrupts.count if isinstance(jobs[min(jobs)], m.Recover) else 0
        self._started = self._moved = self._shown = self._stopped_at = time.monotonic()
        self._give_up_at = float("inf")
        self._polls = Polls(serial, self._post)
        self._last_state: object = None
        self._sightings = 0
        self._has_polled_at_end = self._is_stalled = False
        self._quiet: set[int] = set()
        self._meeting: BoundaryPause | None = None
        self._release: Release | None = None
        # The failures of ranks that are not Done, since their GPUs have work left.
        self._failed: dict[int, m.Failure] = {}

    def run(self) -> Outcome:
        self._crew.run = self._run
        for rank, job in self._jobs.items():
            member = self._crew.members[rank]
            aside = member.owes is not None
            member.owes = member.owes or self._serial
            member.post(m.Request(self._serial, job, aside))
        try:
            while self._awaited or self._may_have_left_collectives():
                with contextlib.suppress(queue.Empty):
                    self._on_event(*self._crew.events.get(timeout=self._patience()))
                self._on_time(time.monotonic())
        finally:
            if self._release:
                self._release.close()
                self._outcome.aborted = self._release.has_aborted
            for rank, failure in self._failed.items():
                self._outcome.done.setdefault(rank, m.Done(self._serial, failure=failure))
            self._crew.run = None
            self._view.status("")
            self._transcript.finish()
        return self._outcome

    def _patience(self) -> float:
        if self._outcome.stopped:
            return _STOPPING_POLL_SECONDS
        left = _TICK if self._timeout is None else self._started + self._timeout - time.monotonic()
        return left if 0 < left < _TICK else _TICK

    def _on_event(self, rank: int, event: object) -> None:
        self._crew.note(rank, event)
        if isinstance(event, m.Output):
            self._transcript.add(rank, event)
            if isinstance(event, m.Text):
                self._run.printed(rank, event.text)
        elif isinstance(event, m.Log):
            _log.warn_once(event.text) if event.is_warning else _log.debug(event.text)
        elif isinstance(event, m.Progress):
            self._show_progress()
        elif isinstance(event, m.Position):
            if self._polls.hear(rank, event):
                self._on_position(event)
        elif isinstance(event, m.Done | m.Failed | m.NextBoundary | m.Paused | m.Preserved):
            if event.serial == self._serial and rank in self._awaited:
                self._on_answer(rank, event)
        elif isinstance(event, ProcessExit):
            self._polls.asked.discard(rank)
            self._run.ended(rank, "dead")
            if rank not in self._outcome.killed and (rank in self._awaited or not self._independent):
                self._outcome.deaths[rank] = event
                self._stop("failure", _GRACE_SECONDS)
            self._drop(rank)

    def _on_answer(self, rank: int, answer: m.Done | m.Failed | m.NextBoundary | m.Paused | m.Preserved) -> None:
        match answer:
            case m.NextBoundary() | m.Paused() if self._meeting:
                self._meeting.hear(rank, answer)
            case m.Preserved() if self._release:
                self._release.hear(rank, answer)
            case m.Failed():
                self._failed[rank] = answer.failure
            case m.Done():
                self._drop(rank)
                self._outcome.done[rank] = answer
                self._run.ended(rank, _ending(answer.failure))
        if isinstance(answer, m.Done | m.Failed) and answer.failure and not self._independent:
            self._stop("failure", _GRACE_SECONDS)
        elif isinstance(answer, m.Done) and not self._outcome.stopped and (limit := _exceeded(answer.collectives)):
            self._outcome.limit, self._outcome.culprit = limit, rank
            self._stop("exceeded", 0)

    def _drop(self, rank: int) -> None:
        self._awaited.discard(rank)
        for stage in (self._meeting, self._release):
            if stage:
                stage.drop(rank)

    def _on_time(self, now: float) -> None:
        if self._interrupts.count > self._heard:
            self._heard = self._interrupts.count
            self._on_interrupt(now)
        if self._meeting:
            self._outcome.missed_boundary = now - self._stopped_at > pause.SECONDS and not self._meeting.has_met
            if self._meeting.has_met or self._meeting.has_failed or self._outcome.missed_boundary:
                self._stop("interrupt", 0)
        if self._release:
            self._release.on_time()
            self._outcome.beyond_release = self._release.beyond_release
            if self._release.needs_time:
                self._give_up_at = now + GIVE_UP_SECONDS
            elif self._awaited <= self._release.beyond_release:
                self._give_up_at = 0
        if now - self._shown >= _TICK:
            self._show_progress()
            self._mind_silence()
            if status := self._status(now):
                self._view.status(status)
        if now > self._give_up_at:
            self._outcome.stuck_places = deadlock.describe(
                self._answering(), {}, self._polls.unanswering & self._awaited
            )
            self._awaited = set()
        elif self._is_overdue(now) and not self._outcome.stopped:
            # One more poll, so that the error can say where the ranks were.
            if not self._is_overdue(self._polls.started_at):
                self._start_poll(now)
            elif not self._polls.asked or now - self._polls.started_at > 2 * _GRACE_SECONDS:
                self._stop_at_positions("timeout")
        # A kernel that is behind with the last answers would never catch up if it asked for more.
        elif self._is_poll_due(now) and self._crew.events.qsize() < len(self._crew.members):
            self._start_poll(now)

    def _status(self, now: float) -> str:
        """What is being waited for, if that has gone on for long enough to say."""
        stopping_for, running_for = now - self._stopped_at, now - self._started
        if self._meeting:
            return f"Stopping after this step, or in {pause.SECONDS:g} s at the latest." * (stopping_for > 0.5)
        if self._release and self._awaited and stopping_for > _KILL_AFTER_SECONDS:
            ranks = self._crew.name(self._laggards())
            what = f"Waiting for {ranks} to stop."
            if self._release.is_preserving:
                return "Copying the weights, before the collectives are aborted."
            if self._release.verdict is Verdict.AWAIT_GPU:
                what = f"Waiting for {ranks} to finish the work that is queued on the GPU."
            return f"{what} An interrupt now ends the process, and its variables are lost."
        if not self._doing or self._quiet or self._is_stalled or running_for < 1:
            return ""
        if self._advice and running_for > _STALL_SECONDS:
            return f"{self._doing} takes long: {running_for:.0f} s so far.\n{self._advice}"
        return self._doing

    def _mind_silence(self) -> None:
        was_quiet, self._quiet = self._quiet, self._crew.unheard(node.QUIET_SECONDS)
        # Ranks that were told to stop are not worth the long wait.
        silent = self._quiet if self._outcome.stopped else self._crew.unheard(node.SILENT_SECONDS)
        if self._independent:
            self._quiet, silent = self._quiet & self._awaited, silent & self._awaited
        if silent := silent - self._outcome.silent:
            self._stop("silence", 0)
            self._outcome.silent |= silent
            # The Release keeps them, since they may come back.
            self._awaited -= silent
            self._polls.asked -= silent
            for rank in silent:
                self._run.ended(rank, "stopped")
        elif not self._independent and not self._outcome.stopped and (rift := self._crew.rift()):
            self._outcome.culprit = min(rift.ranks)
            self._stop("rift", 0)
        elif self._quiet and not self._outcome.stopped:
            seconds = max(self._crew.members[rank].quiet for rank in self._quiet)
            self._view.status(f"No answer from {self._crew.name(self._quiet)}: {seconds:.0f} s so far.")
        elif was_quiet:
            self._view.status("")

    def _on_interrupt(self, now: float) -> None:
        job = self._jobs[min(self._jobs)]
        if not self._outcome.stopped and isinstance(job, m.Execute | m.Call):
            self._outcome.stopped, self._stopped_at = "interrupt", now
            self._meeting = BoundaryPause(self._serial, self._awaited, self._post)
        elif not self._outcome.stopped:
            self._stop("interrupt", 0)
            # Ranks that have not joined have nothing to lose, and may be where nothing can stop them.
            self._awaited = set() if isinstance(job, m.Join) else self._awaited
        elif now - self._stopped_at < _KILL_AFTER_SECONDS:
            return
        elif self._meeting:
            self._stop("interrupt", 0)
        elif self._release and not self._release.is_preserving:
            self._outcome.killed |= (laggards := self._laggards())
            self._stopped_at = now
            for rank in laggards:
                self._crew.members[rank].kill()

    def _answering(self) -> dict[int, m.Position]:
        """Where the ranks were last seen that are still in the request and say where they are."""
        ranks = self._awaited - self._polls.unanswering
        return {rank: position for rank, position in self._polls.latest.items() if rank in ranks}

    def _laggards(self) -> set[int]:
        """The ranks that hold up a stop, without those that only wait for them."""
        positions = self._answering()
        held = {rank for rank, position in positions.items() if position.phase is m.Phase.HELD and not position.busy}
        return self._awaited - held - deadlock.waits(positions).keys() or set(self._awaited)

    def _is_overdue(self, moment: float) -> bool:
        return self._timeout is not None and bool(self._awaited) and moment - self._started >= self._timeout

    def _post(self, rank: int, message: object) -> None:
        self._crew.members[rank].post(message)

    def _stop(self, reason: str, delay: float) -> None:
        if self._release:
            return
        self._outcome.stopped = self._outcome.stopped or reason
        self._stopped_at = time.monotonic()
        self._give_up_at = self._stopped_at + GIVE_UP_SECONDS
        self._meeting, self._release = None, Release(self._serial, self._awaited, self._post)
        for rank in self._awaited:
            self._post(rank, m.Abort(self._serial, delay))

    def _stop_at_positions(self, reason: str) -> None:
        self._outcome.places = deadlock.describe(
            self._polls.positions, self._endings(), self._polls.asked & self._awaited
        )
        waited_for = [rank for wait in deadlock.waits(self._polls.positions).values() for rank in wait.ranks]
        self._outcome.culprit = min(waited_for or self._awaited or self._jobs)
        self._stop(reason, 0)

    def _endings(self) -> dict[int, str]:
        endings = {}
        for rank in self._polls.finished:
            done = self._outcome.done.get(rank)
            endings[rank] = (
                "left out by `ranks`" if done is None else "left by sys.exit()" if done.exited else "finished"
            )
        return endings

    def _is_poll_due(self, now: float) -> bool:
        waited = now - self._polls.started_at
        if self._polls.asked:
            return waited > _POLL_PATIENCE
        if self._release and now - self._stopped_at < _POLL_SECONDS:
            return waited > _STOPPING_POLL_SECONDS
        if self._sightings or self._outcome.done or self._outcome.stopped:
            return waited > _QUICK_POLL_SECONDS
        # Answering costs a rank milliseconds, and ranks whose loops all advance are in no deadlock.
        advancing = not self._is_stalled and now - self._run.advanced_at < _POLL_SECONDS
        return waited > (_RARE_POLL_SECONDS if advancing else _POLL_SECONDS)

    def _start_poll(self, now: float) -> None:
        polls, others_wait = self._polls, self._outcome.done or deadlock.waits(self._polls.positions)
        if polls.asked and self._release and polls.started_at > self._stopped_at:
            self._mind_release()  # Without those that do not answer.
        elif polls.asked - self._quiet and others_wait and not self._outcome.stopped:
            self._mind_stall(now, polls.asked - self._quiet)
        polls.start(
            {member.rank for member in self._crew.members if not member.death} - self._outcome.silent, self._awaited
        )

    def _on_position(self, position: m.Position) -> None:
        now = time.monotonic()
        if self._release and position.shielded:
            self._give_up_at = now + GIVE_UP_SECONDS
        if self._polls.asked:
            return
        if self._release:
            self._mind_release()
            return
        # The ranks answer at different moments, so only a picture that stays the same can be trusted.
        state = {rank: each.progress for rank, each in self._polls.positions.items()}
        if state != self._last_state:
            self._last_state, self._moved, self._sightings = state, now, 0
        elif self._meeting:
            self._meeting.on_positions(self._polls.positions, self._polls.finished)
        if self._meeting:
            return
        if limit := max(_exceeded(each.collectives) for each in self._polls.positions.values()):
            self._outcome.limit = limit
            self._stop_at_positions("exceeded")
            return
        self._sightings = (
            self._sightings + 1 if deadlock.is_deadlock(self._polls.positions, self._polls.finished) else 0
        )
        if self._sightings >= _SIGHTINGS:
            self._stop_at_positions("deadlock")
        else:
            self._mind_stall(now, set())

    def _mind_stall(self, now: float, unanswering: set[int]) -> None:
        is_waiting = bool(unanswering or deadlock.waits(self._polls.positions))
        self._is_stalled = is_waiting and now - self._moved > _STALL_SECONDS and not self._advice
        if self._is_stalled:
            places = deadlock.describe(self._polls.positions, self._endings(), unanswering)
            self._view.status("\n".join([f"Some ranks wait for others: {now - self._moved:.0f} s so far.", *places]))
        elif not self._doing and not self._quiet:
            self._view.status("")

    def _mind_release(self) -> None:
        assert self._release
        self._release.on_positions(self._polls.positions, range(len(self._crew.members)), self._polls.finished)

    def _may_have_left_collectives(self) -> bool:
        """A collective that one rank started and never waited for would pair up with one of the next cell."""
        if not self._outcome.ok or self._independent or not self._crew.counts_differ():
            return False
        if not self._has_polled_at_end:
            self._has_polled_at_end = True
            self._start_poll(time.monotonic())
        return bool(
            self._sightings or (self._polls.asked and time.monotonic() - self._polls.started_at < _GRACE_SECONDS * 4)
        )

    def _show_progress(self) -> None:
        self._shown = time.monotonic()
        self._view.refresh()


def _exceeded(collectives: Mapping[str, m.Collectives]) -> float:
    return max((each.exceeded or 0 for each in collectives.values()), default=0)


def _ending(failure: m.Failure | None) -> str:
    return "done" if failure is None else "stopped" if failure.kind in ("aborted", "peer") else "failed"
