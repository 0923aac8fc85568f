"""Send batches from a worker to the training process.

Small tensors go through the pipe. Large ones go in a file in shared memory, which the training process maps and
deletes. Neither way keeps a descriptor open, so any number of batches can be kept.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._introspect import notebook
from ..._serialization import blobs, classes, functions, return_values, tensors
from ..._serialization.functions import Reduction
from ..._serialization.reducers import Reducers

_LARGE = 2**16
_numbers = itertools.count()
# The keys of classes that reading a sample made. Each batch brings them whole, since an earlier may have been dropped.
_made_here: set[str] = set()


@dataclass(frozen=True)
class PackedBatch:
    """A pickle, and the start and size of each of its buffers in `file`."""

    pickled: bytes
    file: blobs.File | None = None
    spans: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class ReceivedBatch:
    """A batch that no longer needs its file."""

    pickled: bytes
    buffers: Sequence[memoryview] = ()

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)


def pack_batch(value: object, folders: Sequence[Path] = ()) -> PackedBatch:
    """Large buffers go to the first of `folders` that has room, or else through the pipe."""
    large: list[memoryview] = []
    stream = io.BytesIO()
    _BatchPickler(stream, 5, buffer_callback=blobs.set_aside(large, _LARGE) if folders else None).dump(value)
    if not large:
        return PackedBatch(stream.getvalue())
    try:
        path = blobs.write(large, (folder / f"batch{os.getpid()}-{next(_numbers)}" for folder in folders))
    except OSError:
        return pack_batch(value)
    spans = blobs.spans(large)
    return PackedBatch(stream.getvalue(), blobs.File(str(path), sum(spans[-1]), ""), spans)


def pickle_plain(value: object) -> bytes | None:
    """None if it needs notebook code. Stock pickle would copy a whole tensor of indices with each of its elements."""
    try:
        pickled = pack_batch(value).pickled
    except (pickle.PicklingError, AttributeError):
        return None
    return None if b"__main__" in pickled or classes.__name__.encode() in pickled else pickled


def receive(packed: PackedBatch) -> ReceivedBatch:
    if packed.file is None:
        return ReceivedBatch(packed.pickled)
    memory = None
    # Windows cannot delete a file that is mapped, and any process may have only so many mappings.
    with contextlib.suppress(OSError):
        memory = None if sys.platform == "win32" else blobs.load(packed.file)
    if memory is None:
        memory = memoryview(bytearray(Path(packed.file.path).read_bytes()))
    with contextlib.suppress(OSError):
        os.unlink(packed.file.path)
    return ReceivedBatch(packed.pickled, [memory[start : start + size] for start, size in packed.spans])


class _BatchPickler(Reducers, pickle.Pickler):
    def reduce_class(self, cls: type) -> Reduction | None:
        key = classes.known_key(cls)
        if key in _made_here or not (key or notebook.found_by_name(cls)):
            _made_here.add(classes.key_of(cls))
            return return_values.reduce_class(cls)
        # By name, a class that has since been defined again would be taken for the new one.
        return (classes.find, (key,)) if key else None

    def reduce_function(self, function: Any) -> Reduction | None:
        return None if notebook.found_by_name(function) else functions.reduce_callable(function)

    def reduce_torch(self, obj: Any) -> Reduction | None:
        kind = type(obj)
        if kind is torch.Tensor and _is_plain(obj):
            # A clone is dense, and keeps a layout such as channels_last.
            dense = obj if obj.is_contiguous() else obj.clone()
            memory = blobs.buffer_at(dense.data_ptr(), dense.nbytes, owner=dense)
            return _tensor, (memory, dense.dtype, tuple(dense.shape), dense.stride())
        if issubclass(kind, (torch.UntypedStorage, torch.TypedStorage)):
            is_on_cpu = kind is torch.UntypedStorage and obj.device.type == "cpu"
            return tensors.reduce_torch(obj, returning=is_on_cpu, to_host=torch.UntypedStorage.cpu)
        return None


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not special and not vars(tensor) and tensor.numel() > 0


def _tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    flat = torch.frombuffer(memory, dtype=dtype)
    # A small one gets memory of its own, which is aligned and can be resized.
    return (flat if isinstance(memory, memoryview) else flat.clone()).as_strided_(shape, strides)
