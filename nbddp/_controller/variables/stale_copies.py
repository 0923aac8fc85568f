"""Tell the user when an ordinary cell has used a copy that the ranks have changed since.

What the cell uses is looked up before it runs. The ranks are asked afterwards, when it is known what it has edited.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._introspect import cell_uses, notebook
from ..._introspect.cell_uses import Use, UseKind
from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path
from ..._protocol.messages import LAZILY_MADE, Compare, Inspect, Inspection
from ..._serialization import tensors
from ..._serialization.merging import paths
from ..._serialization.merging.parts import PartReader
from ..._serialization.merging.shared_objects import SharedObject, closure
from ..._serialization.merging.summaries import summary
from ..._serialization.object_ids import Handle, ObjectId
from ..._serialization.pickler import Hasher
from ..._wording import name_ranks, quoted
from . import used_objects
from .edit_finder import EditFinder
from .records import Advice, VariableTable
from .used_objects import UsedObjects

# Enough to tell later training from the same training.
_MOST_WRITTEN = 2


def check_for(table: VariableTable, source: str) -> StaleCheck | None:
    """`source` is plain Python."""
    if not table.runs:
        return None
    table.notice()
    check = StaleCheck(table, cell_uses.find_uses(source))
    return check if check.found or check.reassigned else None


class StaleCheck:
    def __init__(self, table: VariableTable, uses: list[Use]) -> None:
        self._table, self._uses = table, uses
        self._look_up()

    def _look_up(self) -> None:
        table, uses = self._table, list(self._uses)
        self._exchanges = table.exchanges
        self.found: list[UsedObjects] = []
        # The names that the ranks have assigned, each with those ranks, and what would show that to be the same value.
        self.reassigned: dict[str, tuple[frozenset[int], str, object]] = {}
        self._values: dict[str, Handle | None] = {}
        table.objects.follow_buffers()
        for use in uses:
            if (value := notebook.lookup(use.name)) is MISSING:
                continue
            record, is_edit = table.records.get(use.name), use.kind is UseKind.EDIT
            self._values[use.name] = record.binding if record else None
            if record and record.newer and (is_edit or use.name not in self.reassigned):
                shared = table.objects.find(value)
                # An edit would not reach an equal object.
                self.reassigned[use.name] = record.newer, "" if is_edit else summary(value), shared and shared.object_id
            found, used = used_objects.follow(table.objects, use, value)
            self.found += [found] if found.all() else []
            if found.use.kind is UseKind.READ and found.use.labels is None:
                uses += [each for name in used_objects.globals_read_by(used) if (each := Use(name)) not in uses]
        involved = {each for found in self.found for each in found.all()}
        may_be_stale = any(each.verified != table.runs for each in involved)
        self._earlier_edits = self._edits(involved if may_be_stale else (), with_data=False)

    def lines(self, inspect: Callable[[Inspect], Mapping[int, Inspection]]) -> Iterator[str]:
        table = self._table
        if table.exchanges != self._exchanges:  # The cell has pulled or pushed.
            self._look_up()
        by_name: dict[str, list[UsedObjects]] = collections.defaultdict(list)
        for found in map(self._verified, self.found):
            by_name[found.use.name].append(found)
        compare = {name: each for name, uses in by_name.items() if (each := self._compare(uses)).object_ids}
        weights = {name: _first_weights(by_name[name]) for name in compare}
        asked = tuple(each for own in weights.values() for each in own)
        job = Inspect(names=tuple(self.reassigned), object_ids=asked, compare=compare)
        answers = inspect(job) if compare or self.reassigned else {}
        self._note_unchanged(compare, answers)
        finder, stale = EditFinder(table, Hasher()), {}
        for name in dict.fromkeys([*self.reassigned, *by_name]):
            record, uses = table.record(name), by_name[name]
            changes: set[tuple[Any, ...]] = {(rank, record.assignments) for rank in self._reassigned_by(name, answers)}
            changes = changes or set(self._changes(name, uses, answers, finder))
            # A write that is lost is news even after a read was told.
            state = frozenset(changes), any(use.name == name and use.kind is UseKind.EDIT for use in self._uses)
            if changes and self._is_news(name, state):
                stale[name] = {change[0] for change in changes}
            elif not changes and not record.newer:
                is_gone = any(answer.missing.intersection(weights.get(name, ())) for answer in answers.values())
                if is_gone and self._is_news(name, "gone"):
                    yield dropped_weights(name)
                if uses and all(cell_uses.GRADIENTS in (use.use.labels or ()) for use in uses):
                    yield f"Gradients are never sent, so the ranks keep theirs. Call `{name}.zero_grad()` with %%ddp."
        if stale:
            self._note_redone(stale, by_name)
            yield self._line(stale, by_name)

    def _is_news(self, name: str, state: object) -> bool:
        record = self._table.record(name)
        record.advice = record.advice or Advice()
        is_news = hash(state) not in record.advice.told
        record.advice.told.add(hash(state))
        return is_news

    def _edits(self, among: Iterable[SharedObject], *, with_data: bool) -> dict[SharedObject, dict[Path, object]]:
        reader, found = PartReader(self._table.objects.find, Hasher(), counts_writes=True), {}
        for shared in among:
            if shared.base and (obj := shared.handle.get()) is not MISSING:
                now = reader.read(obj, shared.base, with_data=with_data).parts
                found[shared] = {path: now.get(path) for path in paths.changed(shared.base.parts, now)}
        return found

    def _note_redone(self, stale: Iterable[str], by_name: Mapping[str, list[UsedObjects]]) -> None:
        """The user will run the cell again, so the pull must drop what it did, and only that."""
        for name in stale:
            record, involved = self._table.record(name), {each for use in by_name[name] for each in use.all()}
            assert record.advice
            record.advice.is_reassigned = self._values[name] not in (None, record.binding)
            for shared, edits in self._edits(involved & self._earlier_edits.keys(), with_data=True).items():
                if own := {path: mark for path, mark in edits.items() if path not in self._earlier_edits[shared]}:
                    record.advice.redone.setdefault(shared, {}).update(own)

    def _verified(self, found: UsedObjects) -> UsedObjects:
        """A value that was handed to a call, but is not in what the call returned, was read."""
        if found.use.holder and found.use.labels is None:
            held = self._table.objects.places_in([notebook.lookup(found.use.holder)])
            if found.inside.keys().isdisjoint(shared for shared, _ in held):
                return replace(found, use=replace(found.use, kind=UseKind.READ))
        return found

    def _compare(self, uses: list[UsedObjects]) -> Compare:
        unsure = {each: None for use in uses for each in use.all() if each.verified != self._table.runs}
        data = frozenset(each.object_id for use in uses if use.needs_data() for each in use.inside if each in unsure)
        return Compare(tuple(each.object_id for each in unsure), data, most_written=_MOST_WRITTEN)

    def _reassigned_by(self, name: str, answers: Mapping[int, Inspection]) -> set[int]:
        ranks, known, object_id = self.reassigned.get(name, (frozenset(), "", None))
        have = {rank: answer for rank, answer in answers.items() if rank in ranks and name in answer.summaries}
        same = {
            rank for rank, each in have.items() if object_id in each.bound[name] or each.summaries[name] == known != ""
        }
        return have.keys() - same

    def _changes(
        self, name: str, uses: list[UsedObjects], answers: Mapping[int, Inspection], finder: EditFinder
    ) -> Iterator[tuple[Any, ...]]:
        """Those that the uses have missed, each with its rank first."""
        involved = {each.object_id: each for use in uses for each in use.all()}
        for rank, answer in answers.items():
            for object_id, changed in answer.changes.get(name, {}).items():
                shared = involved[object_id]
                for path, mark in changed.items():
                    kinds = {use.use.kind for use in uses if mark != LAZILY_MADE and use.is_affected_by(shared, path)}
                    # Both sides may have set a part to the same number or string.
                    is_same = kinds == {UseKind.EDIT} and finder.fingerprint(shared, path) == mark
                    if kinds and not is_same:
                        yield rank, object_id, path, mark
        # Another copy of the same object, from before or after a pull, may have edits that this one lacks.
        for shared in involved.values():
            for twin in filter(finder.scan_only, shared.twins):
                for path in finder.edits[twin]:
                    if any(use.use.kind is UseKind.READ and use.is_affected_by(shared, path) for use in uses):
                        yield 0, twin.object_id, path

    def _note_unchanged(self, compare: Mapping[str, Compare], answers: Mapping[int, Inspection]) -> None:
        table = self._table
        for name, asked in compare.items() if answers.keys() == table.everyone else ():
            changed = {object_id for answer in answers.values() for object_id in answer.changes[name]}
            # After a change, the ranks may have read no more data.
            with_data = frozenset() if changed else asked.with_data
            for shared in filter(None, map(table.objects.get, set(asked.object_ids) - changed)):
                if shared.object_id in with_data or (shared.base and (paths.DATA,) not in shared.base.parts):
                    shared.verified = table.runs

    def _line(self, stale: Mapping[str, set[int]], by_name: Mapping[str, list[UsedObjects]]) -> str:
        ranks = set[int]().union(*stale.values())
        # A part of a model, its optimizer or its trainer stays one with it only if they are pulled together.
        held = {twin for name in stale for use in by_name[name] for each in use.inside for twin in (each, *each.twins)}
        is_holder = not any(tensors.is_model(notebook.lookup(name)) for name in stale)
        partners = [
            key
            for key, record in self._table.records.items()
            if key not in stale and record.root and record.is_followed()
            if (key in by_name or tensors.is_model(notebook.lookup(key))) and (record.root not in held or is_holder)
            if any(each.is_a(torch.nn.Parameter) and each in held for each in closure([record.root]))
        ]
        command = f"%ddp pull {' '.join([*stale, *partners])}" + (f" --rank {min(ranks)}" if min(ranks) else "")
        who = "the ranks have" if 0 in ranks else f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'}"
        names, copy = quoted(stale), "an old copy" if len(stale) == 1 else "old copies"
        return f"This cell used {copy} of {names}, which {who} changed. Run `{command}`, and then the cell again."


def dropped_weights(name: str) -> str:
    return (
        f"The ranks have dropped their copy of the weights in `{name}`, so it lacks any training that they gave it. "
        "To keep that, pull it before a %%ddp cell deletes or replaces it."
    )


def _first_weights(uses: list[UsedObjects]) -> list[ObjectId]:
    read = (each for use in uses if use.needs_data() for each in use.inside)
    return [each.object_id for each in read if each.is_a(torch.nn.Parameter)][:1]
