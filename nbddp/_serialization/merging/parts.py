"""Take an object apart as pickle would, and give each part a fingerprint.

An attribute, an item of a short dict and a tensor's data are one part each, and so are all the items of any other
container. A part that is a shared object only points to it. A list or a dict that has no object id, since holding it
would keep its tensors in memory, is `inline`: its parts count as its holder's, under a longer path.
"""

from __future__ import annotations

import abc
import collections
import copyreg
import pickle
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from ..._compat import stdlib_objects, torch_training
from ..._fail_soft import raise_if_from_handler
from ..._introspect import objects
from ..._introspect.objects import Path
from .. import classes, object_ids
from ..memo import MOST_ITEMS
from ..pickler import Hasher, PickleOptions, reducer, serialize
from . import array_data
from .paths import ARGUMENTS, CONTENTS, DATA, DEVICE, STATE, WRITES, KeyOrder

# The name by which an abstract class's `register` counts as an attribute.
VIRTUAL_SUBCLASSES = "<virtual subclasses>"
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__", "__closure__", "__annotations__", "__doc__")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


@dataclass
class Reading:
    """One object's parts at one moment. It keeps none of them alive."""

    parts: dict[Path, object] = field(default_factory=dict)
    # The shared objects that it holds. The `hidden` ones are among them, inside a part that is compared whole.
    children: list[Any] = field(default_factory=list)
    hidden: list[Any] = field(default_factory=list)
    # By id.
    inline: dict[int, Path] = field(default_factory=dict)
    unshared: set[int] = field(default_factory=set)
    has_long_part: bool = False


