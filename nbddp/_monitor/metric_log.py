"""Logged values, kept as columns of numbers: a million steps of one metric take 16 MB."""

from __future__ import annotations

import collections
import functools
import math
import numbers
import sys
import threading
from array import array
from collections.abc import Mapping
from typing import Any

from .._wording import listing
from .guard import Guard

# The names in a call, each with whether its value was an integer.
Columns = tuple[tuple[str, bool], ...]
# For each set of columns, its calls one after another: the step, then the values.
Tables = dict[Columns, "array[float]"]

_PLAIN = frozenset({int, float})
_SLOTS = 4096
# A NaN that no calculation gives, and so marks a slot that the GPU has yet to fill.
_EMPTY = 0x7FF8_0BAD_0BAD_0BAD


class MetricLog:
    """One process's calls of `log` in one run."""

    def __init__(self) -> None:
        self.tables: Tables = collections.defaultdict(lambda: array("d"))
        self._reported: dict[Columns, int] = {}
        self._step: float = 0
        self._in_step: set[str] = set()
        # Rows that are not written yet, since they or earlier ones hold values that are on their way from a GPU.
        self._waiting: collections.deque[tuple[Columns, list[Any]]] = collections.deque()
        self._lock = threading.RLock()
        # By the names in a call, so that a value which cannot be read costs no other call's records.
        self._guards: dict[tuple[str, ...], Guard] = {}
        self._taken = {"rank", "step"}
        self._framework_guard = Guard("record what the framework logs")
        self._gpu_guard = Guard("read logged values from the GPU")

    def add(self, step: Any, metrics: Mapping[str, Any]) -> None:
        if (guard := self._guards.get(names := tuple(metrics))) is None:
            guard = self._guards[names] = Guard(f"log {listing(f'`{name}`' for name in names)}")
            self._taken.update(names)
        if misuse := guard(self._add, step, metrics, True):
            raise misuse

    def adopt(self, step: Any, metrics: Mapping[Any, Any]) -> bool:
        """Take the numbers among what a framework has logged, and return whether there were any.

        The user's own calls keep their names and their count of steps, which may well be another.
        """
        return bool(self._framework_guard(self._adopt, step, metrics))

    def settle(self, wait: bool = False) -> None:
        """Write the rows whose values have come. From any thread, unless it is to `wait` for all."""
        self._gpu_guard(self._settle, wait)

    def take_new(self) -> Tables:
        """What was written since the last call."""
        with self._lock:
            self.settle()
            new = {columns: table[self._reported.get(columns, 0) :] for columns, table in self.tables.items()}
            self._reported = {columns: len(table) for columns, table in self.tables.items()}
        return {columns: table for columns, table in new.items() if table}

    def _add(self, step: Any, metrics: Mapping[str, Any], counts: bool) -> Exception | None:
        """Returns the error for a wrong call, which unlike all others is to reach the user."""
        if "rank" in metrics:
            return ValueError("log() adds `rank` to each record itself. Give this value another name.")
        if step is not None and (_number_kind(step) is None or not math.isfinite(step := float(step))):
            return TypeError(f"step must be a finite number, but is {step!r}.")
        # A fast path for a loss on the CPU. After a training step, caches are cold and each call counts.
        values = [each if type(each) in _PLAIN else _item_if_on_cpu(each) for each in metrics.values()]
        kinds: tuple[type | None, ...] = tuple(map(type, values))
        if not (is_plain := _PLAIN.issuperset(kinds)):
            kinds = tuple(map(_number_kind, values))
            if None in kinds:
                name, value = list(metrics.items())[kinds.index(None)]
                return TypeError(f"log() takes numbers and tensors of one element, but `{name}` is {_in_words(value)}.")
        columns = _columns(tuple(metrics), kinds)
        with self._lock:
            row = [self._count_step(step, metrics) if counts else step, *values]
            if is_plain and not self._waiting:
                self.tables[columns].fromlist(row)
            else:
                self._waiting.append((columns, list(map(self._fetch, row))))
                self._settle(wait=False)
        return None

    def _adopt(self, step: Any, metrics: Mapping[Any, Any]) -> bool:
        free = {name: value for name, value in metrics.items() if isinstance(name, str) and name not in self._taken}
        found = {name: value for name, value in free.items() if _number_kind(value)}
        return bool(found) and not self._add(step, found, step is None)

    def _count_step(self, step: float | None, metrics: Mapping[str, Any]) -> float:
        # A step lasts until one of its names comes again, so a metric that is logged once an epoch takes none.
        if step is None:
            step = self._step + (not self._in_step.isdisjoint(metrics))
        if step > self._step:
            self._step, self._in_step = step, set()
        # An earlier step, such as an epoch's number, does not set the count back.
        self._in_step.update(metrics if step == self._step else ())
        return step

    def _settle(self, wait: bool) -> None:
        with self._lock:
            if wait and self._waiting:
                _PinnedRing.wait()
            while self._waiting:
                columns, row = self._waiting[0]
                row[:] = [_PinnedRing.read(value) if type(value) is _RingSlot else value for value in row]
                if _RingSlot in map(type, row):
                    return
                self.tables[columns].extend(row)
                self._waiting.popleft()

    def _fetch(self, value: Any) -> Any:
        if not (hasattr(value, "detach") and _is_on_gpu(value)):
            return float(value.item() if hasattr(value, "item") else value)
        if _PinnedRing.is_full():
            self._settle(wait=True)
        return _PinnedRing.send(value)


