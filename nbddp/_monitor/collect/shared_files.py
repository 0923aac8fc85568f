"""Notice that a stock loader's forked workers read a file that was open before the fork."""

from __future__ import annotations

import contextlib
import io
from typing import Any

from ..._data import file_positions
from ..._data.live import graph
from ..._introspect import objects
from ..._multiprocessing import destination


class InheritedFile:
    """Made before the fork."""

    def __init__(self, name: str, descriptor: int, holder: object) -> None:
        self.name, self._descriptor = name, descriptor
        inside = (part.obj for part in objects.walk(holder, depth=3, limit=256))
        files = (each.buffer if type(each) is io.TextIOWrapper else each for each in inside)
        self._buffered: Any = next((each for each in files if type(each) is io.BufferedReader), None)
        self._position, self._unread = file_positions.position(descriptor), self._count_unread()

    def has_moved(self) -> bool:
        return file_positions.position(self._descriptor) not in (self._position, None)

    def was_read_here(self) -> bool:
        """In a worker. A file that was read to its end, for an index, is often at its end again after a sample."""
        return self._position is not None and self._count_unread() not in (self._unread, None)

    def _count_unread(self) -> int | None:
        """The bytes in the buffer, which each process has for itself."""
        with contextlib.suppress(OSError, ValueError):  # It is closed, or a pipe.
            if self._buffered and (position := file_positions.position(self._descriptor)) is not None:
                return position - int(self._buffered.tell())
        return None


def inherited(loader: Any) -> tuple[InheritedFile, ...]:
    """The files that several forked workers would share."""
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else destination.default_start_method()
    if loader.num_workers < 2 or method != "fork":
        return ()
    parts = graph.walk({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
    return tuple(
        InheritedFile(
            f"`{graph.in_words(path)}`", descriptor, next(obj for at, obj in parts.places.values() if at is path)
        )
        for descriptor, path in file_positions.held_by(parts).items()
    )
