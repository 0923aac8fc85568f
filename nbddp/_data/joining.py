"""Join the ranks' values end to end, and pick rows of the result. Pure.

A joined value is a tensor, an array or a list, with a row for each sample, or a dict or a tuple of such.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._wording import counted, some

_ARRAYS = (torch.Tensor, np.ndarray)
_LISTS = (list, range, collections.deque)
_WHOLE = "the value"


class Piece(NamedTuple):
    """One rank's value, or one batch's. With a loader, it must hold so many `samples`."""

    value: Any
    rank: int
    samples: int | None = None
    # The sizes of the rank's batches, if it had any, or else the number of this batch.
    sizes: Sequence[int] | None = None
    step: int | None = None

    @property
    def where(self) -> str:
        return f"on rank {self.rank}" if self.step is None else f"in batch {self.step} on rank {self.rank}"


def join(pieces: Sequence[Piece], path: str = _WHOLE) -> Any:
    """Raises ValueError if they do not fit each other, or their numbers of samples."""
    # An optional part, as in a model's output.
    if path != _WHOLE and all(piece.value is None for piece in pieces):
        return None
    for piece in pieces:
        if piece.samples and is_empty(piece.value):
            raise _miscounted(piece, 0, path)
    # A rank that saw no batch cannot know the others' type or shape.
    if not (filled := [piece for piece in pieces if not is_empty(piece.value)]):
        return next((piece.value for piece in pieces if piece.value is not None), None)
    kinds = {_kind(piece): piece for piece in reversed(filled)}
    if kinds.keys() == {"a tensor", "a single value"} and all(_is_number(piece.value) for piece in filled):
        # As from `total = 0` and then `total += loss`.
        return join([piece._replace(value=torch.as_tensor(piece.value)) for piece in filled], path)
    if len(kinds) > 1:
        one, other = sorted(kinds.values(), key=lambda piece: (piece.rank, piece.step or 0))[:2]
        raise ValueError(f"{path} is {_kind(one)} {one.where}, but {_kind(other)} {other.where}.")
    return _JOINS[next(iter(kinds))](filled, path)


def select(joined: Any, rows: np.ndarray[Any, Any]) -> Any:
    if isinstance(joined, Mapping):
        return {key: select(item, rows) for key, item in joined.items()}
    if isinstance(joined, tuple):
        return _tuple_like(joined, [select(item, rows) for item in joined])
    if isinstance(joined, torch.Tensor):
        return joined.index_select(0, torch.from_numpy(rows).to(joined.device))
    if isinstance(joined, np.ndarray):
        return joined[rows]
    return None if joined is None else [joined[row] for row in rows.tolist()]


def is_empty(value: Any) -> bool:
    if isinstance(value, Mapping | tuple):
        return all(map(is_empty, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, _ARRAYS):
        return tuple(value.shape[:1]) == (0,)
    return value is None or (isinstance(value, _LISTS) and not value)


def _kind(piece: Piece) -> str:
    value = piece.value
    if isinstance(value, tuple):
        # A loader collates strings into a tuple.
        is_flat = not any(isinstance(item, (*_ARRAYS, *_LISTS, Mapping, tuple)) for item in value)
        return "a list" if is_flat and piece.samples is not None and type(value) is tuple else "a tuple"
    kinds = {"a tensor": torch.Tensor, "an array": np.ndarray, "a dict": Mapping, "a list": _LISTS}
    return next((words for words, kind in kinds.items() if isinstance(value, kind)), "a single value")  # type: ignore[arg-type]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.ndim)


def _join_dicts(pieces: Sequence[Piece], path: str) -> dict[Any, Any]:
    first = pieces[0]
    for piece in pieces:
        if piece.value.keys() != first.value.keys():
            raise ValueError(
                f"{path} has the keys {some(map(repr, first.value))} {first.where}, but "
                f"{some(map(repr, piece.value))} {piece.where}. For a key for each sample, pass a list of its items."
            )
    return {key: _join_part(pieces, key, path) for key in first.value}


def _join_tuples(pieces: Sequence[Piece], path: str) -> tuple[Any, ...]:
    first = pieces[0]
    for piece in pieces:
        if len(piece.value) != len(first.value):
            raise ValueError(
                f"{path} is a tuple of {len(first.value)} {first.where}, but of {len(piece.value)} {piece.where}. "
                "Tuples are joined part by part, and lists end to end."
            )
    return _tuple_like(first.value, [_join_part(pieces, at, path) for at in range(len(first.value))])


def _join_part(pieces: Sequence[Piece], key: Any, path: str) -> Any:
    return join([piece._replace(value=piece.value[key]) for piece in pieces], f"{path.removeprefix('the ')}[{key!r}]")


def _tuple_like(model: Any, items: list[Any]) -> tuple[Any, ...]:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _join_singles(pieces: Sequence[Piece], path: str) -> list[Any]:
    if pieces[0].samples is not None:
        raise ValueError(
            f"{path} is a single {type(pieces[0].value).__name__} {pieces[0].where}, so it has no row for each sample. "
            "Pass tensors, arrays or lists with the loader. For a total or a mean, use nbddp.reduce()."
        )
    return [piece.value for piece in pieces]


def _join_arrays(pieces: Sequence[Piece], path: str) -> Any:
    if pieces[0].samples is not None and not any(piece.value.ndim for piece in pieces):
        return _join_singles(pieces, path)
    # squeeze() leaves no dimension of a last batch of one.
    parts = [piece.value if piece.value.ndim else piece.value[None] for piece in pieces]
    for piece, part in zip(pieces, parts, strict=True):
        if piece.samples not in (None, len(part)):
            raise _miscounted(piece, len(part), path)
    for piece, part in zip(pieces, parts, strict=True):
        if part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"{path} has the shape {tuple(pieces[0].value.shape)} {pieces[0].where}, but "
                f"{tuple(piece.value.shape)} {piece.where}, and only the first dimension may differ. "
                "Pad them, or collect a list of rows with `extend`."
            )
    if isinstance(parts[0], np.ndarray):
        # NumPy would turn the numbers into text.
        if len({part.dtype.kind in "SU" for part in parts if part.dtype != object}) > 1:
            raise ValueError(f"{path} holds text on some ranks or in some batches, and numbers in others.")
        return np.concatenate(parts)
    device = next((part.device for part in parts if not part.is_cpu), "cpu")
    dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    return torch.cat([part.detach().to(device, dtype) for part in parts])


def _join_lists(pieces: Sequence[Piece], path: str) -> Any:
    misfits = [piece for piece in pieces if piece.samples not in (None, len(piece.value))]
    if all(piece.sizes is not None and len(piece.value) == len(piece.sizes) for piece in pieces):
        batches = [
            Piece(item, piece.rank, size, step=step)
            for piece in pieces
            for step, (item, size) in enumerate(zip(piece.value, piece.sizes or (), strict=True))
        ]
        # With batches of one, the items can as well be samples.
        with contextlib.nullcontext() if misfits else contextlib.suppress(ValueError):
            return join(batches, path)
    elif all(map(_is_collated, pieces)):
        if not misfits and len(pieces[0].value) > 1:
            raise ValueError(
                f"{path} has lists of {len(pieces[0].value)} for batches of as many samples, so their items could be "
                "samples, or parts such as inputs and labels. Collect samples with `extend`, and parts as a tuple."
            )
        return _join_tuples(pieces, path)
    if misfits:
        unfit = [piece for piece in misfits if piece.sizes is None or len(piece.value) != len(piece.sizes)]
        raise _miscounted((unfit or misfits)[0], len((unfit or misfits)[0].value), path)
    return [item for piece in pieces for item in piece.value]


def _is_collated(piece: Piece) -> bool:
    """Whether it is like `[inputs, labels]`, which is how a loader gives a batch of tuples."""
    if piece.step is None:
        return False
    arrays = [item for item in piece.value if isinstance(item, _ARRAYS)]
    return bool(arrays) and all(tuple(item.shape[:1]) == (piece.samples,) for item in arrays)


def _miscounted(piece: Piece, rows: int, path: str) -> ValueError:
    had = f"{path} has {counted(rows, 'row')} {piece.where}, but"
    samples = counted(piece.samples or 0, "sample")
    if piece.step is not None:
        return ValueError(f"{had} that batch had {samples}.")
    batches = "" if piece.sizes is None else f" in {counted(len(piece.sizes), 'batch', 'batches')}"
    return ValueError(
        f"{had} the loader's latest epoch gave that rank {samples}{batches}. It needs a row for each of them, from "
        "that epoch alone, and not gathered before. Lightning loops over a loader of its own, not this one. "
        "Without a loader, values of any lengths are joined in rank order."
    )


_JOINS: dict[str, Callable[[Sequence[Piece], str], Any]] = {
    "a tensor": _join_arrays,
    "an array": _join_arrays,
    "a list": _join_lists,
    "a dict": _join_dicts,
    "a tuple": _join_tuples,
    "a single value": _join_singles,
}
