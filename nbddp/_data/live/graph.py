"""Find what a dataset is made of: its attributes, containers, arrays, generators, code and that code's globals.

Each part gets a path by which a worker can find its own copy.
"""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import functools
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

from ..._introspect import bytecode, notebook, user_modules
from ..._introspect.notebook import MISSING
from ..._serialization import classes, functions
from ..._serialization.pickler import made_by_multiprocessing
from ..._serialization.tensors import shared_by_user
from .. import random_streams

# Each step is ("var", name), ("attr", name), ("item", key) or ("module", name).
Path = tuple[tuple[str, Any], ...]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# A container up to this length is compared before each batch, and up to the second its items are entered too.
MOST_COMPARED = 1024
_MOST_ENTERED = 64
_MOST_OBJECTS = 4096

_SEQUENCES = (list, collections.deque, set)
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functions.CACHED_FUNCTION: ("__wrapped__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget",),
}
# The insides of these change as they are read, so they are compared whole, and only on refresh().
_TABLES = frozenset({"pandas", "PIL", "polars", "pyarrow", "xarray"})
# These hold no data, and have a life of their own in each process.
_MACHINERY = frozenset(
    {"IPython", "h5py", "ipykernel", "ipywidgets", "loguru", "matplotlib", "nbddp", "tqdm", "wandb", "zmq"}
)
_PLAIN_STDLIB = (types.SimpleNamespace, collections.UserDict, collections.UserList, collections.ChainMap)


class How(enum.Enum):
    """How an object holds others."""

    VARS = enum.auto()
    FIELDS = enum.auto()
    GLOBALS = enum.auto()
    MAPPING = enum.auto()
    ITEMS = enum.auto()


@dataclass(eq=False)
class Holder:
    """`live` is for what the dataset holds, as opposed to its classes and their globals."""

    obj: Any
    how: How
    live: bool
    names: tuple[str, ...] = ()

    def read(self) -> Any:
        """A shallow copy of its contents: a list for ITEMS, and else a dict."""
        if self.how is How.ITEMS:
            return list(self.obj)
        if self.how is How.MAPPING:
            return dict(self.obj.items())
        if self.how is How.VARS:
            return classes.Contents(self.obj).attributes() if isinstance(self.obj, type) else dict(vars(self.obj))
        found = {}
        for name in self.names:
            with contextlib.suppress(AttributeError, KeyError, ValueError):
                found[name] = vars(self.obj)[name] if self.how is How.GLOBALS else getattr(self.obj, name)
        return found


@dataclass
class Graph:
    # Path and object, by id.
    places: dict[int, tuple[Path, Any]] = field(default_factory=dict)
    holders: list[Holder] = field(default_factory=list)
    # Containers that are too long to compare before each batch.
    long: list[Holder] = field(default_factory=list)
    # Arrays and tensors, and whether each is live.
    arrays: list[tuple[Any, bool]] = field(default_factory=list)
    # What has insides that were not entered.
    closed: list[Any] = field(default_factory=list)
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
            obj = vars(obj)[key]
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
        elif how == "item" and words:
            words += f"[{key!r}]"
        elif key != "__class__":
            words += f".{key}" if words else str(key)
    return words


def is_users(obj: Any) -> bool:
    """Whether this class, function or module is the notebook's or from one of the user's own files."""
    if isinstance(obj, types.ModuleType):
        path = vars(obj).get("__file__")
        return obj.__name__ == "__main__" or (isinstance(path, str) and user_modules.is_own_file(path))
    module = sys.modules.get(notebook.module_of(obj))
    return isinstance(module, types.ModuleType) and is_users(module)


