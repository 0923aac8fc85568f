"""Bring the ranks' values into the kernel."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._introspect import notebook
from ..._protocol.messages import Done, Fetch, Fetched
from ..._serialization import return_values
from ..._wording import listing
from ...errors import NbddpError, SendError
from .. import error_report, health
from ..outcome import Outcome
from ..rank_group import RankGroup
from ..states import GroupState
from ..view import View
from .sync import VariableSync


@dataclass
class VariablePull:
    """`ask` is the controller's."""

    group: RankGroup
    sync: VariableSync
    ask: Callable[..., dict[int, Done]]
    view: View

    def run(self, names: Sequence[str], rank: int | None, bind: bool) -> dict[str, Any]:
        """That rank's values, or lists by rank. With `bind`, they also become the kernel's variables."""
        values, reads = self._fetch(names, rank, bind=bind, required=True)
        # Classes and functions that were defined in the ranks are of no use without their globals.
        brought: list[str] = []
        while lacking := list(filter(self._kernel_lacks, sorted(reads - {*brought}))):
            brought += lacking
            reads = set()
            for name in lacking:
                with contextlib.suppress(SendError):
                    reads |= self._fetch([name], rank or 0, bind=True, required=False)[1]
        if brought := [f"`{name}`" for name in brought if notebook.lookup(name) is not notebook.MISSING]:
            self.view.note(f"Also pulled {listing(brought)}, which code that was defined in the ranks needs.")
        return values

    def _kernel_lacks(self, name: str) -> bool:
        record = self.sync.table.records.get(name)
        if record is None or not (record.state.own or record.state.copies):
            return False
        value = notebook.lookup(name)
        # A class that an earlier pull brought is out of date once the ranks have defined it again.
        outdated = issubclass(type(value), type) and name in self.sync.reassigned_since_pull
        return (value is notebook.MISSING and not hasattr(builtins, name)) or outdated

    def _fetch(
        self, names: Sequence[str], rank: int | None, *, bind: bool, required: bool
    ) -> tuple[dict[str, Any], set[str]]:
        group, sync = self.group, self.sync
        everyone = range(len(group.ranks))
        givers = everyone if rank is None else [rank]
        for each in givers:
            health.require_reachable(group, each)
        sync.table.notice()
        is_whole = group.is_whole and group.state is GroupState.READY
        version = sync.new_version() if bind and rank is not None and is_whole else None
        shared = sync.table.shared_names()
        # The others walk through their values too: sharded tensors need them, and later sends refer to them.
        jobs = {
            each: Fetch(tuple(names), version, each in givers, shared) for each in (everyone if is_whole else givers)
        }
        what = listing(f"`{name}`" for name in names)
        answers = self.ask(jobs, self.view, independent=True, doing=f"Pulling {what}")
        fetched: dict[int, Fetched] = {each: done.value for each, done in answers.items() if done.value}
        for each in givers:
            if answers[each].failure:
                raise error_report.error_for(Outcome(0, {each: answers[each]}), group.name)
            for name in fetched[each].absent if required else ():
                have = [other for other in sorted(fetched) if name not in fetched[other].absent]
                elsewhere = f" Rank {have[0]} has: use `--rank {have[0]}`." if have else ""
                raise NbddpError(f"rank {each} has no variable `{name}`.{elsewhere}")
        loaded = [_load(fetched[each], what) for each in givers]
        if rank is None:
            values: dict[str, Any] = {name: [each[name] for each, _ in loaded] for name in names}
            absent, object_ids = {}, {}
        else:
            values, objects = loaded[0]
            absent = {name: frozenset(each for each in fetched if name in fetched[each].absent) for name in values}
            alike = len(fetched) == len(answers) and len({each.shape for each in fetched.values()}) == 1
            object_ids = {id(obj): (version, at) for at, obj in enumerate(objects)} if alike and version else {}
        if bind:
            with group.updates.uninterrupted():
                sync.pulled(values, object_ids, absent)
        return values, {name for each in givers for name in fetched[each].reads}


def _load(fetched: Fetched, what: str) -> tuple[dict[str, Any], list[Any]]:
    assert fetched.payload
    try:
        return return_values.unpack_result(fetched.payload)
    except Exception as error:
        raise SendError(
            f"{what} could not be loaded in the kernel: {type(error).__name__}: {error}\nThe ranks still have it."
        ) from error
