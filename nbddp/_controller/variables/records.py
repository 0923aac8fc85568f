"""What the kernel remembers about the ranks' variables and classes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..._fail_soft import fail_soft
from ..._introspect import notebook
from ..._introspect.notebook import MISSING
from ..._protocol.messages import CALL
from ..._serialization import classes, object_ids
from ..._serialization.blobs import Blob
from ..._serialization.object_ids import Handle, ObjectId
from ..._serialization.pickler import Dependencies, Serialized
from .name_rules import NOBODY, NameState

# By the `id` of the kernel's object.
ObjectIds = dict[int, ObjectId]


@dataclass
class Record:
    """One key: a name, or a class."""

    key: str
    state: NameState
    # What the kernel's name was bound to at the last look.
    binding: Handle
    # The kernel's object that the ranks' value is a copy of, or the other way round. Not the binding's,
    # if it was given to `Group.push`.
    original: Handle | None = None
    digest: str | None = None
    dependencies: Dependencies = field(default_factory=Dependencies)
    # The `id` of each object in it that has an object id.
    members: set[int] = field(default_factory=set)
    blobs: list[Blob] = field(default_factory=list)
    # The epoch in which the digest was last found to hold.
    checked: object = None
    # Globals and classes that code held by the ranks' value may read.
    carried: frozenset[str] = frozenset()
    # The kernel's name no longer has the original, so ranks that have not changed their copy can drop it.
    outdated: bool = False

    def is_followed(self) -> bool:
        """Whether the ranks' value stems from the kernel's present one, so that changes to it matter."""
        return self.original is not None and (classes.is_key(self.key) or self.is_copy_of(notebook.lookup(self.key)))

    def is_copy_of(self, value: object) -> bool:
        """Whether the ranks have had this very object under this key."""
        return self.original is not None and self.original.refers_to(value)


@dataclass
class SharedObject:
    """An object of the kernel's that the ranks have a copy of, and the keys of the values that hold it."""

    handle: Handle
    object_id: ObjectId
    holders: set[str]


class VariableTable:
    def __init__(self, size: int) -> None:
        self.everyone = frozenset(range(size))
        self.records: dict[str, Record] = {}
        self._shared: dict[int, SharedObject] = {}
        # Instances can come back long after the notebook has redefined their class.
        self.classes: dict[str, type] = {}

    def clear(self) -> None:
        self.records, self._shared, self.classes = {}, {}, {}

    def record(self, key: str) -> Record:
        """A call's arguments are sent once, so their record is not kept."""
        if (record := self.records.get(key)) is None:
            value = classes.value_of(key)
            state = NameState(self.everyone, behind=NOBODY if value is MISSING else self.everyone)
            record = Record(key, state, Handle(None if classes.is_key(key) else value))
            if key != CALL:
                self.records[key] = record
        return record

    def notice(self, assigned: Iterable[str] = ()) -> None:
        """Catch up with the kernel's assignments. Those `assigned` count even if they left the same number."""
        with fail_soft("tell which variables the kernel assigned"):
            again = {name for name in assigned if object_ids.is_immutable(notebook.lookup(name))}
            for name, record in self.records.items():
                value = notebook.lookup(name)
                if not classes.is_key(name) and (name in again or not record.binding.refers_to(value)):
                    state = record.state
                    record.state = state.kernel_deleted() if value is MISSING else state.kernel_assigned()
                    self.rebind(record, value, outdated=bool(state.copies))

    def rebind(self, record: Record, value: object, *, outdated: bool) -> None:
        record.binding, record.outdated = Handle(value), outdated
        self._forget_original(record)

    def contested_in_kernel(self) -> set[str]:
        """Names for which it matters if the kernel assigns the same immutable value again."""
        assigned_in_ranks = (name for name, record in self.records.items() if record.state.own)
        return {name for name in assigned_in_ranks if object_ids.is_immutable(notebook.lookup(name))}

    def contested_in_ranks(self, names: Iterable[str]) -> frozenset[str]:
        """Of these, the names for which it matters if a rank assigns the same immutable value again."""
        states = {name: self.records[name].state for name in names if name in self.records}
        return frozenset(name for name, each in states.items() if each.behind or each.own != self.everyone)

    def shared_names(self) -> frozenset[str]:
        """Names that mean the same on all ranks as in the kernel."""
        return frozenset(
            name
            for name, record in self.records.items()
            if record.state.copies == self.everyone and not record.state.behind and record.is_followed()
        )

    def shared_objects(self, serialized: Serialized) -> dict[int, SharedObject]:
        """Those of a value's objects that the ranks have, by `id`."""
        found = {at: self._shared[at] for at in serialized.shareable.keys() & self._shared.keys()}
        return {at: shared for at, shared in found.items() if shared.handle.refers_to(serialized.shareable[at][1])}

    def holders(self, serialized: Serialized) -> set[str]:
        """The keys whose values have objects in common with this one."""
        return {key for shared in self.shared_objects(serialized).values() for key in shared.holders}

    def set_original(self, record: Record, serialized: Serialized, digest: str, ids: ObjectIds) -> None:
        """The ranks now have this value, and know its objects by these object ids."""
        self._forget_original(record)
        known = self.shared_objects(serialized)
        record.original = Handle(serialized.value)
        record.digest, record.dependencies, record.outdated = digest, serialized.dependencies, False
        for at, (_, obj) in serialized.shareable.items():
            if at in ids and not object_ids.is_storage(obj):
                if at not in known or known[at].object_id != ids[at]:
                    self._shared[at] = SharedObject(Handle(obj), ids[at], set())
                self._shared[at].holders.add(record.key)
                record.members.add(at)

    def _forget_original(self, record: Record) -> None:
        for at in record.members & self._shared.keys():
            self._shared[at].holders.discard(record.key)
            if not self._shared[at].holders:
                del self._shared[at]
        record.original = record.digest = record.checked = None
        record.members, record.dependencies = set(), Dependencies()
