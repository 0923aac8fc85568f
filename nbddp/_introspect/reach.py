"""All objects that some values hold, whatever its type. Unlike `objects.walk` it is fast, and gives no paths."""

from __future__ import annotations

import gc
import itertools
import logging
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import notebook, objects

_MOST_ITEMS, _MOST_OBJECTS = 2048, 500_000
# From any of these, the whole process could be reached.
_CLOSED = (type, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType, logging.Logger)
_CLOSED_PACKAGES = frozenset({"IPython", "asyncio", "comm", "ipykernel", "ipywidgets", "threading", "zmq"})
_OPEN_IN_NBDDP = ("nbddp._data", "nbddp._monitor.api")


def reachable(
    roots: Iterable[object], inside: Callable[[Any], Iterable[object] | None] | None = None, depth: int | None = None
) -> Iterator[Any]:
    """Nearest first, and without numbers and strings. Of a long container, only the first items are entered.

    Classes and functions are given, but not a class's attributes or a function's globals.
    `inside` gives more that an object holds, or None to leave it closed.
    """
    seen: dict[int, object] = {id(notebook.namespace()): None}
    is_closed: dict[int, bool] = {}
    level = list(roots)
    for _ in itertools.count() if depth is None else range(depth + 1):
        following: list[Any] = []
        for obj in level:
            if id(obj) in seen or objects.is_atom(obj):
                continue
            seen[id(obj)] = obj
            yield obj
            if (more := inside(obj) if inside else ()) is None:
                continue
            if id(kind := type(obj)) not in is_closed:
                is_closed[id(kind)] = _is_closed(kind)
            following += more if is_closed[id(kind)] else (*more, *_held_by(obj))
        if not (level := following) or len(seen) > _MOST_OBJECTS:
            return


def _held_by(obj: Any) -> Iterable[object]:
    if type(obj) is types.FunctionType:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)
    if (base := objects.container_type(obj)) and base.__len__(obj) > _MOST_ITEMS:
        return (*itertools.islice(dict.values(obj) if issubclass(base, dict) else base.__iter__(obj), _MOST_ITEMS),)
    return gc.get_referents(obj)


def _is_closed(kind: type) -> bool:
    module = notebook.module_of(kind)
    is_ours = module.startswith("nbddp._") and not module.startswith(_OPEN_IN_NBDDP)
    return issubclass(kind, _CLOSED) or is_ours or module.partition(".")[0] in _CLOSED_PACKAGES
