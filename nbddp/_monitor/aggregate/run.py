"""One run of users' code, as the kernel knows it from the reports of the processes that do it."""

from __future__ import annotations

import collections
import math
import re
import statistics
import threading
import time
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from ... import _log
from .. import ignoring, metric_log
from ..doctor import coverage
from ..doctor.case import Finding, RunEvidence, match
from ..doctor.doctor import Doctor
from ..guard import Guard
from ..reports import LoopState, RankSnapshot, Report, RunSnapshot, Section, Vitals
from .curves import Curve

# Examining gets at most this share of the time, and is done at most once a second.
_TIME_SHARE = 0.01
# A straggler spends this much less of its time in collectives than the median rank, or is this far behind it.
_LESS_SYNCING, _BEHIND_SHARE, _BEHIND_BATCHES = 0.25, 0.75, 2
_LINE_CHARACTERS = 400
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Run:
    """`hosts` has the ranks that take part, of `world_size` in all. Without `ranked`, the one process is the kernel.

    The event loop's thread calls `hear`, `printed` and `ended`, which only store. The work is done by the thread that
    reads, so that the loop never waits for it, and a line about an error shows under the right cell.
    """

    def __init__(self, hosts: Mapping[int, str], world_size: int, *, ranked: bool = True) -> None:
        self._hosts, self._ranked = dict(hosts), ranked
        self._reading = threading.RLock()
        self._unread: collections.deque[tuple[int, Report]] = collections.deque()
        self._reports: dict[int, Report] = {}
        self._advanced_at = dict.fromkeys(hosts, 0.0)
        self._output: dict[int, str] = {}
        self._endings: dict[int, str] = {}
        self._tables: dict[int, metric_log.Tables] = {}
        self.keeps_records = True
        self._curves: dict[str, Curve] = {}
        # What the kernel ignores in its own loops comes with their evidence, since it can change during the run.
        self._doctor = Doctor(self._hosts, world_size, ignoring.in_force() if ranked else frozenset())
        self._guard, self._curve_guard = Guard("follow the run's progress"), Guard("draw the curves")
        self._examine_at = 0.0
        self._has_news = self._is_over = False
        # Ranks whose code catches the stop end well, but each at another place.
        self.was_stopped = False
        self.findings: tuple[Finding, ...] = ()
        self.coverage: dict[str, str] = {}

    @property
    def has_doctor(self) -> bool:
        return bool(self._doctor.evidence)

    @property
    def failures(self) -> tuple[str, ...]:
        """A line for each thing that the doctor could not examine, or was told to ignore."""
        lines = [line for each in self._doctor.evidence.values() for line in each.failures]
        lines += [f"Found, but silenced by nbddp.ignore: {code}" for code in sorted(self._doctor.silenced)]
        guards = (self._guard, *self._doctor.guards.values())
        return tuple(dict.fromkeys(lines + [f"The run was not examined: {of.failure}" for of in guards if of.failure]))

    @property
    def advanced_at(self) -> float:
        """The time, by time.monotonic(), since which every rank has reported progress in a loop."""
        return min(self._advanced_at.values(), default=0.0)

    @property
    def has_logged(self) -> bool:
        return bool(self._tables)

    @property
    def nbytes(self) -> int:
        """What the logged values take and, roughly, the curves and the doctor's audits."""
        with self._reading:
            values = sum(len(table) * table.itemsize for own in list(self._tables.values()) for table in own.values())
            return values + sum(curve.nbytes for curve in self._curves.values()) + self._doctor.nbytes

    def drop_records(self) -> None:
        """Free the logged values, and keep none from now on. The curves and the findings stay."""
        with self._reading:
            self.keeps_records = False
            for own in list(self._tables.values()):
                own.clear()
            if self._is_over:
                self._doctor.drop_audits()

    def hear(self, rank: int, report: Report) -> bool:
        """Returns whether there is now something to show, for the first time."""
        if self._is_over:
            return False
        old, was_empty = self._reports.get(rank), self._is_empty()
        if old and _counts(report) != _counts(old):
            self._advanced_at[rank] = time.monotonic()
        self._reports[rank] = report
        self._unread.append((rank, report))
        if report.tables:
            self._tables.setdefault(rank, {})
        return was_empty and not self._is_empty()

    def printed(self, rank: int, text: str) -> None:
        self._output[rank] = (self._output.get(rank, "") + text[-_LINE_CHARACTERS:])[-_LINE_CHARACTERS:]

    def ended(self, rank: int, how: str) -> None:
        """`how` is "done", "failed", "stopped" or "dead"."""
        self._endings[rank] = how

    def examine(self, *, now: bool = False) -> tuple[Finding, ...]:
        """The findings so far. Unless it must be `now`, they may be a second old."""
        with self._reading:
            while self._unread:
                self._guard(self._take_in, *self._unread.popleft())
            started = time.monotonic()
            if self._has_news and not self._is_over and (now or started >= self._examine_at):
                self._doctor.guards["all"](self._examine, None)
                self._examine_at = started + max(1.0, (time.monotonic() - started) / _TIME_SHARE)
        return self.findings

    def conclude(self) -> None:
        """No more reports will come. A finding that the end of the run has disproved is dropped."""
        self._is_over = True
        self.examine()
        endings = {self._endings.setdefault(rank, "stopped") for rank in self._hosts}
        with self._reading:
            self._doctor.guards["all"](self._examine, endings == {"done"} and not self.was_stopped)
        _log.debug("the run is over, with the findings %s", [each.code for each in self.findings])

    def evidence(self) -> RunEvidence:
        with self._reading:
            return self._doctor.gathered()

    def records(self) -> list[dict[str, Any]]:
        with self._reading:
            return metric_log.records(dict(self._tables))

    def snapshot(self) -> RunSnapshot:
        findings = self.examine()
        if self._is_empty():
            return RunSnapshot(findings=findings, ranked=self._ranked, over=self._is_over)
        reports = {rank: self._latest_report(rank) for rank in self._hosts}
        loops = {rank: {loop.key: loop for loop in report.loops} for rank, report in reports.items()}
        sections = tuple(
            Section(title, {rank: loops[rank][key] for rank, key in keys.items()}, self.coverage.get(title, ""))
            for title, keys in match(loops).items()
        )
        slow = stragglers({rank: each.vitals for rank, each in reports.items() if rank not in self._endings}, sections)
        ranks = {
            rank: RankSnapshot(host, reports[rank].vitals, self._endings.get(rank), self._line(rank), rank in slow)
            for rank, host in self._hosts.items()
        }
        with self._reading:
            curves = tuple(curve.snapshot() for curve in self._curves.values())
        return RunSnapshot(ranks, sections, curves, findings, self._ranked, self._is_over)

    def _latest_report(self, rank: int) -> Report:
        report, ending = self._reports.get(rank, Report()), self._endings.get(rank)
        if ending is None:
            return report
        return Report(tuple(loop.ended() for loop in report.loops), Vitals() if ending == "dead" else report.vitals)

    def _take_in(self, rank: int, report: Report) -> None:
        for columns, table in report.tables.items():
            if self.keeps_records:
                self._tables[rank].setdefault(columns, array("d")).extend(table)
            self._curve_guard(self._extend_curves, rank, columns, table)
        if report.evidence:
            self._doctor.guards["all"](self._doctor.add, rank, report.evidence)
            self._has_news = True

    def _is_empty(self) -> bool:
        return not self._tables and not any(report.loops for report in list(self._reports.values()))

    def _examine(self, ok: bool | None) -> None:
        self._has_news, run = False, self._doctor.gathered(ok)
        self.findings = self._doctor.examine(run) if run.evidence else ()
        self.coverage = {each.title: coverage.summary(each, run.world_size) for each in run.loaders if each.audits}

    def _line(self, rank: int) -> str:
        lines = re.split(r"[\r\n]", _ESCAPES.sub("", self._output.get(rank, "")))
        return next((line.strip() for line in reversed(lines) if line.strip()), "")

    def _extend_curves(self, rank: int, columns: metric_log.Columns, table: array[float]) -> None:
        width = len(columns) + 1
        steps, all_finite = table[::width], math.isfinite(sum(table))
        for column, (name, _) in enumerate(columns, 1):
            curve = self._curves.get(name) or Curve(name)
            curve.add(rank, steps, table[column::width], all_finite)
            self._curves[name] = curve


