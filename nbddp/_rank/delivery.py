"""One send as a rank takes it in: first what can fail and be undone, and once all ranks have succeeded, the rest."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

import torch

from .. import _optimizer_state
from .._compat import torch_training
from .._fail_soft import fail_soft
from .._introspect import notebook, objects
from .._introspect.notebook import MISSING
from .._introspect.objects import Path
from .._protocol.messages import CALL, EDITS, Deliver
from .._serialization import classes, object_ids, tensors
from .._serialization.merging import array_data, edits, paths
from .._serialization.merging.edits import Edit
from .._serialization.merging.parts import PartReader
from .._serialization.merging.shared_objects import ObjectTable, SharedObject
from .._serialization.object_ids import ObjectId
from .._serialization.payload import unpack
from .._serialization.pickler import Hasher
from .orphaned_optimizers import find_orphans
from .rewrap import WrappedModels, left_in_wrappers


class Delivery:
    def __init__(self, job: Deliver, table: ObjectTable) -> None:
        self._job, self._table = job, table
        self._undo = contextlib.ExitStack()
        self._hasher = Hasher()
        # Storages too, which can be referred to only within one send.
        self._loaded: dict[ObjectId, Any] = {}
        # By the versions of their entries.
        self._values: dict[str, Any] = {}
        self._edits: list[tuple[SharedObject, Edit]] = []
        self._wrapped: WrappedModels | None = None
        # Of the optimizers that get new state, which has to join their parameters on the GPU.
        self._layouts: dict[SharedObject, _optimizer_state.Layout] = {}
        self.call: Any = None

    def load(self) -> list[str]:
        """Returns lines for the user."""
        job, lines = self._job, list[str]()
        job.payload.prepare()
        for name in job.drop:
            self._bind(name, edits.Deleted)
        for entry in job.payload.entries:
            if classes.defined_here(entry.key):
                self._values[entry.version] = classes.value_of(entry.key)
                continue
            with tensors.keeping_host_copies(self._hasher.host_copies):
                value, loaded = unpack(entry, self._resolve)
            for obj in loaded:
                if issubclass(type(obj), torch.optim.lr_scheduler.LRScheduler):
                    torch_training.link_scheduler(obj)
            if entry.key == CALL:
                self.call = value
                continue
            self._loaded |= {(entry.version, position): obj for position, obj in enumerate(loaded)}
            if entry.key == EDITS:
                self._edit(value)
                continue
            self._values[entry.version] = value
            old = tensors.unwrapped(notebook.lookup(entry.key))
            keeps_wrapper = job.pushed.get(entry.key) and old is value
            lines += left_in_wrappers(entry.key, old) if entry.key in job.pushed and old is not value else []
            if not classes.is_key(entry.key) and not keeps_wrapper:
                # At once, since loading the next value may run code that reads this one.
                self._bind(entry.key, value)
        with fail_soft("check that optimizers still belong to their models"):
            lines += find_orphans(job.needed, {entry.key for entry in job.payload.entries})
        return lines

    def undo(self) -> None:
        self._undo.close()

    def keep(self) -> list[SharedObject]:
        """Returns the values that it has bound."""
        table, edited = self._table, collections.defaultdict[SharedObject, list[Path]](list)
        for shared, edit in self._edits:
            edited[shared].append(edit.path)
            if paths.label(edit.path) in (paths.DATA, paths.DEVICE):
                with fail_soft("follow a write to an array or a tensor, so the ranks' copy differs from the kernel's"):
                    self._write(edits.value_at(shared.handle.get(), edit.path[:-1]), edit)
        if self._wrapped:
            self._wrapped.follow_changes()
        for shared, layout in self._layouts.items():
            with fail_soft("move an optimizer's state to the GPU"):
                _optimizer_state.note_arrival(shared.handle.get(), layout)
        if self._job.is_final:
            return []
        with fail_soft("note what was sent"):
            for object_id, obj in self._loaded.items():
                self._add(self._job.aliases.get(object_id, object_id), obj)
            values = [root for each in self._values.items() if (root := table.root_for(*each))]
            roots = values[:]
            reader = PartReader(table.find, Hasher(), on_device=True)
            for shared, changed in edited.items():
                table.set_base(shared, reading := reader.read(shared.handle.get()), only=changed)
                roots += reading.children
            self._hasher.trust_mappings()
            table.track(roots, PartReader(table.find, self._hasher, on_device=True))
            added = filter(None, map(table.get, self._loaded))
            table.drop_untracked(each for each in added if each.handle.is_strong)
            return values
        return []

    def _resolve(self, object_id: ObjectId) -> object:
        if object_id in self._loaded:
            return self._loaded[object_id]
        return shared.handle.get() if (shared := self._table.get(object_id)) else MISSING

    def _bind(self, name: str, value: object) -> None:
        edits.set_part(notebook.namespace(), (("item", name),), value, self._undo)

    def _edit(self, received: list[Edit]) -> None:
        self._wrapped = WrappedModels()
        reader = PartReader(self._table.find, Hasher(), on_device=True)
        for edit in received:
            if not (shared := self._table.get(edit.object_id)):
                continue
            self._edits.append((shared, edit))
            obj = shared.handle.get()
            if _optimizer_state.has_state(obj) and edit.path[:1] == (("var", "state"),):
                self._layouts.setdefault(shared, _optimizer_state.layout_of(obj))
            if not edit.path:
                own = [path for path in reader.read(obj, shared.base, with_data=False).parts if len(path) == 1]
                for path in (path for path in own if path[0][0] in ("var", "attr") and path[0] not in edit.value):
                    edits.set_part(obj, path, edits.Deleted, self._undo)
            elif paths.label(edit.path) not in (paths.DATA, paths.DEVICE):
                edits.set_part(obj, edit.path, edit.value, self._undo)

    def _write(self, target: Any, edit: Edit) -> None:
        assert self._wrapped
        if edit.path[-1] == paths.DATA:
            array_data.overwrite(target, edit.value)
        elif target.device.type != edit.value.type and not self._wrapped.holds(target):
            target.grad, target.data = None, target.detach().to(edit.value)
            _optimizer_state.follow_moved([] if target.is_cpu else [target])

    def _add(self, object_id: ObjectId, obj: object) -> None:
        if (old := self._table.get(object_id)) and not any(old is shared for shared, _ in self._edits):
            self._table.remove(old)
        elif old:  # An edit has put a new object in its place, which is the same part of its holders.
            self._table.replace(old, obj)
            return
        if not object_ids.is_storage(obj) and not objects.is_atom(obj):
            self._table.add(object_id, obj)
