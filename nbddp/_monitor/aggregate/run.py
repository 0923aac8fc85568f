"""One run of users' code, as the kernel knows it from the reports of the processes that do it."""

from __future__ import annotations

import re
import threading
import time
from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..._fail_soft import raise_if_from_handler
from .. import metric_log
from ..doctor.case import Finding, match
from ..reports import Picture, RankSnapshot, Report, Section
from .stragglers import stragglers

if TYPE_CHECKING:
    from ..doctor.doctor import Doctor, Memory
    from .curves import Curve

MOST_CURVES = 8
# Examining takes at most one part in this many of the time, and is done at most once a second.
_REST = 100
_LINE_CHARACTERS = 400
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

last: Run | None = None
last_logged: Run | None = None
_replicas: Memory = {}


class Run:
    """`hosts` has the ranks that take part, of `world_size` in all. Without `ranked`, the one process is the kernel."""

    def __init__(self, hosts: Mapping[int, str], world_size: int, *, ranked: bool = True) -> None:
        self._hosts, self._world_size, self._ranked = dict(hosts), world_size, ranked
        self._lock = threading.RLock()
        self._reports: dict[int, Report] = {}
        self._advanced_at = dict.fromkeys(hosts, 0.0)
        self._output: dict[int, str] = {}
        self._endings: dict[int, str] = {}
        self._pages: dict[int, metric_log.Pages] = {}
        # How much of each page the curves have had.
        self._drawn: dict[tuple[int, metric_log.Form], int] = {}
        self._curves: dict[str, Curve] = {}
        self._doctor: Doctor | None = None
        self._examine_at = 0.0
        self._has_news = self._is_over = self.was_last = False
        self.findings: tuple[Finding, ...] = ()
        self.coverage: dict[str, str] = {}
        self.blind: tuple[str, ...] = ()

    @property
    def has_doctor(self) -> bool:
        return self._doctor is not None

    @property
    def advanced_at(self) -> float:
        """The time, by time.monotonic(), since which every rank has been heard to get on with a loop."""
        return min(self._advanced_at.values(), default=0.0)

    def become_last(self) -> None:
        global last
        last, self.was_last = self, True

    def hear(self, rank: int, report: Report) -> bool:
        """From any thread. Returns whether there is now something to show, for the first time."""
        global last_logged
        with self._lock:
            if self._is_over:
                return False
            was_empty = self._is_empty()
            if rank in self._reports and _counts(report) != _counts(self._reports[rank]):
                self._advanced_at[rank] = time.monotonic()
            self._reports[rank] = report
            for form, page in report.pages.items():
                self._pages.setdefault(rank, {}).setdefault(form, array("d")).extend(page)
                last_logged = self
            if report.evidence:
                from ..doctor.doctor import Doctor

                self._doctor = self._doctor or Doctor(self._hosts, self._world_size)
                self._doctor.hear(rank, report.evidence)
                self._has_news = True
            return was_empty and not self._is_empty()

    def printed(self, rank: int, text: str) -> None:
        self._output[rank] = (self._output.get(rank, "") + text[-_LINE_CHARACTERS:])[-_LINE_CHARACTERS:]

    def ended(self, rank: int, how: str) -> None:
        """`how` is "done", "failed", "stopped" or "dead"."""
        if rank in self._hosts:
            self._endings[rank] = how

    def examine(self, *, now: bool = False) -> tuple[Finding, ...]:
        """The findings so far. Unless it must be `now`, they may be a second old."""
        with self._lock:
            started = time.monotonic()
            if self._has_news and not self._is_over and (now or started >= self._examine_at):
                self._examine()
                self._examine_at = started + max(1.0, _REST * (time.monotonic() - started))
            return self.findings

    def conclude(self) -> None:
        """Nothing more will be heard. A finding that the end of the run has disproved is dropped."""
        with self._lock:
            self._is_over = True
            self._endings = dict.fromkeys(self._hosts, "stopped") | self._endings
            ok = set(self._endings.values()) == {"done"}
            if not ok:
                _replicas.clear()  # Recovery may change them.
            self._examine(ok=ok, memory=_replicas)

    def records(self) -> list[dict[str, Any]]:
        with self._lock:
            return metric_log.records(self._pages)

    def picture(self) -> Picture:
        with self._lock:
            if self._is_empty():
                return Picture(findings=self.examine(), ranked=self._ranked, over=self._is_over)
            findings = self.examine()
            reports = {rank: self._reports.get(rank, Report()) for rank in self._hosts}
            loops = {rank: {loop.key: loop for loop in report.loops} for rank, report in reports.items()}
            sections = tuple(
                Section(title, {rank: loops[rank][key] for rank, key in keys.items()}, self.coverage.get(title, ""))
                for title, keys in match(loops).items()
            )
            busy = {rank: report.vitals for rank, report in reports.items() if rank not in self._endings}
            slow = stragglers(busy, sections)
            ranks = {
                rank: RankSnapshot(host, reports[rank].vitals, self._endings.get(rank), self._line(rank), rank in slow)
                for rank, host in self._hosts.items()
            }
            self._draw()
            curves = tuple(curve.snapshot() for curve in self._curves.values())
            return Picture(ranks, sections, curves, findings, self._ranked, self._is_over)

    def _is_empty(self) -> bool:
        return not self._pages and not any(report.loops for report in self._reports.values())

    def _examine(self, **ending: Any) -> None:
        self._has_news = False
        if not self._doctor:
            return
        from ..doctor import doctor

        try:
            case = self._doctor.case(**ending)
            self.findings, self.coverage = tuple(doctor.examine(case)), doctor.summaries(case)
            self.blind = tuple(dict.fromkeys(line for each in case.evidence.values() for line in each.blind))
        except Exception as error:  # A fault of the doctor's must not cost the user the cell.
            raise_if_from_handler(error)
            self.blind = (f"The run was not examined: {type(error).__name__}: {error}",)

    def _line(self, rank: int) -> str:
        lines = re.split(r"[\r\n]", _ESCAPES.sub("", self._output.get(rank, "")))
        return next((line.strip() for line in reversed(lines) if line.strip()), "")

    def _draw(self) -> None:
        if not self._pages:
            return
        import numpy as np

        from .curves import Curve

        for rank in sorted(self._pages):
            for form, page in self._pages[rank].items():
                rows = np.array(page[self._drawn.get((rank, form), 0) :]).reshape(-1, len(form) + 1)
                self._drawn[rank, form] = len(page)
                for column, (name, _) in enumerate(form, 1):
                    if len(rows) and (name in self._curves or len(self._curves) < MOST_CURVES):
                        self._curves.setdefault(name, Curve(name)).add(rank, rows[:, 0], rows[:, column])


def _counts(report: Report) -> list[tuple[int | None, int]]:
    return [(loop.epoch, loop.done) for loop in report.loops]
