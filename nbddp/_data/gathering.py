"""`gather`.

    each rank: its value, and which samples it read (shares.py) ══ all_gather ══> joining.py, in the dataset's order

Whatever goes wrong on a rank is sent in the place of its value. All else is decided from what every rank has
received, so the ranks raise alike, and none is left waiting.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils import data

from .. import distributed
from .._fail_soft import cause, raise_if_from_handler
from .._wording import name_ranks
from . import joining, random_streams, reading, shares
from .epoch_records import UnknownOrder
from .joining import Piece
from .live import graph
from .shares import Share, Splitter

_MOST_COMPARED = 8
_WITHOUT_LOADER = "Without a loader, the values are joined in rank order."


class Contribution(NamedTuple):
    value: Any
    has_loader: bool
    # None if the rank has not looped over the loader.
    share: Share | None


def gather(value: Any, loader: data.DataLoader[Any] | None = None) -> Any:
    """Join the ranks' tensors, arrays or lists, of any lengths, or dicts or tuples of them.

    Every rank must call it, and every rank gets the result. `value` is left unchanged.
    Without `loader`, the values follow each other in rank order, and a single value becomes one for each rank.
    With the loader whose latest epoch they came from, they are in the dataset's order, without padding.
    `value` then has a row for each sample, or is a list with an item for each batch, and those are concatenated.
    """
    everyone: list[Contribution] = _from_all_ranks(lambda: _contribution(value, loader))
    try:
        if any(each.has_loader for each in everyone):
            return _in_dataset_order(everyone, loader)
        return joining.join([Piece(each.value, rank) for rank, each in enumerate(everyone)])
    except ValueError as error:
        raise ValueError(f"gather() cannot join these: {error}") from None


def _contribution(value: Any, loader: Any) -> Contribution:
    found = [] if loader is None else shares.of_loader(loader)
    if len(found) > 1:
        found = [share for share in found if _fits(value, share)] or found[:1]
        if not np.array_equal(found[0].indices, found[-1].indices):
            raise UnknownOrder("two loops over it fit the value, and they had different orders. Loop over it again.")
    return Contribution(value, loader is not None, found[-1] if found else None)


def _fits(value: Any, share: Share) -> bool:
    with contextlib.suppress(ValueError):
        joining.join([_piece(value, 0, share)])
        return True
    return False


def _piece(value: Any, rank: int, share: Share) -> Piece:
    return Piece(value, rank, len(share.indices), share.sizes)


def _in_dataset_order(everyone: list[Contribution], loader: Any) -> Any:
    if lacking := [rank for rank, each in enumerate(everyone) if not each.has_loader]:
        raise ValueError(f"{name_ranks(lacking)} passed no loader, and the others did.")
    found = {rank: each.share for rank, each in enumerate(everyone) if each.share}
    idle = {rank for rank, each in enumerate(everyone) if joining.is_empty(each.value)}
    is_whole = bool(found) and all(share.splitter is Splitter.NONE for share in found.values())
    if lacking := [rank for rank in range(len(everyone)) if rank not in found and not (is_whole and rank in idle)]:
        who = name_ranks(lacking) if len(everyone) > 1 else "this process"
        raise ValueError(f"{who} did not loop over this loader. Pass the very one that the values came from.")
    busy = {rank: share for rank, share in found.items() if rank not in idle}
    found = {rank: share for rank, share in found.items() if rank in busy or not shares.covers(busy, share)}
    joined = joining.join([_piece(everyone[rank].value, rank, share) for rank, share in found.items()])
    order = shares.dataset_order(found)
    if len(order.copies) and not _are_copies(joined, order, loader):
        raise ValueError(
            "the loader does not split its dataset, and the ranks have different samples under the same indices, "
            f"so these have no common order. {_WITHOUT_LOADER}"
        )
    return joining.select(joined, order.kept)


def _are_copies(joined: Any, order: shares.DatasetOrder, loader: Any) -> bool:
    """Whether ranks that read the same indices have one dataset, and not each a slice of it, like `data[rank::2]`."""

    def compare() -> tuple[bool, bool]:
        rows = order.copies, order.originals, np.roll(order.originals, 1)
        copies, originals, shifted = (_digest(joining.select(joined, each)) for each in rows)
        return copies == originals, copies != shifted

    # One rank's answer counts for all, so that they agree on whether to go on.
    is_equal, varies = _from_all_ranks(compare)[0]
    if isinstance(loader.dataset, data.IterableDataset) or (is_equal and varies):
        return bool(is_equal)
    # Dropout and random transforms make values differ, and an untrained model can make them all alike.
    return len(set(_from_all_ranks(lambda: _digest(_some_samples(loader.dataset))))) == 1


def _some_samples(dataset: Any) -> Any:
    """With the same random numbers on each rank."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _MOST_COMPARED, dtype=int)).tolist()
    reader = reading.Reader({"dataset": dataset})
    reader.held = graph.walk({"dataset": dataset}).generators
    return random_streams.isolated(reader.held, lambda: reader.do(reading.ReadSamples(((indices, 0),))))


