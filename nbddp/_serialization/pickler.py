"""Pickle one value, and note what else a process needs in order to use it."""

from __future__ import annotations

import functools
import io
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import xxhash

from .._compat import stdlib_multiprocessing
from .._introspect import bytecode, heap, notebook, objects
from .._introspect.cell_reads import FIXED_GPU, names_in_commands
from .._introspect.objects import ATOM_IDS
from . import blobs, classes, frameworks, functions, memo, object_ids
from .explain import Unpicklable
from .functions import Reduction
from .reducers import Reducers

# Below this size a buffer stays inside the pickle.
_TINY = 2**10
_INHERITED_MODULES = frozenset(
    f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")
)


@dataclass
class Dependencies:
    """What a value relies on, outside itself."""

    classes: dict[str, type] = field(default_factory=dict)
    # The globals that its code reads, each with one function that does.
    reads: dict[str, str] = field(default_factory=dict)
    # Names under which pickle and torch.save will look for its classes and functions.
    names: set[str] = field(default_factory=set)
    # The globals in its magics and shell commands. Only ranks can run those.
    in_commands: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    # Strings such as "cuda:0", among its values and in its code.
    gpu_values: set[str] = field(default_factory=set)
    gpu_literals: set[str] = field(default_factory=set)

    def add_function(self, function: FunctionType) -> None:
        uses = bytecode.uses(function.__code__)
        self.files.add(function.__code__.co_filename)
        if function.__globals__ is notebook.namespace():
            for name in uses.reads:
                self.reads.setdefault(name, function.__qualname__)
            self.names |= functions.names_in_annotations(function)
            self.in_commands |= names_in_commands(function.__code__)
            self.writes |= uses.writes
            self.attributes |= uses.attributes
            self.gpu_literals.update(filter(FIXED_GPU.fullmatch, uses.strings))


@dataclass
class Serialized:
    """A pickled value."""

    value: Any
    pickled: bytes
    buffers: list[memoryview]
    # The objects in it that get an object id.
    shareable: memo.Memo
    dependencies: Dependencies
    # By `id`: its lists and dicts that got none, though another value may hold them too.
    left_out: set[int] = field(default_factory=set)


class Hasher:
    """For one send, during which no buffer changes, so that none is hashed or copied from a GPU twice."""

    def __init__(self, progress: blobs.Progress = blobs.no_progress) -> None:
        self.progress = progress
        # Each keeps its buffer or storage, so that no other can come to have that address or id.
        self._digests: dict[tuple[int, int], tuple[str, object]] = {}
        self.host_copies: dict[int, tuple[Any, object]] = {}

    def trust_mappings(self) -> None:
        """Take the mapped files to be as they were written, without reading them."""
        self._digests |= {(address, file.size): (file.digest, None) for address, file in blobs.mappings().items()}

    def has_copy(self, storage: Any) -> bool:
        return id(storage) in self.host_copies

    def to_host(self, storage: Any) -> Any:
        if id(storage) not in self.host_copies:
            self.host_copies[id(storage)] = storage.cpu(), storage
        return self.host_copies[id(storage)][0]

    def of_buffer(self, buffer: memoryview) -> str:
        import numpy as np

        place = (np.frombuffer(buffer, np.uint8).ctypes.data, buffer.nbytes)
        if place not in self._digests:
            self._digests[place] = blobs.digest_of([buffer], self.progress), buffer
        return self._digests[place][0]

    def of_serialized(self, serialized: Serialized) -> str:
        hasher = xxhash.xxh3_128(serialized.pickled)
        for buffer in serialized.buffers:
            hasher.update(self.of_buffer(buffer).encode() if buffer.nbytes >= blobs.LARGE else buffer)
        return hasher.hexdigest()


@dataclass(frozen=True)
class PickleOptions:
    """What differs between the routes that a value can take."""

    # Towards the kernel: on the CPU, unwrapped, and with these functions by name.
    returning: bool = False
    shared_names: frozenset[str] = frozenset()
    # Between the kernel and the ranks, frameworks' objects are set up anew. A loader's worker gets its rank's.
    relocating: bool = False
    # For a value that the ranks have already, and whose edits are looked for. Its objects need no ids.
    comparing: bool = False
    # Without the data of its tensors, a value has the same object ids, but cannot be loaded.
    with_data: bool = True
    # Not for a pickle that is made only to learn what the value depends on, or whether it can be made.
    with_ids: bool = True
    # Gives a reference for an object that is not to be copied, else None. It is not asked about numbers and strings.
    refer: Callable[[Any], object] | None = None
    # By `id`: what must get an object id, since other values of this send hold it too.
    common: frozenset[int] = frozenset()
    # By `id`: the lists in which edits carry the contents of containers.
    copies: frozenset[int] = frozenset()
    # For a pickle that is only hashed. It gives what stands in for an object, and is not asked about containers.
    stand_in: Callable[[Any], object] | None = None
    progress: blobs.Progress = blobs.no_progress
    # Gives a storage on the CPU with the bytes of one that is on a GPU.
    to_host: Callable[[Any], Any] = operator.methodcaller("cpu")


