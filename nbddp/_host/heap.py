"""Find the objects of a class, wherever in this process they are."""

from __future__ import annotations

import functools
import gc
import itertools
from typing import Any


def instances(kind: type) -> list[Any]:
    """Runs none of their code, and may be called while other threads run.

    `gc.get_objects()` includes tuples that another thread is still building, and that thread fails with a SystemError
    if it goes on while the list refers to them. So the list is made, read and dropped within one call into C.
    """
    objects, same = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    return list(itertools.compress(objects, map(functools.partial(type.__subclasscheck__, kind), map(type, same))))
