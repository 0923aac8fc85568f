"""What each of this rank's variables is to a new rank: training state, a definition, or a value of its own."""

from __future__ import annotations

import collections
import functools
import re
import sys
import types
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils import data

from ... import _model_registry, distributed
from ..._compat import accelerate_ranks, torch_resharding
from ..._data.loader import DataLoader
from ..._fail_soft import fail_soft, ignoring_own_errors
from ..._introspect import notebook, objects, reach
from ..._protocol.messages import GROUP, SETTINGS, STREAMS, Holding, Role, Survey
from ..._serialization import functions, tensors
from ..._serialization.merging.shared_objects import ObjectTable
from ..._serialization.pickler import PickleOptions, serialize
from .. import comparison, gpu
from .value_digests import Digester

_IPYTHONS = re.compile(r"_+|_i*\d*|_[dio]h|__\w+__|_exit_code")
_DEFINITIONS = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, functions.CACHED_FUNCTION)
# A variable with one of these follows the training state that holds the same object.
_PARTS = (torch.nn.Module, torch.nn.Parameter, data.Dataset, data.Sampler)
# By id, since comparing classes runs their metaclasses' code.
_PLAIN_DATA = frozenset(map(id, (dict, list, tuple, collections.OrderedDict, np.ndarray, torch.Tensor)))
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINERS = {("transformers", "Trainer"), *((each, name) for each in _LIGHTNING for name in ("Trainer", "Fabric"))}


