"""Find the objects of a class, wherever in this process they are."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
from collections.abc import Iterator
from typing import Any


def instances(kind: type) -> list[Any]:
    """Runs none of their code, and may be called while other threads run.

    `gc.get_objects()` includes tuples that another thread is still building, and that thread fails with a SystemError
    if it goes on while the list refers to them. So the list is made, read and dropped within one call into C.
    """
    objects: list[Any] = []
    found: list[Any] = []
    matching = itertools.compress(objects, map(functools.partial(type.__subclasscheck__, kind), map(type, objects)))
    make = map(objects.extend, itertools.starmap(gc.get_objects, [()]))
    read, drop = map(found.extend, [matching]), itertools.starmap(objects.clear, [()])
    with without_collections():  # A collection runs Python code, and so lets other threads in.
        list(itertools.chain(make, read, drop))
    return found


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    # Not regardless: another thread may be about to turn them on again.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
