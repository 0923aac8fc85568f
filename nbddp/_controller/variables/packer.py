"""Pack the values that a plan sends, each object once, with references to what the ranks already have."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..._protocol.messages import CALL
from ..._serialization import payload
from ..._serialization.blobs import Blob
from ..._serialization.object_ids import ObjectId
from ..._serialization.pickler import Hasher, Serialized, Style, serialize
from .name_rules import Ranks
from .plan import Item
from .records import Ledger

# By the `id` of the kernel's object.
ObjectIds = dict[int, ObjectId]


class PackedItem(NamedTuple):
    item: Item
    entry: payload.Entry
    blobs: list[Blob]
    # Of the whole value, including the objects that the entry only refers to.
    ids: ObjectIds


class Packer:
    """`missing` tells which of some object ids the ranks no longer have an object for."""

    def __init__(
        self, ledger: Ledger, items: Mapping[str, Item], missing: Callable[[set[ObjectId], Ranks], set[ObjectId]]
    ) -> None:
        self._ledger, self._items, self._missing = ledger, items, missing
        # The objects that earlier items of this send bring, and to which ranks.
        self._brought: dict[int, tuple[ObjectId, Ranks]] = {}

    def pack(self, item: Item, version: str, cache: Hasher, style: Style) -> PackedItem:
        key, whole, ranks = item.key, item.serialized, item.decision.send
        assert whole
        shared = self._ledger.shared_objects(whole)
        usable = {holder for holder in self._ledger.holders(whole) if self._may_refer(whole, key, holder)}
        known = {at: each.object_id for at, each in shared.items() if not usable.isdisjoint(each.holders)}
        earlier = {at: got[0] for at in whole.anchors if (got := self._brought.get(at)) and ranks <= got[1]}
        known |= earlier
        old = {}
        # Nothing of the ranks' is lost by an in-place update: an edit is only sent if they have not changed theirs.
        if item.edited and not item.forced and not self._ledger.records[key].standing.behind:
            old = {at: each.object_id for at, each in shared.items() if key in each.holders and at not in known}
        confirmed = set(earlier.values())
        serialized, updated = self._with_references(item, known, old, confirmed, style) if known or old else (whole, {})
        brought = {at: (version, position) for position, at in enumerate(serialized.anchors) if at in whole.anchors}
        brought |= updated
        self._brought |= {at: (object_id, ranks) for at, object_id in brought.items() if key != CALL}
        return PackedItem(item, *payload.pack(key, version, serialized, cache), known | brought)

    def _with_references(
        self, item: Item, known: ObjectIds, old: ObjectIds, confirmed: set[ObjectId], style: Style
    ) -> tuple[Serialized, ObjectIds]:
        """Serialize again, referring to `known` objects and updating `old` ones in place. Says which were updated.

        Objects that the ranks turn out to have lost are taken out of both.
        """
        assert item.serialized
        while True:
            referred: ObjectIds = {}
            updated: ObjectIds = {}
            refer, update = partial(_look_up, known, referred), partial(_look_up, old, updated)
            serialized = serialize(item.serialized.value, replace(style, refer=refer, update=update if old else None))
            unsure = {*referred.values(), *updated.values()} - confirmed
            if not unsure or not (lost := self._missing(unsure, item.decision.send)):
                return serialized, updated
            confirmed |= unsure - lost
            for ids in (known, old):
                for at in [at for at, object_id in ids.items() if object_id in lost]:
                    del ids[at]

    def _may_refer(self, whole: Serialized, key: str, holder: str) -> bool:
        """Whether the ranks' objects in `holder` can be used for those that it shares with this value."""
        other = self._items.get(holder)
        if not other or other.decision.send or other.error or (other.edited and not self._ledger.is_followed(holder)):
            return False
        if not self._ledger.is_resend(key, whole.value):
            return True
        # This value is to replace the ranks', so its own parts must go, even if another value holds
        # them too. A model's weights are its own, and not its optimizer's.
        theirs = self._ledger.records[holder]
        if id(whole.value) in theirs.members:
            return False
        is_model = "torch" in sys.modules and issubclass(type(whole.value), sys.modules["torch"].nn.Module)
        return not is_model or (theirs.original is not None and id(theirs.original.get()) in whole.anchors)


def _look_up(ids: ObjectIds, used: ObjectIds, obj: object) -> ObjectId | None:
    if object_id := ids.get(id(obj)):
        used[id(obj)] = object_id
    return object_id
