"""Which parts of shared objects this rank has changed since it last exchanged them with the kernel."""

from __future__ import annotations

import pickle
from typing import Any

from .._introspect.objects import Path
from .._protocol.messages import LAZILY_MADE, Compare, PartChanges
from .._serialization.explain import Unpicklable
from .._serialization.merging import edits, paths
from .._serialization.merging.parts import PartReader
from .._serialization.merging.shared_objects import ObjectTable
from .._serialization.pickler import Hasher, PickleOptions, serialize

_NONE = pickle.dumps(None)


def changes(objects: ObjectTable, compare: Compare) -> PartChanges:
    """Data comes last and is read only as far as it is wanted, since it may have to be copied from the GPU."""
    found: PartChanges = {}
    reader = PartReader(objects.find, Hasher(), on_device=True)
    present = [shared for object_id in compare.object_ids if (shared := objects.get(object_id)) and shared.base]
    if compare.any_will_do and compare.object_ids and compare.object_ids[0] not in (each.object_id for each in present):
        return {compare.object_ids[0]: {(): None}}  # Nothing is known of it, so it must not be dropped.
    with_data = [each for each in present if each.object_id in compare.with_data and (paths.DATA,) in each.base.parts]  # type: ignore[union-attr]
    written = 0
    for shared, reads_data in [*((each, False) for each in present), *((each, True) for each in with_data)]:
        if (found and compare.any_will_do) or written == compare.most_written:
            break
        assert shared.base
        obj, base, reader.hasher = shared.handle.get(), shared.base.parts, Hasher()
        now = reader.read(obj, shared.base, with_data=reads_data).parts
        if changed := paths.changed(base, now):
            found[shared.object_id] = {path: _mark(obj, path, base.get(path), now.get(path)) for path in changed}
            written += (paths.DATA,) in changed
    return found


def _mark(obj: Any, path: Path, old: object, new: object) -> object:
    if len(path) == 1 and path[0][0] == "var" and old in (None, _NONE) and _is_each_process_own(obj, path):
        return LAZILY_MADE
    return new if new is None or type(new) is bytes else hash(new)


def _is_each_process_own(obj: Any, path: Path) -> bool:
    """Whether a new attribute is private, as a cache is, or cannot be copied, as an open database cannot."""
    if str(path[0][1]).startswith("_"):
        return True
    try:
        serialize(edits.value_at(obj, path), PickleOptions(with_data=False))
    except Unpicklable:
        return True
    return False
