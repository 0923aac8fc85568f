"""Decide which of the kernel's edits land on the ranks' objects.

An edit lands on all ranks or on none. It is refused if a rank has changed the same part, or no longer has the object
in that variable. If a write to one of a model's tensors is refused, so are all writes to that model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from ..._introspect import notebook, objects
from ..._introspect.objects import Path
from ..._protocol.messages import CALL, Compare, Inspect, Inspection
from ..._serialization import classes
from ..._serialization.merging import edits, paths
from ..._serialization.merging.edits import Edit
from ..._serialization.merging.shared_objects import SharedObject, closure, object_under
from ..._serialization.object_ids import ObjectId
from ..._serialization.tensors import is_model
from .edit_finder import EditFinder
from .name_rules import NOBODY, Ranks
from .plan import Item, Plan
from .records import VariableTable

# Asks these ranks.
Inspector = Callable[[Inspect, Ranks], Mapping[int, Inspection]]


class Merge:
    def __init__(self, table: VariableTable, plan: Plan, finder: EditFinder, inspect: Inspector) -> None:
        self._table, self._plan, self._finder, self._inspect = table, plan, finder, inspect
        # What each rank can reach from the names that it was asked about.
        self._asked: set[str] = set()
        self._reached: dict[int, set[ObjectId]] = {rank: set() for rank in table.everyone}
        # For a push: the objects that get all of the kernel's parts, and the names that keep their wrappers for that.
        self._overwritten: dict[SharedObject, None] = {}
        self.pushed_in_place: list[str] = []
        # Each with the ranks that are the reason.
        self.refused: dict[SharedObject, dict[Path, Ranks]] = {}

    def follow_holders(self) -> None:
        """Also scan what the ranks' own values hold, such as the model inside a wrapper, and what the edits need."""
        plan, finder = self._plan, self._finder
        followed = 0
        while True:
            names = [key for key, item in plan.items.items() if item.is_held and key not in self._asked]
            if any(not plan.items[key].is_checked for key in names) and (finder.edits or self._has_unscanned()):
                self._ask_reach(names)
                reached = map(self._table.objects.get, sorted(set().union(*self._reached.values())))
                finder.scan(each for each in reached if each and each.is_followed)
            elif len(finder.edits) != followed:
                finder.scan(_models_with(self._table, self._written(finder.edits)))
                # If these went later, the ranks would take the edit that had come for a change of their own.
                holders = map(self._table.objects.get, sorted(set().union(*(each.inside for each in finder.edits))))
                finder.scan(each for each in holders if each and each.is_followed)
                followed = len(finder.edits)
                plan.follow_edits(finder.edits)
            else:
                return

    def decide_pushes(self) -> None:
        """A pushed value arrives as a new object, unless the kernel has edited it: an edit is meant for the old one."""
        pushed = {key: item for key, item in self._plan.items.items() if item.forced and key != CALL}
        for key, item in pushed.items():
            root = self._table.objects.find(item.serialized.value) if item.serialized else None
            if classes.is_key(key) and item.record.root:  # All of its attributes are sent.
                self._finder.edits.pop(item.record.root, None)
            if root is None or root not in item.objects[:1]:
                continue
            if not (item.record.is_copy_of(root.handle.get()) or self._is_refused(item)):
                continue
            own = own_objects(self._table, item.objects, without=pushed)
            own += [each for each in item.objects if each.is_refused]
            # A running loop holds on to the old one.
            is_for_old = key in self._table.in_use or any(each.is_refused or each in self._finder.edits for each in own)
            if is_for_old and self._still_has(key, item, root):
                self._overwritten |= dict.fromkeys(own)
                self.pushed_in_place.append(key)
            else:
                self._plan.copied_anew.update(own)

    def decide(self) -> list[Edit]:
        """The edits that land."""
        pending = {
            shared: changed
            for shared, changed in self._finder.edits.items()
            if shared not in self._overwritten and shared not in self._plan.copied_anew
        }
        if pending:
            self._refuse_conflicts(pending)
            for model in _models_with(self._table, self._written(self.refused)):
                held = closure([model])
                ranks = NOBODY.union(*(self.refused.get(each, {}).get((paths.DATA,), NOBODY) for each in held))
                for shared in self._written({each: pending[each] for each in held if each in pending}):
                    self.refused.setdefault(shared, {}).setdefault((paths.DATA,), ranks)
        landing = {
            shared: [path for path in changed if path not in self.refused.get(shared, ())]
            for shared, changed in pending.items()
        }
        found = [_edit(shared, path) for shared, changed in landing.items() for path in changed]
        return [*found, *(edit for shared in self._overwritten for edit in self._whole(shared))]

    def remember(self) -> None:
        for shared in self._overwritten:
            shared.is_refused = False
        for shared in self.refused:
            shared.is_refused = True
        self._finder.accept({**self._finder.edits, **self._overwritten})

    def conflicts(self) -> Iterator[tuple[str | None, Ranks]]:
        """The variables that a push would have to name, each with the ranks that keep theirs."""
        left = {shared: NOBODY.union(*parts.values()) for shared, parts in self.refused.items()}
        holders = {key: set(item.objects) for key, item in self._plan.items.items() if item.record.is_followed()}
        if left and not any(is_model(classes.value_of(key)) and held >= left.keys() for key, held in holders.items()):
            holders = variables_holding(self._table, left) | holders

        def fit(key: str) -> tuple[object, ...]:
            # A model's weights are its own, and not those of its optimizer or trainer.
            is_optimizer = issubclass(type(classes.value_of(key)), torch.optim.Optimizer)
            mine = [each for each in left.keys() & holders[key] if not (is_optimizer and each.is_a(torch.nn.Parameter))]
            tensors = sum(is_model(classes.value_of(key)) and each.is_a(torch.Tensor) for each in mine)
            return bool(left.keys() & holders[key]), tensors, len(mine), key in self._plan.items, -len(holders[key])

        while left:
            best = max(holders, key=fit, default=None)
            held = [shared for shared in left if best and shared in holders[best]]
            yield best if held else None, NOBODY.union(*map(left.pop, held or list(left)))

    def _refuse_conflicts(self, pending: Mapping[SharedObject, list[Path]]) -> None:
        items = self._plan.items
        self._ask_reach([key for key, item in items.items() if item.is_held and key not in self._asked])
        ids = tuple(shared.object_id for shared in pending)
        compare = Compare(ids, frozenset(each.object_id for each in pending if (paths.DATA,) in pending[each]))
        answers = self._inspect(Inspect(object_ids=ids, compare={"": compare}), self._table.everyone)
        # The ranks that ought to have each object, since the kernel's variable had it when they got that.
        expected: dict[SharedObject, Ranks] = {}
        for item in items.values():
            if item.edited and item.record.root and not item.forced:
                ranks = self._table.everyone - item.record.state.behind
                expected |= {each: ranks for each in closure([item.record.root]) if each in pending}
        referred = {each for item in items.values() if item.serialized for each in item.objects}
        for shared, changed in pending.items():
            now = self._finder.readings[shared]
            assert now
            for rank, answer in answers.items():
                is_lost = shared.object_id in answer.missing
                is_lost |= shared.object_id not in self._reached[rank] and shared not in referred
                theirs = answer.changes[""].get(shared.object_id, {})
                for path in changed:
                    # Both sides may have set a part to the same number or string.
                    unequal = (part for part, mark in theirs.items() if part != path or mark != now.parts.get(path))
                    if (is_lost and rank in expected.get(shared, NOBODY)) or paths.overlaps(path, unequal):
                        parts = self.refused.setdefault(shared, {})
                        parts[path] = parts.get(path, NOBODY) | {rank}

    def _ask_reach(self, names: list[str]) -> None:
        self._asked.update(names)
        answers = self._inspect(Inspect(reach=tuple(names)), self._table.everyone) if names else {}
        for rank, answer in answers.items():
            self._reached[rank] |= answer.reached

    def _has_unscanned(self) -> bool:
        scanned, epoch = self._finder.readings, self._plan.epoch
        unknown = (each for each in self._table.objects if each not in scanned and each.is_followed)
        return any(epoch is None or each.checked != epoch for each in unknown)

    def _is_refused(self, item: Item) -> bool:
        return any(each.is_refused for each in item.objects)

    def _still_has(self, key: str, item: Item, root: SharedObject) -> bool:
        """Whether the ranks that assigned the name have only wrapped its value, or have deleted it."""
        answers = self._inspect(Inspect(names=(key,), reach=(key,)), item.record.state.own).values()
        return all(root.object_id in each.reached or key not in each.summaries for each in answers)

    def _whole(self, shared: SharedObject) -> Iterator[Edit]:
        obj = shared.handle.get()
        steps = [path[0] for path in self._finder.reader.read(obj).parts if len(path) == 1 and path[0] != paths.WRITES]
        yield Edit(shared.object_id, (), tuple(steps))
        # Most objects' arguments never change, and then there is no need for a new object.
        is_new = shared.is_refused or (paths.ARGUMENTS,) in self._finder.edits.get(shared, ())
        if paths.ARGUMENTS in steps and is_new and paths.DATA not in steps:
            steps = [paths.ARGUMENTS]
        else:
            steps = [step for step in steps if step != paths.ARGUMENTS and step[0] != "item"]
        yield from (_edit(shared, (step,)) for step in steps)

    @staticmethod
    def _written(edited: Mapping[SharedObject, Iterable[Path]]) -> list[SharedObject]:
        return [shared for shared, changed in edited.items() if (paths.DATA,) in changed and shared.is_a(torch.Tensor)]


