"""Bring the ranks' values into the kernel."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._fail_soft import fail_soft
from ..._introspect import notebook
from ..._introspect.cell_reads import Reads
from ..._protocol.messages import Done, Fetch, Fetched, Inspect
from ..._serialization import object_ids, return_values
from ..._serialization.explain import Unpicklable
from ..._serialization.merging import paths
from ..._serialization.merging.parts import PartReader
from ..._serialization.merging.shared_objects import closure
from ..._serialization.object_ids import Handle
from ..._serialization.pickler import Hasher, PickleOptions, serialize
from ..._wording import listing, quoted
from ...errors import NbddpError, SendError
from .. import error_report, health
from ..outcome import Outcome
from ..rank_group import RankGroup
from ..states import GroupState
from ..view import View
from . import share_hint, superseded
from .edit_finder import EditFinder
from .merge import own_objects
from .records import Advice
from .sync import VariableSync, any_change


@dataclass
class VariablePull:
    """`ask` is the controller's."""

    group: RankGroup
    sync: VariableSync
    ask: Callable[..., dict[int, Done]]
    view: View
    epoch: object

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
        if rank == 0 and self.group.is_whole and self.group.state is GroupState.READY:
            with fail_soft("tell whether a pulled value is only one rank's share"):
                for line in share_hint.hints(values, self._differs_by_rank, self._ranks_have, len(self.group.ranks)):
                    self.view.note(line)
        return values

    def to_send_first(self, names: Sequence[str]) -> Reads:
        """Those that the user was told to pull, or that the ranks have only the shared objects of."""
        table, found = self.sync.table, Reads()
        table.notice()
        is_advised = any(record.advice for name in names if (record := table.records.get(name)))
        for name in names:
            record, value = table.records.get(name), notebook.lookup(name)
            if record and record.advice:
                self._drop_redone(record.advice)
            if not (record and record.state.own | record.state.copies):
                is_wanted = bool(table.objects.places_in([value], deep=False))
            else:
                is_wanted = not record.advice.is_reassigned if record.advice else is_advised and not record.state.behind
                # A new `model` has reached them inside `trainer`, and their name still has the one before.
                is_wanted |= bool(record.state.behind and record.was_unsent and table.objects.find(value))
            if is_wanted and name not in table.in_use:
                found.names[name] = frozenset()
                found.doubtful.add(name)
        return found

    def _drop_redone(self, advice: Advice) -> None:
        finder = EditFinder(self.sync.table, Hasher())
        for shared, edits in advice.redone.items():
            if same := [path for path, mark in edits.items() if finder.fingerprint(shared, path) == mark]:
                same += [(paths.WRITES,)] if (paths.DATA,) in same else []
                self.sync.table.objects.set_base(shared, finder.reader.read(shared.handle.get()), only=same)

    def _differs_by_rank(self, name: str) -> bool:
        """And every rank has it. A value that is too costly to compare counts as different."""
        jobs = dict.fromkeys(self.sync.table.everyone, Inspect(names=(name,)))
        answers = self.ask(jobs, self.view, independent=True, doing=f"Comparing `{name}` between the ranks").values()
        summaries = {done.value.summaries.get(name) if done.value else None for done in answers}
        return None not in summaries and (len(summaries) > 1 or summaries == {""})

    def _ranks_have(self, name: str) -> bool:
        record = self.sync.table.records.get(name)
        return record is not None and record.state.own | record.state.copies == self.sync.table.everyone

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
        group, table = self.group, self.sync.table
        everyone = range(len(group.ranks))
        givers = everyone if rank is None else [rank]
        for each in givers:
            health.require_reachable(group, each)
        table.notice()
        is_whole = group.is_whole and group.state is GroupState.READY
        job = Fetch(tuple(names), False, table.shared_names())
        if bind and rank is not None and is_whole:
            roots = closure(record.root for record in table.records.values() if record.root)
            live = frozenset(each.object_id[0] for each in roots).union(table.objects.live_versions())
            copies = [record for name in names if (record := table.records.get(name)) and record.state.copies]
            compare = {record.key: any_change(record) for record in copies}
            job = replace(job, version=table.new_version(), live_versions=live, compare=compare)
        # The others walk through their values too: sharded tensors need them, and later sends refer to them.
        jobs = {each: replace(job, carry=each in givers) for each in (everyone if is_whole else givers)}
        what = quoted(names)
        answers = self.ask(jobs, self.view, independent=True, doing=f"Pulling {what}")
        fetched: dict[int, Fetched] = {each: done.value for each, done in answers.items() if done.value}
        for each in givers:
            if answers[each].failure:
                raise error_report.error_for(Outcome(0, {each: answers[each]}), group.name)
            for name in fetched[each].absent if required else ():
                have = [other for other in sorted(fetched) if name not in fetched[other].absent]
                elsewhere = f" Rank {have[0]} has: use `--rank {have[0]}`." if have else ""
                why = table.why_absent(name, [each])
                raise NbddpError(f"rank {each} has no variable `{name}`.{elsewhere}{why and chr(10)}{why}")
        loaded = [_load(fetched[each], what) for each in givers]
        values = {name: [each[name] for each, _ in loaded] for name in names} if rank is None else loaded[0][0]
        if bind:
            with group.updates.uninterrupted():
                self._bind(values)
                if rank is None:  # A list by rank is a copy of no rank's value.
                    for record in map(table.record, values):
                        record.state, record.root = record.state.ranks_assigned(table.everyone), None
                else:
                    self._share(values, loaded[0][1], fetched, rank)
        return values, {name for each in givers for name in fetched[each].reads}

    def _bind(self, values: dict[str, Any]) -> None:
        """Without that counting as an assignment. Edits to the kernel's old values are dropped with them."""
        table = self.sync.table
        table.notice()
        finder, replaced = EditFinder(table, Hasher(), self.sync.own_epoch(self.epoch)), []
        for record in map(table.record, values):
            held = finder.scan([record.root]) if record.root and record.is_followed() else []
            edited = [each for each in held and own_objects(table, held, without=values) if each in finder.edits]
            finder.accept(edited)
            is_newer = record.state.behind == table.everyone and record.state.own | record.state.copies
            if (edited or is_newer) and not record.advice:
                replaced.append(f"`{record.key}`")
        for name, value in values.items():
            notebook.namespace()[name] = value
            self.sync.reassigned_since_pull.discard(name)
            table.rebind(table.record(name), value, outdated=False)
        table.exchanges += 1
        if replaced:
            self.view.note(f"The pull replaced {listing(replaced)}, which the kernel had changed after the ranks.")

    def _share(self, values: dict[str, Any], loaded: list[Any], fetched: dict[int, Fetched], rank: int) -> None:
        """What was pulled is the base of later edits."""
        table, objects, version = self.sync.table, self.sync.table.objects, fetched[rank].version
        kept = [
            (at, obj) for at, obj in zip(fetched[rank].numbers, loaded, strict=True) if not object_ids.is_storage(obj)
        ]
        added = [objects.add((version, at), obj) for at, obj in kept if not objects.find(obj)]
        for name, value in values.items():
            record = table.record(name)
            absent = frozenset(each for each in fetched if name in fetched[each].absent)
            record.state = record.state.pulled(absent, frozenset(n for n in fetched if name in fetched[n].changed))
            record.root = objects.root_for(f"{version}:{name}", value)
            with contextlib.suppress(Unpicklable):
                record.dependencies = serialize(value, PickleOptions(with_data=False)).dependencies
                record.original = Handle(value)
                table.classes.update(record.dependencies.classes)
        roots = filter(None, (table.records[name].root for name in values))
        objects.track(roots, PartReader(objects.find, Hasher(), counts_writes=True))
        for shared in added:
            shared.verified = table.runs
            if shared.base is None:
                objects.remove(shared)
                continue
            shared.twins = list(filter(None, map(objects.get, fetched[rank].twins.get(shared.object_id, ()))))
            for twin in shared.twins:
                twin.twins.append(shared)
        for name in values:
            superseded.note_pull(name, closure(filter(None, [table.records[name].root])))


def _load(fetched: Fetched, what: str) -> tuple[dict[str, Any], list[Any]]:
    assert fetched.payload
    try:
        return return_values.unpack_result(fetched.payload)
    except Exception as error:
        raise SendError(
            f"{what} could not be loaded in the kernel: {type(error).__name__}: {error}\nThe ranks still have it."
        ) from error
