"""Teach multiprocessing's own pickler to send notebook definitions.

The stock DataLoader, Pool, ProcessPoolExecutor, Process and mp.spawn all pickle with ForkingPickler,
so one patch of that class serves them all.
"""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
import site
import sys
import uuid
from collections.abc import Callable, Container
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle

from .._compat import stdlib_multiprocessing
from .._introspect import notebook
from .._process.fork_hooks import before_fork
from .._serialization import classes, explain, functions, object_ids, return_values
from .._serialization.environment import children
from .._serialization.functions import CallOnLoad, Reduction
from .._serialization.pickler import Dependencies, by_name
from .._serialization.reducers import Reducers
from ..errors import SendError
from . import destination, fork_guard, temp_modules
from .destination import Destination
from .mapped_arguments import Mapper

# Forks share this, and with it the addresses of all that existed before the fork.
_IMAGE = uuid.uuid4().hex
_STOCK_PRELOAD, _OUR_PRELOAD = ["__main__"], ["__main__", f"{__package__}.preloaded"]

_is_enabled = False


def enable() -> None:
    """Let child processes use the classes, functions and lambdas that are defined in `__main__`.

    It also keeps a fork from hanging after torch has used its threads. `%load_ext nbddp` calls this.
    """
    global _is_enabled
    if not _is_enabled:
        _is_enabled = True
        stdlib_multiprocessing.PICKLER.patch(stdlib_multiprocessing.DUMP, _with_our_reducers)
        children.enable()


def disable() -> None:
    """Undo `enable()`."""
    global _is_enabled
    _is_enabled = False
    stdlib_multiprocessing.PICKLER.unpatch()
    children.disable()
    stdlib_multiprocessing.replace_forkserver_preload(_OUR_PRELOAD, _STOCK_PRELOAD)


before_fork(lambda: fork_guard.end_openmp_threads() if _is_enabled else None)


def _with_our_reducers(stock: Callable[[Any, object], None]) -> Callable[[Any, object], None]:
    def dump(pickler: Any, obj: object) -> None:
        if not _is_enabled or hasattr(pickler, "reducer_override"):
            return stock(pickler, obj)
        if type(pickler) is ForkingPickler and issubclass(type(obj), BaseProcess):
            # A new child is to read all before it loads any. If it died half way, its parent would write for ever.
            stream = io.BytesIO()
            dump_with_reducers(ForkingPickler(stream), obj)
            return stock(pickler, CallOnLoad(pickle.loads, (stream.getvalue(),)))
        return dump_with_reducers(pickler, obj)

    def dump_with_reducers(pickler: Any, obj: object) -> None:
        reducers = _ChildReducers(pickler.dispatch_table)
        pickler.reducer_override = reducers.reducer_override
        try:
            return stock(pickler, obj)
        except (TypeError, ValueError, NotImplementedError, pickle.PicklingError) as error:
            if not reducers.starting_child:
                raise
            problem = explain.Unpicklable(obj, reducers.latest)
            problem.__cause__ = error
            raise explain.send_error(problem, None, to="child") from None
        finally:
            del pickler.reducer_override

    return dump


def _preload_torch() -> None:
    """Have a forkserver that is yet to start import torch, unless the user has chosen what it imports."""
    # Only from where the server would get it too, since not every Python passes on `sys.path`.
    folder = os.path.dirname(os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or ""))
    is_installed = folder in (*site.getsitepackages(), site.getusersitepackages())
    if sys.platform == "linux" and is_installed and "__file__" not in notebook.namespace():
        stdlib_multiprocessing.replace_forkserver_preload(_STOCK_PRELOAD, _OUR_PRELOAD)


