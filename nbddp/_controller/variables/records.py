"""What the kernel remembers about the ranks' variables and classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._introspect import notebook
from ..._introspect.notebook import MISSING
from ..._serialization import classes, object_ids
from ..._serialization.blobs import Blob
from ..._serialization.object_ids import Handle, ObjectId
from ..._serialization.pickler import Needs, Serialized
from .name_rules import Standing


@dataclass
class Record:
    """One key: a name, or a class."""

    standing: Standing
    # What the kernel's name was bound to at the last look.
    binding: Handle
    # The kernel's object that the ranks' value is a copy of, or the other way round. Not the binding's,
    # if it was given to `Group.push`.
    original: Handle | None = None
    digest: str | None = None
    needs: Needs = field(default_factory=Needs)
    # The ids of the anchors in it.
    members: set[int] = field(default_factory=set)
    blobs: list[Blob] = field(default_factory=list)
    # When the digest was last found to hold.
    checked: object = None
    # Globals and classes that code held by the ranks' value may read.
    carried: frozenset[str] = frozenset()
    # The kernel has let go of the original, so an unchanged copy is only in the way.
    outdated: bool = False


@dataclass
class _Anchor:
    handle: Handle
    token: ObjectId
    holders: set[str]


class Ledger:
    def __init__(self, size: int) -> None:
        self.everyone = frozenset(range(size))
        self.records: dict[str, Record] = {}
        self._anchors: dict[int, _Anchor] = {}
        # Instances can come back long after the notebook has redefined their class.
        self.classes: dict[str, type] = {}

    def clear(self) -> None:
        self.records, self._anchors, self.classes = {}, {}, {}

    def record(self, key: str) -> Record:
        if key not in self.records:
            value = classes.value_of(key)
            standing = Standing(self.everyone)
            binding = Handle(None if classes.is_key(key) else value)
            self.records[key] = Record(standing if value is MISSING else standing.kernel_assigned(), binding)
        return self.records[key]

    def notice(self, assigned: Iterable[str] = ()) -> None:
        """Catch up with the kernel's assignments. Those `assigned` count even if they left the same number."""
        again = {name for name in assigned if object_ids.is_immutable(notebook.lookup(name))}
        for name, record in self.records.items():
            if classes.is_key(name):
                continue
            value = notebook.lookup(name)
            if record.binding.refers_to(value) and name not in again:
                continue
            record.binding = Handle(value)
            standing = record.standing
            record.standing = standing.kernel_deleted() if value is MISSING else standing.kernel_assigned()
            record.outdated = bool(standing.copies)
            self.forget_original(name)

    def contested_in_kernel(self) -> set[str]:
        """Names for which it matters if the kernel assigns the same immutable value again."""
        return {
            name
            for name, record in self.records.items()
            if record.standing.own and not classes.is_key(name) and object_ids.is_immutable(notebook.lookup(name))
        }

    def contested_in_ranks(self, names: Iterable[str]) -> frozenset[str]:
        """Of these, the names for which it matters if a rank assigns the same immutable value again."""
        standings = {name: self.records[name].standing for name in names if name in self.records}
        return frozenset(name for name, each in standings.items() if each.behind or each.own != self.everyone)

    def shared_names(self) -> frozenset[str]:
        """Names that mean the same on all ranks as in the kernel."""
        return frozenset(
            name
            for name, record in self.records.items()
            if record.standing.copies == self.everyone and not record.standing.behind and self.is_followed(name)
        )

    def is_followed(self, key: str) -> bool:
        """Whether the ranks' value stems from the kernel's present one, so that changes to it matter."""
        original = self.records[key].original
        return original is not None and (classes.is_key(key) or original.refers_to(notebook.lookup(key)))

    def holders(self, found: Serialized) -> set[str]:
        """The keys whose values have objects in common with this one."""
        shared = (self.anchor(found.anchors[at][1]) for at in found.anchors.keys() & self._anchors.keys())
        return {key for anchor in shared if anchor for key in anchor.holders}

    def anchor(self, obj: object) -> _Anchor | None:
        anchor = self._anchors.get(id(obj))
        return anchor if anchor and anchor.handle.get() is obj else None

    def forget_original(self, key: str) -> None:
        record = self.records[key]
        for at in record.members:
            if (anchor := self._anchors.get(at)) and key in anchor.holders:
                anchor.holders.remove(key)
                if not anchor.holders:
                    del self._anchors[at]
        record.original = record.digest = record.checked = None
        record.members, record.needs = set(), Needs()

    def set_original(self, key: str, found: Serialized, digest: str, tokens: Mapping[int, ObjectId]) -> None:
        """The ranks now have `found`, and know its anchors by these `tokens`, which are given by id."""
        self.forget_original(key)
        record = self.records[key]
        record.original = Handle(found.value, strong=classes.is_key(key))
        record.digest, record.needs, record.outdated = digest, found.needs, False
        self.classes.update(found.needs.classes)
        for at, (_, obj) in found.anchors.items():
            if at in tokens and not object_ids.is_storage(obj):
                anchor = self.anchor(obj)
                if anchor is None or anchor.token != tokens[at]:
                    anchor = self._anchors[at] = _Anchor(Handle(obj), tokens[at], set())
                anchor.holders.add(key)
                record.members.add(at)

    def value(self, key: str) -> Any:
        """The kernel's object to compare the ranks' value with."""
        record = self.records[key]
        return record.original.get() if record.original and not record.standing.behind else classes.value_of(key)
