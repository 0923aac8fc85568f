"""Work out what a request needs: follow names to values, values to their code, and code to more names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..._introspect.cell_reads import Reads
from ..._introspect.notebook import MISSING
from ..._protocol.messages import CALL
from ..._serialization import classes, explain
from ..._serialization.pickler import Hasher, Needs, Serialized, Style, serialize
from ...errors import SendError
from .name_rules import NOBODY, Ranks
from .records import Ledger


@dataclass
class Item:
    """A key whose kernel value has been looked at."""

    key: str
    found: Serialized | None = None
    digest: str | None = None
    # Why it cannot travel, and whether the request can do without it.
    error: SendError | None = None
    required: bool = False
    edited: bool = False
    # Ranks that get it whatever the rules say.
    forced: Ranks = NOBODY


@dataclass(frozen=True)
class _Need:
    key: str
    # Names that the cell will have assigned by the time that this is read.
    assigned: frozenset[str]
    required: bool
    reader: str | None = None


class Plan:
    """`items` is in an order in which they can load: what a value needs comes before it."""

    def __init__(self, ledger: Ledger, epoch: object, hasher: Hasher, on_key: Callable[[str], Style]) -> None:
        self._ledger, self._epoch, self._hasher, self._style = ledger, epoch, hasher, on_key
        self._looked_at: dict[str, Item] = {}
        self._visited: set[tuple[str, frozenset[str], bool]] = set()
        self._binds: set[str] = set()
        self.items: dict[str, Item] = {}
        # The globals and classes that the request's code can reach.
        self.reachable: set[str] = set()

    def push(self, values: dict[str, object], ranks: Ranks) -> None:
        own_classes = [
            value for value in values.values() if isinstance(value, type) and classes.travels_by_value(value)
        ]
        values = {classes.key_of(cls): classes.Contents(cls) for cls in own_classes} | values
        for key, value in values.items():
            self._looked_at[key] = item = Item(key, forced=ranks, required=True)
            self._survey(item, value, None)
        for key in values:
            self._visit(_Need(key, frozenset(), True))

    def read(self, reads: Reads) -> None:
        self._binds |= reads.binds
        for name, assigned in reads.names.items():
            self._visit(_Need(name, assigned, name not in reads.doubtful))

    def _visit(self, first: _Need) -> None:
        # A stack of our own, since chains of functions can be longer than Python's.
        stack = [self._enter(first)]
        while stack:
            if following := next(stack[-1], None):
                stack.append(self._enter(following))
            else:
                stack.pop()

    def _enter(self, need: _Need) -> Iterator[_Need]:
        key = need.key
        if (key, need.assigned, need.required) in self._visited:
            return
        self._visited.add((key, need.assigned, need.required))
        if key not in self._looked_at:
            if key not in self._ledger.records and classes.value_of(key) is MISSING:
                return
            self._looked_at[key] = self._look_at(key, need.reader)
        item = self._looked_at[key]
        item.required |= need.required
        record = None if key == CALL else self._ledger.record(key)
        if item.found and (item.forced or item.edited or (record and record.standing.behind)):
            # The ranks' copies of shared objects will stand in for them, so they must be up to date.
            for holder in sorted(self._ledger.holders(item.found) - {key}):
                yield _Need(holder, need.assigned, False)
        yield from self._needs_of(item.found.needs if item.found else record.needs if record else Needs(), need)
        if record and record.standing.behind != self._ledger.everyone and not item.forced:
            self.reachable |= record.carried
            yield from (_Need(name, need.assigned, False) for name in sorted(record.carried - need.assigned))
        self.items.setdefault(key, item)

    def _needs_of(self, needs: Needs, need: _Need) -> Iterator[_Need]:
        self.reachable.update(needs.classes, needs.reads)
        for key in needs.classes:
            yield _Need(key, need.assigned, need.required)
        for name, reader in needs.reads.items():
            if name not in need.assigned:
                yield _Need(name, need.assigned, need.required and name not in self._binds, reader)
        for name in sorted(needs.names - need.assigned):
            yield _Need(name, need.assigned, False)

    def _look_at(self, key: str, reader: str | None) -> Item:
        item, record = Item(key), self._ledger.record(key)
        is_current = record.original is None or (self._epoch is not None and record.checked == self._epoch)
        if record.standing.behind or not is_current:
            value = self._ledger.value(key)
            if value is not MISSING:
                self._survey(item, value, reader)
                item.edited = record.digest is not None and item.digest != record.digest
        return item

    def _survey(self, item: Item, value: object, reader: str | None) -> None:
        try:
            item.found = serialize(value, self._style(item.key))
        except explain.Unpicklable as problem:
            name = "" if item.key == CALL else classes.name_in(item.key)
            item.error = explain.send_error(problem, name, to="ranks", reader=reader)
        else:
            item.digest = self._hasher.of_serialized(item.found)
            # A global that some function assigns may well be one for the ranks to make.
            self._binds |= item.found.needs.writes