class _ChildReducers(Reducers):
    """For one pickle."""

    def __init__(self, registered: Container[type]) -> None:
        self._registered = registered
        self.starting_child = stdlib_multiprocessing.is_starting_child()
        self._mapper = Mapper() if self.starting_child else None
        self._destination: Destination | None = None
        self._publisher: temp_modules.Publisher | None = None
        if self.starting_child:
            destination.note_neighbours(Destination.EITHER)
            _preload_torch()

    @property
    def destination(self) -> Destination:
        self._destination = self._destination or destination.find()
        return self._destination

    def reduce_array(self, array: Any) -> Reduction | None:
        return self._mapper.reduce_array(array) if self._mapper else None

    def reduce_torch(self, obj: Any) -> Reduction | None:
        if not object_ids.is_storage(obj):
            return None
        from .._serialization.tensors import shared_by_user

        # Once torch has sent it, nothing shows who asked for it to be shared.
        shared_by_user(obj)
        return self._mapper.reduce_storage(obj) if self._mapper else None

    def reduce_stdlib(self, obj: Any) -> Reduction | None:
        reduction = None if type(obj) in self._registered else super().reduce_stdlib(obj)
        return reduction if reduction and self.destination is not Destination.FORK else None

    def reduce_class(self, cls: type) -> Reduction | None:
        if self.destination is Destination.FORK:
            return None
        key = classes.key_of(cls)
        if destination.is_parent_or_sibling() and classes.defined_here(key):
            return return_values.reduce_class(cls)
        return self._reduce_published(key, cls)

    def reduce_function(self, function: Any) -> Reduction | None:
        if notebook.importable(function) or (self.destination is Destination.FORK and notebook.found_by_name(function)):
            return None
        if name := notebook.own_name(function):
            return self._reduce_published(name, function)
        # A lambda stays inside this pickle, so that its closure and the dataset that holds it remain one.
        reduction = functions.reduce_callable(function)
        if reduction is None:
            return cloudpickle.loads, (cloudpickle.dumps(function),)
        has_globals = self.destination is Destination.FORK or destination.is_parent_or_sibling()
        if has_globals or type(function) is not FunctionType:
            return reduction
        dependencies = Dependencies()
        dependencies.add_function(function)
        return _load_then, (self._publish([], dependencies), reduction[0], reduction[1]), *reduction[2:]

    def _reduce_published(self, key: str, obj: Any) -> Reduction | None:
        # Down a bare pipe there may be a fork, which has the object at the same address, and needs only its name.
        in_fork = (_IMAGE, id(obj), obj.__qualname__) if self.destination is Destination.EITHER else None
        if destination.is_parent_or_sibling():
            return _load_key, (temp_modules.came_with(key), key, in_fork)
        try:
            return _load_key, (self._publish([key]), key, in_fork)
        except SendError:
            if in_fork and notebook.found_by_name(obj):
                return None
            raise

    def _publish(self, keys: list[str], dependencies: Dependencies | None = None) -> temp_modules.Manifest:
        self._publisher = self._publisher or temp_modules.Publisher(self.starting_child)
        return self._publisher.manifest(keys, dependencies)


def _load(manifest: temp_modules.Manifest | None, have_it: bool) -> None:
    if manifest is None:
        return
    try:
        from_parent = manifest.receipt is not None and destination.is_parent(manifest.sender)
        if from_parent:
            # What this process sends back, or on to its own children, needs the same treatment.
            enable()
            destination.note_neighbours(Destination.EITHER)
        if from_parent or not have_it:
            temp_modules.load(manifest, replace_names=from_parent)
    finally:
        temp_modules.acknowledge(manifest.receipt)


def _load_key(manifest: temp_modules.Manifest | None, key: str, in_fork: tuple[str, int, str] | None) -> Any:
    if in_fork and in_fork[0] == _IMAGE and id(inherited := notebook.lookup(in_fork[2])) == in_fork[1]:
        temp_modules.acknowledge(manifest.receipt if manifest else None)
        return inherited
    _load(manifest, have_it=classes.value_of(key) is not notebook.MISSING)
    return classes.find(key) if classes.is_key(key) else by_name(key)


def _load_then(manifest: temp_modules.Manifest, make: Any, arguments: tuple[Any, ...]) -> Any:
    _load(manifest, have_it=multiprocessing.parent_process() is None)
    return make(*arguments)
