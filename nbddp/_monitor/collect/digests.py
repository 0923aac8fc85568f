"""Cheap digests of batches and of datasets, by which ranks can be compared. No sample is read for them."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import itertools
import math
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ..._data.live import graph
from ..._introspect import objects
from ..._introspect.notebook import module_of
from ..doctor.evidence import Column

_MOST_PARTS = 8
_MOST_ELEMENTS = 4096
_MOST_ITEMS = 16
_MOST_COLUMNS = 64
_MOST_LISTS, _LIST_SECONDS = 4, 0.05
# A list of plain values up to this long is digested whole, so that its items can be counted.
_MOST_WHOLE = 1024
_MOST_SETTINGS = 512
_PLAIN_LISTS = ({int}, {float}, {str})
_MIXERS = np.array([xxhash.xxh3_64_intdigest(bytes([n])) | 1 for n in range(256)], np.uint64)


def parts_of(batch: Any) -> Iterator[Any]:
    """The arrays, tensors on the CPU, and lists of plain values in a batch."""
    return itertools.islice(_parts(batch, 4), _MOST_PARTS)


def of_batch(batch: Any) -> tuple[int, ...]:
    return tuple(_digest(_sample(part)) for part in parts_of(batch))


def of_samples(batch: Any) -> Any:
    """An array with a digest of each sample, which does not depend on the rest of its batch. Or None."""
    total = None
    for part in parts_of(batch):
        array = part if isinstance(part, torch.Tensor) else np.asarray(part)
        if not math.prod(array.shape):
            continue
        rows = array.reshape(len(array) if array.ndim else 1, -1)
        if total is None or len(rows) == len(total):
            columns = _as_bytes(rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]).reshape(len(rows), -1)[
                :, : len(_MIXERS)
            ]
            mixed = columns @ _MIXERS[: columns.shape[1]] + (0 if total is None else total)
            total = (mixed ^ (mixed >> np.uint64(29))) * _MIXERS[0]
    return total


def of_settings(values: list[Any]) -> int:
    """Of the plain values among these, and in their configurations and models. No tensor is read."""

    def inside(obj: Any) -> list[tuple[objects.Step, Any]]:
        return [(("item", at), part) for at, part in enumerate(_settings_in(obj)) if not objects.is_atom(part)]

    holders = (part.obj for value in values for part in objects.walk([value], inside, limit=_MOST_SETTINGS))
    return _digest([[each for each in _settings_in(holder) if objects.is_atom(each)] for holder in holders])


def of_dataset(parts: graph.Graph) -> tuple[int, int | None]:
    """A digest of what it holds, but for its generators, and one of the arrays that its own are slices of."""
    seen: list[Any] = []
    wholes = []
    for holder in parts.holders:
        contents = holder.read()
        if not issubclass(type(holder.obj), set | type):
            values = contents.values() if isinstance(contents, dict) else contents
            seen.append([value for value in values if objects.is_atom(value)])
    closed = {id(obj) for obj in (*parts.closed, *(holder.obj for holder in parts.long))}
    for _, obj in parts.places.values():
        if id(obj) in closed or issubclass(type(obj), np.ndarray | torch.Tensor | tuple | np.generic):
            seen.append(_sample(obj))
        if (whole := _whole_of(obj)) is not None:
            wholes.append(_sample(whole))
    return _digest(seen), _digest(wholes) if wholes else None


def columns(parts: graph.Graph, size: int, with_indices: bool) -> tuple[Column, ...]:
    """Of what has `size` items. Without `with_indices`, none of numbers that may index a rank's own data."""
    # Two shuffles of one list then have at least 64 of these items in common.
    usual_step = max(1, math.isqrt(size) // 8)
    arrays = {id(array) for array, _ in parts.arrays}
    found: list[Column] = []
    for path, obj in parts.places.values() if size else ():
        # The graph's arrays are those in this process's memory. Reading others could wait for a disk or a GPU.
        is_elsewhere = issubclass(type(obj), np.ndarray | torch.Tensor) and id(obj) not in arrays
        step = 1 if size <= _MOST_WHOLE else usual_step
        rows = None if is_elsewhere else _rows(obj, size, step)
        if rows is None or (not with_indices and all(_is_index(row, size) for row in rows)):
            continue
        if step < usual_step and not objects.is_atom(rows[0]):
            rows, step = rows[::usual_step], usual_step
        digests = np.array(list(map(_digest, _row_samples(rows))), np.uint64).astype(np.uint32)
        found.append(Column(graph.in_words(path), step, digests.tobytes()))
        if len(found) == _MOST_LISTS:
            break
    return tuple(found)


def _row_samples(rows: list[Any]) -> Iterator[Any]:
    """Of as many as there is time for."""
    if set(map(type, rows)) <= {int, float, bytes}:
        return iter(rows)
    # Not by the clock, or a busy machine would get no finding.
    deadline = time.thread_time() + _LIST_SECONDS
    return map(_sample, itertools.takewhile(lambda _: time.thread_time() < deadline, rows))


def _is_index(value: Any, size: int) -> bool:
    return issubclass(type(value), int | np.integer) and value < size


def _settings_in(obj: Any) -> list[Any]:
    kind = type(obj)
    if kind is slice:
        return [obj.start, obj.stop, obj.step]
    if base := objects.container_type(obj):
        is_short = base not in (set, frozenset) and base.__len__(obj) <= _MOST_SETTINGS
        return [item for _, item in objects.items(obj)] if is_short else []
    is_config = issubclass(kind, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(kind)
    if is_config or issubclass(kind, torch.nn.Module):
        fields = objects.variables(obj).items()
        return [kind.__name__, *(value for name, value in fields if name == "_modules" or name[:1] != "_")]
    return []


def _rows(obj: Any, size: int, step: int) -> list[Any] | None:
    """Every `step`th item, if it has `size` of them."""
    kind = type(obj)
    if kind is list or kind is tuple:
        return list(obj[::step]) if len(obj) == size else None
    if module_of(kind).partition(".")[0] == "pandas" and hasattr(kind, "iloc") and len(obj) == size:
        return list(obj.iloc[::step].to_numpy().tolist())
    # The order of a Hugging Face dataset is a table of indices. Its other tables may be on a disk.
    if (module_of(kind), kind.__name__) == ("pyarrow.lib", "Table") and obj.column_names == ["indices"]:
        return list(obj.column(0).to_numpy()[::step].tolist()) if len(obj) == size else None
    is_array = kind is np.ndarray or (kind is torch.Tensor and _is_plain(obj))
    if not is_array or obj.shape[:1] != (size,) or not math.prod(obj.shape):
        return None
    most = _MOST_COLUMNS ** (1 / max(1, sum(length > 4 for length in obj.shape[1:])))
    some = obj[(slice(None, None, step), *(slice(None, None, max(1, int(length / most))) for length in obj.shape[1:]))]
    if some.ndim == 1 or (kind is np.ndarray and some.dtype.hasobject):
        return list(some.tolist())
    table = _as_bytes(some)
    return list(table.view(f"V{len(table) // len(some)}").tolist())


def _parts(value: Any, depth: int) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield from [value.detach()] if _is_plain(value) and value.is_cpu else []
    elif issubclass(kind, np.ndarray):
        yield from [] if value.dtype.hasobject else [value]
    elif kind in (int, float, str, bytes) or (kind in (list, tuple) and set(map(type, value)) in _PLAIN_LISTS):
        yield value
    elif depth:
        has_fields = dataclasses.is_dataclass(kind) or issubclass(kind, collections.UserDict)
        for _, item in objects.items(objects.variables(value) if has_fields else value):
            yield from _parts(item, depth - 1)


def _sample(value: Any, depth: int = 3) -> Any:
    """Plain values that stand for all of `value`, taken from evenly spaced places."""
    kind = type(value)
    if issubclass(kind, np.memmap):
        # Each place could be a seek on a disk.
        return value.shape, str(value.filename), value.flat[:_MOST_ITEMS].tobytes()
    if issubclass(kind, np.ndarray) or (issubclass(kind, torch.Tensor) and _is_plain(value)):
        most = _MOST_ELEMENTS ** (1 / max(1, sum(length > 4 for length in value.shape)))
        some = value[(*(slice(None, None, max(1, int(length / most))) for length in value.shape), ...)]
        if isinstance(some, np.ndarray) and some.dtype.hasobject:
            return _sample(some.ravel().tolist(), depth)
        return tuple(value.shape), _digest(_as_bytes(some).tobytes())
    if objects.is_atom(value) or issubclass(kind, np.generic):
        return value
    if issubclass(kind, list | tuple | dict):
        base = objects.container_type(value)
        items, length = dict.items(value) if issubclass(kind, dict) else base.__iter__(value), base.__len__(value)
        some = itertools.islice(items, 0, None, max(1, length // _MOST_ITEMS))
        return length, [_sample(item, depth - 1) for item in some] if depth else None
    # A table prints its first and last rows, and a path itself.
    if module_of(kind).partition(".")[0] in ("pandas", "polars", "pathlib"):
        return repr(value)
    return _sample(objects.variables(value), depth - 1) if depth > 0 else None


def _whole_of(obj: Any) -> Any:
    """The larger array that this one is a slice of."""
    if issubclass(type(obj), np.ndarray) and isinstance(obj.base, np.ndarray) and obj.base.size > obj.size:
        return obj.base
    if issubclass(type(obj), torch.Tensor) and _is_plain(obj) and obj.untyped_storage().nbytes() > obj.nbytes:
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
