"""One send: which values it needs, and each of them packed with references to what the ranks already have.

Names lead to values, values to their code, and code to more names.
"""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._introspect.cell_reads import Reads
from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path
from ..._protocol.messages import CALL, EDITS
from ..._serialization import classes, explain, payload
from ..._serialization.blobs import Blob
from ..._serialization.merging import edits, paths
from ..._serialization.merging.edits import Edit
from ..._serialization.merging.shared_objects import SharedObject
from ..._serialization.object_ids import ObjectId
from ..._serialization.pickler import Dependencies, Hasher, PickleOptions, Serialized, serialize
from ..._wording import size
from ...errors import SendError
from ..view import View
from .edit_finder import EditFinder
from .name_rules import NOBODY, Decision, Ranks
from .records import Record, VariableTable

# Tells which of some object ids these ranks no longer have an object for.
FindLost = Callable[[set[ObjectId], Ranks], set[ObjectId]]


@dataclass
class Item:
    """A key whose kernel value has been looked at."""

    record: Record
    # None if it cannot be serialized, or is not to be sent.
    serialized: Serialized | None = None
    dependencies: Dependencies = field(default_factory=Dependencies)
    # The shared objects in the kernel's value, nearest first, and whether any of them has edits.
    objects: list[SharedObject] = field(default_factory=list)
    edited: bool = False
    # Whether it is known that nothing in the ranks' value has edits.
    is_checked: bool = False
    # Why it cannot be serialized, and whether the request can do without it.
    error: SendError | None = None
    required: bool = False
    # Ranks that get it whatever the rules say.
    forced: Ranks = NOBODY
    decision: Decision = field(default_factory=Decision)

    @property
    def is_held(self) -> bool:
        """Whether some rank has a value under this key that the request will use."""
        state = self.record.state
        return not self.forced and bool((state.own | state.copies) - state.behind)


@dataclass
class Packed:
    entry: payload.Entry
    blobs: list[Blob]
    dependencies: Dependencies
    # The objects that it brings.
    brought: dict[ObjectId, Any]
    # The objects that it only refers to.
    referred: list[Any]


@dataclass(frozen=True)
class _Use:
    key: str
    # Names that the cell will have assigned by the time that this is read.
    assigned: frozenset[str]
    required: bool
    reader: str | None = None