class _RingSlot(int):
    """Where a value will arrive."""


class _PinnedRing:
    """A ring of pinned memory that GPUs copy into. Whether a value has come shows without any call to CUDA.

    Such a call would make training wait or, from another thread, break the capture of a CUDA graph.
    """

    _ring: Any = None
    _bits: Any = None
    _next = 0
    _devices: frozenset[Any] = frozenset()

    @classmethod
    def is_full(cls) -> bool:
        return cls._next % _SLOTS == _SLOTS - 1

    @classmethod
    def send(cls, value: Any) -> _RingSlot:
        import torch

        if cls._ring is None:
            with torch.inference_mode(False):
                cls._ring = torch.zeros(_SLOTS, dtype=torch.float64, device="cpu", pin_memory=True)
            cls._bits = cls._ring.view(torch.int64).numpy()
        slot, cls._next = _RingSlot(cls._next % _SLOTS), cls._next + 1
        cls._devices |= {value.device}
        cls._bits[slot] = _EMPTY
        cls._ring[int(slot)].copy_(value.detach().reshape(()).to(torch.float64), non_blocking=True)
        return slot

    @classmethod
    def read(cls, slot: _RingSlot) -> _RingSlot | float:
        return slot if cls._bits[slot] == _EMPTY else float(cls._bits[slot].view("float64"))

    @classmethod
    def wait(cls) -> None:
        for device in cls._devices:
            sys.modules["torch"].cuda.synchronize(device)


def records(tables: Mapping[int, Tables]) -> list[dict[str, Any]]:
    """Each rank's tables as dicts, by step and then by rank."""
    found = []
    for rank in sorted(tables):
        for columns, table in tables[rank].items():
            for step, *values in zip(*[iter(table)] * (len(columns) + 1), strict=False):
                row = {name: int(each) if whole else each for (name, whole), each in zip(columns, values, strict=True)}
                found.append({"rank": rank, "step": int(step) if step.is_integer() else step, **row})
    return sorted(found, key=lambda record: record["step"])


@functools.lru_cache(maxsize=256)
def _columns(names: tuple[str, ...], kinds: tuple[type | None, ...]) -> Columns:
    return tuple((name, kind is int) for name, kind in zip(names, kinds, strict=True))


def _item_if_on_cpu(value: Any) -> Any:
    is_scalar = getattr(value, "ndim", 1) == 0 and hasattr(value, "is_cuda")
    return value.item() if is_scalar and not _is_on_gpu(value) else value


def _is_on_gpu(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return bool(tensor.is_cuda) and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _number_kind(value: Any) -> type | None:
    """`int` or `float`, or None for what is not one number."""
    cls: type = type(value)
    kind = _kind_of_type(cls, getattr(value, "dtype", None))
    return kind if math.prod(getattr(value, "shape", ())) == 1 else None


@functools.lru_cache(maxsize=64)
def _kind_of_type(cls: type, dtype: object) -> type | None:
    if issubclass(cls, numbers.Real):
        return int if issubclass(cls, numbers.Integral) else float
    words = str(dtype) if hasattr(cls, "item") else ""
    return float if "float" in words else int if "int" in words or "bool" in words else None


def _in_words(value: Any) -> str:
    if hasattr(value, "shape") and math.prod(value.shape) != 1:
        return f"of shape {tuple(value.shape)}. Take its `.mean()`"
    return "None" if value is None else f"of type {type(value).__name__}"
