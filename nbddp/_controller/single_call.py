"""The ranks of `launch`, which make one call and end.

Any failure ends them, so nothing is ever recovered or undone. That spares their start three waits: the kernel
packs the function while the ranks connect, and its settings and values then travel with the call.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._introspect.cell_reads import Reads
from .._monitor.aggregate.run import Run
from .._protocol import messages as m
from .controller import Controller
from .launch import start
from .launch.host_options import HostOptions
from .launch.placement import Placement
from .variables.name_rules import Ranks
from .variables.sync import LOADING
from .view import View


class SingleCall(Controller):
    lasting = False

    def __init__(self, where: Placement | HostOptions) -> None:
        self._held: dict[int, list[m.Follow | m.Deliver]] = collections.defaultdict(list)
        super().__init__(where)

    def ask(self, jobs: Mapping[int, m.Job], shown: View, **options: Any) -> dict[int, m.Done]:
        """Holds jobs back until the call, and has no answers for them."""
        calls = {}
        for rank, job in jobs.items():
            if isinstance(job, m.Follow | m.Deliver):
                self._held[rank].append(job)
            else:
                assert isinstance(job, m.Call), job
                calls[rank] = replace(job, preceding=tuple(self._held.pop(rank, ())))
        return super().ask(calls, shown, doing=LOADING, **options) if calls else {}

    def _make_ready(self, shown: View) -> None:
        """They are still connecting."""

    def _begin_run(self, ranks: Ranks, reads: Reads, reachable: frozenset[str], shown: View) -> Run:
        start.await_join(self.group, shown)
        return super()._begin_run(ranks, reads, reachable, shown)
