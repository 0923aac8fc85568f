"""Tell the user when an ordinary cell has used a copy that the ranks have changed since.

What the cell uses is looked up before it runs. The ranks are asked afterwards, when it is known what it has edited.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch

from ..._introspect import bytecode, cell_uses, notebook, objects, reach
from ..._introspect.cell_uses import Use, UseKind
from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path
from ..._protocol.messages import LAZILY_MADE, Compare, Inspect, Inspection
from ..._serialization import classes, tensors
from ..._serialization.merging import paths
from ..._serialization.merging.shared_objects import SharedObject, closure
from ..._serialization.merging.summaries import summary
from ..._serialization.object_ids import ObjectId
from ..._serialization.pickler import Hasher
from ..._wording import listing, name_ranks
from .edit_finder import EditFinder
from .records import VariableTable

_LABELS = {paths.DATA: cell_uses.DATA, paths.CONTENTS: cell_uses.CONTENTS}
# Enough to tell later training from the same training.
_MOST_WRITTEN = 2
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


@dataclass
class _Found:
    """A use, and the shared objects that it involves."""

    use: Use
    # The parts on the way to the object, and the places of the object and of all that it holds.
    way: list[tuple[SharedObject, Path]] = field(default_factory=list)
    inside: dict[SharedObject, list[Path]] = field(default_factory=dict)

    def objects(self) -> list[SharedObject]:
        return list(dict.fromkeys([*(shared for shared, _ in self.way), *self.inside]))

    def needs_data(self) -> bool:
        labels = self.use.labels
        return self.use.kind is not UseKind.HOLD and (labels is None or cell_uses.DATA in labels)

    def is_affected_by(self, shared: SharedObject, change: Path) -> bool:
        if any(shared is each and paths.covers(change, path) for each, path in self.way):
            return True
        label = paths.label(change)
        if not paths.overlaps(change, self.inside.get(shared, ())) or label == paths.DEVICE:
            return False
        if self.use.kind is UseKind.HOLD:
            # Training leaves it made of the same objects.
            return label not in (paths.DATA, "training", "requires_grad") and change[0] != ("var", "state")
        labels = self.use.labels
        return labels is None or _LABELS.get(label, label) in labels  # type: ignore[call-overload]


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
        self.found: list[_Found] = []
        # The names that the ranks have assigned, each with those ranks, and what would show that to be the same value.
        self.reassigned: dict[str, tuple[frozenset[int], str, object]] = {}
        table.objects.follow_buffers()
        for use in uses:
            if (value := notebook.lookup(use.name)) is MISSING:
                continue
            record = table.records.get(use.name)
            if record and record.newer and record.told != (record.assignments,):
                shared, is_edit = table.objects.find(value), use.kind is UseKind.EDIT
                if is_edit or use.name not in self.reassigned:
                    # An edit would not reach an equal object.
                    known = "" if is_edit else summary(value)
                    self.reassigned[use.name] = record.newer, known, shared and shared.object_id
            found, used = self._follow(use, value)
            self.found += [found] if found.objects() else []
            if use.kind is UseKind.READ and use.labels is None:
                uses += [each for name in _globals_read_by(used) if (each := Use(name)) not in uses]

    def _follow(self, use: Use, value: Any) -> tuple[_Found, object]:
        table, found = self._table.objects, _Found(use)
        for step in use.steps:
            if (hops := _hops(value, step)) is None:
                # A property, or an index into an array, may read anything in it.
                use = found.use = replace(use, labels=None) if use.holder else use
                break
            for holder, part, inner in hops:
                if place := table.place_of(holder):
                    found.way.append((place[0], (*place[1], part)))
                value = inner
        if use.labels != frozenset():
            for shared, path in table.places_in([value]):
                if shared.is_followed:
                    found.inside.setdefault(shared, []).append(path)
        return found, value

    def lines(self, inspect: Callable[[Inspect], Mapping[int, Inspection]]) -> Iterator[str]:
        table = self._table
        if table.exchanges != self._exchanges:  # The cell has pulled or pushed.
            self._look_up()
        by_name: dict[str, list[_Found]] = collections.defaultdict(list)
        for found in map(self._verified, self.found):
            by_name[found.use.name].append(found)
        compare = {name: each for name, uses in by_name.items() if (each := self._compare(uses)).object_ids}
        weights = {name: _first_weights(uses) for name, uses in by_name.items() if name in compare}
        asked = tuple(each for own in weights.values() for each in own)
        job = Inspect(names=tuple(self.reassigned), object_ids=asked, compare=compare)
        answers = inspect(job) if compare or self.reassigned else {}
        finder, stale = EditFinder(table, Hasher()), {}
        for name in dict.fromkeys([*self.reassigned, *by_name]):
            record = table.record(name)
            ranks, state = self._reassigned_by(name, answers), (record.assignments,)
            if not ranks:
                changes = list(self._changes(name, by_name[name], answers, finder))
                ranks, state = {rank for rank, *_ in changes}, hash(frozenset(changes))  # type: ignore[assignment]
            if ranks and record.told != state:
                record.told, stale[name] = state, ranks
            is_gone = any(answer.missing.intersection(weights.get(name, ())) for answer in answers.values())
            if is_gone and not ranks and not record.newer and not record.told:
                record.told = "gone"
                yield dropped_weights(name)
        self._note_unchanged(compare, answers)
        if stale:
            yield self._line(stale, by_name)

    def _verified(self, found: _Found) -> _Found:
        """A value that was handed to a call, but is not in what the call returned, was read."""
        if found.use.holder and found.use.labels is None:
            held = self._table.objects.places_in([notebook.lookup(found.use.holder)])
            if found.inside.keys().isdisjoint(shared for shared, _ in held):
                return replace(found, use=replace(found.use, kind=UseKind.READ))
        return found

    def _compare(self, uses: list[_Found]) -> Compare:
        unsure = {each: None for use in uses for each in use.objects() if each.verified != self._table.runs}
        data = frozenset(each.object_id for use in uses if use.needs_data() for each in use.inside if each in unsure)
        only_reads = all(use.use.kind is not UseKind.EDIT for use in uses if use.needs_data())
        return Compare(
            tuple(each.object_id for each in unsure), data, most_written=_MOST_WRITTEN if only_reads else None
        )

    def _reassigned_by(self, name: str, answers: Mapping[int, Inspection]) -> set[int]:
        ranks, known, object_id = self.reassigned.get(name, (frozenset(), "", None))
        have = {rank: answer for rank, answer in answers.items() if rank in ranks and name in answer.summaries}
        same = {
            rank for rank, each in have.items() if object_id in each.bound[name] or each.summaries[name] == known != ""
        }
        return have.keys() - same

    def _changes(
        self, name: str, uses: list[_Found], answers: Mapping[int, Inspection], finder: EditFinder
    ) -> Iterator[tuple[int, object, Path, object]]:
        """Those that the uses have missed. An edit that conflicts with one gets its line when it is sent."""
        involved = {each.object_id: each for use in uses for each in use.objects()}
        for rank, answer in answers.items():
            for object_id, changed in answer.changes.get(name, {}).items():
                shared = involved[object_id]
                for path, mark in changed.items():
                    kinds = {use.use.kind for use in uses if mark != LAZILY_MADE and use.is_affected_by(shared, path)}
                    if kinds == {UseKind.EDIT}:
                        finder.scan_only(shared)
                    if kinds - {UseKind.EDIT} or (kinds and not paths.overlaps(path, finder.edits.get(shared, ()))):
                        yield rank, object_id, path, mark
        # Another copy of the same object, from before or after a pull, may have edits that this one lacks.
        for shared in involved.values():
            for twin in filter(finder.scan_only, shared.twins):
                for path in finder.edits[twin]:
                    if any(use.use.kind is UseKind.READ and use.is_affected_by(shared, path) for use in uses):
                        yield 0, twin.object_id, path, None

    def _note_unchanged(self, compare: Mapping[str, Compare], answers: Mapping[int, Inspection]) -> None:
        table = self._table
        for name, asked in compare.items() if answers.keys() == table.everyone else ():
            changed = {object_id for answer in answers.values() for object_id in answer.changes[name]}
            # After a change, the ranks may have read no more data.
            with_data = frozenset() if changed else asked.with_data
            for shared in filter(None, map(table.objects.get, set(asked.object_ids) - changed)):
                if shared.object_id in with_data or (shared.base and (paths.DATA,) not in shared.base.parts):
                    shared.verified = table.runs

    def _line(self, stale: Mapping[str, set[int]], by_name: Mapping[str, list[_Found]]) -> str:
        ranks = set[int]().union(*stale.values())
        # A part of a model, or its optimizer, stays one with it only if they are pulled together.
        held = {twin for name in stale for use in by_name[name] for each in use.inside for twin in (each, *each.twins)}
        partners = [
            key
            for key, record in self._table.records.items()
            if key not in stale and record.root and record.is_followed() and tensors.is_model(notebook.lookup(key))
            if record.root not in held
            and any(each.is_a(torch.nn.Parameter) and each in held for each in closure([record.root]))
        ]
        command = f"%ddp pull {' '.join([*stale, *partners])}" + (f" --rank {min(ranks)}" if min(ranks) else "")
        who = "the ranks have" if 0 in ranks else f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'}"
        names, copy = listing(f"`{name}`" for name in stale), "an old copy" if len(stale) == 1 else "old copies"
        return f"This cell used {copy} of {names}, which {who} changed. Run `{command}`, and then the cell again."


def dropped_weights(name: str) -> str:
    return (
        f"The ranks have dropped their copy of the weights in `{name}`, so it lacks any training that they gave it. "
        "To keep that, pull it before a %%ddp cell deletes or replaces it."
    )


def _first_weights(uses: list[_Found]) -> list[ObjectId]:
    read = (each for use in uses if use.needs_data() for each in use.inside)
    return [each.object_id for each in read if each.is_a(torch.nn.Parameter)][:1]


def _hops(obj: Any, step: objects.Step) -> list[tuple[Any, objects.Step, Any]] | None:
    """How `obj.name` or `obj[key]` is reached: each holder, the step in it, and what is there. None if by code."""
    (how, key), own = step, objects.variables(obj)
    if tensors.is_model(obj):
        children = own.get("_modules", {})
        is_sequence = issubclass(type(obj), torch.nn.Sequential | torch.nn.ModuleList) and type(key) is int
        key = list(children)[key] if is_sequence and -len(children) <= key < len(children) else key
        for table in _MODULE_TABLES:
            if key in own.get(table, ()):
                return [(obj, ("var", table), own[table]), (own[table], ("item", key), own[table][key])]
    if how == "attr" and key in own:
        return [(obj, ("var", key), own[key])]
    if how == "attr" and key in objects.slots(type(obj)):
        return [(obj, ("attr", key), getattr(obj, key, None))]
    if how == "attr" and issubclass(type(obj), torch.Tensor) and key in ("data", "requires_grad"):
        return [(obj, step, None)] if key == "requires_grad" else []
    if issubclass(type(obj), dict) and dict.__contains__(obj, key) and (how == "item" or not hasattr(dict, key)):
        return [(obj, ("item", key), dict.__getitem__(obj, key))]
    if how == "item" and type(obj) in (list, tuple) and type(key) is int and -len(obj) <= key < len(obj):
        return [(obj, ("member", key % len(obj)), obj[key])]
    return None


def _globals_read_by(value: Any) -> Iterable[str]:
    """By the notebook's functions in it, and by the methods of the notebook's classes."""
    functions: list[Any] = []
    kinds = {id(value): value} if issubclass(type(value), type) else {}
    for obj in reach.reachable([value]):
        functions += [obj] if type(obj) is FunctionType else []
        kinds.setdefault(id(type(obj)), type(obj))
    for kind in filter(classes.travels_by_value, kinds.values()):
        functions += [each for each in bytecode.methods(kind) if each.__name__ != "__init__" or kind is value]
    own = [each for each in functions if each.__globals__ is notebook.namespace()]
    return dict.fromkeys(name for function in own for name in bytecode.uses(function.__code__).reads)
