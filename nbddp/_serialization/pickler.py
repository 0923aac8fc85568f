"""Pickle one value, and note what else a process needs in order to use it."""

from __future__ import annotations

import copyreg
import ctypes
import enum
import io
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from .._introspect import bytecode, notebook
from .._introspect.cell_reads import FIXED_GPU
from . import blobs, classes, functions, host_copies, in_place_update, object_ids, reducers
from .explain import Unpicklable

# Below this size a buffer stays inside the pickle.
_TINY = 2**10
_INHERITED_MODULES = frozenset(
    f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")
)


@dataclass
class Needs:
    """What a value relies on, outside itself."""

    classes: dict[str, type] = field(default_factory=dict)
    # The globals that its code reads, each with one function that does.
    reads: dict[str, str] = field(default_factory=dict)
    # Names under which pickle and torch.save will look for its classes and functions.
    names: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    # Strings such as "cuda:0", among its values and in its code.
    gpu_values: set[str] = field(default_factory=set)
    gpu_literals: set[str] = field(default_factory=set)

    def without_files(self) -> Needs:
        return replace(self, files=set())

    def add_function(self, function: FunctionType) -> None:
        uses = bytecode.uses(function.__code__)
        self.files.add(function.__code__.co_filename)
        if function.__globals__ is notebook.namespace():
            for name in uses.reads:
                self.reads.setdefault(name, function.__qualname__)
            self.writes |= uses.writes
            self.attributes |= uses.attributes
            self.gpu_literals.update(filter(FIXED_GPU.fullmatch, uses.strings))


@dataclass(frozen=True)
class Style:
    """What differs between the ways of sending."""

    # Towards the kernel: on the CPU, unwrapped, and with these functions by name.
    returning: bool = False
    shared_names: frozenset[str] = frozenset()
    # Gives a reference for an object that is not to be copied, else None.
    refer: Callable[[Any], object] | None = None
    # Gives the token of the receiver's object that is to take on this one's contents, else None.
    renew: Callable[[Any], object_ids.ObjectId | None] | None = None
    tick: blobs.Tick = blobs.no_tick
    # None leaves out the data of tensors. Such a survey has the same anchors, but cannot be loaded.
    to_host: host_copies.ToHost | None = host_copies.copy_to_host


@dataclass
class Serialized:
    """A pickled value."""

    value: Any
    pickled: bytes
    buffers: list[memoryview]
    # Position in the pickle's memo and object, by id.
    anchors: dict[int, tuple[int, Any]]
    needs: Needs


class Hasher:
    """Digests for one send, during which no buffer changes, so that none is hashed twice."""

    def __init__(self, tick: blobs.Tick = blobs.no_tick, *, trust_mappings: bool = False) -> None:
        self._tick = tick
        self._known: dict[tuple[int, int], tuple[str, object]] = {}
        if trust_mappings:
            self._known = {(at, file.size): (file.digest, None) for at, file in blobs.mappings().items()}

    def of_buffer(self, buffer: memoryview) -> str:
        place = (blobs.address(buffer), buffer.nbytes)
        if place not in self._known:
            # The buffer is kept, so that no other can come to have its address.
            self._known[place] = (blobs.digest_of([buffer], self._tick), buffer)
        return self._known[place][0]

    def of_serialized(self, serialize: Serialized) -> str:
        hasher = xxhash.xxh3_128(serialize.pickled)
        for buffer in serialize.buffers:
            hasher.update(self.of_buffer(buffer).encode() if buffer.nbytes >= blobs.LARGE else buffer)
        return hasher.hexdigest()


def serialize(value: object, style: Style | None = None) -> Serialized:
    """Pickle `value`. Raises Unpicklable."""
    stream = io.BytesIO()
    buffers: list[memoryview] = []
    style = style or Style()
    pickler = (_ReferringPickler if style.refer else _Pickler)(stream, value, style, blobs.set_aside(buffers, _TINY))
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise Unpicklable(value, pickler.latest) from error
    memo, needs = pickler.memo.copy(), pickler.needs
    pickler.clear_memo()
    pickler.latest = None
    pickled = stream.getvalue()
    if b"cuda:" in pickled:
        needs.gpu_values = {obj for _, obj in memo.values() if type(obj) is str and FIXED_GPU.fullmatch(obj)}
        needs.gpu_values -= needs.gpu_literals
    return Serialized(value, pickled, buffers, object_ids.choose(memo, value), needs)


