"""Find what a dataset is made of: its attributes, containers, arrays, generators, code and that code's globals.

Each part gets a path by which a worker can find its own copy.
"""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import importlib
import mmap
import random
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..._fail_soft import fail_soft
from ..._introspect import bytecode, notebook, objects, user_modules
from ..._introspect.notebook import MISSING
from ..._introspect.objects import Path as Path
from ..._serialization import classes, functions
from ..._serialization.pickler import made_by_multiprocessing
from ..._serialization.tensors import shared_by_user
from .. import random_streams

# A container up to the first length is compared before each batch, and up to the second its items are entered too.
_MOST_COMPARED, _MOST_ENTERED = 1024, 64
_MOST_OBJECTS = 4096

# Objects of these packages change inside as they are read, so they are compared whole, and only on refresh().
_OPAQUE = frozenset({"pandas", "PIL", "polars", "pyarrow", "xarray"})
# Objects of these hold no data, and each process has its own state of them.
_IGNORED = frozenset(
    {"IPython", "h5py", "ipykernel", "ipywidgets", "loguru", "matplotlib", "nbddp", "tqdm", "wandb", "zmq"}
)
_PLAIN_STDLIB = (types.SimpleNamespace, collections.UserDict, collections.UserList, collections.ChainMap)
_LOOKING = fail_soft("look inside a part of the dataset, so changes to that part may be missed")


class HolderKind(enum.Enum):
    """How an object holds others."""

    VARS = enum.auto()
    FIELDS = enum.auto()
    GLOBALS = enum.auto()
    MAPPING = enum.auto()
    ITEMS = enum.auto()


@dataclass(eq=False)
class Holder:
    """An object whose contents can change. It is `live` if the dataset holds it, not its classes or their globals."""

    obj: Any
    how: HolderKind
    live: bool
    names: tuple[str, ...] = ()

    def read(self) -> Any:
        """A shallow copy of its contents: a list for ITEMS, and else a dict."""
        obj = self.obj
        if self.how is HolderKind.ITEMS:
            return list(self.views()[0])
        if self.how is HolderKind.MAPPING:
            return dict(objects.container_type(obj).items(obj))
        if self.how is HolderKind.VARS:
            is_class = issubclass(type(obj), type)
            return classes.Contents(obj).attributes() if is_class else dict(objects.items(objects.variables(obj)))
        found = {}
        for name in self.names:
            with contextlib.suppress(AttributeError, KeyError, ValueError):
                found[name] = vars(obj)[name] if self.how is HolderKind.GLOBALS else object.__getattribute__(obj, name)
        return found

    def views(self) -> list[Any]:
        """Its keys and values, or its items, as collections that follow it. Empty if it is read by `names`."""
        if self.how is HolderKind.VARS:
            return [dict.values(objects.variables(self.obj))]  # type: ignore[arg-type]
        base = objects.container_type(self.obj)
        if self.how is HolderKind.MAPPING:
            return [base.keys(self.obj), base.values(self.obj)]
        return (
            [self.obj if type(self.obj) is base else _BaseView(base, self.obj)] if self.how is HolderKind.ITEMS else []
        )


@dataclass
class _BaseView:
    """A subclass's own `__iter__` may shuffle, or never end."""

    base: Any
    obj: Any

    def __len__(self) -> Any:
        return self.base.__len__(self.obj)

    def __iter__(self) -> Any:
        return self.base.__iter__(self.obj)


@dataclass
class Graph:
    # Path and object, by id. A path may also start anew, with ("module", name).
    places: dict[int, tuple[Path, Any]] = field(default_factory=dict)
    holders: list[Holder] = field(default_factory=list)
    # Containers that are too long to compare before each batch.
    long: list[Holder] = field(default_factory=list)
    # Arrays and tensors, and whether each is live.
    arrays: list[tuple[Any, bool]] = field(default_factory=list)
    # Objects whose contents were not entered.
    closed: list[Any] = field(default_factory=list)
    # A generator's name decides its seed, so a change to how paths are made changes users' batches.
    generators: list[tuple[str, Any]] = field(default_factory=list)
    # Whether it holds memory that is shared on purpose, and so can change unseen.
    volatile: bool = False


def walk(root: object, *, skip_datasets: bool = False) -> Graph:
    return _Walk(skip_datasets).run(root)


def find(root: object, path: Path) -> Any:
    obj: Any = root
    for how, key in path:
        if how == "module":
            obj = importlib.import_module(key)
        elif how == "attr":
            obj = getattr(obj, key)
        elif how == "var":
            obj = objects.variables(obj)[key]
        else:
            # A defaultdict would invent what is missing.
            obj = obj[key] if not isinstance(obj, dict) or key in obj else {}[key]
    return obj


