"""Find the parts of shared objects that the kernel has changed in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path
from ..._serialization.explain import Unpicklable
from ..._serialization.merging import edits, paths
from ..._serialization.merging.parts import PartReader, Reading
from ..._serialization.merging.shared_objects import SharedObject, closure
from ..._serialization.pickler import Hasher, PickleOptions, serialize
from .records import VariableTable


class EditFinder:
    """For one command, during which no object changes. One that had no edits in this `epoch` is not read again."""

    def __init__(self, table: VariableTable, hasher: Hasher, epoch: object = None) -> None:
        self._table, self._epoch = table, epoch
        self.reader = PartReader(table.objects.find, hasher, counts_writes=True)
        self.edits: dict[SharedObject, list[Path]] = {}
        # Of all that were scanned. None for one that was not read.
        self.readings: dict[SharedObject, Reading | None] = {}
        self._children: dict[SharedObject, list[SharedObject]] = {}
        table.objects.follow_buffers()

    def scan(self, roots: Iterable[SharedObject]) -> list[SharedObject]:
        """Look at these and at all that they now hold, which is returned, nearest first."""
        found = list(dict.fromkeys(roots))
        seen = set(found)
        for shared in found:
            self.scan_only(shared)
            for child in self._children[shared]:
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return found

    def scan_only(self, shared: SharedObject) -> bool:
        """Look at this one alone. Returns whether it has edits."""
        if shared not in self._children:
            self._children[shared] = self._read(shared)
        return shared in self.edits

    def fingerprint(self, shared: SharedObject, path: Path) -> object:
        """Of that part as it is now. MISSING if the object has gone."""
        self.scan_only(shared)
        return reading.parts.get(path) if (reading := self.readings[shared]) else MISSING

    def scan_value(self, value: object, known: Iterable[object]) -> list[SharedObject]:
        """The same for a value that is to be sent. `known` has those of its objects that may be shared."""
        objects = self._table.objects
        held = [*self._outermost([value]), *filter(None, map(objects.find, known))]
        # A value from `Group.push` is no longer the ranks' copy's original once it has changed.
        unfollowed = [each for each in closure(held) if not each.is_followed]
        if unfollowed and not self.edits.keys().isdisjoint(self.scan(unfollowed)):
            for each in unfollowed:
                objects.remove(each)
                self.edits.pop(each, None)
            held = [each for each in held if each.is_followed]
        return self.scan(held)

    def accept(self, edited: Iterable[SharedObject]) -> None:
        """Their present parts become their base."""
        for shared in edited:
            if (obj := shared.handle.get()) is not MISSING:
                self._table.objects.set_base(shared, self.reader.read(obj))

    def _read(self, shared: SharedObject) -> list[SharedObject]:
        obj, base = shared.handle.get(), shared.base
        self.readings[shared] = None
        if obj is MISSING or base is None:
            return []
        if self._epoch is not None and shared.checked == self._epoch:
            return base.children
        while True:
            now = self.readings[shared] = self.reader.read(obj, base)
            if not (changed := paths.changed(base.parts, now.parts)):
                self.edits.pop(shared, None)
                return now.children
            self.edits[shared], inline = changed, len(base.inline)
            values = [edits.value_at(obj, path) for path in changed if paths.label(path) not in _WITHOUT_OBJECTS]
            held = self._outermost(values)
            if len(base.inline) == inline:
                return [*now.children, *held, *self._referred_to(values)]

    def _referred_to(self, values: list[object]) -> list[SharedObject]:
        """The shared objects that will stand in their pickle as references, however far down a long container."""
        find, found = self._table.objects.find, []

        def refer(obj: object) -> object:
            if not (shared := find(obj)) or shared.is_a(type):
                return None
            found.append(shared)
            return shared.object_id

        with contextlib.suppress(Unpicklable):  # That is told when they are sent.
            serialize(values, PickleOptions(relocating=True, comparing=True, with_data=False, refer=refer))
        return found

    def _outermost(self, values: list[object]) -> list[SharedObject]:
        """The shared objects in values that are to be sent. One that is inline gets an id to be referred to by."""
        objects, found = self._table.objects, []
        for obj in objects.places_in(values, deep=False).values():
            if place := objects.place_of(obj):
                owner, path = place
                if path and owner.is_followed and not owner.is_refused:
                    found.append(self._table.split_off(owner, path, obj))
                    # Its reading has parts that its base has just lost.
                    if self._children.pop(owner, None) is not None:
                        self._children[owner] = self._read(owner)
                elif not path and not owner.is_a(type):  # A class is sent under a key of its own.
                    found.append(owner)
        return found


_WITHOUT_OBJECTS = (paths.DATA, paths.DEVICE, paths.STATE, paths.ARGUMENTS)
