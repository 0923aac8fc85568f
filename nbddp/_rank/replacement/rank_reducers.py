"""Pickle what is tied to this rank so that it loads as the same thing on another: wrappers, samplers, shards."""

from __future__ import annotations

import copyreg
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from ... import distributed
from ..._compat import accelerate_ranks, torch_distributed, torch_replicas, torch_resharding
from ..._compat.relocation import NotRelocatable, Reduction
from ..._introspect import objects
from ..._serialization import frameworks
from . import holdings, meshes


class StandIn:
    """Is pickled in the place of an object."""

    def __init__(self, reduction: Reduction) -> None:
        make, *rest = reduction
        # Pickle lets `__newobj__` make only an object of the original's class.
        self._reduction = (object.__new__ if make is copyreg.__newobj__ else make, *rest)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Reduction:
        return self._reduction


class Later:
    """Loads as what `make` returns when its turn comes to be pickled."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    def __reduce__(self) -> Reduction:
        return list, (self._make(),)


class RankReducers:
    """For one pickle, which is meant for a group of `size` ranks. `whole` has what was gathered, by id."""

    def __init__(self, size: int, whole: dict[int, Any] | None, fully_sharded: list[Any] | None = None) -> None:
        self._size, self._is_resized, self._whole = size, size != distributed.world_size(), whole
        self._before_fsdp = torch_resharding.layouts_before_fsdp(fully_sharded or [])
        self._reads_gpu, self._relocate = holdings.can_read_gpu(), frameworks.reducer(returning=False, comparing=False)
        self._stand_ins: dict[int, StandIn] = {}
        # By id, in order: all objects that were pickled, and those of them that are sharded.
        self.seen: dict[int, Any] = {}
        self.sharded: dict[int, Any] = {}

    def refer(self, obj: Any) -> StandIn | None:
        if objects.is_atom(obj) or type(obj) is StandIn:
            return None
        if id(obj) not in self.seen:
            self.seen[id(obj)] = obj
            if not objects.container_type(obj) and (reduction := self._reduce(obj)):
                self._stand_ins[id(obj)] = StandIn(reduction)
        return self._stand_ins.get(id(obj))

    def follow_sharding(self, modules: list[Any]) -> list[Any]:
        """From now on, their weights stand for those that sharding them again has made."""
        for module in modules:
            for name, weight in module.named_parameters():
                self._stand_ins[id(weight)] = StandIn((torch.nn.Module.get_parameter, (module, name)))
        return []

    def _reduce(self, obj: Any) -> Reduction | None:
        kind = type(obj)
        if not self._reads_gpu and holdings.is_on_gpu(obj):
            raise NotRelocatable("was on a GPU that could not be read")
        if torch_resharding.is_sharded(obj):
            self.sharded[id(obj)] = obj
            return torch_resharding.reduce(obj, self._whole, self._before_fsdp)
        if issubclass(kind, DistributedDataParallel):
            return torch_replicas.reduce_wrapper(obj)
        if issubclass(kind, torch.nn.Module):
            return torch_resharding.reduce_module(obj, self._size, self._whole is None)
        if kind is dist.ProcessGroup:
            return self._reduce_group(obj)
        if torch_resharding.is_mesh(obj):
            return meshes.reduce(obj, self._is_resized)
        if issubclass(kind, data.DistributedSampler):
            return _reduce_sampler(obj)
        if holdings.is_trainer(obj):
            # It decides by what it has wrapped already whether to wrap, so a copy would call other collectives.
            raise NotRelocatable(f"is a {kind.__name__}, which is set up for one rank and must be made again")
        if holdings.is_training_arguments(obj) and self._relocate:
            return self._relocate(obj, lambda _: None)
        return accelerate_ranks.reduce(obj, self._is_resized)

    def _reduce_group(self, group: Any) -> Reduction:
        if group is dist.group.WORLD or (self._is_resized and group.size() == distributed.world_size()):
            return _group, (None,)
        if self._is_resized or group not in torch_distributed.process_groups().values():
            raise NotRelocatable("is a process group that the new ranks do not have")
        return _group, (group.group_name,)


def _group(name: str | None) -> Any:
    return dist.group.WORLD if name is None else torch_distributed.process_groups()[name]


def _reduce_sampler(sampler: Any) -> Reduction:
    if (sampler.rank, sampler.num_replicas) != (distributed.rank(), distributed.world_size()):
        raise NotRelocatable("was given a rank or a number of replicas of its own")
    return object.__new__, (type(sampler),), vars(sampler), None, None, _set_up_sampler


def _set_up_sampler(sampler: Any, state: dict[str, Any]) -> None:
    size = distributed.world_size()
    vars(sampler).update(state, rank=distributed.rank(), num_replicas=size)
    if size != state["num_replicas"]:
        sampler.num_samples = (math.floor if sampler.drop_last else math.ceil)(len(sampler.dataset) / size)
        sampler.total_size = sampler.num_samples * size
