"""A rank's variables: receive them and edits to them, send them back, and know what has changed."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from .._fail_soft import fail_soft
from .._introspect import assignments, notebook
from .._introspect.notebook import MISSING
from .._protocol.messages import Deliver, Fetch, Fetched, Inspect, Inspection, Split
from .._serialization import classes, object_ids, return_values, tensors
from .._serialization.merging import edits, paths
from .._serialization.merging.parts import PartReader
from .._serialization.merging.shared_objects import ObjectTable, SharedObject, object_under
from .._serialization.merging.summaries import summary
from .._serialization.object_ids import Handle, ObjectId
from .._serialization.pickler import Hasher
from . import comparison
from .delivery import Delivery
from .recent_values import RecentValues

_BUILTIN_CONTAINERS = frozenset(map(id, (list, dict, set, tuple)))


class Variables:
    def __init__(self) -> None:
        self.objects = ObjectTable()
        # Objects that the kernel has been told exist, until its send refers to them.
        self._promised: list[Any] = []
        self._delivery: Delivery | None = None
        self._recent = RecentValues()
        self._bound: dict[str, Handle | int] | None = None
        self.call: Any = None

    def inspect(self, job: Inspect) -> Inspection:
        objects = self.objects
        objects.follow_buffers()
        for split in job.splits:
            self._split_off(split)
        found = {object_id: objects.get(object_id) for object_id in job.object_ids}
        self._promised += [each.handle.get() for each in found.values() if each]
        values = {name: value for name in job.names if (value := classes.value_of(name)) is not MISSING}
        places = objects.places_in(map(object_under, job.reach))
        return Inspection(
            summaries={name: summary(value) for name, value in values.items()},
            bound={name: _ids(objects.find(tensors.unwrapped(value))) for name, value in values.items()},
            missing=frozenset(object_id for object_id, each in found.items() if not (each and each.base)),
            changes={key: comparison.changes(objects, compare) for key, compare in job.compare.items()},
            reached=frozenset().union(*(_ids(shared) for shared, _ in places)),
        )

    def deliver(self, job: Deliver) -> list[str]:
        """Returns lines for the user."""
        importlib.invalidate_caches()
        self._delivery = Delivery(job, self.objects)
        lines = self._delivery.load()
        self.call = self._delivery.call
        if job.is_final:
            self.settle(keep=True)
        return lines

    def settle(self, keep: bool) -> None:
        """The kernel has said whether the last send reached all ranks."""
        delivery, self._delivery = self._delivery, None
        if delivery:
            self._recent.add(delivery.keep()) if keep else delivery.undo()
        if not keep:
            self.call = None
        del delivery
        self.tidy()

    def tidy(self) -> None:
        self._promised = []
        self._recent.prune()
        self.objects.prune()

    def fetch(self, job: Fetch) -> Fetched:
        values = {name: value for name in job.names if (value := notebook.lookup(name)) is not MISSING}
        result = return_values.serialize_result(values, "", job.shared_names, with_data=job.carry)
        # In the kernel, a wrapper loads as the model inside it, which has an object id of its own.
        result.shareable = {at: each for at, each in result.shareable.items() if tensors.unwrapped(each[1]) is each[1]}
        kept = [obj for _, obj in result.shareable.values()]
        numbered = dict(zip(object_ids.numbers_by_path(kept, values), kept, strict=True))
        changed, twins = frozenset[str](), {}
        payload, reads = return_values.pack_result(result, job.shared_names) if job.carry else (None, set())
        with fail_soft("note what was pulled"):
            if job.version:
                self.objects.follow_buffers()
                changed = frozenset(key for key, each in job.compare.items() if comparison.changes(self.objects, each))
                twins = self._note_pulled(job, job.version, values, numbered)
        absent = frozenset(job.names) - values.keys()
        return Fetched(payload, absent, frozenset(reads), job.version or "", tuple(numbered), changed, twins)

    def _note_pulled(
        self, job: Fetch, version: str, values: dict[str, Any], numbered: dict[int, Any]
    ) -> dict[ObjectId, frozenset[ObjectId]]:
        objects = self.objects
        objects.prune(keep=lambda shared: shared.object_id[0] in job.live_versions)
        added = [objects.add((version, at), obj) for at, obj in numbered.items() if not object_ids.is_storage(obj)]
        roots = [objects.root_for(f"{version}:{name}", tensors.unwrapped(value)) for name, value in values.items()]

        def find(obj: object) -> SharedObject | None:
            """A container that has only an earlier id is inline in the kernel's new copy."""
            shared = objects.find(obj)
            return None if shared and shared.handle.is_strong and shared.object_id[0] != version else shared

        self._recent.add(filter(None, roots))
        # The model inside a wrapper is reached from no root.
        inner = [each for each in added if tensors.is_model(each.handle.get())]
        objects.track([*filter(None, roots), *inner], PartReader(find, Hasher(), on_device=True))
        return {each.object_id: _ids(each) - {each.object_id} for each in added if each.twins and job.carry}

    def _split_off(self, split: Split) -> None:
        owner = self.objects.get(split.owner)
        if owner and owner.base and not self.objects.get(split.object_id):
            with contextlib.suppress(Exception):  # This rank has taken it out. The kernel learns that it is missing.
                obj = edits.value_at(owner.handle.get(), split.path)
                if owner.base.inline.get(id(obj)) == split.path and paths.label(split.path) != paths.CONTENTS:
                    self.objects.split_off(owner, split.path, obj, split.object_id)

    def note_bindings(self) -> None:
        """For `take_assigned` to compare with."""
        # Holding a list would keep its tensors alive past `del`. A new list may then take the old one's address,
        # but where that matters, its assignment is marked.
        self._bound = {
            name: id(value) if id(type(value)) in _BUILTIN_CONTAINERS else Handle(value)
            for name, value in _variables().items()
        }
        assignments.take()

    def take_assigned(self) -> dict[str, bool]:
        """The names that were bound, rebound or deleted since then, and whether each may hold code."""
        before, self._bound, after = self._bound, None, _variables()
        if before is None:
            return {}
        names = before.keys() ^ after.keys()
        names |= {name for name in before.keys() & after.keys() if not _is_same(before[name], after[name])}
        names |= object_ids.assigned_again(assignments.take())
        for name in names:
            if issubclass(type(value := after.get(name, MISSING)), type) and notebook.own_name(value):
                classes.key_of(value)  # Now, so that all ranks give it the key of this cell.
        return {name: name in after and object_ids.may_hold_code(after[name]) for name in names}


def _ids(shared: SharedObject | None) -> frozenset[ObjectId]:
    return frozenset(each.object_id for each in (shared, *shared.twins)) if shared else frozenset()


def _variables() -> dict[str, Any]:
    return {name: value for name, value in list(notebook.namespace().items()) if type(name) is str}


def _is_same(identity: Handle | int, value: object) -> bool:
    return identity == id(value) if isinstance(identity, int) else identity.refers_to(value)
