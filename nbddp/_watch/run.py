"""One run of users' code, as the kernel knows it from the ranks' reports."""

from __future__ import annotations

from collections.abc import Mapping

from .snapshots import LoaderSnapshot, Report


class Run:
    """`hosts` has the ranks that take part, of `world_size` in all."""

    def __init__(self, hosts: Mapping[int, str], world_size: int) -> None:
        self.hosts, self.world_size = dict(hosts), world_size
        self.loaders: dict[int, tuple[LoaderSnapshot, ...]] = {}
        self.lines: dict[int, str] = {}
        self.endings: dict[int, str] = {}

    def hear(self, rank: int, report: Report) -> bool:
        """From any thread. Returns whether the view should be refreshed at once."""
        first = rank not in self.loaders
        self.loaders = self.loaders | {rank: report.loaders}
        return first

    def printed(self, rank: int, text: str) -> None:
        self.lines[rank] = text

    def ended(self, rank: int, how: str) -> None:
        """`how` is "done", "failed", "stopped" or "dead"."""
        self.endings[rank] = how
