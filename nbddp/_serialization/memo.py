"""Where objects are in a pickle's memo, by which sender and receiver know them as the same.

`memo.copy()` is the only way to list a memo, and for a million records it takes longer than pickling them. But a
pickler and an unpickler both keep their memo for the next pickle, so they can be asked about single objects.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import pickle
import pickletools
from collections.abc import Iterable, Sequence
from typing import Any

from .._introspect import notebook, objects

# By `id`: an object's position in a pickler's memo, and the object.
Memo = dict[int, tuple[int, Any]]

# From this size of a pickle on, the items of a long container are left out, but for the first.
LARGE_PICKLE = 2**21
# A container with more is long. Its items are compared as one part, so ids and parts must agree on this.
MOST_ITEMS = 1024
_MOST_ASKED = 50_000
# Those that pickle takes care of without asking for a reducer.
_CONTAINERS = frozenset(map(id, (list, dict, set, bytearray)))


def outline(pickler: pickle.Pickler, root: object, reduced: list[Any]) -> Memo:
    """Of the memo, the objects that were `reduced`, and the containers that those, the `root` or a variable holds."""
    roots = [root, *reduced[:_MOST_ASKED]]

    def inside(obj: Any) -> Iterable[tuple[objects.Step, Any]]:
        if obj is roots or not (base := objects.container_type(obj)):
            return objects.parts(obj)
        first = list(itertools.islice(dict.values(obj) if issubclass(base, dict) else base.__iter__(obj), MOST_ITEMS))
        held = [] if objects.are_atoms(first) else [(("item", 0), each) for each in first if not objects.is_atom(each)]
        return [*held, *objects.attributes(obj)] if type(obj) is not base else held

    walked = [part.obj for part in objects.walk(roots, inside, limit=_MOST_ASKED)]
    if max(len(walked), len(reduced)) >= _MOST_ASKED:
        return pickler.memo.copy()
    walked += list(notebook.namespace().values())
    asked = {id(obj): obj for obj in (*reduced, *(obj for obj in walked if id(type(obj)) in _CONTAINERS))}
    finder = _PositionFinder(pickler)
    return {at: (position, obj) for at, obj in asked.items() if (position := finder.find(obj)) is not None}


def pickle_of(positions: Sequence[int]) -> bytes:
    """Loaded after another pickle, it gives a list of that one's objects at these positions."""
    gets = b"".join(pickle.LONG_BINGET + position.to_bytes(4, "little") for position in positions)
    return pickle.MARK + gets + pickle.LIST + pickle.STOP


class _PositionFinder(pickle.Pickler):
    def __init__(self, other: pickle.Pickler) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, 5)
        self.memo = other.memo

    def find(self, obj: object) -> int | None:
        self._has_begun = False
        self._stream.seek(0)
        with contextlib.suppress(LookupError):
            self.dump(obj)
            self._stream.seek(0)
            return next((at for code, at, _ in pickletools.genops(self._stream) if code.name.endswith("GET")), None)
        return None

    def persistent_id(self, obj: object) -> None:
        # Pickle looks only into what is not in the memo.
        if self._has_begun:
            raise LookupError
        self._has_begun = True
