"""Running ranks as a whole: give them jobs, bring them back after a fault, and know what state they are in."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from .._data import cell_state
from .._introspect import user_modules
from .._process import crashes
from .._protocol import messages as m
from .._serialization import receivers
from .._serialization.environment import kernel_state
from .._wording import listing, name_ranks, some
from ..errors import NbddpError, RankDied, RankTimeout
from . import error_report
from .launch import local, node
from .launch.host_options import Machines
from .launch.placement import Placement
from .launch.remote import Cluster
from .outcome import Outcome
from .request import GIVE_UP_SECONDS, Exchange
from .stop import pause
from .stop_button import Interrupts
from .view import View

_RECOVERY_SECONDS = 120.0
_NCCL_ADVICE = (
    "If NCCL hangs here, the usual cause is peer-to-peer access that does not work, as on many consumer cards. "
    "Interrupt, run `%env NCCL_P2P_DISABLE=1`, and start again. `%env NCCL_DEBUG=INFO` makes it say what it does."
)
_HOW_TO_GO_ON = "`%ddp restart` then starts new ranks."


class Session:
    """With `lasting` off, the ranks are about to be closed anyway, and a fault is not recovered from."""

    def __init__(self, where: Placement | Machines, view: View, *, lasting: bool) -> None:
        self._lasting = lasting
        self._serials = itertools.count(1)
        self._cells = cell_state.Register()
        # The fault that is yet to be recovered from.
        self._fault: Outcome | None = None
        # Why the process group is beyond repair.
        self._broken: str | None = None
        # As of each rank's last answer.
        self._damage: dict[int, m.Damage] = {}
        self._modules = user_modules.Watcher()
        self._reloaded: list[str] = []
        self._ranks_modules: dict[str, tuple[str, int | None]] = {}
        # Hears of the names that a rank assigned, also if its answer comes late.
        self.on_assigned: Callable[[int, Mapping[str, bool]], None] = lambda rank, names: None
        # For each job by itself: loading values, running the code, and handing values back.
        self.timeout: float | None = None
        self.unsent: Mapping[str, str] = {}

        crashes.mark()
        self.crew = Cluster(where, view) if isinstance(where, Machines) else local.start(where, view)
        self.placement = self.crew.placement
        self.everyone = frozenset(range(self.placement.size))
        self._ambient = kernel_state.KernelState(self.crew.environment)
        events = self.crew.events
        self._interrupts = Interrupts(lambda: events.put((0, None)))
        try:
            hello = self.crew.members[0].hello
            assert hello and hello.store_port
            jobs = dict.fromkeys(self.everyone, m.Join(hello.store_port, self.placement.backend))
            advice = _NCCL_ADVICE if self.placement.backend == "nccl" else ""
            for line in _lines(self.ask(jobs, view, recover=False, doing="Connecting the ranks", advice=advice)):
                view.note(line)
        except BaseException:
            self.crew.close(gently=False)
            raise

    @property
    def dead(self) -> list[int]:
        return [member.rank for member in self.crew.members if member.death]

    @property
    def stuck(self) -> list[int]:
        return [member.rank for member in self.crew.members if member.owes and not member.death]

    @property
    def quiet(self) -> set[int]:
        """The ranks whose machines are late in answering."""
        return self.crew.unheard(node.QUIET_SECONDS)

    @property
    def silent(self) -> set[int]:
        """The ranks whose machines are not answering. They may yet do so again."""
        return self.crew.unheard(node.SILENT_SECONDS) | (self.quiet & self._fault.silent if self._fault else set())

    @property
    def is_whole(self) -> bool:
        return not (self.dead or self.stuck or self.silent or self.crew.rift() or self._broken)

    def catch_up(self) -> None:
        """Take in what happened while no request was running."""
        self.crew.catch_up()
        self._take_answers()

    @contextlib.contextmanager
    def reaching(self, view: View) -> Iterator[None]:
        """For a whole request: pickle for the ranks' machines, and explain it if one of those drops out."""
        try:
            with receivers.towards(self.crew.receivers(view)):
                yield
        except node.OutOfReach as trouble:
            self.catch_up()
            self._require_whole()
            raise NbddpError(str(trouble)) from None

    def prepare(self, view: View, code: str = "") -> None:
        """Make the ranks ready to run `code`, or raise with the reason why they cannot."""
        self.catch_up()
        if self._fault and self.is_whole:
            with self.uninterrupted():
                for line in self._recover(view):
                    view.note(line)
            if self._fault and self.is_whole:
                raise NbddpError("These ranks cannot run code yet. The next cell tries to reconnect them again.")
        self._require_whole()
        now = self.crew.capture()
        # Kept until the ranks are asked, since the watcher tells of each only once.
        self._reloaded += self._modules.look() + self._modules.edited(self._ranks_modules)
        changes = kernel_state.changes(self._ambient, now, user_modules.reloads(list(dict.fromkeys(self._reloaded))))
        if jobs := self.crew.follow(changes, code, view):
            self._reloaded = []
            self.ask(jobs, view)
            self._ambient = now
            self.crew.followed()

    def next_cell(self) -> cell_state.Cell:
        return self._cells.next_cell(self._ambient.seeding)

    def ask(self, jobs: Mapping[int, m.Job], view: View, *, recover: bool = True, **options: Any) -> dict[int, m.Done]:
        """Give each rank its job, and return their answers. Raises the one error if that goes wrong."""
        with self.uninterrupted():
            outcome = self._exchange(jobs, view, timeout=self.timeout, **options)
            if outcome.ok or (options.get("independent") and not outcome.stopped):
                return outcome.done
            afterword = self._after_fault(outcome, view) if recover and self._lasting else []
            raise error_report.error_for(outcome, self.timeout, afterword, self.unsent, self.crew.name)

    def inspect(self, jobs: Mapping[int, m.Inspect], view: View) -> dict[int, m.Inspection]:
        answers = self.ask(jobs, view, doing="Comparing values with the ranks'")
        return {rank: done.value for rank, done in answers.items()}

    def supply(self, jobs: Mapping[int, m.Deliver], view: View) -> Mapping[int, m.Deliver]:
        return self.crew.supply(jobs, view)

    def deliver(self, jobs: Mapping[int, m.Deliver], view: View) -> list[str]:
        keep = False
        try:
            answers = self.ask(jobs, view, doing="Loading values in the ranks")
            keep = True
            return _lines(answers)
        finally:
            for rank in jobs:
                self.crew.members[rank].post(m.Request(0, m.Settle(keep)))

    def uninterrupted(self) -> AbstractContextManager[None]:
        return self._interrupts.held()

    def reachable(self, ranks: Iterable[int], view: View) -> None:
        """Raise unless these ranks can hand out values."""
        self.catch_up()
        for rank in ranks:
            member = self.crew.members[rank]
            if member.death:
                lines = [f"{member.death.line(rank)}, and its variables are lost.", *self._state_lines()]
                raise RankDied("\n".join(lines), rank, member.death.exitcode)
            if rank in self.silent:
                raise RankTimeout("\n".join([f"rank {rank} cannot be reached.", *self._state_lines()]), rank)
            if member.owes and not self.crew.answers(rank, GIVE_UP_SECONDS / 2):
                lines = [f"rank {rank} is busy in code that does not let Python run.", *self._state_lines([rank])]
                raise NbddpError("\n".join(lines))

    def _require_whole(self) -> None:
        if self.dead:
            rank = self.dead[0]
            death = self.crew.members[rank].death
            assert death
            # No cell has told of a node that was lost between two of them.
            details = death.details if death.with_node else ()
            lines = [f"{death.line(rank)}, so these ranks cannot run code.", *details, *self._state_lines()]
            raise RankDied("\n".join(lines), rank, death.exitcode)
        if not self.is_whole:
            text = "\n".join(["These ranks cannot run code.", *self._state_lines()])
            raise RankTimeout(text, min(silent)) if (silent := self.silent) else NbddpError(text)

    def _exchange(self, jobs: Mapping[int, m.Job], view: View, **options: Any) -> Outcome:
        outcome = Exchange(self.crew, next(self._serials), jobs, view, self._interrupts, **options).run()
        self._take_answers()
        return outcome

    def _take_answers(self) -> None:
        while self.crew.answered:
            rank, done = self.crew.answered.popleft()
            self._ranks_modules = done.modules | self._ranks_modules
            self._damage[rank] = done.damage
            if done.damage.device_lost:
                lost = name_ranks(rank for rank, damage in self._damage.items() if damage.device_lost)
                self._broken = f"After this CUDA error, the values that {lost} had on the GPU are lost."
            self._cells.hear(done.serial, done.epochs)
            if done.assigned:
                self.on_assigned(rank, done.assigned)

    def _after_fault(self, outcome: Outcome, view: View) -> list[str]:
        if outcome.at_boundary and self.is_whole and not self.crew.counts_differ():
            return ["All ranks stopped between the same two steps.", "The ranks keep their variables."]
        self._fault = outcome
        press = "second interrupt" if outcome.stopped == "interrupt" else "interrupt"
        lines = [f"The {press} ended {name_ranks(outcome.killed)}."] if outcome.killed else []
        if outcome.missed_boundary:
            lines.append(f"The ranks reached no common step within {pause.SECONDS:g} s, and stopped where they were.")
        if outcome.beyond_release:
            self._broken = (
                f"On macOS and Windows nothing can end a wait in gloo, so {name_ranks(outcome.beyond_release)} "
                "will stay in it, and a restart is needed."
            )
        lines += error_report.undone_steps(outcome) + (self._recover(view) if self.is_whole else [])
        if exposed := [rank for rank, done in outcome.done.items() if done.damage.unprotected]:
            lines.append(
                f"On {name_ranks(exposed)}, not all could be copied before the abort. "
                "Averages of the model, and whatever else follows its steps there, may hold garbage."
            )
        return lines + (
            [*self._spoiled_lines(), "The ranks keep their variables."] if self.is_whole else self._state_lines()
        )

    def _spoiled_lines(self) -> list[str]:
        spoiled = {rank: damage.spoiled for rank, damage in self._damage.items() if damage.spoiled}
        if not spoiled.keys() - set(self.dead):
            return []
        names = listing(dict.fromkeys(name for each in spoiled.values() for name in each))
        return [
            f"Spoiled on {name_ranks(spoiled)}: {names}. That was computed from the garbage of an aborted collective, "
            "and cannot be pulled or saved from there. Use another rank's, load a checkpoint, or make it anew."
        ]

    def _recover(self, view: View) -> list[str]:
        assert self._fault
        job = m.Recover(next(self._serials), self._fault.serial, error_report.skipped_reduction(self._fault))
        jobs = dict.fromkeys(self.everyone, job)
        outcome = self._exchange(jobs, view, timeout=_RECOVERY_SECONDS, doing="Reconnecting the ranks")
        if outcome.ok:
            self._fault = None
            return _lines(outcome.done)
        if outcome.stopped not in ("interrupt", "silence", "rift"):
            reason = str(error_report.error_for(outcome, _RECOVERY_SECONDS, [], {}, self.crew.name)).partition("\n")[0]
            return [f"The process group could not be formed again: {reason}"]
        return []

    def _state_lines(self, busy: Iterable[int] = ()) -> list[str]:
        lines = [self._broken] if self._broken else []
        lines += self._spoiled_lines()
        if silent := self.silent:
            members = [self.crew.members[rank] for rank in sorted(silent)]
            hosts, seconds = some(dict.fromkeys(each.host for each in members)), max(each.quiet for each in members)
            lines.append(
                f"Nothing has been heard from {hosts} for {seconds:.0f} s. If the network is back within "
                f"{node.LOST_SECONDS:g} s in all, the ranks will work again, with their variables."
            )
        if rift := self.crew.rift():
            lines.append(f"{rift.words} If that changes, the ranks will work again, with their variables.")
        if stuck := set(self.stuck) - silent - (self._fault.beyond_release if self._fault else set()):
            lines.append(f"Nothing could stop {self.crew.name(stuck)}. If that changes, the ranks will work again.")
            lines += [f"  {place}" for place in self._fault.stuck_places] if self._fault else []
        alive = sorted(self.everyone - {*self.dead, *busy, *silent})
        if not alive:
            return [*lines, "No rank is left." if len(self.dead) == len(self.everyone) else _HOW_TO_GO_ON]
        damaged = {rank for rank, damage in self._damage.items() if damage.device_lost or damage.spoiled}
        rank = min(alive, key=lambda rank: (rank in damaged, rank in self.stuck))
        pull = f"`%ddp pull NAME --rank {rank}`, or Group.pull(name, rank={rank})"
        which = "Other values" if rank in damaged else "Values"
        return [*lines, f"{which} can still be pulled from {name_ranks(alive)}: {pull}. {_HOW_TO_GO_ON}"]


def _lines(answers: Mapping[int, m.Done]) -> list[str]:
    return list(dict.fromkeys(line for rank in sorted(answers) for line in answers[rank].value))
