"""Follow optimizers' steps and the traffic between ranks, to know what trains, with whom, and on which gradients."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import distributed
from ..._compat import torch_distributed, torch_training
from ..._introspect import objects
from ..._model_registry import weights_of
from ..doctor.evidence import Evidence, OptimizerProfile, ReplicaChecksums
from . import digests, labels, wrapped_models
from .wrapped_models import TrainedModels

_STALE_STEPS = 3
# An optimizer that has had gradients for this many steps in a row is then checked after so many more only.
_SKIP_AFTER, _SKIPPED = 16, 7
_MOST_GONE, _MOST_ITEMS, _MOST_CHILDREN = 16, 64, 4096


class _OptimizerRecord:
    """One optimizer in one run. It does not keep the optimizer alive."""

    def __init__(self, serial: int, optimizer: Any, models: TrainedModels | None) -> None:
        self.optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self.variable = next(iter(labels.variables(lambda value: value is optimizer)), None)
        name = f"`{self.variable}`" if self.variable else f"the {type(optimizer).__name__} optimizer"
        weights = weights_of(optimizer)
        replica_set, joins = models.replica_set_of(weights) if models else (None, False)
        is_model = any(isinstance(weight, torch.nn.Parameter) for weight in weights)
        self.profile = OptimizerProfile(serial, name, replica_set=replica_set, joins=joins, is_model=is_model)
        if models and not replica_set:
            shapes = hash(tuple(tuple(weight.shape) for weight in weights))
            self.profile.settings_digest = digests.of_settings(
                [type(optimizer).__name__, shapes, _hyperparameters(optimizer)]
            )
        self.largest = max((weight.numel() for weight in weights), default=0)
        self.gpus = frozenset(weight.device.index for weight in weights if weight.is_cuda)
        # Whether the step that is under way has new gradients, and the steps in a row with and without them.
        self.has_gradients = False
        self.steps_with = self.steps_without = 0
        # The steps that are still to go unchecked.
        self.to_skip = 0
        # Autograd's count at its last step, and all optimizers' steps with gradients when its own had none at first.
        self.nodes = self.steps_of_all = 0
        self._gradient: tuple[weakref.ref[Any], int] | None = None

    def has_new_gradient(self, optimizer: Any) -> bool:
        if (gradient := next(_gradients(optimizer), None)) is None:
            return False
        # With `model.zero_grad()`, a replaced model's last gradients stay for good.
        old = self._gradient
        return not old or old[0]() is not gradient or old[1] != torch_training.versions(_gradients(optimizer))

    def note_gradient(self, optimizer: Any) -> None:
        gradient = next(_gradients(optimizer), None)
        same = gradient is not None and self._gradient and self._gradient[0]() is gradient
        # Only where gradients stay from step to step are all of them looked at.
        version = torch_training.versions(_gradients(optimizer)) if same else -1
        self._gradient = None if gradient is None else (weakref.ref(gradient), version)


class StepTracker:
    """`latest` is the serial of the optimizer that stepped last. The tracker is true once it has any evidence."""

    def __init__(self, has_peers: bool) -> None:
        # Without other ranks, there is nothing to compare.
        self._models = TrainedModels() if has_peers else None
        self.steps = self._steps_with_gradients = 0
        self.latest: int | None = None
        self._records: dict[int, _OptimizerRecord] = {}
        self._serials = itertools.count(1)
        # What is trained without an optimizer: the profiles so far, and the wrapped models as of the one in use.
        self._by_hand: list[OptimizerProfile] = []
        self._by_hand_models: frozenset[object] | None = None
        self._stepped_last: _OptimizerRecord | None = None
        # As the last epoch ended: the count of steps, and `_marks`.
        self._epoch_end: tuple[int, list[int], int] = (0, [], 0)
        self._weight_sample: dict[object, tuple[int, ...]] = {}
        # As of the first step. What comes before it, such as a broadcast of the weights, keeps nothing in step.
        self._began = self._collectives = 0
        # These are found as the run ends.
        self._only_small_collectives = False
        self._replicas: tuple[ReplicaChecksums, ...] = ()
        self._model_gpus: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.steps or self._replicas or self._model_gpus)

    def stepped(self, optimizer: Any, finished: bool) -> bool:
        """Before and after each step. Returns whether there is news for the doctor."""
        record = self._records.get(id(optimizer))
        if record is None or record.optimizer() is not optimizer:
            record = self._add(optimizer)
        # A closure makes the gradients within the step, and some optimizers clear them there.
        if not record.to_skip:
            record.has_gradients = (finished and record.has_gradients) or record.has_new_gradient(optimizer)
        if not finished:
            return False
        if not self.steps:
            self._began, self._collectives = time.time_ns(), self._count_collectives()
        self.steps += 1
        self._steps_with_gradients += record.has_gradients
        self.latest, self._stepped_last = record.profile.serial, record
        record.profile.steps += 1
        record.steps_with = record.steps_with + 1 if record.has_gradients else 0
        if record.steps_with >= _SKIP_AFTER:
            record.to_skip = record.to_skip - 1 if record.to_skip else _SKIPPED
        return not record.to_skip and self._has_become_stale(record, optimizer)

    def end_epoch(self) -> None:
        self._epoch_end = self.steps, *self._marks()

    def begin_epoch(self) -> bool:
        """Returns whether hyperparameters have been set by hand since the last one ended.

        Weights that have been written to since then begin another trial, as if with a new optimizer.
        """
        steps, before, old_settings = self._epoch_end
        if not (before and steps == self.steps and self._stepped_last):
            return False
        versions, settings = self._marks()
        if 2 * sum(one != other for one, other in zip(before, versions, strict=False)) > len(before):
            self._stepped_last.optimizer = lambda: None
        return settings != old_settings

    def trained_by_hand(self, first: bool) -> int | None:
        """After each of an epoch's first two batches that led to no step: a serial, if a wrapped model changed."""
        if self._models and not self._is_training_by_hand():
            before, self._weight_sample = self._weight_sample, wrapped_models.sample_weights() if first else {}
            if not first and (ranks := self._models.replica_set_changed_since(before)):
                self._by_hand[_MOST_GONE:] = [OptimizerProfile(next(self._serials), "", replica_set=ranks)]
                self._by_hand_models = wrapped_models.keys()
        return self._by_hand[-1].serial if self._is_training_by_hand() else None

    def conclude(self, ok: bool) -> None:
        """In the thread that trained, and only where there are other ranks."""
        self._replicas = self._models.conclude(ok) if self._models else ()
        if ok:
            alone = [each.optimizer() for each in self._records.values() if not each.profile.replica_set]
            if optimizers := [each for each in alone if each is not None]:
                self._replicas += tuple(wrapped_models.unsharded_layers(optimizers))
            self._compare_unwrapped()
            self._model_gpus = _gpus_of_models()

    def add_to(self, evidence: Evidence) -> None:
        records = list(self._records.values())
        profiles = [copy.copy(each.profile) for each in records if each.profile.steps]
        evidence.optimizers = (*profiles, *self._by_hand)
        evidence.may_have_synced = not self._only_small_collectives and self._count_collectives() != self._collectives
        evidence.replicas, evidence.model_gpus = self._replicas, self._model_gpus.union(*(of.gpus for of in records))

    def _is_training_by_hand(self) -> bool:
        """A model that has been wrapped since begins another trial."""
        return self._by_hand_models is not None and wrapped_models.keys() <= self._by_hand_models

    def _marks(self) -> tuple[list[int], int]:
        """Of the optimizer that stepped last: its weights' versions, and a digest of what no scheduler sets."""
        if (optimizer := self._stepped_last.optimizer() if self._stepped_last else None) is None:
            return [], 0
        # Unlike their values, these can be read without waiting for a GPU.
        versions = [torch_training.versions([weight]) for weight in weights_of(optimizer) if weight.requires_grad]
        return versions, digests.of_settings([each for each in _hyperparameters(optimizer) if "initial_lr" not in each])

    def _add(self, optimizer: Any) -> _OptimizerRecord:
        if old := self._records.get(id(optimizer)):
            # Its trial is over, or its optimizer has gone and another has come to have that id.
            self._records[-old.profile.serial] = old
        record = self._records[id(optimizer)] = _OptimizerRecord(next(self._serials), optimizer, self._models)
        for key in [key for key, each in self._records.items() if each.optimizer() is None][_MOST_GONE:]:
            del self._records[key]
        return record

    def _has_become_stale(self, record: _OptimizerRecord, optimizer: Any) -> bool:
        """Whether this step is the one that shows that the optimizer gets no gradients."""
        record.note_gradient(optimizer)
        profile, nodes, record.nodes = record.profile, record.nodes, torch_training.autograd_nodes()
        if record.has_gradients:
            record.steps_without = profile.stale_steps = 0
        # If autograd has done nothing, the optimizer needs no gradients, or a CUDA graph makes them.
        if record.has_gradients or nodes == record.nodes:
            return False
        record.steps_without += 1
        if record.steps_without == 1:
            record.steps_of_all = self._steps_with_gradients
        is_news = record.steps_without == _STALE_STEPS
        if is_news or profile.stale_steps:
            # Where others do train, this one may be for a part that is frozen, or that trains later.
            is_alone = record.steps_of_all == self._steps_with_gradients
            is_stale = is_alone or (bool(record.variable or not is_news) and not _is_in_a_model(optimizer))
            profile.stale_steps = record.steps_without if is_stale else 0
        return is_news and profile.stale_steps > 0

    def _compare_unwrapped(self) -> None:
        """Gather what shows whether the ranks keep weights in step by hand."""
        alone = [record for record in self._records.values() if not record.profile.replica_set]
        if not alone or not (count := self._count_collectives() - self._collectives):
            return
        sizes = torch_distributed.collective_sizes(self._began)
        least = max(2, min(record.largest for record in alone))
        self._only_small_collectives = len(sizes) >= count and max(sizes, default=0) < least
        for record in alone:
            if optimizer := record.optimizer():
                record.profile.digest = wrapped_models.digest(weights_of(optimizer))

    def _count_collectives(self) -> int:
        if not self._models or distributed.world_size() == 1:
            return 0
        with contextlib.suppress(RuntimeError):  # The main thread may be making a group.
            groups = torch_distributed.process_groups().values()
            backends = [backend for group in groups for backend in torch_distributed.backends(group).values()]
            return sum(map(torch_distributed.sequence_number, backends))
        return -1


