"""Serialized values in the form in which they are sent to another process, and how they load there."""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .._introspect import bytecode, cell_sources, heap
from . import blobs, memo
from .pickler import Dependencies, Hasher, Serialized


@dataclass(frozen=True)
class Span:
    """A range of bytes in one of an entry's files."""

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
    # Where the objects that get an object id are in the pickle's memo.
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Payload:
    """Entries in the order in which they load, with the cells and submodules that their code needs."""

    entries: tuple[Entry, ...]
    sources: tuple[cell_sources.CellSource, ...] = ()
    imports: tuple[str, ...] = ()

    @classmethod
    def of(cls, entries: Iterable[Entry], dependencies: Iterable[Dependencies]) -> Payload:
        dependencies = list(dependencies)
        files = {name for each in dependencies for name in each.files}
        modules = {name for each in dependencies for name in each.modules}
        attributes = {name for each in dependencies for name in each.attributes}
        return cls(tuple(entries), cell_sources.collect(files), bytecode.submodules(modules, attributes))

    def prepare(self) -> None:
        """Do what must come before the entries load."""
        for source in self.sources:
            cell_sources.install(source)
        for name in self.imports:
            # These are guesses from attribute names. If one was needed, its use will say so.
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def pack_inline(key: str, serialized: Serialized) -> Entry:
    """An entry that carries its buffers with it. They are not copied until it is sent."""
    # The views' objects, since CPython cannot always collect a PickleBuffer of a memoryview.
    parts = map(pickle.PickleBuffer, [serialized.pickled, *(view.obj for view in serialized.buffers)])
    return Entry(key, "", tuple(parts), (), _positions(serialized))


def pack(key: str, version: str, serialized: Serialized, cache: Hasher) -> tuple[Entry, list[blobs.Blob]]:
    """An entry whose bulk is in files, and the blobs to hold for as long as it may be loaded."""
    views = [memoryview(serialized.pickled), *serialized.buffers]
    groups = [[index] for index, view in enumerate(views) if view.nbytes >= blobs.LARGE]
    small = [index for index, view in enumerate(views) if view.nbytes < blobs.LARGE]
    # A list of 100,000 small images is large data too.
    if sum(views[index].nbytes for index in small) >= blobs.LARGE:
        groups.append(small)
    spans: dict[int, Span] = {}
    held = []
    for file, group in enumerate(groups):
        buffers = [views[index] for index in group]
        spans |= {index: Span(file, *span) for index, span in zip(group, blobs.spans(buffers), strict=True)}
        digest = blobs.digest_of(buffers) if group is small else cache.of_buffer(buffers[0])
        held.append(blobs.store(buffers, digest, cache.progress))
    parts = tuple(spans.get(index) or view.tobytes() for index, view in enumerate(views))
    return Entry(key, version, parts, tuple(blob.file for blob in held), _positions(serialized)), held


@heap.without_collections()
def unpack(entry: Entry, resolve: Callable[[Any], object] | None = None) -> tuple[Any, list[Any]]:
    """The entry's value, and its objects in the order of their ids. `resolve` finds those that it only refers to."""
    # Equal arrays share a file but not a mapping, or a write to one would show in the other.
    mapped = [blobs.load(file) for file in entry.files]

    def memory(part: Part) -> bytearray | memoryview:
        if isinstance(part, Span):
            return mapped[part.file][part.start : part.start + part.size]
        return part if isinstance(part, bytearray) else bytearray(part)

    pickled, *buffers = map(memory, entry.parts)
    unpickler = _Unpickler(io.BytesIO(b"".join([pickled, memo.pickle_of(entry.positions)])), buffers=buffers)
    unpickler.resolve = resolve
    return unpickler.load(), unpickler.load()


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[Any], object] | None

    def persistent_load(self, reference: Any) -> object:
        assert self.resolve
        return self.resolve(reference)


def _positions(serialized: Serialized) -> tuple[int, ...]:
    return tuple(position for position, _ in serialized.shareable.values())
