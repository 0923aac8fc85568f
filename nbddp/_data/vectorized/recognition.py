"""Tell whether an object is as torch or torchvision made it, and whether two results are the same."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

# The first and the last release whose reading and transforms are known.
VERSIONS = {"torch": ((2, 6), (2, 14)), "torchvision": ((0, 21), (0, 29))}
_MOST_REMEMBERED = 512
_ANY_TENSOR = (torch.empty(0, device="cpu"),)

_remembered: dict[Hashable, Any] = {}


class Unrecognised(Exception):
    """Its argument names what has to be done sample by sample."""


def remembered(key: Hashable, find: Callable[[], _T]) -> _T:
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            forget()
        found = _remembered[key] = find()
    return found


def forget() -> None:
    _remembered.clear()


def require_known_version(library: str) -> None:
    version = sys.modules[library].__version__
    first, last = VERSIONS[library]
    if not first <= _release(version) <= last:
        raise Unrecognised(f"{library} {version}, which nbddp does not know")


def require_plain_torch() -> None:
    require_known_version("torch")
    if torch.overrides.has_torch_function(_ANY_TENSOR):
        raise Unrecognised("a default device, or another TorchFunctionMode")


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def is_from(kind: type, package: str) -> bool:
    return kind.__module__.startswith(package) and getattr(sys.modules.get(kind.__module__), kind.__name__, 0) is kind


def unpatched(owner: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    """The functions that this class or module has under these names."""
    found = tuple(map(getattr, itertools.repeat(owner), names, itertools.repeat(None)))
    if found not in _remembered:
        for name, each in zip(names, found, strict=True):
            if not is_stock(each):
                raise Unrecognised(f"the patched `{owner.__name__}.{name}`")
        _remembered[found] = True
    return found


def is_stock(function: Any) -> bool:
    # Not `__module__`, which functools.wraps copies.
    if type(function) is FunctionType:
        return bool(function.__globals__.get("__name__", "").startswith(("torch.", "torchvision.")))
    return function is None or type(function) is BuiltinFunctionType


def same(ours: Any, theirs: Any) -> bool:
    """In types, layout and bits. For batches, and for samples, whose images may be PIL's."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(ours, torch.Tensor):
        return _layout(ours) == _layout(theirs) and torch.equal(_bytes(ours), _bytes(theirs))
    return bool(ours == theirs)


def _layout(tensor: torch.Tensor) -> object:
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype, tensor.device, tensor.shape, strides


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