def _hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [{**group, "params": None} for group in optimizer.param_groups]


def _gradients(optimizer: Any) -> Iterator[Any]:
    return (grad for group in optimizer.param_groups for weight in group["params"] if (grad := weight.grad) is not None)


def _is_in_a_model(optimizer: Any) -> bool:
    """Whether a variable of the notebook, or an item of a short container in one, holds its first parameter."""
    first = weights_of(optimizer)[0]

    def holds(value: Any) -> bool:
        is_short = type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS
        roots = [item for _, item in objects.items(value)] if is_short else [value]
        return any(part.obj is first for root in roots for part in objects.walk(root, _children))

    return bool(labels.variables(holds))


def _gpus_of_models() -> frozenset[int]:
    """Also of those that are not trained."""
    if not torch.cuda.is_initialized():
        return frozenset()
    models = [value for value in labels.public_variables().values() if issubclass(type(value), torch.nn.Module)]
    parts = (part.obj for model in models for part in objects.walk(model, _children))
    return frozenset(each.device.index for each in parts if type(each) is torch.nn.Parameter and each.is_cuda)


def _children(obj: object) -> Iterator[tuple[objects.Step, Any]]:
    """A module's submodules and tensors, which it keeps in dicts. Its `parameters()` could be the user's own code."""
    for table in objects.variables(obj).values() if issubclass(type(obj), torch.nn.Module) else ():
        if type(table) in (dict, collections.OrderedDict) and 0 < len(table) <= _MOST_CHILDREN:
            yield from ((("attr", name), part) for name, part in table.items() if not objects.is_atom(part))
