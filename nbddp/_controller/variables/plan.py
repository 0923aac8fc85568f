"""Work out what a request needs: follow names to values, values to their code, and code to more names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._introspect.cell_reads import Reads
from ..._introspect.notebook import MISSING
from ..._protocol.messages import CALL
from ..._serialization import classes, explain
from ..._serialization.pickler import Hasher, Needs, Serialized, Style, serialize
from ...errors import SendError
from .name_rules import NOBODY, Decision, Ranks
from .records import Ledger


@dataclass
class Item:
    """A key whose kernel value has been looked at."""

    key: str
    # None if it cannot be serialized, or is known not to have changed.
    serialized: Serialized | None = None
    digest: str = ""
    needs: Needs = field(default_factory=Needs)
    # Why it cannot be serialized, and whether the request can do without it.
    error: SendError | None = None
    required: bool = False
    edited: bool = False
    # Ranks that get it whatever the rules say.
    forced: Ranks = NOBODY
    decision: Decision = field(default_factory=Decision)


@dataclass(frozen=True)
class _Use:
    key: str
    # Names that the cell will have assigned by the time that this is read.
    assigned: frozenset[str]
    required: bool
    reader: str | None = None


class Plan:
    """`items` is in an order in which they can load: what a value needs comes before it."""

    def __init__(self, ledger: Ledger, epoch: object, cache: Hasher, style_for: Callable[[str], Style]) -> None:
        self._ledger, self._epoch, self._cache, self._style_for = ledger, epoch, cache, style_for
        self._looked_at: dict[str, Item] = {}
        self._visited: set[tuple[str, frozenset[str], bool]] = set()
        self._binds: set[str] = set()
        self.items: dict[str, Item] = {}
        # The globals and classes that the request's code can reach.
        self.reachable: set[str] = set()

    def push(self, values: dict[str, Any], ranks: Ranks) -> None:
        own = [value for value in values.values() if issubclass(type(value), type) and classes.travels_by_value(value)]
        values = {classes.key_of(cls): classes.Contents(cls) for cls in own} | values
        for key, value in values.items():
            self._looked_at[key] = self._serialize(Item(key, forced=ranks), value, None)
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
        is_known = key in self._looked_at or key in self._ledger.records or classes.value_of(key) is not MISSING
        if not is_known or (key, assigned, use.required) in self._visited:
            return
        self._visited.add((key, assigned, use.required))
        item = self._looked_at[key] = self._looked_at.get(key) or self._look_at(key, use.reader)
        item.required |= use.required
        record = None if key == CALL else self._ledger.record(key)
        if item.serialized and (item.forced or item.edited or (record and record.standing.behind)):
            # The ranks' copies of shared objects will be used for them, so they must be up to date.
            holders = self._ledger.holders(item.serialized) - {key}
            yield from (_Use(holder, assigned, False) for holder in sorted(holders))
        self.reachable.update(item.needs.classes, item.needs.reads)
        yield from (_Use(class_key, assigned, use.required) for class_key in item.needs.classes)
        for name, reader in item.needs.reads.items():
            if name not in assigned:
                yield _Use(name, assigned, use.required and name not in self._binds, reader)
        yield from (_Use(name, assigned, False) for name in sorted(item.needs.names - assigned))
        if record and record.standing.behind != self._ledger.everyone and not item.forced:
            self.reachable |= record.carried
            yield from (_Use(name, assigned, False) for name in sorted(record.carried - assigned))
        self.items.setdefault(key, item)

    def _look_at(self, key: str, reader: str | None) -> Item:
        record = self._ledger.record(key)
        item, value = Item(key, needs=record.needs), MISSING
        if record.standing.behind:
            value = classes.value_of(key)
        elif record.original and (self._epoch is None or record.checked != self._epoch):
            value = record.original.get()
        if value is not MISSING:
            self._serialize(item, value, reader)
            item.edited = record.digest is not None and (not item.serialized or item.digest != record.digest)
        return item

    def _serialize(self, item: Item, value: object, reader: str | None) -> Item:
        try:
            item.serialized = serialize(value, self._style_for(item.key))
        except explain.Unpicklable as problem:
            name = "" if item.key == CALL else classes.name_in(item.key)
            item.error = explain.send_error(problem, name, to="ranks", reader=reader)
        else:
            item.digest, item.needs = self._cache.of_serialized(item.serialized), item.serialized.needs
            # A global that some function assigns may well be one for the ranks to make.
            self._binds |= item.needs.writes
        return item
