"""A value for workers, in one pickle with the notebook's classes and globals that it needs.

One pickle, so that an object that is both a global and an attribute stays one object.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._introspect import notebook
from ..._serialization import blobs, classes, explain
from ..._serialization.payload import Payload, pack, unpack
from ..._serialization.pickler import (
    Dependencies,
    Hasher,
    PickleOptions,
    Serialized,
    made_by_multiprocessing,
    serialize,
)

Refer = Callable[[Any], object]


@dataclass(frozen=True)
class _PayloadWithFiles(Payload):
    """Its files last as long as it does in this process."""

    held: Sequence[blobs.Blob] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.entries, self.sources, self.imports)


def pack_start(root: dict[str, Any]) -> tuple[Payload, list[Any]]:
    """All that a fresh interpreter needs, and the locks and queues that it has to inherit. Raises SendError."""
    inherited: dict[int, Any] = {}

    def refer(obj: object) -> object:
        if not made_by_multiprocessing(obj):
            return None
        inherited[id(obj)] = obj
        return list(inherited).index(id(obj))

    try:
        try:
            return pack_value(root, lenient=True), []
        except explain.Unpicklable as problem:
            if not made_by_multiprocessing(problem.culprit):
                raise
            return pack_value(root, refer, lenient=True), list(inherited.values())
    except _UnpicklableGlobal as problem:
        raise explain.send_error(problem, classes.name_in(problem.key), to="child", reader=problem.reader) from None
    except explain.Unpicklable as problem:
        raise explain.send_error(problem, "", to="child") from None


def load(payload: Payload, resolve: Refer | None = None) -> Any:
    payload.prepare()
    (_, value), _ = unpack(payload.entries[0], resolve)
    return value


class _UnpicklableGlobal(explain.Unpicklable):
    def __init__(self, problem: explain.Unpicklable, key: str, reader: str | None) -> None:
        super().__init__(problem.root, problem.culprit)
        self.key, self.reader, self.__cause__ = key, reader, problem.__cause__


@dataclass(frozen=True)
class _Binding:
    name: str
    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind, (self.name, self.value)


def _bind(name: str, value: object) -> None:
    notebook.namespace()[name] = value


def pack_value(value: object, refer: Refer | None = None, *, lenient: bool = False) -> Payload:
    """`refer` gives a reference for what the workers have already. Raises Unpicklable."""
    options = PickleOptions(refer=refer)
    # What must load before the value, in order.
    first: list[object] = []
    seen: set[str] = set()
    writes: set[str] = set()
    problems: list[_UnpicklableGlobal] = []

    def follow(dependencies: Dependencies) -> None:
        writes.update(dependencies.writes)
        for key in (*dependencies.classes, *dependencies.reads, *sorted(dependencies.names)):
            needed = classes.value_of(key)
            if key in seen or needed is notebook.MISSING:
                continue
            seen.add(key)
            try:
                follow(serialize(needed, options).dependencies)
            except explain.Unpicklable as problem:
                problems.append(_UnpicklableGlobal(problem, key, dependencies.reads.get(key)))
            else:
                first.append(needed if classes.is_key(key) else _Binding(key, needed))

    def is_fatal(problem: _UnpicklableGlobal) -> bool:
        # A new child sets a global itself by running the script again, or in worker_init_fn.
        makes_its_own = problem.reader and (problem.key in writes or "__file__" in notebook.namespace())
        return not (lenient and makes_its_own) or made_by_multiprocessing(problem.culprit)

    try:
        follow(serialize(value, options).dependencies)
        if any(map(is_fatal, problems)):
            raise next(filter(is_fatal, problems))
    finally:
        # Their tracebacks lead back here and on to the loader, whose workers would last until a collection.
        problems.clear()
    found: Serialized = serialize((first, value), options)
    found.shareable = {}
    entry, held = pack("", "", found, Hasher())
    return _PayloadWithFiles(**vars(Payload.of([entry], [found.dependencies])), held=held)
