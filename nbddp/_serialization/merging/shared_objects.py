"""The objects that the kernel and the ranks both have a copy of. Each process has one table of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType, UnionType
from typing import Any

import torch

from ..._introspect import notebook, objects, reach
from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path
from .. import classes, object_ids
from ..object_ids import Handle, ObjectId
from . import paths
from .parts import PartReader, Reading


@dataclass(eq=False, slots=True)
class SharedObject:
    object_id: ObjectId
    handle: Handle
    # Its fingerprint as a part of another object.
    token: object
    # None until it is tracked.
    base: Reading | None = None
    # Those that stand for the same object of the ranks'. Each pull makes one more copy in the kernel.
    twins: list[SharedObject] = field(default_factory=list)
    # The rest is the kernel's. What `Group.push` sent under a name that is not the kernel's is not followed.
    is_followed: bool = True
    # Whether the ranks kept their own version of an edit to it.
    is_refused: bool = False
    # The epoch in which it last had no edits, and the count of runs at which the ranks' copies last had no changes.
    checked: object = None
    verified: int = -1
    # Those that have its contents inside a part which is compared whole, so that an edit to it is one to them too.
    inside: frozenset[ObjectId] = frozenset()

    def is_a(self, kind: type | UnionType) -> bool:
        return issubclass(type(self.handle.get()), kind)


class ObjectTable:
    """None of its objects outlives its last real use for long."""

    def __init__(self) -> None:
        self._by_id: dict[ObjectId, SharedObject] = {}
        self._by_address: dict[int, SharedObject] = {}
        # By the id of an inline container.
        self._owners: dict[int, SharedObject] = {}
        self._strong: list[Handle] = []
        # A module, the name of one of its buffers, and that buffer.
        self._buffers: list[tuple[SharedObject, str, SharedObject]] = []
        self._tokens = itertools.count()
        self._sweep_at = 0

    def __iter__(self) -> Iterator[SharedObject]:
        return iter(list(self._by_id.values()))

    def live_versions(self) -> set[str]:
        return {object_id[0] for object_id, each in self._by_id.items() if each.handle.get() is not MISSING}

    def get(self, object_id: ObjectId) -> SharedObject | None:
        shared = self._by_id.get(object_id)
        return shared if shared and shared.handle.get() is not MISSING else None

    def find(self, obj: object) -> SharedObject | None:
        shared = self._by_address.get(id(obj))
        return shared if shared and shared.handle.refers_to(obj) else None

    def add(self, object_id: ObjectId, obj: object) -> SharedObject:
        if earlier := self.find(obj):
            twins = [each for each in (earlier, *earlier.twins) if self._by_id.get(each.object_id) is each]
            shared = SharedObject(object_id, earlier.handle, earlier.token, twins=twins)
        else:
            shared = SharedObject(object_id, Handle(obj), ("shared", next(self._tokens)))
            self._strong += [shared.handle] if shared.handle.is_strong else []
        self._by_id[object_id] = shared
        if not object_ids.is_immutable(obj):
            self._by_address[id(obj)] = shared
        return shared

    def root_for(self, version: str, value: object) -> SharedObject | None:
        """For an entry's whole value. A tuple gets an id only here, so that what it holds is tracked."""
        if type(value) is classes.Contents:
            root = self.find(value.cls) or self.add((classes.key_of(value.cls), 0), value.cls)
            root.base = None
            return root
        if objects.is_atom(value) or issubclass(type(value), type | ModuleType):
            return None
        return self.find(value) or (self.add((version, -1), value) if object_ids.is_immutable(value) else None)

    def replace(self, shared: SharedObject, new: object) -> None:
        shared.handle.point_at(new)
        self._by_id[shared.object_id] = self._by_address[id(new)] = shared

    def remove(self, shared: SharedObject) -> None:
        if self._by_address.get(address := id(shared.handle.get())) is shared:
            del self._by_address[address]
        if self._by_id.get(shared.object_id) is shared:
            del self._by_id[shared.object_id]

    def drop_untracked(self, added: Iterable[SharedObject]) -> None:
        """Pickling made these, or they are inside a part that is compared whole."""
        if dropped := [each for each in added if each.base is None]:
            for shared in dropped:
                self.remove(shared)
            handles = {id(each.handle) for each in dropped if not each.twins}
            self._strong = [handle for handle in self._strong if id(handle) not in handles]

    def track(self, roots: Iterable[SharedObject], reader: PartReader) -> list[SharedObject]:
        """Give a base to those that have none, and to what they hold. Returns these."""
        waiting, tracked = list(roots), []
        while waiting:
            shared = waiting.pop()
            if shared.base is None and (obj := shared.handle.get()) is not MISSING:
                self.set_base(shared, reading := reader.read(obj))
                tracked.append(shared)
                waiting += reading.children
        return tracked

    def set_base(self, shared: SharedObject, reading: Reading, only: Iterable[Path] | None = None) -> None:
        """With `only`, its other parts keep their base, and so still count as changed if they are."""
        if only is not None and (old := shared.base):
            # An item that comes or goes changes the order of the keys too.
            exact = {(*path[:-1], paths.CONTENTS) for path in only if path and path[-1][0] == "item"}
            exact = {path for path in exact if type(old.parts.get(path)) is paths.KeyOrder}

            def is_new(part: Path) -> bool:
                return part in exact or any(paths.covers(path, part) for path in only)

            parts = {part: each for part, each in old.parts.items() if not is_new(part)}
            reading.parts = parts | {part: each for part, each in reading.parts.items() if is_new(part)}
            inline = {at: part for at, part in old.inline.items() if not is_new(part)}
            reading.inline = inline | {at: part for at, part in reading.inline.items() if is_new(part)}
        shared.base = reading
        self._owners |= dict.fromkeys(reading.inline, shared)
        self._buffers += [(shared, name, each) for name, held in _buffers_of(shared) if (each := self.find(held))]

    def follow_buffers(self) -> None:
        """`Module.to` keeps its parameters, but replaces its buffers. Take each new one for the old."""
        alive = {(module, name): buffer for module, name, buffer in self._buffers if module.handle.get() is not MISSING}
        self._buffers = [(*key, buffer) for key, buffer in alive.items()]
        for module, name, buffer in self._buffers:
            new = dict(_buffers_of(module)).get(name)
            if buffer.handle.get() is MISSING and issubclass(type(new), torch.Tensor) and not self.find(new):
                self.replace(buffer, new)

    def place_of(self, obj: object) -> tuple[SharedObject, Path] | None:
        """The shared object that it is, or whose base has it inline, and the path to it there."""
        if shared := self.find(obj):
            return shared, ()
        owner = self._owners.get(id(obj))
        if owner is None or owner.base is None or id(obj) not in owner.base.inline or not self.get(owner.object_id):
            return None
        # Its address may be that of one that has gone.
        path = owner.base.inline[id(obj)]
        holds_it = any(each is obj for each in reach.reachable([owner.handle.get()], depth=2 * len(path)))
        return (owner, path) if holds_it else None

    def split_off(self, owner: SharedObject, path: Path, obj: object, object_id: ObjectId) -> SharedObject:
        """Give an inline container an object id, and its share of its owner's base."""
        assert owner.base
        old, depth = owner.base, len(path)
        inner = [part for part in old.parts if part[:depth] == path and part != path]
        base = Reading({part[depth:]: old.parts.pop(part) for part in inner}, list(old.children))
        inside = [at for at, part in old.inline.items() if part[:depth] == path]
        base.inline = {at: part for at in inside if (part := old.inline.pop(at)[depth:])}
        shared = self.add(object_id, obj)
        shared.token, shared.is_followed = ("object", id(obj)), owner.is_followed
        old.children.append(shared)
        self.set_base(shared, base)
        return shared

    def places_in(self, roots: Iterable[object], *, deep: bool = True) -> dict[tuple[SharedObject, Path], Any]:
        """The shared and the inline objects that these hold, by their places. Unless `deep`, only the outermost."""
        found: dict[tuple[SharedObject, Path], Any] = {}
        own: set[SharedObject] = set()

        def inside(obj: object) -> Iterable[object] | None:
            shared = self.find(obj)
            if shared and not deep:
                return None
            hidden = shared.base.hidden if shared and shared.base else ()
            return [each.handle.get() for each in hidden]

        for obj in reach.reachable(roots, inside):
            is_inside_found = self._owners.get(id(obj)) in own and id(obj) not in self._by_address
            if not is_inside_found and (place := self.place_of(obj)):
                found[place] = obj
                own.update([] if place[1] else place[:1])
        return found

    def prune(self, keep: Callable[[SharedObject], bool] | None = None) -> None:
        """Let go of what only this table holds. With `keep`, also forget those for which that is false."""
        # Outer objects come first, so one loop frees nested ones too.
        self._strong = [handle for handle in self._strong if not handle.release_if_unused()]
        if keep or len(self._by_id) > self._sweep_at:
            self.follow_buffers()
            alive = [each for each in self if each.handle.get() is not MISSING and (not keep or keep(each))]
            self._by_id = {each.object_id: each for each in alive}
            self._by_address, self._owners = (
                {at: each for at, each in table.items() if each.object_id in self._by_id}
                for table in (self._by_address, self._owners)
            )
            for each in alive:
                each.twins = [twin for twin in each.twins if twin.object_id in self._by_id]
            self._sweep_at = 2 * len(alive)


def object_under(key: str) -> object:
    """A variable's value, or the class with that key."""
    return classes.find(key) if classes.is_key(key) else notebook.lookup(key)


def _buffers_of(shared: SharedObject) -> list[tuple[str, Any]]:
    is_model = shared.is_a(torch.nn.Module)
    return list(objects.items(objects.variables(shared.handle.get()).get("_buffers"))) if is_model else []


def closure(roots: Iterable[SharedObject]) -> list[SharedObject]:
    """These and all that they held at their last exchange, nearest first."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for shared in found:
        for child in shared.base.children if shared.base else ():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found