class _Walk:
    def __init__(self, skip_datasets: bool) -> None:
        self._skip_datasets = skip_datasets
        self._graph = Graph()
        self._live = True
        self._queue: collections.deque[tuple[Any, Path]] = collections.deque()
        self._later: list[tuple[Any, Path]] = []
        self._globals: dict[types.ModuleType, set[str]] = {}
        self._kinds: set[type] = set()

    def run(self, root: object) -> Graph:
        self._queue.append((root, ()))
        # Breadth first, so that the limit spares what is near the dataset, and paths are short.
        while self._queue or self._later:
            if not self._queue:
                self._queue, self._later, self._live = collections.deque(self._later), [], False
            obj, path = self._queue.popleft()
            if type(obj) not in ATOMS and id(obj) not in self._graph.places:
                self._graph.places[id(obj)] = (path, obj)
                self._visit(obj, path)
        for module, names in self._globals.items():
            self._graph.places[id(module)] = ((("module", module.__name__),), module)
            self._graph.holders.append(Holder(module, How.GLOBALS, False, tuple(sorted(names))))
        return self._graph

    def _visit(self, obj: Any, path: Path) -> None:
        kind, graph = type(obj), self._graph
        if issubclass(kind, random_streams.KINDS):
            if not issubclass(kind, random.SystemRandom):
                name = "/".join(str(key) if type(key) in ATOMS else f"#{len(graph.generators)}" for _, key in path)
                graph.generators.append((name, obj))
        elif issubclass(kind, np.ndarray | torch.Tensor):
            self._visit_array(obj)
        elif issubclass(kind, type):
            self._visit_class(obj, path)
        elif kind is types.FunctionType:
            self._visit_function(obj, path)
        elif kind is types.CellType:
            self._hold(Holder(obj, How.FIELDS, self._live, ("cell_contents",)), path, "attr")
        elif kind in _LINKS:
            self._queue.extend((getattr(obj, name), (*path, ("attr", name))) for name in _LINKS[kind])
        elif issubclass(kind, Dataset):
            if not self._skip_datasets:
                self._visit_container(obj, path)
                self._visit_instance(obj, path)
        elif (nature := _nature(kind)) == "shared" or (nature == "stdlib" and made_by_multiprocessing(obj)):
            graph.volatile |= kind.__module__ != "multiprocessing.synchronize"
        elif nature == "table" or (len(graph.places) > _MOST_OBJECTS and nature == "plain" and not callable(obj)):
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
        kind = type(obj)
        if not issubclass(kind, (dict, tuple, *_SEQUENCES)):
            return
        is_dict = issubclass(kind, dict)
        items = obj.values() if is_dict else obj
        size = len(items)
        if not issubclass(kind, tuple):
            holder = Holder(obj, How.MAPPING if is_dict else How.ITEMS, self._live)
            (self._graph.holders if size <= MOST_COMPARED else self._graph.long).append(holder)
        if not size or issubclass(kind, set):
            return
        entries: Iterable[tuple[Any, Any]] = obj.items() if is_dict else enumerate(obj)
        key, first = next(iter(obj.items() if is_dict else enumerate(obj)))
        room = len(self._graph.places) < _MOST_OBJECTS
        if (
            (size <= _MOST_ENTERED and room)
            or isinstance(first, Dataset)
            or (callable(first) and size <= MOST_COMPARED)
        ):
            self._queue.extend((item, (*path, ("item", at))) for at, item in entries if type(item) not in ATOMS)
        elif size > MOST_COMPARED or not ATOMS.issuperset(map(type, items)):
            self._graph.closed.append(obj)
            self._note_class(type(first), (*path, ("item", key)))

    def _visit_instance(self, obj: Any, path: Path) -> None:
        kind = type(obj)
        self._note_class(kind, path)
        slots = _slots(kind)
        if kind.__dictoffset__:
            self._hold(Holder(obj, How.VARS, self._live), path, "var")
        if slots:
            self._hold(Holder(obj, How.FIELDS, self._live, slots), path, "attr")

    def _note_class(self, kind: type, path: Path) -> None:
        if kind not in self._kinds:
            self._kinds.add(kind)
            self._later.append((kind, (*path, ("attr", "__class__"))))

    def _visit_class(self, cls: type, path: Path) -> None:
        if not is_users(cls) or issubclass(cls, enum.Enum):
            return
        holder = Holder(cls, How.VARS, False)
        self._graph.holders.append(holder)
        for name, value in sorted(holder.read().items()):
            # What built the dataset has run. Its globals are often rebound since, as `x` is by the training loop.
            spent = name == "__init__" and issubclass(cls, Dataset)
            if not spent and (callable(value) or not name.startswith("__")):
                self._later.append((value, (*path, ("var", name))))
        self._later += [(base, (*path, ("attr", "__bases__"), ("item", at))) for at, base in enumerate(cls.__bases__)]

    def _visit_function(self, function: types.FunctionType, path: Path) -> None:
        module = sys.modules.get(functions.home_module(function) or "")
        own = module is not None and is_users(module)
        if own or not notebook.importable(function):
            self._queue.append((function.__closure__, (*path, ("attr", "__closure__"))))
        if module is not None and own:
            fields = ("__code__", "__defaults__", "__kwdefaults__")
            self._hold(Holder(function, How.FIELDS, False, fields), path, "attr")
            self._hold(Holder(function, How.VARS, False), path, "var")
            uses = bytecode.uses(function.__code__)
            self._note_globals(module, uses.reads, uses.attributes, set())

    def _note_globals(self, module: Any, names: Iterable[str], attributes: frozenset[str], seen: set[Any]) -> None:
        known = self._globals.setdefault(module, set())
        for name in names:
            value = notebook.lookup(name) if module.__name__ == "__main__" else vars(module).get(name, MISSING)
            if value is MISSING and name in vars(module):
                continue
            if isinstance(value, types.ModuleType) and is_users(value) and value not in seen:
                self._note_globals(value, sorted(attributes & vars(value).keys()), attributes, seen | {value})
            if name not in known and value is not MISSING:
                self._later.append((value, (("module", module.__name__), ("var", name))))
            known.add(name)

    def _hold(self, holder: Holder, path: Path, step: str) -> None:
        self._graph.holders.append(holder)
        contents = holder.read().items()
        self._queue.extend((value, (*path, (step, name))) for name, value in contents if type(value) not in ATOMS)


def _slots(kind: type) -> tuple[str, ...]:
    owners = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(name for own in owners for name, value in own.items() if type(value) is types.MemberDescriptorType)


def _nature(kind: type) -> str:
    package = notebook.module_of(kind).partition(".")[0]
    if package in ("multiprocessing", "mmap"):
        return "shared"
    if package in _TABLES or kind in (bytearray, array.array):
        return "table"
    if package in _MACHINERY or issubclass(kind, DataLoader | torch.optim.Optimizer | types.ModuleType | enum.Enum):
        return "machinery"
    if package in sys.stdlib_module_names and not (kind in _PLAIN_STDLIB or kind.__name__ == "Namespace"):
        return "plain" if is_users(kind) else "stdlib"
    return "plain"
