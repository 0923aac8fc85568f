"""A digest of a value that is equal on ranks which hold equal values.

A pickle would not do: it runs the user's code, has no bound on its cost, and tells equal strings from identical ones.
`_introspect/objects.py` says what each object holds. Its `walk` is not used, since that passes over atoms and repeats.
"""

from __future__ import annotations

import marshal
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from ..._compat import torch_resharding
from ..._fail_soft import ignoring_own_errors
from ..._introspect import cell_sources, notebook, objects
from ..._protocol.messages import COUNT, GROUP
from ..._serialization import blobs
from ..._serialization.merging import array_data
from ..._serialization.pickler import Hasher

# For each value. Data takes about 5 ms at that size, and the objects about 20.
MOST_BYTES, MOST_OBJECTS = 2**26, 5000
_ATOMS_PER_OBJECT = 40
# Their types that are written in C are asked what they hold. Others may be proxies for objects of the user's.
_REDUCED = frozenset({"builtins", "datetime", "decimal", "numpy", "operator", "pandas", "random", "re", "torch"})


class Digester:
    """For one moment. `is_replica` tells the objects that count as equal without a look inside."""

    def __init__(self, is_replica: Callable[[Any], bool], *, reads_gpu: bool, trusts_files: bool) -> None:
        self._is_replica, self._reads_gpu, self._trusts_files = is_replica, reads_gpu, trusts_files
        self._data: Hasher | None = None
        # By id, the objects of the last value, each with its number.
        self.seen: dict[int, tuple[int, Any]] = {}

    def of(self, value: object) -> str:
        """Empty if it is too large, or has a part that cannot be looked into."""
        self.seen = {}
        if type(value) is dist.ProcessGroup:
            return f"{GROUP}{value.group_name}"
        if type(value) is int and value.bit_length() <= 64:
            return GROUP if value == dist.GroupMember.NON_GROUP_MEMBER else f"{COUNT}{value}"
        self._hash, self._bytes, self._objects = xxhash.xxh3_128(), 0, 0
        with ignoring_own_errors():
            self._add(value)
            return self._hash.hexdigest()
        return ""

    def _spend(self, objects: int, nbytes: int = 0) -> None:
        self._objects, self._bytes = self._objects + objects, self._bytes + nbytes
        if self._objects > MOST_OBJECTS or self._bytes > MOST_BYTES:
            raise OverflowError

    def _write(self, *atoms: Any) -> None:
        self._hash.update(marshal.dumps(atoms, 2))

    def _add(self, obj: Any) -> None:
        kind = type(obj)
        if objects.is_atom(obj):
            self._spend(0, len(obj) if kind is str or kind is bytes else 0)
            self._write(repr(obj) if kind is range else obj)
        elif id(obj) in self.seen and kind is not tuple:
            self._write("again", self.seen[id(obj)][0])
        else:
            if kind is not tuple:
                self.seen[id(obj)] = len(self.seen), obj
            self._write(vars(type)["__qualname__"].__get__(kind))
            if not self._is_replica(obj):
                self._look_into(obj, kind)

    def _add_all(self, values: list[Any]) -> None:
        self._write(len(values))
        if len(values) > 16 and objects.are_atoms(values):
            self._spend(len(values) // _ATOMS_PER_OBJECT)
            self._write(values)
        elif values:
            self._spend(1 + len(values) // 8)
            for each in values:
                self._add(each)

    def _look_into(self, obj: Any, kind: type) -> None:
        if base := objects.container_type(obj):
            if base.__len__(obj) > MOST_OBJECTS * _ATOMS_PER_OBJECT:
                raise OverflowError
            self._add_all(list(base.__iter__(obj)))
            if issubclass(base, dict):
                self._add_all(list(base.values(obj)))
            if kind is not base:
                self._add_attributes(obj)
        elif issubclass(kind, types.ModuleType):
            self._write(objects.variables(obj).get("__name__"))
        elif issubclass(kind, type):
            self._write(notebook.module_of(obj), vars(type)["__qualname__"].__get__(obj))
            if notebook.module_of(obj) == "__main__":
                self._add_all(list(filter(objects.is_atom, objects.variables(obj).values())))
        elif kind is types.FunctionType:
            self._write(obj.__qualname__, obj.__code__.co_code, obj.__code__.co_firstlineno)
            if cell_sources.is_users(obj.__code__.co_filename):
                self._add_attributes(obj)
        elif kind is torch.device:
            self._write(obj.type)  # A copy is the new rank's own.
        elif kind is dist.ProcessGroup:
            self._write(obj.group_name)
        elif torch_resharding.is_mesh(obj):
            # A copy of a slice is the new rank's own row.
            self._write(torch_resharding.root_mesh(obj).mesh.tolist(), obj.mesh_dim_names)
        elif kind is torch.Tensor or kind is torch.nn.Parameter or kind is np.ndarray or kind is np.memmap:
            self._add_data(obj)
        elif links := objects.links(obj):
            self._add_all([getattr(obj, "__name__", None), *(each for _, each in links)])
        elif notebook.module_of(kind).startswith("nbddp"):
            self._add(obj.__reduce_ex__(4)[2])  # Without what is each process's own.
        elif _is_written_in_python(kind):
            self._add_attributes(obj)
        elif notebook.module_of(kind).partition(".")[0] in _REDUCED:
            reduction = obj.__reduce_ex__(4)
            self._add_all([reduction] if type(reduction) is str else list(reduction[:3]))
        else:
            raise TypeError

    def _add_attributes(self, obj: Any) -> None:
        own = list(objects.attributes(obj))
        self._write(*(name for (_, name), _ in own))
        self._add_all([value for _, value in own])

    def _add_data(self, obj: Any) -> None:
        if not (is_tensor := array_data.is_dense_tensor(obj)) and not array_data.is_plain_array(obj):
            raise TypeError
        if (on_gpu := is_tensor and not obj.is_cpu) and not self._reads_gpu:
            raise TypeError
        if self._data is None:
            self._data = Hasher()
            if self._trusts_files:
                self._data.trust_mappings()
        if type(obj) is np.memmap and obj.mode != "c":
            self._write(str(obj.filename), obj.offset, obj.shape, str(obj.dtype), obj[(slice(1),) * obj.ndim].tobytes())
            return
        address = obj.untyped_storage().data_ptr() if is_tensor else obj.ctypes.data
        size = obj.untyped_storage().nbytes() if is_tensor else obj.nbytes
        self._spend(1, 0 if address in blobs.mappings() else size)
        state = array_data.state_of(obj, self._data, on_device=on_gpu)
        if state.digest is None and size:
            raise TypeError
        self._write(str((obj.shape, obj.dtype, state.layout)), int(state.digest or 0) if on_gpu else state.digest)


def _is_written_in_python(kind: type) -> bool:
    """Whether its attributes are all that it has."""
    makers = (objects.variables(base).get("__new__") for base in objects.mro(kind)[:-1])
    return bool(vars(type)["__flags__"].__get__(kind) & 1 << 9) and not any(
        type(each) is types.BuiltinFunctionType for each in makers
    )
