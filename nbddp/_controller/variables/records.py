"""What the kernel remembers about the ranks' variables and classes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..._fail_soft import fail_soft
from ..._introspect import notebook
from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path
from ..._protocol.messages import CALL, Split
from ..._serialization import classes, object_ids
from ..._serialization.blobs import Blob
from ..._serialization.merging.shared_objects import ObjectTable, SharedObject
from ..._serialization.object_ids import Handle
from ..._serialization.pickler import Dependencies
from .name_rules import NOBODY, NameState, Ranks


@dataclass
class Advice:
    """The user was told to pull a name, and to run a cell again."""

    # Hashes of the ranks' changes that were the reason.
    told: set[int] = field(default_factory=set)
    # What that cell did: whether it assigned the name, and the parts that it edited, with their fingerprints.
    is_reassigned: bool = False
    redone: dict[SharedObject, dict[Path, object]] = field(default_factory=dict)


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
    # What the ranks last got or gave under this key, unless that was a number or the like. It outlasts the original.
    root: SharedObject | None = None
    dependencies: Dependencies = field(default_factory=Dependencies)
    blobs: list[Blob] = field(default_factory=list)
    # The epoch in which all that the ranks' value holds was last brought up to date.
    checked: object = None
    # Globals and classes that code held by the ranks' value may read.
    carried: frozenset[str] = frozenset()
    # The kernel's name no longer has the original, so ranks that have not changed their copy can drop it.
    outdated: bool = False
    # The ranks that have assigned it since the kernel last did, or pulled it, and how often any has.
    newer: Ranks = NOBODY
    assignments: int = 0
    # Whether the ranks lacked the kernel's value, under any name, when the kernel assigned it.
    was_unsent: bool = False
    # The table's `runs` when the kernel last assigned or pulled it.
    rebound_at: int = 0
    # Until either side's value is replaced.
    advice: Advice | None = None
    # For the ranks that did not get it when they replaced others, and have had none since: why.
    absent: dict[int, str] = field(default_factory=dict)

    def is_followed(self) -> bool:
        """Whether the ranks' value stems from the kernel's present one, so that changes to it matter."""
        return self.original is not None and (classes.is_key(self.key) or self.is_copy_of(notebook.lookup(self.key)))

    def is_copy_of(self, value: object) -> bool:
        """Whether the ranks have had this very object under this key."""
        return self.original is not None and self.original.refers_to(value)


class VariableTable:
    def __init__(self, size: int) -> None:
        self.everyone = frozenset(range(size))
        self._versions = itertools.count()
        # Go up whenever the ranks' objects may have changed, and whenever values were sent or pulled.
        self.runs = self.exchanges = 0
        self.clear()

    def clear(self) -> None:
        self.records: dict[str, Record] = {}
        self.objects = ObjectTable()
        # Instances can come back long after the notebook has redefined their class.
        self.classes: dict[str, type] = {}
        # Those that the ranks have yet to make.
        self.splits: list[Split] = []
        # Of the last edits that were sent.
        self.edit_blobs: list[Blob] = []
        self.end_background_run()

    def begin_background_run(self, in_use: frozenset[str], binds: Iterable[str]) -> None:
        """`in_use` has the keys that it can read or assign."""
        self.in_use, self.run_binds, self.run_began = in_use, frozenset(binds), self.runs
        # So that it shows if the kernel assigns them meanwhile.
        for name in binds:
            self.record(name)

    def end_background_run(self) -> None:
        self.in_use = self.run_binds = frozenset[str]()
        self.run_began, self.told_stale = 0, set[str]()

    def new_version(self) -> str:
        return str(next(self._versions))

    def record(self, key: str) -> Record:
        """A call's arguments are sent once, so their record is not kept."""
        if (record := self.records.get(key)) is None:
            value = classes.value_of(key)
            state = NameState(self.everyone, behind=NOBODY if value is MISSING else self.everyone)
            record = Record(key, state, Handle(None if classes.is_key(key) else value))
            if key != CALL:
                self.records[key] = record
        return record

    def notice(self, assigned: Mapping[str, bool] | None = None) -> None:
        """Catch up with the kernel's assignments. `assigned` is as from `assignments.take`."""
        with fail_soft("tell which variables the kernel assigned"):
            again = object_ids.assigned_again(assigned or {})
            for name, record in self.records.items():
                value = notebook.lookup(name)
                if not classes.is_key(name) and (name in again or not record.binding.refers_to(value)):
                    state = record.state
                    record.state = state.kernel_deleted() if value is MISSING else state.kernel_assigned()
                    self.rebind(record, value, outdated=bool(state.copies))
            self.objects.prune()

    def rebind(self, record: Record, value: object, *, outdated: bool) -> None:
        record.binding, record.outdated, record.newer = Handle(value), outdated, NOBODY
        record.original = record.checked = record.advice = None
        record.rebound_at = self.runs
        record.dependencies, record.was_unsent = Dependencies(), not self.objects.find(value)

    def why_absent(self, name: str, ranks: Iterable[int]) -> str:
        reasons = self.records[name].absent if name in self.records else {}
        return next((reasons[rank] for rank in sorted(ranks) if rank in reasons), "")

    def split_off(self, owner: SharedObject, path: Path, obj: object) -> SharedObject:
        shared = self.objects.split_off(owner, path, obj, (self.new_version(), 0))
        self.splits.append(Split(owner.object_id, path, shared.object_id))
        return shared

    def contested_in_kernel(self) -> set[str]:
        """Names for which it matters if the kernel assigns the same object again."""
        return {name for name, record in self.records.items() if record.state.own} | self.run_binds

    def contested_in_ranks(self, names: Iterable[str]) -> frozenset[str]:
        """Of these, the names for which it matters if a rank assigns the same object again."""
        records = [self.records[name] for name in names if name in self.records]
        return frozenset(each.key for each in records if each.state.behind or each.newer != self.everyone)

    def shared_names(self) -> frozenset[str]:
        """Names that mean the same on all ranks as in the kernel."""
        return frozenset(
            name
            for name, record in self.records.items()
            if record.state.copies == self.everyone and not record.state.behind and record.is_followed()
        )