def is_users(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not _IPYTHONS.fullmatch(name)


def variables() -> dict[str, Any]:
    found = {name: notebook.lookup(name) for name in filter(is_users, list(notebook.namespace()))}
    return {name: value for name, value in found.items() if value is not notebook.MISSING}


def is_definition(value: object) -> bool:
    return issubclass(type(value), _DEFINITIONS)


def streams_digest() -> str:
    """Equal if a cell has given all ranks one seed."""
    return str(torch.initial_seed())


def can_read_gpu() -> bool:
    return not (gpu.is_lost() or gpu.is_busy())


def is_on_gpu(obj: object) -> bool:
    return issubclass(type(obj), torch.Tensor) and obj.is_cuda  # type: ignore[attr-defined]


def is_trainer(obj: object) -> bool:
    return not _TRAINERS.isdisjoint(_class_names(type(obj)))


def is_training_arguments(obj: object) -> bool:
    return ("transformers", "TrainingArguments") in _class_names(type(obj))


def _class_names(kind: type) -> list[tuple[str, str]]:
    """Of it and its bases, each with its package."""
    name_of = vars(type)["__name__"].__get__
    return [(notebook.module_of(base).partition(".")[0], name_of(base)) for base in objects.mro(kind)]


class TrainingObjects:
    """The wrapped models, what trains them, and the loaders that split their data among the ranks."""

    def __init__(self) -> None:
        self._models = {id(each.module()): each for each in list(_model_registry.models.values())}

    @functools.cached_property
    def _ranks_of_weights(self) -> dict[int, tuple[int, ...]]:
        return {id(weight): each.ranks for each in self._models.values() for weight in each.weights}

    def has(self, obj: Any) -> bool:
        if id(type(obj)) in _PLAIN_DATA:
            return False
        return self.ranks_of(obj) is not None or torch_resharding.is_sharded(obj)

    def ranks_of(self, obj: Any) -> tuple[int, ...] | None:
        """Those with a replica of it, or () if all have one. None if it is no part of the training state."""
        obj = tensors.unwrapped(obj)
        kind = type(obj)
        if issubclass(kind, torch.nn.Module):
            return model.ranks if (model := self._models.get(id(obj))) else None
        if issubclass(kind, torch.nn.Parameter):
            return self._ranks_of_weights.get(id(obj))
        if issubclass(kind, LRScheduler):
            return self.ranks_of(objects.variables(obj).get("optimizer"))
        if _model_registry.has_state(obj):
            return next(filter(None, map(self.ranks_of, _model_registry.weights_of(obj))), None)
        tests = (_splits_data, accelerate_ranks.is_part, is_trainer, is_training_arguments)
        return () if issubclass(kind, torch.amp.GradScaler) or any(test(obj) for test in tests) else None


def survey(job: Survey, table: ObjectTable) -> dict[str, Holding]:
    values, training, reads_gpu = variables(), TrainingObjects(), can_read_gpu()
    replicas = {name: ranks for name, value in values.items() if (ranks := training.ranks_of(value)) is not None}
    parts = {id(obj): ranks for name, ranks in replicas.items() for obj in reach.reachable([values[name]])}
    digester = Digester(training.has, reads_gpu=reads_gpu, trusts_files=False)
    found = {STREAMS: Holding(Role.VALUE, streams_digest()), SETTINGS: Holding(Role.DEFINITION)}
    table.follow_buffers()
    for name, value in values.items():
        ranks = replicas.get(name, parts.get(id(value)) if issubclass(type(value), _PARTS) else None)
        if any(map(torch_resharding.is_sharded, reach.reachable([value]))):
            found[name] = Holding(Role.SHARD, is_changed=True)
        elif ranks is not None:
            among = frozenset(ranks) if 0 < len(ranks) < distributed.world_size() else None
            found[name] = Holding(Role.REPLICA, is_changed=True, among=among)
        else:
            is_changed = name in job.compare
            if is_changed and (reads_gpu or not any(map(is_on_gpu, reach.reachable([value])))):
                with ignoring_own_errors():
                    is_changed = bool(comparison.changes(table, job.compare[name]))
            role = Role.DEFINITION if is_definition(value) or _is_imported(name, value) else Role.VALUE
            digest = digester.of(value)
            can_be_pulled = not digest.startswith(GROUP) if digest else _can_be_pickled(value)
            found[name] = Holding(role, digest, is_changed, can_be_pulled=can_be_pulled)
        if position := _position_of(value):
            found[name] = replace(found[name], position=position)
    return _with_checkpoints(found)


def savers() -> list[Any]:
    # Not imported for this, since torch.distributed.checkpoint is slow to import.
    module = sys.modules.get("nbddp._checkpoint.saving")
    return list(module.listener().by_folder.values()) if module else []


def _with_checkpoints(found: dict[str, Holding]) -> dict[str, Holding]:
    """Add what the newest checkpoints tell of these variables."""
    for saver in savers():
        saved = {id(obj): (key, obj) for key, obj in saver.objects().items() if key in saver.saved}
        is_restored = any(map(torch_resharding.is_sharded, reach.reachable(obj for _, obj in saved.values())))
        for name, holding in found.items():
            key, obj = saved.get(id(tensors.unwrapped(notebook.lookup(name))), (None, None))
            if key:
                is_alike = saver.was_saved_alike(key)
                # Its digest has the buffers too, and BatchNorm's differ.
                digest = (
                    "" if is_alike and tensors.is_model(obj) and _model_registry.parameters(obj) else holding.digest
                )
                found[name] = replace(holding, digest=digest, was_saved_alike=is_alike, is_restored=is_restored)
    return found


def resume(positions: Mapping[str, dict[str, Any]]) -> list[str]:
    """On all ranks alike, or their numbers of batches would differ. Returns lines for the user."""
    for name, position in positions.items():
        notebook.lookup(name).load_state_dict(position)
    return [f"The next loop over `{name}` goes on in the middle of its epoch." for name in positions]


def _position_of(value: Any) -> dict[str, Any] | None:
    if issubclass(type(value), DataLoader):
        with fail_soft("read a loader's position, so it begins its next epoch"):
            return state if (state := value.state_dict())["read"] else None
    return None


def _can_be_pickled(value: object) -> bool:
    with ignoring_own_errors():
        return bool(serialize(value, PickleOptions(relocating=True, with_data=False)))
    return False


def _is_imported(name: str, value: object) -> bool:
    """Small numbers and short strings are one object wherever they come from."""
    if objects.is_atom(value) and type(value) is not float:
        return False
    modules = (each for each in list(sys.modules.values()) if each is not sys.modules["__main__"])
    return any(objects.variables(module).get(name) is value for module in modules)


def _splits_data(obj: Any) -> bool:
    """Any other loader may be over a share that the user has cut for this rank."""
    if not issubclass(type(obj), data.DataLoader):
        return issubclass(type(obj), data.DistributedSampler)
    own = objects.variables(obj)
    if own.get("shard") is True or (own.get("shard") and not issubclass(type(own["dataset"]), data.IterableDataset)):
        return issubclass(type(obj), DataLoader)
    return _splits_data(own.get("sampler")) or _splits_data(objects.variables(own.get("batch_sampler")).get("sampler"))
