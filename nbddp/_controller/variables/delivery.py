"""Pack the values that a plan sends, each object once, with references to what the ranks already have."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ..._protocol.messages import CALL
from ..._serialization import payload
from ..._serialization.blobs import Blob
from ..._serialization.object_ids import ObjectId
from ..._serialization.pickler import Hasher, Serialized, Style, serialize
from .name_rules import Ranks
from .plan import Item
from .records import Ledger


@dataclass
class Packed:
    item: Item
    ranks: Ranks
    entry: payload.Entry
    blobs: list[Blob]
    # For the id of each anchor in the whole value, including those that it only refers to.
    tokens: dict[int, ObjectId]


class Delivery:
    """`missing` tells which of some tokens the ranks no longer have an object for."""

    def __init__(
        self,
        ledger: Ledger,
        items: Mapping[str, Item],
        targets: Mapping[str, Ranks],
        missing: Callable[[set[ObjectId], Ranks], set[ObjectId]],
    ) -> None:
        self._ledger, self._items, self._targets, self._missing = ledger, items, targets, missing
        self._fresh: dict[int, tuple[ObjectId, Ranks]] = {}

    def pack(self, key: str, version: str, hasher: Hasher, style: Style) -> Packed:
        item, ranks = self._items[key], self._targets[key]
        assert item.found
        whole = item.found
        known = self._known(whole, key, ranks)
        # Nothing of the ranks' is lost by this: an edit is only sent if they have not changed theirs.
        is_edit = item.edited and not item.forced and not self._ledger.records[key].standing.behind
        old = self._old(whole, key, known) if is_edit else {}
        found, renewed = self._with_references(whole, known, old, ranks, style) if known or old else (whole, {})
        entry, blobs = payload.pack(key, version, found, hasher, style.tick)
        brought = {at: (version, position) for position, at in enumerate(found.anchors) if at in whole.anchors}
        brought |= renewed
        self._fresh.update({at: (token, ranks) for at, token in brought.items() if key != CALL})
        return Packed(item, ranks, entry, blobs, known | brought)

    def _old(self, whole: Serialized, key: str, known: dict[int, ObjectId]) -> dict[int, ObjectId]:
        """The ranks' objects that can take on this value's new contents."""
        anchors = {at: self._ledger.anchor(obj) for at, (_, obj) in whole.anchors.items() if at not in known}
        return {at: anchor.token for at, anchor in anchors.items() if anchor and key in anchor.holders}

    def _known(self, whole: Serialized, key: str, ranks: Ranks) -> dict[int, ObjectId]:
        usable = {holder for holder in self._ledger.holders(whole) if self._may_refer(whole, key, holder)}
        known = {}
        for at, (_, obj) in whole.anchors.items():
            if at in self._fresh and ranks <= self._fresh[at][1]:
                known[at] = self._fresh[at][0]
            elif usable and (anchor := self._ledger.anchor(obj)) and not usable.isdisjoint(anchor.holders):
                known[at] = anchor.token
        return known

    def _with_references(
        self, whole: Serialized, known: dict[int, ObjectId], old: dict[int, ObjectId], ranks: Ranks, style: Style
    ) -> tuple[Serialized, dict[int, ObjectId]]:
        """Pickle again, referring to `known` objects and renewing `old` ones, and say which were renewed.

        Objects that the ranks turn out to have lost are taken out of both.
        """
        confirmed = {self._fresh[at][0] for at in known.keys() & self._fresh.keys()}
        while True:
            referred: dict[int, ObjectId] = {}
            renewed: dict[int, ObjectId] = {}
            refer, renew = partial(_look_up, known, referred), partial(_look_up, old, renewed)
            found = serialize(whole.value, replace(style, refer=refer, renew=renew if old else None))
            unsure = {*referred.values(), *renewed.values()} - confirmed
            lost = self._missing(unsure, ranks) if unsure else set()
            if not lost:
                return found, renewed
            confirmed |= unsure - lost
            for tokens in (known, old):
                for at in [at for at, token in tokens.items() if token in lost]:
                    del tokens[at]

    def _may_refer(self, whole: Serialized, key: str, holder: str) -> bool:
        """Whether the ranks' objects in `holder` can stand in for those that it shares with this value."""
        other = self._items.get(holder)
        if holder in self._targets or other is None or other.error:
            return False
        if other.edited and not self._ledger.is_followed(holder):
            return False
        if not is_resend(self._ledger, key, whole):
            return True
        # This value is to replace the ranks', so its own parts must go, even if another value holds
        # them too. A model's weights are its own, and not its optimizer's.
        theirs = self._ledger.records[holder]
        if id(whole.value) in theirs.members:
            return False
        is_model = "torch" in sys.modules and isinstance(whole.value, sys.modules["torch"].nn.Module)
        return not is_model or (theirs.original is not None and id(theirs.original.get()) in whole.anchors)


def _look_up(tokens: dict[int, ObjectId], used: dict[int, ObjectId], obj: object) -> ObjectId | None:
    if token := tokens.get(id(obj)):
        used[id(obj)] = token
    return token


def is_resend(ledger: Ledger, key: str, whole: Serialized) -> bool:
    """Whether the ranks have had this very object under this key before."""
    record = ledger.records.get(key)
    return bool(record and record.original and record.original.refers_to(whole.value))
