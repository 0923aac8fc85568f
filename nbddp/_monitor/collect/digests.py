"""Cheap digests of batches and of datasets, by which ranks can be compared. No sample is read for them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ..._data.live import graph
from ..._data.live.graph import ATOMS
from ..._introspect.notebook import module_of

_MOST_PARTS = 8
_MOST_ELEMENTS = 4096
_MOST_ITEMS = 16
_MOST_COLUMNS = 64
_MIXERS = np.array([xxhash.xxh3_64_intdigest(bytes([n])) | 1 for n in range(256)], np.uint64)


def parts_of(batch: Any) -> list[Any]:
    """The arrays, tensors on the CPU, and lists of plain values in a batch."""
    return list(itertools.islice(_parts(batch, 4), _MOST_PARTS))


def of_batch(batch: Any) -> tuple[int, ...]:
    return tuple(_digest(_glance(part)) for part in parts_of(batch))


def checksum(batch: Any) -> int | None:
    """Adds up over batches to the same, modulo 2**64, however the samples are ordered and batched."""
    total = None
    for part in parts_of(batch):
        array = part if isinstance(part, torch.Tensor) else np.asarray(part)
        if not math.prod(array.shape):
            continue
        rows = array.reshape(len(array) if array.ndim else 1, -1)
        columns = _as_bytes(rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]).reshape(len(rows), -1)[:, : len(_MIXERS)]
        mixed = columns @ _MIXERS[: columns.shape[1]]
        total = (total or 0) + int(((mixed ^ (mixed >> np.uint64(29))) * _MIXERS[0]).sum())
    return total


def of_dataset(parts: graph.Graph) -> tuple[int, int | None]:
    """A digest of what it holds, but for its generators, and one of the arrays that its own are slices of."""
    seen: list[Any] = []
    wholes = []
    for holder in parts.holders:
        contents = holder.read()
        if not isinstance(holder.obj, set | type):
            values = contents.values() if isinstance(contents, dict) else contents
            seen.append([value for value in values if type(value) in ATOMS])
    closed = {id(obj) for obj in (*parts.closed, *(holder.obj for holder in parts.long))}
    for _, obj in parts.places.values():
        if id(obj) in closed or isinstance(obj, np.ndarray | torch.Tensor | tuple | np.generic):
            seen.append(_glance(obj))
        if (whole := _whole_of(obj)) is not None:
            wholes.append(_glance(whole))
    return _digest(seen), _digest(wholes) if wholes else None


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield from [value.detach()] if _is_plain(value) and value.is_cpu else []
    elif _is_a_part(value):
        yield value
    elif depth:
        # No method of the user's is called: a mapping may compute its values as they are asked for.
        if dataclasses.is_dataclass(value) or isinstance(value, collections.UserDict):
            value = getattr(value, "__dict__", ())
        items = dict.values(value) if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        for item in items:
            yield from _parts(item, depth - 1)


def _is_a_part(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return set(map(type, value)) in ({int}, {float}, {str})
    return type(value) in (int, float, str, bytes) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)


def _glance(value: Any, depth: int = 3) -> Any:
    """Plain values that stand for all of `value`, taken from evenly spaced places."""
    if isinstance(value, np.memmap):
        # Each place could be a seek on a disk.
        return value.shape, str(value.filename), value.flat[:_MOST_ITEMS].tobytes()
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and _is_plain(value)):
        most = _MOST_ELEMENTS ** (1 / max(1, sum(length > 4 for length in value.shape)))
        spaced: Any = (*(slice(None, None, max(1, int(length / most))) for length in value.shape), ...)
        some: Any = value[spaced]
        if isinstance(some, np.ndarray) and some.dtype.hasobject:
            return _glance(some.ravel().tolist(), depth)
        return tuple(value.shape), _digest(_as_bytes(some).tobytes())
    if type(value) in ATOMS or isinstance(value, np.generic):
        return value
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        some = itertools.islice(items, 0, None, max(1, len(value) // _MOST_ITEMS))
        return len(value), [_glance(item, depth - 1) for item in some] if depth else None
    # A table prints its first and last rows, and a path itself.
    if module_of(type(value)).partition(".")[0] in ("pandas", "polars", "pathlib"):
        return repr(value)
    return _glance(getattr(value, "__dict__", None), depth - 1) if depth > 0 else None


def _whole_of(obj: Any) -> Any:
    if isinstance(obj, np.ndarray) and isinstance(obj.base, np.ndarray) and obj.base.size > obj.size:
        return obj.base
    if isinstance(obj, torch.Tensor) and _is_plain(obj) and obj.untyped_storage().nbytes() > obj.nbytes:
        return obj.detach().as_strided((obj.untyped_storage().nbytes() // obj.itemsize,), (1,), 0)
    return None


def _is_plain(tensor: torch.Tensor) -> bool:
    usual = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return usual and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _as_bytes(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        dense = array.detach().as_subclass(torch.Tensor).resolve_conj().to("cpu").flatten()
        return dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return np.frombuffer(array.tobytes(), np.uint8)


def _digest(plain: Any) -> int:
    return xxhash.xxh3_64_intdigest(plain if isinstance(plain, bytes) else repr(plain).encode(errors="replace"))
