"""Record a send that has reached all ranks: what they now have is the base of later edits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..._protocol.messages import CALL, EDITS
from ..._serialization import object_ids
from ..._serialization.merging import paths
from ..._serialization.merging.shared_objects import SharedObject, closure
from ..._serialization.object_ids import Handle
from .merge import Merge
from .name_rules import Ranks
from .plan import Packed, Plan
from .records import VariableTable


def record_delivery(
    table: VariableTable,
    plan: Plan,
    merge: Merge,
    packed: Mapping[str, Packed],
    drops: Mapping[str, Ranks],
    is_final: bool,
) -> None:
    """No edit can follow one that `is_final`, so its values need no base."""
    _keep_blobs(table, plan, merge, packed)
    added = _add_objects(table, plan, packed)
    sent = {key: item for key, item in plan.items.items() if key in packed and key != CALL}
    for key, item in sent.items():
        assert item.serialized
        record, value, ranks = item.record, item.serialized.value, item.decision.send
        record.original, record.root = Handle(value), table.objects.root_for(packed[key].entry.version, value)
        record.state, record.newer, record.outdated = record.state.sent(ranks), record.newer - ranks, False
        record.carried, record.advice = record.carried if record.state.own else frozenset(), None
        record.absent = {rank: why for rank, why in record.absent.items() if rank not in ranks}
    merge.remember()
    if not is_final:
        _track(table, plan, [item.record.key for item in sent.values()])
    for shared in added:
        shared.verified, shared.checked = table.runs, plan.epoch
    table.objects.drop_untracked(added)
    for key, item in sent.items():
        _note_inside(table, list(filter(None, [item.record.root])), packed[key])
    if EDITS in packed:
        _note_inside(table, list(plan.finder.edits), packed[EDITS])
    for shared in plan.finder.readings.keys() - plan.unsendable.keys():
        shared.checked = plan.epoch
    for item in plan.items.values():
        if not item.error:
            item.record.checked, item.record.dependencies = plan.epoch, item.dependencies
    for key, ranks in drops.items():
        record = table.records[key]
        record.state, record.blobs, record.outdated = record.state.dropped(ranks), [], False
    table.exchanges += bool(packed)
    # An edit that came through one twin is a change of the ranks' to the others.
    table.runs += any(shared.twins for shared in plan.finder.edits)


def _add_objects(table: VariableTable, plan: Plan, packed: Mapping[str, Packed]) -> list[SharedObject]:
    objects, added = table.objects, []
    for shared in plan.copied_anew:
        objects.remove(shared)
    for key, each in packed.items():
        table.classes.update(each.dependencies.classes)
        for object_id, obj in each.brought.items() if key != CALL else ():
            if object_id in plan.aliases and (again := objects.find(obj)):
                again.base = None
                added.append(again)
            elif not object_ids.is_storage(obj) and not objects.find(obj):
                added.append(objects.add(object_id, obj))
    return added


def _track(table: VariableTable, plan: Plan, sent: list[str]) -> None:
    """In this order, so that what a variable of the kernel's holds is followed even if `Group.push` has sent it too."""
    roots = {root: table.records[key].is_followed() for key in sent if (root := table.records[key].root)}
    held = closure([*filter(roots.get, roots), *plan.finder.edits])
    for shared in (*held, *table.objects.track(held, plan.finder.reader)):
        shared.is_followed = True
    for shared in table.objects.track(roots, plan.finder.reader):
        shared.is_followed = False


def _note_inside(table: VariableTable, roots: list[SharedObject], packed: Packed) -> None:
    """For a variable that is also an item of a long list."""
    listed = closure(roots)
    if long := {each.object_id for each in listed if each.base and each.base.has_long_part}:
        held = set(filter(None, map(table.objects.find, [*packed.brought.values(), *packed.referred])))
        for shared in held.difference(listed):
            shared.inside |= long


def _keep_blobs(table: VariableTable, plan: Plan, merge: Merge, packed: Mapping[str, Packed]) -> None:
    """The files of arrays that a new value refers to stay, and those of arrays that edits have overwritten go."""
    if not packed:
        return
    earlier = [blob for record in table.records.values() for blob in record.blobs]
    overwritten = _digests(each for each in plan.finder.edits if each not in merge.refused)
    for key, record in table.records.items():
        if key in packed:
            referred = _digests(plan.items[key].objects) - overwritten if earlier else set()
            record.blobs = [*packed[key].blobs, *{blob for blob in earlier if blob.file.digest in referred}]
        elif overwritten:
            record.blobs = [blob for blob in record.blobs if blob.file.digest not in overwritten]
    table.edit_blobs = packed[EDITS].blobs if EDITS in packed else []


def _digests(found: Iterable[SharedObject]) -> set[object]:
    states = (each.base.parts.get((paths.DATA,)) for each in found if each.base)
    return {getattr(state, "digest", None) for state in states if state}
