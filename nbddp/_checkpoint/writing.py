"""Write one checkpoint, on all ranks. These are the steps of torch.distributed.checkpoint's `save`, in our own group.

That takes every tensor that is not sharded to be the same on all ranks, and keeps any one's. Here, a rank whose value
differs writes it under a key of its own.
"""

from __future__ import annotations

import dataclasses
import datetime
import io
import pickle
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from . import checkpoint_files
from .object_states import Place
from .staging import OWN, StagedEntry, StagedState
from .write_group import NotWritten, WriteGroup

# For each object of a checkpoint, the keys in which the ranks differed. None if one rank alone has written it.
Differences = dict[str, set[str] | None]


@dataclass(frozen=True)
class WriteOrder:
    folder: Path
    run: str
    # Of the whole run, and of this cell. Only the second is sure to be the same on all ranks.
    step: int
    cell_step: int
    keep: int
    damaged: Collection[str]


def key_of_rank(key: str, rank: int) -> str:
    return f"{OWN}.ranks.{rank}.{key}"


def by_object(names: Iterable[str], differing_keys: Iterable[str], size: int) -> Differences:
    found: Differences = {name: set() if size > 1 else None for name in names}
    for key in differing_keys:
        if (keys := found.get(key.removeprefix(f"{OWN}.layouts.").partition(".")[0])) is not None:
            keys.add(key)
    return found


def write(order: WriteOrder, staged: StagedState | NotWritten, group: WriteGroup) -> Differences:
    """A rank that could not stage its state takes part with the reason."""
    return _Write(order, staged, group).run()


class _Write(DefaultSavePlanner):
    def __init__(self, order: WriteOrder, staged: StagedState | NotWritten, group: WriteGroup) -> None:
        super().__init__()
        self._order, self._group = order, group
        self._staged = staged if isinstance(staged, StagedState) else StagedState()
        self._failure = staged if isinstance(staged, NotWritten) else None
        self._data: dict[object, Any] = {}
        self._partial: Path | None = None

    def run(self) -> Differences:
        try:
            self._partial, common, own = self._group.exchange(self._describe, self._assign)
            # Without a copy ahead, it makes no call to CUDA.
            self._writer = FileSystemWriter(self._partial, per_thread_copy_ahead=0)
            plan = self._group.exchange(lambda: self._plan(common, own), self._plan_all)
            return dict(self._group.exchange(lambda: self._write_files(plan), self._commit))
        finally:
            if self._partial and not self._group.rank:
                checkpoint_files.discard(self._partial)

    def resolve_data(self, write_item: WriteItem) -> Any:
        data = self._data[write_item.index]
        if isinstance(data, bytes):
            torch.save(pickle.loads(data), stream := io.BytesIO())
            return stream
        return data

    def _describe(self) -> tuple[int, dict[str, str], dict[str, int | None]]:
        if self._failure:
            raise self._failure
        entries = self._staged.entries
        for key, entry in entries.items():
            tensors: list[Any] = [entry.data, *(tensor for _, tensor in entry.shards or ())]
            if entry.is_weight and any(torch.is_tensor(each) and each.isnan().any() for each in tensors):
                raise NotWritten(f"`{key}` has NaN in it")
        compares = self._group.size > 1
        digests = {key: _digest(each) if compares else 0 for key, each in entries.items() if each.shards is None}
        return self._order.cell_step, self._staged.kinds, digests

    def _assign(self, everyone: list[Any]) -> list[tuple[Path, list[str], list[str]]]:
        """The lowest rank that has a key writes it."""
        if len({steps for steps, _, _ in everyone}) > 1:
            raise NotWritten("the ranks have taken different numbers of steps")
        self._kinds = {name: kind for _, kinds, _ in everyone for name, kind in kinds.items()}
        first: dict[str, int] = {}
        keys = []
        for _, _, digests in everyone:
            had = {key: digest for key, digest in digests.items() if digest is not None}
            keys.append(
                ([key for key in had if key not in first], [key for key in had if first.get(key, had[key]) != had[key]])
            )
            first = had | first
        if lacking := [key for _, _, digests in everyone for key in digests if key not in first]:
            raise NotWritten(f"rank 0 has no `{lacking[0]}`")
        keys_by_rank = [set(digests) for _, _, digests in everyone]
        differing = set(first).difference(set.intersection(*keys_by_rank)).union(*(own for _, own in keys))
        self._differences = by_object(self._kinds, differing, len(everyone))
        self._partial = checkpoint_files.begin(self._order.folder)
        return [(self._partial, *each) for each in keys]

    def _plan(self, common: list[str], own: list[str]) -> SavePlan:
        entries, rank = self._staged.entries, self._group.rank
        places: dict[str, Place] = {key: entries[key].place for key in common}
        places |= {key_of_rank(key, rank): (OWN, "ranks", str(rank), key) for key in own}
        data = {key: entries[key].data for key in common} | {key_of_rank(key, rank): entries[key].data for key in own}
        items = [(item, data[item.index.fqn]) for item in create_default_local_save_plan(data, not rank).items]
        for key, entry in entries.items():
            if entry.shards:
                places[key] = entry.place
                items += entry.shards
        self._data = {item.index: value for item, value in items}
        self._writer.set_up_storage_writer(not rank)
        return self._writer.prepare_local_plan(SavePlan([item for item, _ in items], planner_data=places))

    def _plan_all(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans, self._metadata = self.create_global_plan(plans)
        return [dataclasses.replace(plan, planner_data=None) for plan in self._writer.prepare_global_plan(plans)]

    def _write_files(self, plan: SavePlan) -> tuple[list[Any], dict[str, Any]]:
        assert self._partial
        results = self._writer.write_data(plan, self).wait()
        files = self._partial.glob(f"__{self._group.rank}_*")
        return results, {path.name: checkpoint_files.describe_file(path) for path in files}

    def _commit(self, everyone: list[Any]) -> list[Differences]:
        order, partial = self._order, self._partial
        assert partial
        self._writer.finish(self._metadata, [results for results, _ in everyone])
        files = {name: described for _, own in everyone for name, described in own.items()}
        files[".metadata"] = checkpoint_files.describe_file(partial / ".metadata")
        time = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        manifest = {"run": order.run, "step": order.step, "world_size": len(everyone), "time": time}
        checkpoint_files.commit(partial, manifest | {"objects": self._kinds, "files": files})
        checkpoint_files.prune(order.folder, order.run, order.keep, order.damaged)
        return [self._differences] * len(everyone)


def _digest(entry: StagedEntry) -> int | None:
    if not isinstance(data := entry.data, torch.Tensor):
        return None if data is None else xxhash.xxh3_64_intdigest(data)
    seed = xxhash.xxh32_intdigest(repr((data.shape, data.dtype)).encode())
    return xxhash.xxh3_64_intdigest(data.reshape(-1).view(torch.uint8).numpy().data, seed) if data.numel() else seed
