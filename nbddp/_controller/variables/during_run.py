"""What a background run changes in the rules for variables: the kernel's edits reach it only when they are pushed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

from ..._introspect import cell_uses, notebook
from ..._introspect.cell_reads import Reads
from ..._introspect.cell_uses import UseKind
from ..._protocol.messages import Inspect
from ..._serialization import classes, tensors
from ..._serialization.merging.shared_objects import SharedObject, closure
from ..._serialization.pickler import Hasher
from ..._wording import quoted
from . import used_objects
from .edit_finder import EditFinder
from .name_rules import Ranks
from .plan import Item, Plan
from .records import VariableTable

_PLAIN = (bool, int, float, str, type(None))


def hold_back(table: VariableTable, plan: Plan, reads: Reads, inspect: Callable[[Inspect, Ranks], Any]) -> list[str]:
    """Take out of the plan what would change the run's values unasked. Returns lines for the user."""
    in_use = _objects_in_use(table, inspect) if plan.finder.edits else set()
    pushed = {each for item in plan.items.values() if item.forced for each in item.objects}
    held = (plan.finder.edits.keys() & in_use) - pushed
    for shared in held:
        del plan.finder.edits[shared]
    kept, followed = [], []
    for key, item in plan.items.items():
        state = item.record.state
        is_replaced = key in table.in_use and (item.serialized or item.error) and (state.own or state.copies)
        if item.forced or not (is_replaced or not held.isdisjoint(item.objects)):
            continue
        if is_replaced and key in reads.names and _is_setting(item):
            followed.append(key)
            continue
        kept.append(classes.name_in(key))
        if is_replaced:
            item.serialized, item.error, item.objects, item.dependencies = None, None, [], item.record.dependencies
    lines = [f"The run now has the kernel's {quoted(followed)} too."] if followed else []
    if kept := list(dict.fromkeys(kept)):
        lines.append(
            f"The run keeps its own {quoted(kept)}, without the kernel's changes. "
            f"`%ddp push {' '.join(kept)}` would replace that."
        )
    return lines


def weights_of(model: Any) -> tuple[dict[str, Any], dict[str, dict[str, object]]]:
    """For `_rank/weights.py`. It has no object that the ranks know, since that would arrive as their own."""
    model = tensors.unwrapped(model)
    settings = {
        path: {
            key: each
            for key, each in vars(part).items()
            if type(each) in _PLAIN and key[0] != "_" and key != "training"
        }
        for path, part in model.named_modules()
    }
    return {key.replace("_orig_mod.", ""): each for key, each in model.state_dict().items()}, settings


def note_loaded(table: VariableTable, name: str) -> None:
    """The run has all that it is to get of the kernel's model, and goes on from there as its own."""
    record, finder = table.record(name), EditFinder(table, Hasher())
    record.state, record.newer, record.outdated = record.state.ranks_assigned(table.everyone), table.everyone, False
    finder.scan(filter(None, [table.objects.find(tensors.unwrapped(notebook.lookup(name)))]))
    finder.accept(list(finder.edits))


def stale_names(table: VariableTable, source: str) -> list[str]:
    """Those that an ordinary cell reads, and that the run is likely to change. The ranks are too busy to be asked."""
    table.notice()
    return list(dict.fromkeys(_stale_names(table, cell_uses.find_uses(source))))


def stale_line(table: VariableTable, names: list[str]) -> str | None:
    """After that cell. Each name is told once, unless the kernel has pulled or assigned it during the run."""
    if not (names := [name for name in names if table.record(name).rebound_at < table.run_began]):
        return None
    table.told_stale.update(names)
    return (
        f"This cell used the kernel's {quoted(names)}, which the background run does not update. "
        f"`%ddp pull {' '.join(names)}` brings the run's."
    )


def _stale_names(table: VariableTable, uses: list[cell_uses.Use]) -> Iterator[str]:
    roots = closure(record.root for name in table.in_use if (record := table.records.get(name)) and record.root)
    weights = {each for each in roots if each.is_a(torch.nn.Parameter)}
    for use in uses:
        value = notebook.lookup(use.name)
        if value is notebook.MISSING or use.kind is not UseKind.READ or use.name in table.told_stale:
            continue
        found = used_objects.follow(table.objects, use, value)[0]
        is_trained = found.needs_data() and not weights.isdisjoint(found.inside)
        is_assigned = use.name in table.run_binds and (type(value) in _PLAIN or tensors.is_model(value))
        is_to_be_filled = use.name in table.in_use and type(value) in (list, dict) and not value
        if is_trained or is_assigned or is_to_be_filled:
            yield use.name


def _objects_in_use(table: VariableTable, inspect: Callable[[Inspect, Ranks], Any]) -> set[SharedObject]:
    answers = inspect(Inspect(reach=tuple(table.in_use)), table.everyone).values()
    reached = [table.objects.get(object_id) for answer in answers for object_id in answer.reached]
    # The loop may hold a value whose name has been given to another.
    roots = [record.root for name in table.in_use if (record := table.records.get(name))]
    return {twin for each in closure(filter(None, reached + roots)) for twin in (each, *each.twins)}


def _is_setting(item: Item) -> bool:
    """A number, a string or a function that the ranks have only a copy of, so that sending it loses nothing."""
    if item.record.state.own or not item.serialized:
        return False
    kind = type(item.serialized.value)
    return kind is FunctionType or (kind in _PLAIN and not item.record.root)