def in_words(path: Path) -> str:
    """As in "dataset.transform.rng", for a graph whose root is a dict."""
    words = ""
    for how, key in path:
        if how == "module":
            words = "" if key == "__main__" else key
        elif (how, key) != ("attr", "__class__"):
            words += objects.in_words([(how, key)]) if words else str(key)
    return words


def _is_users(module: object) -> bool:
    """Whether it is the notebook or one of the user's own files."""
    return objects.variables(module).get("__name__") == "__main__" or bool(user_modules.own_file(module))


class _Walk:
    def __init__(self, skip_datasets: bool) -> None:
        self._skip_datasets = skip_datasets
        self._graph = Graph()
        self._live = True
        self._queue: collections.deque[tuple[Any, Path]] = collections.deque()
        # Classes and globals, which wait until all that the dataset holds has been seen.
        self._later: list[tuple[Any, Path]] = []
        self._globals: dict[types.ModuleType, set[str]] = {}
        self._kinds: set[int] = set()

    def run(self, root: object) -> Graph:
        self._queue.append((root, ()))
        # Breadth first, so that the limit cuts off only what is far from the dataset, and paths are short.
        while self._queue or self._later:
            if not self._queue:
                self._queue, self._later, self._live = collections.deque(self._later), [], False
            obj, path = self._queue.popleft()
            if id(obj) not in self._graph.places and not objects.is_atom(obj):
                self._graph.places[id(obj)] = (path, obj)
                with _LOOKING:
                    self._visit(obj, path)
        for module, names in self._globals.items():
            self._graph.places[id(module)] = ((("module", module.__name__),), module)
            self._graph.holders.append(Holder(module, HolderKind.GLOBALS, False, tuple(sorted(names))))
        return self._graph

    def _visit(self, obj: Any, path: Path) -> None:
        kind, graph = type(obj), self._graph
        if objects.container_type(obj) is kind:
            self._visit_container(obj, path)
        elif issubclass(kind, random_streams.KINDS):
            if not issubclass(kind, random.SystemRandom):
                name = "/".join(str(key) if objects.is_atom(key) else f"#{len(graph.generators)}" for _, key in path)
                graph.generators.append((name, obj))
        elif issubclass(kind, np.ndarray | torch.Tensor):
            self._visit_array(obj)
        elif issubclass(kind, type):
            self._visit_class(obj, path)
        elif kind is types.FunctionType:
            self._visit_function(obj, path)
        elif kind is types.CellType:
            self._hold(Holder(obj, HolderKind.FIELDS, self._live, ("cell_contents",)), path, "attr")
        elif links := objects.links(obj):
            self._queue.extend((value, (*path, step)) for step, value in links)
        elif issubclass(kind, Dataset):
            if not self._skip_datasets:
                self._visit_container(obj, path)
                self._visit_instance(obj, path)
        elif (nature := _nature(kind)) == "shared" or (nature == "ctypes" and made_by_multiprocessing(obj)):
            graph.volatile |= kind.__module__ != "multiprocessing.synchronize"
        elif nature == "opaque" or (len(graph.places) > _MOST_OBJECTS and nature == "plain" and not callable(obj)):
            graph.closed.append(obj)
        else:
            self._visit_container(obj, path)
            if nature == "plain":
                self._visit_instance(obj, path)

    def _visit_array(self, obj: Any) -> None:
        if isinstance(obj, np.ndarray):
            base: Any = obj
            while isinstance(base, np.ndarray):
                base = base.base
            if isinstance(base, mmap.mmap):
                self._graph.volatile |= obj.flags.writeable
            else:
                self._graph.arrays.append((obj, self._live))
        elif type(obj) not in (torch.Tensor, torch.nn.Parameter) or obj.layout != torch.strided or obj.is_quantized:
            self._graph.closed.append(obj)
        elif obj.is_cpu and not obj.is_nested:
            if shared_by_user(obj.untyped_storage()):
                self._graph.volatile = True
            else:
                self._graph.arrays.append((obj, self._live))

    def _visit_container(self, obj: Any, path: Path) -> None:
        base = objects.container_type(obj)
        if base in (None, frozenset):
            return
        is_dict, size = issubclass(base, dict), base.__len__(obj)
        holder = Holder(obj, HolderKind.MAPPING if is_dict else HolderKind.ITEMS, self._live)
        if base is not tuple:
            (self._graph.holders if size <= _MOST_COMPARED else self._graph.long).append(holder)
        if not size or base is set:
            return
        views = holder.views()
        keys, values = views[0] if is_dict else range(size), views[-1]
        first = next(iter(values))
        if (
            (size <= _MOST_ENTERED and len(self._graph.places) < _MOST_OBJECTS)
            or issubclass(type(first), Dataset)
            or (callable(first) and size <= _MOST_COMPARED)
        ):
            self._enter(zip(keys, values, strict=False), path, "item")
        elif size > _MOST_COMPARED or not objects.are_atoms(values):
            self._graph.closed.append(obj)
            self._note_class(type(first), (*path, ("item", next(iter(keys)))))

    def _visit_instance(self, obj: Any, path: Path) -> None:
        kind = type(obj)
        self._note_class(kind, path)
        if kind.__dictoffset__:
            self._hold(Holder(obj, HolderKind.VARS, self._live), path, "var")
        if slots := tuple(objects.slots(kind)):
            self._hold(Holder(obj, HolderKind.FIELDS, self._live, slots), path, "attr")

    def _note_class(self, kind: type, path: Path) -> None:
        if id(kind) not in self._kinds:
            self._kinds.add(id(kind))
            self._later.append((kind, (*path, ("attr", "__class__"))))

    def _visit_class(self, cls: type, path: Path) -> None:
        if not _is_users(sys.modules.get(notebook.module_of(cls))) or issubclass(cls, enum.Enum):
            return
        holder = Holder(cls, HolderKind.VARS, False)
        self._graph.holders.append(holder)
        for name, value in sorted(holder.read().items()):
            # A dataset's __init__ never runs again, and the globals that it read are often reused, as `x` is.
            has_run = name == "__init__" and issubclass(cls, Dataset)
            if not has_run and (callable(value) or not name.startswith("__")):
                self._later.append((value, (*path, ("var", name))))
        self._later += [(base, (*path, ("attr", "__bases__"), ("item", at))) for at, base in enumerate(cls.__bases__)]

    def _visit_function(self, function: types.FunctionType, path: Path) -> None:
        module = sys.modules.get(functions.home_module(function) or "")
        own = _is_users(module)
        if own or not notebook.importable(function):
            self._queue.append((function.__closure__, (*path, ("attr", "__closure__"))))
        if own:
            fields = ("__code__", "__defaults__", "__kwdefaults__")
            self._hold(Holder(function, HolderKind.FIELDS, False, fields), path, "attr")
            self._hold(Holder(function, HolderKind.VARS, False), path, "var")
            uses = bytecode.uses(function.__code__)
            self._note_globals(module, uses.reads, uses.attributes, set())

    def _note_globals(self, module: Any, names: Iterable[str], attributes: frozenset[str], seen: set[Any]) -> None:
        known = self._globals.setdefault(module, set())
        for name in names:
            value = notebook.lookup(name) if module.__name__ == "__main__" else vars(module).get(name, MISSING)
            if value is MISSING and name in vars(module):
                continue
            if issubclass(type(value), types.ModuleType) and _is_users(value) and value not in seen:
                self._note_globals(value, sorted(attributes & vars(value).keys()), attributes, seen | {value})
            if name not in known and value is not MISSING:
                self._later.append((value, (("module", module.__name__), ("var", name))))
            known.add(name)

    def _hold(self, holder: Holder, path: Path, how: str) -> None:
        self._enter(holder.read().items(), path, how)
        self._graph.holders.append(holder)

    def _enter(self, contents: Iterable[tuple[Any, Any]], path: Path, how: str) -> None:
        self._queue.extend((value, (*path, (how, key))) for key, value in contents if not objects.is_atom(value))


def _nature(kind: type) -> str:
    """How to treat objects of this class. Only the attributes of "plain" ones are entered."""
    module = notebook.module_of(kind)
    package = module.partition(".")[0]
    if package in ("multiprocessing", "mmap"):
        return "shared"
    if package in _OPAQUE or kind is bytearray or kind is array.array:
        return "opaque"
    if package in _IGNORED or issubclass(kind, DataLoader | torch.optim.Optimizer | types.ModuleType | enum.Enum):
        return "ignored"
    if package in sys.stdlib_module_names and not (kind in _PLAIN_STDLIB or kind.__name__ == "Namespace"):
        return "plain" if _is_users(sys.modules.get(module)) else "ctypes" if "ctypes" in package else "ignored"
    return "plain"
