"""One send: which values it needs, and each of them packed with references to what the ranks already have.

Names lead to values, values to their code, and code to more names.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..._introspect.cell_reads import Reads
from ..._introspect.notebook import MISSING
from ..._protocol.messages import CALL
from ..._serialization import classes, explain, payload
from ..._serialization.blobs import Blob
from ..._serialization.object_ids import ObjectId
from ..._serialization.pickler import Dependencies, Hasher, PickleOptions, Serialized, serialize
from ..._wording import size
from ...errors import SendError
from ..view import View
from .name_rules import NOBODY, Decision, Ranks
from .records import ObjectIds, Record, VariableTable

# Tells which of some object ids these ranks no longer have an object for.
FindLost = Callable[[set[ObjectId], Ranks], set[ObjectId]]


@dataclass
class Item:
    """A key whose kernel value has been looked at."""

    record: Record
    # None if it cannot be serialized, or is known not to have changed.
    serialized: Serialized | None = None
    digest: str = ""
    dependencies: Dependencies = field(default_factory=Dependencies)
    # Why it cannot be serialized, and whether the request can do without it.
    error: SendError | None = None
    required: bool = False
    edited: bool = False
    # Ranks that get it whatever the rules say.
    forced: Ranks = NOBODY
    decision: Decision = field(default_factory=Decision)
    # Once it is packed. The ids include those of the objects that its entry only refers to.
    blobs: list[Blob] = field(default_factory=list)
    ids: ObjectIds = field(default_factory=dict)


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
        self._table, self._epoch, self._progress = table, epoch, _SendProgress(view)
        self._cache = Hasher(self._progress.add)
        self._looked_at: dict[str, Item] = {}
        self._visited: set[tuple[str, frozenset[str], bool]] = set()
        self._binds: set[str] = set()
        # The objects that the items packed so far bring, and to which ranks.
        self._brought: dict[int, tuple[ObjectId, Ranks]] = {}
        self.items: dict[str, Item] = {}
        # The globals and classes that the request's code can reach.
        self.reachable: set[str] = set()

    def push(self, values: dict[str, Any], ranks: Ranks) -> None:
        own = [value for value in values.values() if issubclass(type(value), type) and classes.travels_by_value(value)]
        values = {classes.key_of(cls): classes.Contents(cls) for cls in own} | values
        for key, value in values.items():
            self._looked_at[key] = self._digest(Item(self._table.record(key), forced=ranks), value, None)
        for key in values:
            self._visit(_Use(key, frozenset(), True))

    def read(self, reads: Reads) -> None:
        self._binds |= reads.binds
        for name, assigned in reads.names.items():
            self._visit(_Use(name, assigned, name not in reads.doubtful))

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
        if item.serialized and (item.forced or item.edited or record.state.behind):
            # The ranks' copies of shared objects will be used for them, so they must be up to date.
            holders = self._table.holders(item.serialized) - {key}
            yield from (_Use(holder, assigned, False) for holder in sorted(holders))
        self.reachable.update(item.dependencies.classes, item.dependencies.reads)
        yield from (_Use(class_key, assigned, use.required) for class_key in item.dependencies.classes)
        for name, reader in item.dependencies.reads.items():
            if name not in assigned:
                yield _Use(name, assigned, use.required and name not in self._binds, reader)
        yield from (_Use(name, assigned, False) for name in sorted(item.dependencies.names - assigned))
        if record.state.behind != self._table.everyone and not item.forced:
            self.reachable |= record.carried
            yield from (_Use(name, assigned, False) for name in sorted(record.carried - assigned))
        self.items.setdefault(key, item)

    def _look_at(self, key: str, reader: str | None) -> Item:
        record = self._table.record(key)
        item, value = Item(record, dependencies=record.dependencies), MISSING
        if record.state.behind:
            value = classes.value_of(key)
        elif record.original and (self._epoch is None or record.checked != self._epoch):
            value = record.original.get()
        if value is not MISSING:
            self._digest(item, value, reader)
            item.edited = record.digest is not None and (not item.serialized or item.digest != record.digest)
        return item

    def _digest(self, item: Item, value: object, reader: str | None) -> Item:
        key = item.record.key
        try:
            item.serialized = self._serialize(key, value)
        except explain.Unpicklable as problem:
            name = "" if key == CALL else classes.name_in(key)
            item.error = explain.send_error(problem, name, to="ranks", reader=reader)
        else:
            item.digest, item.dependencies = self._cache.of_serialized(item.serialized), item.serialized.dependencies
            # A global that some function assigns may well be one for the ranks to make.
            self._binds |= item.dependencies.writes
        return item

    def _serialize(self, key: str, value: object, refer: Any = None, update: Any = None) -> Serialized:
        self._progress.begin(key)
        return serialize(
            value, PickleOptions(refer=refer, update=update, progress=self._progress.add, to_host=self._cache.to_host)
        )

    # --- Packing, once each item has its decision ---

    def pack(self, item: Item, version: str, find_lost: FindLost) -> payload.Entry:
        key, whole, ranks = item.record.key, item.serialized, item.decision.send
        assert whole
        self._progress.begin(key)
        # The ranks' objects that the entry can refer to, and those that it can update in place.
        shared = self._table.shared_objects(whole)
        usable = {holder for holder in self._table.holders(whole) if self._may_refer(whole, item.record, holder)}
        known = {at: each.object_id for at, each in shared.items() if not usable.isdisjoint(each.holders)}
        earlier = {at: got[0] for at in whole.shareable if (got := self._brought.get(at)) and ranks <= got[1]}
        known |= earlier
        old = {}
        # Nothing of the ranks' is lost by an in-place update: an edit is only sent if they have not changed theirs.
        if item.edited and not item.forced and not item.record.state.behind:
            old = {at: each.object_id for at, each in shared.items() if key in each.holders and at not in known}
        confirmed = set(earlier.values())
        # Serialize again with those references, until the ranks have every object that was referred to.
        while True:
            referred: ObjectIds = {}
            updated: ObjectIds = {}
            refer, update = partial(_look_up, known, referred), partial(_look_up, old, updated) if old else None
            serialized = self._serialize(key, whole.value, refer, update) if known or old else whole
            unsure = {*referred.values(), *updated.values()} - confirmed
            if not unsure or not (lost := find_lost(unsure, ranks)):
                break
            confirmed |= unsure - lost
            known, old = ({at: each for at, each in ids.items() if each not in lost} for ids in (known, old))
        brought = {at: (version, position) for position, at in enumerate(serialized.shareable) if at in whole.shareable}
        brought |= updated
        self._brought |= {at: (object_id, ranks) for at, object_id in brought.items() if key != CALL}
        item.ids = known | brought
        entry, item.blobs = payload.pack(key, version, serialized, self._cache)
        return entry

    def _may_refer(self, whole: Serialized, record: Record, holder: str) -> bool:
        """Whether the ranks' objects in `holder` can be used for those that it shares with this value."""
        other = self.items.get(holder)
        if not other or other.decision.send or other.error or (other.edited and not other.record.is_followed()):
            return False
        if not record.is_copy_of(whole.value):
            return True
        # This value is to replace the ranks', so its own parts must go, even if another value holds
        # them too. A model's weights are its own, and not its optimizer's.
        theirs = other.record
        if id(whole.value) in theirs.members:
            return False
        is_model = "torch" in sys.modules and issubclass(type(whole.value), sys.modules["torch"].nn.Module)
        return not is_model or (theirs.original is not None and id(theirs.original.get()) in whole.shareable)


def _look_up(ids: ObjectIds, used: ObjectIds, obj: object) -> ObjectId | None:
    if object_id := ids.get(id(obj)):
        used[id(obj)] = object_id
    return object_id


class _SendProgress:
    """Shows what a send is busy with, once it has taken a second."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._due = time.monotonic() + 1
        self._what, self._bytes = "", 0

    def begin(self, key: str) -> None:
        self._what, self._bytes = "the arguments" if key == CALL else f"`{classes.name_in(key)}`", 0

    def add(self, nbytes: int) -> None:
        self._bytes += nbytes
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 0.25
            self._view.status(f"Sending {self._what}" + (f": {size(self._bytes)}" if self._bytes else ""))
