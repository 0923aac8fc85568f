"""The host's copies of storages that are on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

# Gives a storage on the CPU with the bytes of one that is on a GPU.
ToHost = Callable[[Any], Any]

_noting: ContextVar[HostCopies | None] = ContextVar("noting", default=None)


def copy_to_host(storage: Any) -> Any:
    return storage.cpu()


class HostCopies:
    """For one send or delivery, during which no storage changes, so that none is copied twice."""

    def __init__(self) -> None:
        # The storage is kept, so that no other can come to have its id.
        self._known: dict[int, tuple[Any, Any]] = {}

    def of(self, storage: Any) -> Any:
        if id(storage) not in self._known:
            self._known[id(storage)] = storage, storage.cpu()
        return self._known[id(storage)][1]

    @contextlib.contextmanager
    def noting_arrivals(self) -> Iterator[None]:
        """What loads onto a GPU meanwhile has its copy already, in the bytes that it came as."""
        token = _noting.set(self)
        try:
            yield
        finally:
            _noting.reset(token)


def note_arrival(storage: Any, on_host: Any) -> None:
    if copies := _noting.get():
        copies._known[id(storage)] = storage, on_host
