"""Combine numbers and tensors over the ranks."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from .distributed import device, has_group, world_size


def reduce(value: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "min" or "max" over ranks of a number, a tensor or a dict of them.

    Every rank must call it, and every rank gets the result. `value` is left unchanged.
    With no process group, the result is `value`.
    """
    if op not in ("sum", "mean", "min", "max"):
        raise ValueError(f"op must be 'sum', 'mean', 'min' or 'max', but is {op!r}.")
    leaves = dict(_leaves(value))
    if not has_group():
        return value
    # gloo aborts the process over unequal sizes and returns garbage for unequal types, and
    # `total = 0` on a rank that saw no batch is enough to cause that. So the ranks compare first.
    mine = {path: _describe(leaf) for path, leaf in leaves.items()}
    everyone: list[Any] = [None] * world_size()
    if device().type == "cuda":
        torch.cuda.set_device(device())
    torch.distributed.all_gather_object(everyone, mine)
    for other, theirs in enumerate(everyone):
        if _shapes(theirs) != _shapes(everyone[0]):
            raise ValueError(
                "reduce() needs the same keys and shapes on every rank, "
                f"but rank 0 has {_shapes(everyone[0])} and rank {other} has {_shapes(theirs)}."
            )
    reduced = {path: _reduce_leaf(leaves[path], [each[path] for each in everyone], op) for path in everyone[0]}
    return _rebuild(value, reduced)


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping):
        return [leaf for key, item in value.items() for leaf in _leaves(item, (*path, key))]
    if not isinstance(value, numbers.Real | torch.Tensor):
        raise TypeError(f"reduce() takes a number, a tensor or a dict of them, not a {type(value).__name__}.")
    return [(path, value)]


def _rebuild(value: Any, leaves: dict[tuple[Any, ...], Any], path: tuple[Any, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: _rebuild(item, leaves, (*path, key)) for key, item in value.items()}
    return leaves[path]


def _describe(leaf: Any) -> tuple[tuple[int, ...], Any, Any]:
    """The shape, then the dtype of a tensor or the value of a number."""
    if isinstance(leaf, numbers.Real):
        return (), None, int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)
    return tuple(leaf.shape), leaf.dtype, None


def _shapes(described: dict[tuple[Any, ...], Any]) -> dict[str, tuple[int, ...]]:
    return {"value" + "".join(f"[{key!r}]" for key in path): leaf[0] for path, leaf in described.items()}


def _reduce_leaf(leaf: Any, described: list[tuple[Any, Any, Any]], op: str) -> Any:
    if all(dtype is None for _, dtype, _ in described):
        values = [number for _, _, number in described]
        if op in ("min", "max"):
            # Python's min and max drop a NaN or keep it, depending on where it stands.
            return next((v for v in values if v != v), min(values) if op == "min" else max(values))
        return sum(values) / len(values) if op == "mean" else sum(values)

    common = torch.uint8
    for _, dtype, number in described:
        common = torch.promote_types(common, dtype or torch.tensor(number).dtype)
    if not (common.is_floating_point or common.is_complex) and op in ("sum", "mean"):
        common = torch.int64
    tensor = torch.as_tensor(leaf).detach()
    via = device() if "nccl" in torch.distributed.get_backend() else "cpu"
    total = tensor.to(via, common, copy=True, memory_format=torch.contiguous_format)
    ops = torch.distributed.ReduceOp
    torch.distributed.all_reduce(total, {"min": ops.MIN, "max": ops.MAX}.get(op, ops.SUM))
    return (total / len(described) if op == "mean" else total).to(tensor.device)