def _from_all_ranks(make: Callable[[], Any]) -> list[Any]:
    """What `make` returns on each rank. If it fails on any, all raise."""
    has_peers = distributed.ensure_group() and distributed.world_size() > 1
    made: Any = None
    trouble, original = "", None
    try:
        made = _dumps(make()) if has_peers else make()
    except UnknownOrder as error:
        trouble = f"cannot tell which samples the loader has read{{where}}: {error} {_WITHOUT_LOADER}"
    except Exception as error:
        raise_if_from_handler(error)
        trouble, original = f"could not send the value{{where}}: {cause(error)}", error
    answers = distributed.from_all_ranks((made, trouble)) if has_peers else [(made, trouble)]
    if troubles := [trouble for _, trouble in answers if trouble]:
        ranks = [rank for rank, (_, trouble) in enumerate(answers) if trouble == troubles[0]]
        where = f" on {name_ranks(ranks)}" if len(ranks) < len(answers) else ""
        raise ValueError(f"gather() {troubles[0].replace('{where}', where, 1)}") from original
    return [pickle.loads(made) if has_peers else made for made, _ in answers]


class _RowPickler(pickle.Pickler):
    """torch's own pickle of a row holds the whole tensor that it is a view of, and the number of the sender's GPU."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        if hasattr(obj, "device_mesh"):
            raise TypeError("a DTensor is spread over the ranks already. Use its full_tensor() or to_local().")
        if obj.layout is not torch.strided or obj.is_quantized or obj.is_nested:
            return _to_own_device, (pickle.dumps(obj.detach().cpu()), obj.is_cpu)
        flat = torch.empty(obj.numel(), dtype=obj.dtype, device="cpu")
        flat.view(obj.shape).copy_(obj.detach())
        return _tensor, (flat.view(torch.uint8).numpy(), obj.dtype, tuple(obj.shape), obj.is_cpu)


def _dumps(value: object, *, for_digest: bool = False) -> bytes:
    pickler = _RowPickler(stream := io.BytesIO(), protocol=5)
    # Without the memo, it does not matter which of the equal objects are the same one.
    pickler.fast = for_digest
    pickler.dump(value)
    return stream.getvalue()


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(_dumps(value, for_digest=True))


def _tensor(raw: np.ndarray[Any, Any], dtype: torch.dtype, shape: tuple[int, ...], on_cpu: bool) -> torch.Tensor:
    flat = torch.from_numpy(raw).view(dtype) if len(raw) else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(shape).to("cpu" if on_cpu else distributed.device())


def _to_own_device(pickled: bytes, on_cpu: bool) -> Any:
    return pickle.loads(pickled).to("cpu" if on_cpu else distributed.device())