class PartReader:
    """`find` gives an object's SharedObject, if it has one.

    The kernel `counts_writes`. A rank reads `on_device`, unless `hasher` has a copy of the tensor on the host.
    """

    def __init__(
        self, find: Callable[[Any], Any], hasher: Hasher, *, counts_writes: bool = False, on_device: bool = False
    ) -> None:
        self._find, self.hasher, self._counts_writes, self._on_device = find, hasher, counts_writes, on_device
        self._reduce = reducer(PickleOptions(relocating=True, comparing=True, with_data=False))

    def read(self, obj: object, like: Reading | None = None, *, with_data: bool = True) -> Reading:
        """To be compared with the earlier reading `like`. Without data, that one's is taken to hold."""
        self._reading, self._like, self._with_data = Reading(), like or Reading(), with_data
        self._entered = {id(obj)}
        self._enter(obj, ())
        return self._reading

    def _enter(self, obj: Any, at: Path) -> None:
        try:
            self._take_apart(obj, at)
        except Exception as error:  # Its own code has failed, or it has come to hold what cannot be pickled.
            raise_if_from_handler(error)
            self._reading.parts[(*at, ARGUMENTS)] = "unreadable"

    def _take_apart(self, obj: Any, at: Path) -> None:
        kind, parts = type(obj), self._reading.parts
        objects.variables(obj)  # Some objects make their `__dict__` at its first use, and then pickle differently.
        if container := objects.container_type(obj):
            self._container(obj, container, at)
            if kind is not container or (kind is collections.OrderedDict and vars(obj)):
                self._attributes(obj, self._reduce(obj)[2], at)
        elif issubclass(kind, type):
            self._values("var", classes.Contents(obj).attributes() | {VIRTUAL_SUBCLASSES: virtual_subclasses(obj)}, at)
        elif array_data.is_dense_tensor(obj):
            self._tensor(obj, at)
        elif array_data.is_plain_array(obj):
            parts[(*at, ARGUMENTS)] = obj.shape, obj.dtype
            parts[(*at, DATA if obj.flags.writeable else STATE)] = self._data(obj, at)
        elif kind is types.CellType:
            self._values("attr", {"cell_contents": obj.cell_contents}, at)
        elif issubclass(kind, torch.jit.ScriptModule):
            self._whole((obj.training, *obj.state_dict().values()), (*at, ARGUMENTS))
        elif type(reduction := self._reduce(obj)) is tuple:
            self._instance(obj, reduction, at)

    def _instance(self, obj: Any, reduction: tuple[Any, ...], at: Path) -> None:
        make, arguments, state, items, pairs = reduction[:5]
        if type(obj) is types.FunctionType and arguments[:1] == (obj.__code__,):
            self._values("attr", {name: getattr(obj, name) for name in _FUNCTION_FIELDS}, at)
            self._values("var", vars(obj), at)
            return
        if make is _NEW_OBJECT and len(arguments) == 1 and items is None and pairs is None:
            self._values("attr", {"__class__": type(obj)}, at)
        else:
            self._whole((make, arguments, list(items or ()), list(pairs or ())), (*at, ARGUMENTS))
        self._attributes(obj, state, at)

    def _attributes(self, obj: Any, state: Any, at: Path) -> None:
        """Those that `__getstate__` leaves out, or sets to None, are each process's own."""
        own, slots = objects.variables(obj), dict[str, Any]()
        if type(state) is tuple and len(state) == 2 and type(state[1]) is dict and objects.slots(type(obj)):
            state, slots = state
        if state is None or (
            type(state) is dict and all(value is None or own.get(name) is value for name, value in state.items())
        ):
            self._values("var", {name: value for name, value in (state or {}).items() if name in own}, at)
            self._values("attr", slots, at)
        else:
            self._whole((state, slots), (*at, STATE if hasattr(type(obj), "__setstate__") else ARGUMENTS))

    def _tensor(self, tensor: Any, at: Path) -> None:
        parts = self._reading.parts
        parts[(*at, DATA)], parts[(*at, DEVICE)] = self._data(tensor, at), tensor.device.type.encode()
        if self._counts_writes and not tensor.is_inference():
            parts[(*at, WRITES)] = torch_training.versions([tensor])
        self._values("attr", {"requires_grad": tensor.requires_grad}, at)
        self._values("var", vars(tensor), at)

    def _data(self, obj: Any, at: Path) -> object:
        earlier: Any = self._like.parts.get((*at, DATA))
        if earlier and not self._with_data:
            return earlier
        if earlier:
            on_device = type(earlier.digest) is array_data.Checksum
        else:
            on_device = isinstance(obj, torch.Tensor) and not obj.is_cpu and self._on_device
            on_device = on_device and (type(obj) not in _PLAIN or not self.hasher.has_copy(obj.untyped_storage()))
        return array_data.state_of(obj, self.hasher, on_device=on_device)

    def _container(self, obj: Any, base: Any, at: Path) -> None:
        parts, size, path = self._reading.parts, base.__len__(obj), (*at, CONTENTS)
        if type(obj) is not base and issubclass(type(obj), collections.defaultdict):
            self._values("attr", {"default_factory": obj.default_factory}, at)
        is_dict = issubclass(base, dict)
        if size > MOST_ITEMS:
            self._reading.has_long_part = True
            self._whole(dict(base.items(obj)) if is_dict else list(base.__iter__(obj)), path, size)
        elif is_dict and all(map(_is_plain_key, base.keys(obj))):
            parts[path] = KeyOrder(tuple(base.keys(obj)))
            self._values("item", dict(base.items(obj)), at)
        elif objects.are_atoms(items := members(obj)):
            parts[path] = xxhash.xxh3_128_hexdigest(pickle.dumps(items))
        else:
            parts[path] = tuple(self._token(item, (*at, ("member", n))) for n, item in enumerate(items))

    def _values(self, how: str, values: Any, at: Path) -> None:
        for name, value in list(values.items()):
            path = (*at, (how, name))
            self._reading.parts[path] = self._token(value, path)

    def _token(self, value: Any, path: Path) -> object:
        """Changes when another value takes this one's place."""
        if objects.is_atom(value):
            pickled = pickle.dumps(value)
            return pickled if len(pickled) < 64 else xxhash.xxh3_128_digest(pickled)
        kind = type(value)
        if issubclass(kind, type | types.ModuleType):
            return "object", id(value)
        if issubclass(kind, tuple) and tuple.__len__(value) <= MOST_ITEMS:
            return tuple(self._token(item, (*path, ("member", n))) for n, item in objects.items(value))
        if not object_ids.is_mutable(kind):
            try:
                return self._digest(value)
            except Exception as error:
                raise_if_from_handler(error)
                return "object", id(value)
        if id(value) not in self._like.inline and (shared := self._find(value)):
            self._reading.children.append(shared)
            # In a rank, an object that has got its id from a pull since is still the same part.
            if self._counts_writes or id(value) not in self._like.unshared:
                return shared.token
        elif not object_ids.allows_weak_references(kind) and id(value) not in self._entered:
            self._entered.add(id(value))
            self._reading.inline[id(value)] = path
            self._enter(value, path)
        self._reading.unshared.add(id(value))
        return "object", id(value)

    def _whole(self, value: object, path: Path, size: int = 0) -> None:
        earlier = self._like.parts.get(path)
        # A list that has grown need not be read in order to see that it differs.
        has_grown = type(earlier) is tuple and earlier[:1] != (size,) and not self._counts_writes
        self._reading.parts[path] = (size, None if has_grown else self._digest(value))

    def _digest(self, value: object) -> object:
        checksums = []

        def stand_in(obj: Any) -> object:
            kind = type(obj)
            # What pickles in a way of its own, as an array or the inside of a table does, is a part of this value.
            is_plain = object_ids.has_default_reduce(kind) and not issubclass(kind, type)
            if not (shared := self._find(obj) if is_plain or kind is torch.nn.Parameter else None):
                return None
            self._reading.children.append(shared)
            self._reading.hidden.append(shared)
            return shared.token

        def to_host(storage: Any) -> Any:
            if not self._on_device:
                return self.hasher.to_host(storage)
            checksums.append(array_data.Checksum(storage))
            return torch.zeros(1, device="cpu").untyped_storage()

        options = PickleOptions(
            relocating=True, comparing=True, stand_in=stand_in, to_host=to_host, progress=self.hasher.progress
        )
        return self.hasher.of_serialized(serialize(value, options)), *checksums


def virtual_subclasses(cls: type) -> tuple[type, ...]:
    return tuple(stdlib_objects.virtual_subclasses(cls)) if isinstance(cls, abc.ABCMeta) else ()


def members(container: Any) -> list[Any]:
    """What a "member" step counts: its items or, of a dict, each key and then its value."""
    base = objects.container_type(container)
    if issubclass(base, dict):
        return [each for pair in base.items(container) for each in pair]
    return list(base.__iter__(container))


def _is_plain_key(key: Any) -> bool:
    # A NaN equals no other, so it could not be found in another process.
    return (objects.is_atom(key) and key == key) or (type(key) is tuple and all(map(_is_plain_key, key)))
