"""Teach multiprocessing's own pickler to send notebook definitions.

The stock DataLoader, Pool, ProcessPoolExecutor, Process and mp.spawn all pickle with ForkingPickler,
so two methods on that class serve them all.
"""

from __future__ import annotations

import multiprocessing
import pickle
import sys
import uuid
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from .._introspect import notebook
from .._serialization import classes, explain, functions, object_ids, reducers, results
from .._serialization.functions import Reduction
from .._serialization.pickler import Needs, by_name
from ..errors import SendError
from . import destination, fork_guard, forkserver_preload, temp_modules
from .destination import Destination
from .mapped_arguments import Mapper

# Forks share this, and with it the addresses of all that existed before the fork.
_IMAGE = uuid.uuid4().hex


def enable() -> None:
    """Let child processes use the classes, functions and lambdas that are defined in `__main__`.

    It also keeps a fork from hanging after torch has used its threads. `%load_ext nbddp` calls this.
    """
    ForkingPickler.reducer_override = _reducer_override  # type: ignore[method-assign]
    ForkingPickler.dump = _dump  # type: ignore[method-assign]
    fork_guard.protect(True)


def disable() -> None:
    """Undo `enable()`."""
    if vars(ForkingPickler).get("dump") is _dump:
        del ForkingPickler.reducer_override, ForkingPickler.dump
    fork_guard.protect(False)
    forkserver_preload.restore()


def _dump(pickler: Any, obj: object) -> None:
    send = pickler.nbddp_send = _Send()
    try:
        pickle.Pickler.dump(pickler, obj)
    except (TypeError, ValueError, NotImplementedError, pickle.PicklingError) as error:
        if not send.starting_child:
            raise
        problem = explain.Unpicklable(obj, send.latest)
        problem.__cause__ = error
        raise explain.send_error(problem, None, to="child") from None
    finally:
        del pickler.nbddp_send


def _reducer_override(pickler: Any, obj: object) -> Any:
    return pickler.nbddp_send.reduce(obj) or NotImplemented


class _Send:
    """The state of one pickle."""

    def __init__(self) -> None:
        self.latest: object = None
        self.starting_child = destination.starting_child()
        self._mapper = Mapper() if self.starting_child else None
        self._destination: Destination | None = None
        self._publisher: temp_modules.Publisher | None = None
        if self.starting_child:
            destination.note_spawn()
            forkserver_preload.preload_torch()

    def reduce(self, obj: Any) -> Reduction | None:
        self.latest = obj
        kind = type(obj)
        if issubclass(kind, type):
            return self._reduce_class(obj) if classes.travels_by_value(obj) else None
        if kind is FunctionType or kind is functions.CACHED_FUNCTION:
            return None if notebook.importable(obj) else self._reduce_function(obj)
        if kind in functions.PARTS:
            return functions.PARTS[kind](obj)
        if issubclass(kind, ModuleType):
            return cloudpickle.Pickler.dispatch_table[ModuleType](obj)  # type: ignore[no-any-return]
        if object_ids.is_storage(obj) and "torch" in sys.modules:
            from .._serialization.tensors import shared_by_user

            # Once torch has sent it, nothing shows who asked for it to be shared.
            shared_by_user(obj)
        if self._mapper and (mapped := self._mapper.reduce(obj)):
            return mapped
        odd = reducers.reduce_oddity(obj)
        return odd if odd and self.destination is not Destination.FORK else None

    @property
    def destination(self) -> Destination:
        if self._destination is None:
            self._destination = destination.find()
        return self._destination

    def _reduce_class(self, cls: type) -> Reduction | None:
        if self.destination is Destination.FORK:
            return None
        key = classes.key_of(cls)
        if self._goes_up() and classes.defined_here(key):
            found = results.serialize_result(cls, cls.__qualname__)
            return _load_returned, (pickle.dumps(results.pack_result(found)[0], protocol=5),)
        return self._reduce_published(key, cls)

    def _reduce_function(self, function: Any) -> Reduction | None:
        if self.destination is Destination.FORK and notebook.found_by_name(function):
            return None
        if name := notebook.own_name(function):
            return self._reduce_published(name, function)
        # A lambda stays inside this pickle, so that its closure and the dataset that holds it remain one.
        reduction = functions.reduce_callable(function)
        if reduction is None:
            return cloudpickle.loads, (cloudpickle.dumps(function),)
        if self.destination is Destination.FORK or self._goes_up() or not isinstance(function, FunctionType):
            return reduction
        needs = Needs()
        needs.add_function(function)
        return _load_then, (self._publish([], needs), reduction[0], reduction[1]), *reduction[2:]

    def _reduce_published(self, key: str, obj: Any) -> Reduction | None:
        twin = (_IMAGE, id(obj), obj.__qualname__) if self.destination is Destination.EITHER else None
        if self._goes_up():
            return _load_key, (temp_modules.came_with(key), key, twin)
        try:
            return _load_key, (self._publish([key]), key, twin)
        except SendError:
            # Down a bare pipe there may be a fork, for which the name is enough.
            if twin and notebook.found_by_name(obj):
                return None
            raise

    def _publish(self, keys: list[str], needs: Needs | None = None) -> temp_modules.Manifest:
        self._publisher = self._publisher or temp_modules.Publisher(self.starting_child)
        return self._publisher.manifest(keys, needs)

    def _goes_up(self) -> bool:
        """Whether the receiver can only be this process's parent or sibling."""
        is_child = multiprocessing.parent_process() is not None
        return is_child and not self.starting_child and not destination.has_children()


def _load(manifest: temp_modules.Manifest | None, have_it: bool) -> None:
    if manifest is None:
        return
    try:
        from_parent = manifest.receipt is not None and destination.is_from_parent(manifest.sender)
        if from_parent:
            # What this process sends back, or on to its own children, needs the same treatment.
            enable()
            destination.note_spawn()
        if from_parent or not have_it:
            temp_modules.load(manifest, replace_names=from_parent)
    finally:
        temp_modules.acknowledge(manifest.receipt)


def _load_key(manifest: temp_modules.Manifest | None, key: str, twin: tuple[str, int, str] | None) -> Any:
    if twin and twin[0] == _IMAGE and id(inherited := notebook.lookup(twin[2])) == twin[1]:
        temp_modules.acknowledge(manifest.receipt if manifest else None)
        return inherited
    if classes.is_key(key):
        _load(manifest, classes.find(key) is not None)
        return classes.find(key)
    _load(manifest, notebook.lookup(key) is not notebook.MISSING)
    return by_name(key)


def _load_then(manifest: temp_modules.Manifest, make: Any, arguments: tuple[Any, ...]) -> Any:
    _load(manifest, have_it=multiprocessing.parent_process() is None)
    return make(*arguments)


def _load_returned(payload: bytes) -> Any:
    return results.unpack_result(pickle.loads(payload))[0]