def own_objects(table: VariableTable, held: list[SharedObject], without: Iterable[str]) -> list[SharedObject]:
    """Of the objects in a value, which comes first, those that are not another variable's too.

    All that a model holds is its own, and an optimizer's parameters never are.
    """
    value = held[0].handle.get()
    if is_model(value):
        return list(held)
    roots = [record.root for key, record in table.records.items() if record.root and key not in without]
    theirs = {each for root in roots if held[0] not in (others := closure([root])) for each in others}
    optimizers = [each for each in held if each.is_a(torch.optim.Optimizer)]
    in_models = set(closure(each for each in held if each.is_a(torch.nn.Module)))
    theirs |= {each for each in closure(optimizers) if each.is_a(torch.nn.Parameter) and each not in in_models}
    return [each for each in held if each not in theirs and not classes.known_key(each.handle.get())]


def variables_holding(table: VariableTable, wanted: Iterable[SharedObject]) -> dict[str, set[SharedObject]]:
    """The kernel's variables and classes that hold any of these, each with all the shared objects that it holds."""
    found, wanted = dict[str, set[SharedObject]](), set(wanted)
    for name in [*filter(classes.is_key, table.records), *notebook.namespace()]:
        if type(name) is str and name[:1] != "_" and not objects.is_atom(value := object_under(name)):
            places = table.objects.places_in([value])
            if not wanted.isdisjoint(held := set(closure(shared for shared, path in places if not path))):
                found.setdefault(name, held)
    return found


def _models_with(table: VariableTable, tensors: list[SharedObject]) -> list[SharedObject]:
    """The outermost models that hold any of these."""
    if not tensors:
        return []
    models = [each for each in table.objects if each.is_followed and each.is_a(torch.nn.Module)]
    found, inner, wanted = [], set[SharedObject](), set(tensors)
    for model in models:
        if model not in inner:
            inner.update((held := closure([model]))[1:])
            found += [] if wanted.isdisjoint(held) else [model]
    return found


def _edit(shared: SharedObject, path: Path) -> Edit:
    return Edit(shared.object_id, path, edits.value_at(shared.handle.get(), path))