class Plan:
    """`items` is in an order in which they can load: what a value needs comes before it."""

    def __init__(self, table: VariableTable, epoch: object, view: View) -> None:
        self._table, self.epoch, self._progress = table, epoch, _SendProgress(view)
        self.hasher = Hasher(self._progress.add)
        self.finder = EditFinder(table, self.hasher, epoch)
        self._looked_at: dict[str, Item] = {}
        self._visited: set[tuple[str, frozenset[str], bool]] = set()
        self._binds: set[str] = set()
        # The objects that the entries packed so far bring, and to which ranks.
        self._brought: dict[int, tuple[ObjectId, Ranks]] = {}
        self.items: dict[str, Item] = {}
        # The globals and classes that the request's code can reach, and those of them that edits have brought in.
        self.reachable: set[str] = set()
        self.needed_by_edits: set[str] = set()
        # Shared objects that a push replaces with new copies.
        self.copied_anew: set[SharedObject] = set()
        # The ids of copies that take the place of objects which the ranks had lost, and the ids that those had.
        self.aliases: dict[ObjectId, ObjectId] = {}
        # Shared objects with an edit that cannot be serialized.
        self.unsendable: dict[SharedObject, explain.Unpicklable] = {}

    def push(self, values: dict[str, Any], ranks: Ranks) -> None:
        own = [value for value in values.values() if issubclass(type(value), type) and classes.travels_by_value(value)]
        values = {classes.key_of(cls): classes.Contents(cls) for cls in own} | values
        for key, value in values.items():
            self._looked_at[key] = self._take(Item(self._table.record(key), forced=ranks), value, None)
        for key in values:
            self._visit(_Use(key, frozenset(), True))

    def read(self, reads: Reads) -> None:
        self._binds |= reads.binds
        for name, assigned in reads.names.items():
            self._visit(_Use(name, assigned, name not in reads.doubtful))

    def follow_edits(self, edited: Mapping[SharedObject, list[Path]]) -> None:
        """Add the classes and globals that their new parts need. What cannot be sent is moved to `unsendable`."""
        for shared, changed in list(edited.items()):
            obj = shared.handle.get()
            values = [edits.value_at(obj, path) for path in changed if paths.label(path) != paths.DATA]
            try:
                found = serialize(values, self._options(with_data=False, with_ids=False)).dependencies
            except explain.Unpicklable as problem:
                self.unsendable[shared] = problem
                continue
            self.needed_by_edits.update(
                keys := [*found.classes, *found.reads, *sorted(found.names | found.in_commands)]
            )
            for key in keys:
                self._visit(_Use(key, frozenset(self._binds), False)) if key not in self._binds else None
        self.reachable |= self.needed_by_edits
        for shared in self.unsendable:
            self.finder.edits.pop(shared, None)

    def _visit(self, first: _Use) -> None:
        # A stack of our own, since chains of functions can be longer than Python's.
        stack = [self._enter(first)]
        while stack:
            if following := next(stack[-1], None):
                stack.append(self._enter(following))
            else:
                stack.pop()

    def _enter(self, use: _Use) -> Iterator[_Use]:
        """Yields what must be visited before this key."""
        key, assigned = use.key, use.assigned
        is_known = key in self._looked_at or key in self._table.records or classes.value_of(key) is not MISSING
        if not is_known or (key, assigned, use.required) in self._visited:
            return
        self._visited.add((key, assigned, use.required))
        item = self._looked_at[key] = self._looked_at.get(key) or self._look_at(key, use.reader)
        item.required |= use.required
        record = item.record
        self.reachable.update(item.dependencies.classes, item.dependencies.reads)
        yield from (_Use(class_key, assigned, use.required) for class_key in item.dependencies.classes)
        for name, reader in item.dependencies.reads.items():
            if name not in assigned:
                yield _Use(name, assigned, use.required and name not in self._binds, reader)
        optional = item.dependencies.names | item.dependencies.in_commands
        yield from (_Use(name, assigned, False) for name in sorted(optional - assigned))
        if record.state.behind != self._table.everyone and not item.forced:
            self.reachable |= record.carried
            yield from (_Use(name, assigned, False) for name in sorted(record.carried - assigned))
        self.items.setdefault(key, item)

    def _look_at(self, key: str, reader: str | None) -> Item:
        record = self._table.record(key)
        is_checked = self.epoch is not None and record.checked == self.epoch
        item = Item(record, dependencies=record.dependencies, is_checked=is_checked)
        if record.state.behind:
            return self._take(item, classes.value_of(key), reader)
        if record.root and not is_checked and record.is_followed():
            self._progress.begin(key)
            item.objects = self.finder.scan([record.root])
            item.edited = not self.finder.edits.keys().isdisjoint(item.objects)
            if item.edited and (outline := self._serialize(item, classes.value_of(key), reader, with_data=False)):
                item.dependencies = outline.dependencies
        return item

    def _take(self, item: Item, value: object, reader: str | None) -> Item:
        """For a value that is to be sent."""
        if whole := self._serialize(item, value, reader):
            item.serialized, item.dependencies = whole, whole.dependencies
            item.objects = self.finder.scan_value(value, (obj for _, obj in whole.shareable.values()))
            item.edited = item.record.is_followed() and not self.finder.edits.keys().isdisjoint(item.objects)
        return item

    def _serialize(self, item: Item, value: object, reader: str | None, with_data: bool = True) -> Serialized | None:
        key = item.record.key
        self._progress.begin(key)
        try:
            found = serialize(value, self._options(with_data=with_data, comparing=not with_data))
        except explain.Unpicklable as problem:
            name = "" if key == CALL else classes.name_in(key)
            item.error = explain.send_error(problem, name, to="ranks", reader=reader)
            return None
        # A global that some function assigns may well be one for the ranks to make.
        self._binds |= found.dependencies.writes
        return found

    def _options(self, **more: Any) -> PickleOptions:
        return PickleOptions(relocating=True, progress=self._progress.add, to_host=self.hasher.to_host, **more)

    # --- Packing, once each item has its decision ---

    def pack(self, key: str, item: Item, find_lost: FindLost) -> Packed:
        assert item.serialized
        is_alone = not item.objects and self._brought.keys().isdisjoint(item.serialized.shareable)
        is_alone = is_alone and self._common.isdisjoint(item.serialized.left_out)
        return self._pack(
            key, item.serialized.value, item.decision.send, find_lost, item.serialized if is_alone else None
        )

    def pack_edits(self, found: list[Edit], find_lost: FindLost) -> Packed:
        # An object that is replaced is sent itself, and not as a reference to the old one.
        replaced = [edit.value for edit in found if paths.label(edit.path) in (paths.ARGUMENTS, paths.STATE)]
        copies = frozenset(id(edit.value) for edit in found if edit.path[-1:] == (paths.CONTENTS,))
        return self._pack(EDITS, found, self._table.everyone, find_lost, copied=set(map(id, replaced)), copies=copies)

    @functools.cached_property
    def _common(self) -> frozenset[int]:
        """By `id`: the items of long containers that several of the values hold, as a list and its slices do."""
        values = [item.serialized for item in self.items.values() if item.serialized and item.decision.send]
        if len(values) < 2 or not any(each.left_out for each in values):
            return frozenset()
        counts = collections.Counter(at for each in values for at in (*each.left_out, *each.shareable))
        return frozenset(at for each in values for at in each.left_out if counts[at] > 1)

    def _pack(
        self,
        key: str,
        value: object,
        ranks: Ranks,
        find_lost: FindLost,
        whole: Serialized | None = None,
        copied: set[int] | None = None,
        copies: frozenset[int] = frozenset(),
    ) -> Packed:
        self._progress.begin(key)
        find, version = self._table.objects.find, self._table.new_version()
        lost: set[ObjectId] = set()
        unsure: set[ObjectId] = set()
        referred: list[Any] = []

        def refer(obj: object) -> ObjectId | None:
            if (earlier := self._brought.get(id(obj))) and ranks <= earlier[1]:
                referred.append(obj)
                return earlier[0]
            if not (shared := find(obj)) or shared in self.copied_anew or shared.object_id in lost:
                return None
            if issubclass(type(obj), type) or (copied and id(obj) in copied):
                return None
            unsure.add(shared.object_id)
            referred.append(obj)
            return shared.object_id

        # Serialize again until the ranks have every object that was referred to.
        confirmed: set[ObjectId] = set()
        while whole is None:
            unsure.clear()
            whole = serialize(value, self._options(refer=refer, common=self._common, copies=copies))
            if (asked := unsure - confirmed) and (missing := find_lost(asked, ranks)):
                lost, confirmed, whole = lost | missing, confirmed | asked, None
        brought = {(version, position): obj for position, (_, obj) in enumerate(whole.shareable.values())}
        for object_id, obj in brought.items() if key != CALL else ():
            if (old := find(obj)) and old not in self.copied_anew:
                self.aliases[object_id] = old.object_id
            self._brought[id(obj)] = object_id, ranks
        entry, held = payload.pack(key, version, whole, self.hasher)
        return Packed(entry, held, whole.dependencies, brought, referred)


class _SendProgress:
    """Shows what a send is busy with, once it has taken a second."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._due = time.monotonic() + 1
        self._what, self._bytes = "", 0

    def begin(self, key: str) -> None:
        self._what, self._bytes = {CALL: "the arguments", EDITS: "changes"}.get(key, f"`{classes.name_in(key)}`"), 0

    def add(self, nbytes: int) -> None:
        self._bytes += nbytes
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 0.25
            self._view.status(f"Sending {self._what}" + (f": {size(self._bytes)}" if self._bytes else ""))