def stragglers(busy: Mapping[int, Vitals], sections: Iterable[Section]) -> set[int]:
    """Which of the ranks that are still at work hold the others up."""
    # Ranks that train together are never more than a step apart. The slow one is the one that does not wait.
    shares = {rank: vitals.syncing for rank, vitals in busy.items() if vitals.syncing is not None}
    usual = statistics.median_high(shares.values()) if shares else 0
    slow = {rank for rank, share in shares.items() if share < usual - _LESS_SYNCING}
    for section in sections:
        if len({bool(loop.total) for loop in section.loops.values()}) > 1:
            continue
        # In batches of the longest, since ranks may have shares of different sizes.
        longest = max(loop.total or 0 for loop in section.loops.values())
        reached = {
            rank: ((loop.epoch or 1) - 1 + loop.done / loop.total) * longest if loop.total else loop.done
            for rank, loop in section.loops.items()
        }
        if longest or len({loop.epoch for loop in section.loops.values()}) == 1:
            limit = _BEHIND_SHARE * statistics.median_high(reached.values()) - _BEHIND_BATCHES
            # Only ranks with a share have run for long enough that the age of their reports does not matter.
            running = [rank for rank, loop in section.loops.items() if loop.state is LoopState.RUNNING]
            slow |= {rank for rank in running if rank in shares and reached[rank] < limit}
    return slow


def _counts(report: Report) -> list[tuple[int | None, int]]:
    return [(loop.epoch, loop.done) for loop in report.loops]
