"""Surveys in the form in which they cross to another process, and how they load there."""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._introspect import bytecode, cell_sources
from . import blobs, in_place_update
from .pickler import Hasher, Needs, Serialized


@dataclass(frozen=True)
class Span:
    """A stretch of one of an entry's files."""

    file: int
    start: int
    size: int


Part = Span | bytes | bytearray | pickle.PickleBuffer


@dataclass(frozen=True)
class Entry:
    """One value: a variable's, or the contents of a class."""

    key: str
    version: str
    # The pickle, then its out-of-band buffers.
    parts: tuple[Part, ...]
    files: tuple[blobs.File, ...]
    # Where its anchors are in the pickle's memo.
    anchors: tuple[int, ...]


@dataclass(frozen=True)
class Payload:
    """Entries in the order in which they load, with the cells and submodules that their code needs."""

    entries: tuple[Entry, ...]
    sources: tuple[cell_sources.Source, ...] = ()
    imports: tuple[str, ...] = ()

    @classmethod
    def of(cls, entries: Iterable[Entry], needs: Iterable[Needs]) -> Payload:
        needs = list(needs)
        files = {name for each in needs for name in each.files}
        modules = {name for each in needs for name in each.modules}
        attributes = {name for each in needs for name in each.attributes}
        return cls(tuple(entries), cell_sources.collect(files), bytecode.submodules(modules, attributes))

    def prepare(self) -> None:
        """Do what must come before the entries load."""
        for source in self.sources:
            cell_sources.install(source)
        for name in self.imports:
            # These are guesses from attribute names. If one was needed, its use will say so.
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def pack_inline(key: str, version: str, serialize: Serialized) -> Entry:
    """An entry that carries its buffers with it. They are not copied until it is sent."""
    # The views' objects, since CPython cannot always collect a PickleBuffer of a memoryview.
    parts = [pickle.PickleBuffer(serialize.pickled), *(pickle.PickleBuffer(view.obj) for view in serialize.buffers)]
    return Entry(key, version, tuple(parts), (), _positions(serialize))


def pack(
    key: str, version: str, serialize: Serialized, hasher: Hasher, tick: blobs.Tick = blobs.no_tick
) -> tuple[Entry, list[blobs.Blob]]:
    """An entry whose bulk is in files, and the blobs to hold for as long as it may be loaded."""
    views = [memoryview(serialize.pickled), *serialize.buffers]
    parts: dict[int, Part] = {}
    held: list[blobs.Blob] = []
    small = [index for index, view in enumerate(views) if view.nbytes < blobs.LARGE]
    for index, view in enumerate(views):
        if view.nbytes >= blobs.LARGE:
            parts[index] = Span(len(held), 0, view.nbytes)
            held.append(blobs.store([view], hasher.of_buffer(view), tick))
    # A list of 100,000 small images is large data too.
    if sum(views[index].nbytes for index in small) >= blobs.LARGE:
        together = [views[index] for index in small]
        for index, start in zip(small, blobs.offsets(together), strict=True):
            parts[index] = Span(len(held), start, views[index].nbytes)
        held.append(blobs.store(together, blobs.digest_of(together), tick))
    ordered = tuple(parts.get(index) or view.tobytes() for index, view in enumerate(views))
    return Entry(key, version, ordered, tuple(blob.file for blob in held), _positions(serialize)), held


def unpack(entry: Entry, resolve: Callable[[Any], object] | None = None) -> tuple[Any, list[Any]]:
    """The entry's value and its anchors. `resolve` finds the objects that it only refers to."""
    # Equal arrays share a file but not a mapping, or a write to one would show in the other.
    mapped = [blobs.load(file) for file in entry.files]

    def memory(part: Part) -> bytearray | memoryview:
        if isinstance(part, Span):
            return mapped[part.file][part.start : part.start + part.size]
        return part if isinstance(part, bytearray) else bytearray(part)

    pickled, *buffers = map(memory, entry.parts)
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers)
    unpickler.resolve = resolve
    value = unpickler.load()
    memo = unpickler.memo.copy() if entry.anchors else {}
    return value, [memo[position] for position in entry.anchors]


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Any], object] | None

    def persistent_load(self, reference: Any) -> object:
        assert self.resolve
        return reference if isinstance(reference, in_place_update.CONTAINERS) else self.resolve(reference)


def _positions(serialize: Serialized) -> tuple[int, ...]:
    return tuple(position for position, _ in serialize.anchors.values())