def made_by_multiprocessing(obj: object) -> bool:
    """Whether it is a lock, queue, pipe or shared value, which a child can only inherit as it starts."""
    if isinstance(obj, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
        return hasattr(obj, "_wrapper")
    return any(kind.__module__ in _INHERITED_MODULES for kind in type(obj).__mro__)


def by_name(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, root: object, style: Style, on_buffer: Any) -> None:
        super().__init__(stream, protocol=5, buffer_callback=on_buffer)
        self.needs = Needs()
        # When pickling fails, it is over the last object that was offered to reducer_override.
        self.latest = root
        self.style = style
        self._filling = root.cls if isinstance(root, classes.Contents) else None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        self.style.tick(0)
        return self._reduce(obj) or super().reducer_override(obj)

    def _reduce(self, obj: Any) -> functions.Reduction | None:
        kind = type(obj)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if kind is FunctionType or kind is functions.CACHED_FUNCTION:
            return None if notebook.importable(obj) else self._reduce_function(obj)
        if kind in functions.PARTS:
            return functions.PARTS[kind](obj)
        if issubclass(kind, ModuleType):
            return self._reduce_module(obj)
        if made_by_multiprocessing(obj):
            # Some of these would pickle, as a copy or as a descriptor's number that means nothing elsewhere.
            raise TypeError("cannot pickle an object of multiprocessing")
        if kind is self._filling and issubclass(kind, enum.Enum):
            return classes.reduce_member(obj)
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray):
            from .arrays import reduce_array

            return reduce_array(obj)
        if "torch" in sys.modules:
            from .tensors import reduce_torch

            if reduction := reduce_torch(obj, self.style.returning, self.style.to_host):
                return reduction
        return reducers.reduce_oddity(obj)

    def _reduce_class(self, cls: type) -> functions.Reduction | None:
        if not classes.travels_by_value(cls):
            return None
        self.needs.classes[classes.key_of(cls)] = cls
        if cls.__module__ == "__main__" and notebook.found_by_name(cls):
            self.needs.names.add(cls.__qualname__.partition(".")[0])
        return classes.reduce_skeleton(cls)

    def _reduce_function(self, function: Any) -> functions.Reduction | None:
        if name := notebook.own_name(function):
            if name in self.style.shared_names:
                return by_name, (name,)
            self.needs.names.add(name)
        if isinstance(function, FunctionType):
            self.needs.add_function(function)
        return functions.reduce_callable(function)

    def _reduce_module(self, module: ModuleType) -> functions.Reduction | None:
        self.needs.modules.add(module.__name__)
        # cloudpickle knows only the exact type, and lazily loading packages have their own.
        return self.dispatch_table[ModuleType](module)  # type: ignore[no-any-return]


class _ReferringPickler(_Pickler):
    """Slower, since pickle calls persistent_id for every number and string too."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._refilled: dict[int, object_ids.ObjectId] = {}

    def persistent_id(self, obj: Any) -> object:
        assert self.style.refer
        if type(obj) is in_place_update.Old:
            return obj.token
        reference = self.style.refer(obj)
        if reference is not None or not self.style.renew or type(obj) not in in_place_update.CONTAINERS:
            return reference
        if id(obj) not in self._refilled and (token := self.style.renew(obj)):
            self._refilled[id(obj)] = token
            return in_place_update.Refill(in_place_update.Old(token), obj.copy())
        return self._refilled.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        reduction = super().reducer_override(obj)
        is_ordinary = reduction is NotImplemented and type(obj) not in self.dispatch_table
        renew = self.style.renew if is_ordinary or _only_sets_state(reduction) else None
        if renew and in_place_update.can_renew(obj) and (token := renew(obj)):
            return in_place_update.renewing(
                in_place_update.Old(token), obj.__reduce_ex__(5) if is_ordinary else reduction
            )
        return reduction


def _only_sets_state(reduction: Any) -> bool:
    """Whether it is an instance's ordinary reduction with a `state_setter` added, as an optimizer's is."""
    return type(reduction) is tuple and len(reduction) == 6 and reduction[0] is copyreg.__newobj__  # type: ignore[attr-defined]