@heap.without_collections()  # The memo's copy is millions of new tuples, and each collection would go through them.
def serialize(value: object, options: PickleOptions | None = None) -> Serialized:
    """Pickle `value`. Raises Unpicklable."""
    stream = io.BytesIO()
    buffers: list[memoryview] = []
    options = options or PickleOptions()
    pickler = (_ReferringPickler if options.refer else _ValuePickler)(stream, buffers, value, options)
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise Unpicklable(value, pickler.latest) from error
    pickled, dependencies = stream.getvalue(), pickler.dependencies
    known, names_gpu = memo.Memo(), not options.stand_in and b"cuda:" in pickled
    if names_gpu or (options.with_ids and not options.comparing):
        is_large = len(pickled) >= memo.LARGE_PICKLE and not names_gpu and not options.common
        known = memo.outline(pickler, value, pickler.reduced) if is_large else pickler.memo.copy()
    # Who else refers to an object decides whether it gets an id.
    pickler.clear_memo()
    pickler.latest, pickler.reduced = None, []
    if names_gpu:
        dependencies.gpu_values = {obj for _, obj in known.values() if type(obj) is str and FIXED_GPU.fullmatch(obj)}
        dependencies.gpu_values -= dependencies.gpu_literals
    shareable, left_out = object_ids.choose(known, value, options.common, options.copies)
    return Serialized(value, pickled, buffers, shareable, dependencies, left_out)


def reducer(options: PickleOptions) -> Callable[[Any], Any]:
    """A function that gives what `serialize` would reduce an object to: a name, or a tuple of at least five."""
    pickler = _ValuePickler(io.BytesIO(), [], None, options)

    def reduce(obj: Any) -> Any:
        try:
            found = pickler.reducer_override(obj)
        finally:
            pickler.latest, pickler.reduced, pickler.is_plain = None, [], {}
        if found is NotImplemented:
            by_type = pickler.dispatch_table.get(type(obj))
            found = by_type(obj) if by_type else "" if type(obj) is FunctionType else obj.__reduce_ex__(5)
        return (*found, None, None, None) if type(found) is tuple else found

    return reduce


def made_by_multiprocessing(obj: object) -> bool:
    """Whether it is a lock, queue, pipe or shared value, which a child can only inherit as it starts."""
    is_from_module = any(kind.__module__ in _INHERITED_MODULES for kind in type(obj).__mro__)
    return is_from_module or stdlib_multiprocessing.is_shared_value(obj)


def by_name(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


class _ValuePickler(Reducers, cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, buffers: list[memoryview], root: object, options: PickleOptions) -> None:
        super().__init__(stream, protocol=5, buffer_callback=blobs.set_aside(buffers, _TINY))
        self.dependencies, self.latest, self.options = Dependencies(), root, options
        self.reduced: list[Any] = []
        # By the id of a type: whether no reducer need be asked about its further instances.
        self.is_plain: dict[int, bool] = {}
        self._relocate = frameworks.reducer(options.returning, options.comparing) if options.relocating else None

    def reducer_override(self, obj: Any) -> Any:
        self.options.progress(0)
        self.reduced.append(obj)
        if self.options.stand_in and (token := self.options.stand_in(obj)):
            return str, (repr(token),)
        if self.is_plain.get(kind := id(type(obj))):
            self.latest = obj
            return NotImplemented
        reduction = self.reduce(obj) or cloudpickle.Pickler.reducer_override(self, obj)
        if reduction is NotImplemented and kind not in self.is_plain:
            self.is_plain[kind] = _is_plain_class(type(obj))
        return reduction

    def reduce_class(self, cls: type) -> Reduction | None:
        self.dependencies.classes[classes.key_of(cls)] = cls
        if cls.__module__ == "__main__" and notebook.found_by_name(cls):
            self.dependencies.names.add(cls.__qualname__.partition(".")[0])
        return classes.reduce_skeleton(cls)

    def reduce_function(self, function: Any) -> Reduction | None:
        if notebook.importable(function):
            return None
        if name := notebook.own_name(function):
            if name in self.options.shared_names:
                return by_name, (name,)
            self.dependencies.names.add(name)
        if isinstance(function, FunctionType):
            self.dependencies.add_function(function)
        return functions.reduce_callable(function)

    def reduce_module(self, module: ModuleType) -> Reduction | None:
        self.dependencies.modules.add(module.__name__)
        return super().reduce_module(module)

    def reduce_array(self, array: Any) -> Reduction | None:
        from .arrays import reduce_array

        return reduce_array(array)

    def reduce_torch(self, obj: Any) -> Reduction | None:
        return self._relocate(obj, self._reduce_torch) if self._relocate else self._reduce_torch(obj)

    def _reduce_torch(self, obj: Any) -> Reduction | None:
        return _torch_reducer()(obj, self.options.returning, self.options.to_host if self.options.with_data else None)

    def reduce_stdlib(self, obj: Any) -> Reduction | None:
        if made_by_multiprocessing(obj):
            # Some of these would pickle, as a copy or as a descriptor's number that means nothing elsewhere.
            raise TypeError("cannot pickle an object of multiprocessing")
        return super().reduce_stdlib(obj)


class _ReferringPickler(_ValuePickler):
    """Slower, since pickle calls persistent_id for every number and string too."""

    def persistent_id(self, obj: Any) -> object:
        # Not `is_atom`, since one more call for each would double the time.
        return None if id(type(obj)) in ATOM_IDS else self.options.refer(obj)  # type: ignore[misc]


def _is_plain_class(kind: type) -> bool:
    """Whether it is a class of the notebook's, such as a dataclass, that takes nothing from a library."""
    own = (base for base in objects.mro(kind) if base is not object and base is not tuple)
    return all(notebook.module_of(base) == "__main__" for base in own) and object_ids.has_default_reduce(kind)


@functools.cache
def _torch_reducer() -> Callable[..., Reduction | None]:
    """Not imported at the top, since it imports torch, and not for each object, which is slow."""
    from .tensors import reduce_torch

    return reduce_torch
