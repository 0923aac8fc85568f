"""Export variables in one pickle, and load it in a new rank, which then differs from the kernel as this one does."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ... import _model_registry, _optimizer_state, distributed
from ..._compat import torch_replicas, torch_resharding, torch_sharded, torch_training
from ..._compat.relocation import NotRelocatable, same
from ..._introspect import notebook, objects, reach
from ..._protocol.messages import SETTINGS, STREAMS, Compare, Export, Exported, Import
from ..._serialization import blobs, classes, explain, receivers
from ..._serialization.environment import kernel_state
from ..._serialization.functions import CallOnLoad
from ..._serialization.merging.parts import PartReader
from ..._serialization.merging.shared_objects import ObjectTable
from ..._serialization.payload import Payload, unpack
from ..._serialization.pickler import Dependencies, Hasher, PickleOptions, serialize
from ..._wording import counted
from .. import comparison, gpu
from ..recovery import spoiled
from . import holdings, lost_shards, resuming
from .rank_reducers import Later, RankReducers, StandIn

_RANK_ATTRIBUTES = ("rank", "local_rank", "global_rank", "process_index", "gpu_id")


@dataclass
class Handover:
    """Its fields load in this order. Those from `Later` are about what the earlier ones turned out to hold."""

    # Hooks are kept by number, and those that are registered while this loads must not take the place of others.
    hook_numbers: Any
    # Loading may run code that reads globals, so each value is bound at once, and modules come first.
    modules: list[Any]
    # The attributes of classes, and the keys of those that were defined in the ranks.
    contents: list[classes.Contents]
    defined: list[str]
    # Models under fully_shard come whole, and are sharded before anything can refer to their weights.
    sharded: list[Any]
    sharding: Any
    values: list[Any]
    # For each object that the kernel has too: its id, itself, and the parts that the rank has changed.
    shared: Any
    # Wrappers with their options, wrapped models with their serials, and schedulers and optimizers.
    wrappers: Any
    models: Any
    steppers: Any
    checkpointed: Any


class _OnAnotherNode(receivers.RemoteReceivers):
    """Each rank has opened such a file on its own node."""

    def shares_file(self, path: str) -> bool:
        return True


def export(job: Export, table: ObjectTable, imports: Iterable[str], is_remote: bool) -> Exported:
    with receivers.towards(_OnAnotherNode() if is_remote else receivers.Receivers()):
        whole = _gather(job) if job.gathered else None
        outline = _Outline(job.size, whole)
        values = {name: value for name in job.names if outline.admits(name, value := _value_of(name, is_remote))}
        reducers = RankReducers(job.size, whole, list(outline.sharded_modules.values()))
        handover = _handover(values, outline, reducers, table)
        found = serialize(handover, PickleOptions(refer=reducers.refer))
    if holdings.can_read_gpu():
        gpu.free_cache()  # New ranks may be about to load it all on the same GPU.
    hasher = Hasher()
    digests = [view.nbytes >= blobs.LARGE and hasher.of_buffer(view) for view in found.buffers]
    parts = [d if d in job.held else pickle.PickleBuffer(v.obj) for d, v in zip(digests, found.buffers, strict=True)]
    needs = Payload.of((), [found.dependencies])
    weights = {name: _weights_in(notebook.lookup(name)) for name in outline.refused}
    return Exported(
        (found.pickled, *parts),
        replace(needs, imports=(*needs.imports, *imports)),
        frozenset({*values, *outline.classes}),
        outline.refused,
        frozenset(name for name, ids in weights.items() if not ids <= reducers.seen.keys()),
        tuple(_cautions(reducers, job.size)),
        tuple(sorted(_numbered(reducers))),
    )


def load(job: Import, table: ObjectTable, is_remote: bool) -> None:
    job.payload.prepare()
    for entry, names in zip(job.payload.entries, job.names, strict=True):
        before = dict(namespace := notebook.namespace())
        try:
            handover: Handover = unpack(entry, same)[0]
        finally:
            for name in namespace.keys() - before.keys():
                del namespace[name]
            namespace.update(before)
        for key in handover.defined:
            classes.adopt(key)
        _set_up_training(handover)
        resuming.note_arrival(handover.checkpointed)
        values = {name: value for name, value in handover.values if name in names}
        if settings := values.pop(SETTINGS, None):
            kernel_state.follow(replace(settings, folder=None, path=None) if is_remote else settings, 0)
        if streams := values.pop(STREAMS, None):
            _set_streams(*streams)
        namespace.update(values)
        _share(handover.shared, table)


class _Outline:
    """Tries each value without its data, so that one which cannot be pickled does not cost the others."""

    def __init__(self, size: int, whole: dict[int, Any] | None) -> None:
        self._size, self._whole = size, whole
        # In an order in which they can load.
        self.classes: dict[str, type] = {}
        self.sharded: dict[int, Any] = {}
        self.sharded_modules: dict[int, Any] = {}
        self.refused: dict[str, str] = {}
        # By name or class: the globals and the classes that its code needs.
        self._needs: dict[str, list[str]] = {}

    def in_order(self, names: Iterable[str]) -> list[str]:
        """These, and what they need before each."""
        found: dict[str, None] = {}
        entered, stack = set[str](), [("", iter(names))]
        while stack:
            if (key := next(stack[-1][1], None)) is None:
                found[stack.pop()[0]] = None
            elif key not in entered:
                entered.add(key)
                stack.append((key, iter(self._needs.get(key, ()))))
        return list(found)

    def admits(self, name: str, value: object) -> bool:
        if value is notebook.MISSING:
            return False
        if (why := spoiled.reason(value)) and not (why == lost_shards.WHY and self._whole is None):
            self.refused[name] = f"it is spoiled: {why.partition('. ')[0]}"
            return False
        reducers, found = RankReducers(self._size, self._whole), dict(self.classes)
        try:
            self._visit(name, value, reducers, found, set(found))
        except explain.Unpicklable as problem:
            cause = problem.__cause__
            is_known = isinstance(cause, NotRelocatable)
            self.refused[name] = f"it {cause.reason}" if is_known else _unpicklable(problem, name)  # type: ignore[union-attr]
            return False
        self.classes = found
        self.sharded |= reducers.sharded
        self.sharded_modules |= {at: obj for at, obj in reducers.seen.items() if torch_resharding.is_fully_sharded(obj)}
        return True

    def _visit(
        self, name: str, value: object, reducers: RankReducers, found: dict[str, type], entered: set[str]
    ) -> None:
        needs: Dependencies = serialize(value, PickleOptions(refer=reducers.refer, with_data=False)).dependencies
        self._needs[name] = [*needs.classes, *needs.reads]
        for key, cls in needs.classes.items():
            if key not in entered:
                entered.add(key)
                self._visit(key, classes.Contents(cls), reducers, found, entered)
                found[key] = cls


def _unpicklable(problem: explain.Unpicklable, name: str) -> str:
    return str(explain.send_error(problem, name, to="ranks")).partition("\n")[0].rstrip(".")


def _gather(job: Export) -> dict[int, Any]:
    """On all ranks at once. Only one that exports these names keeps the result."""
    outline, keeps = _Outline(job.size, torch_resharding.ANYTHING), not set(job.gathered).isdisjoint(job.names)
    for name in job.gathered:
        outline.admits(name, notebook.lookup(name))
    whole = {at: torch_resharding.gather(obj, keeps) for at, obj in outline.sharded.items()}
    return whole if keeps else {}


def _handover(values: dict[str, Any], outline: _Outline, reducers: RankReducers, table: ObjectTable) -> Handover:
    def shared() -> list[Any]:
        table.follow_buffers()
        found = [each for each in table if each.base and id(each.handle.get()) in reducers.seen]
        ids = tuple(each.object_id for each in found)
        changes = comparison.changes(table, Compare(ids, frozenset(ids)))
        return [(each.object_id, each.handle.get(), list(changes.get(each.object_id, ()))) for each in found]

    def wrappers() -> list[Any]:
        return [(each, distributed.wrap_options.get(each)) for each in _of_type(reducers, DistributedDataParallel)]

    def models() -> list[Any]:
        found = [each for each in list(_model_registry.models.values()) if id(each.wrapper()) in reducers.seen]
        return [(each.wrapper(), each.key[0]) for each in found if each.wrapper() is not None]

    sharded = list(outline.sharded_modules.values())
    bindings = {name: CallOnLoad(_bind, (name, values[name])) for name in outline.in_order(values) if name in values}
    return Handover(
        CallOnLoad(_skip_hook_numbers, (RemovableHandle.next_id,)),
        [each for name, each in bindings.items() if issubclass(type(values[name]), ModuleType)],
        [classes.Contents(cls) for cls in outline.classes.values()],
        list(filter(classes.defined_here, outline.classes)),
        sharded,
        [*map(StandIn, torch_resharding.sharding_steps(sharded)), Later(lambda: reducers.follow_sharding(sharded))],
        list(bindings.values()),
        Later(shared),
        Later(wrappers),
        Later(models),
        Later(lambda: [(each, _hooks_of(each)) for each in _of_type(reducers, _STEPPERS)]),
        Later(lambda: resuming.registered_among(reducers.seen)),
    )


_STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)


def _bind(name: str, value: object) -> tuple[str, object]:
    notebook.namespace()[name] = value
    return name, value


def _skip_hook_numbers(least: int) -> None:
    RemovableHandle.next_id = max(RemovableHandle.next_id, least)


def _hooks_of(stepper: Any) -> dict[str, Any]:
    """An optimizer's own pickle leaves them out."""
    return {name: hooks for name, hooks in vars(stepper).items() if name.endswith("_hooks") and hooks}


def _set_up_training(handover: Handover) -> None:
    for wrapper, options in handover.wrappers:
        torch_replicas.finish_wrapper(wrapper, distributed.device())
        _model_registry.wrappers.add(wrapper)
        if options is not None:
            distributed.wrap_options[wrapper] = options | {"device_ids": wrapper.device_ids}
    for wrapper, serial in handover.models:
        _model_registry.models[id(wrapper.module)] = _model_registry.WrappedModel(serial, wrapper)
    for stepper, hooks in handover.steppers:
        vars(stepper).update(hooks)
        if not isinstance(stepper, torch.optim.Optimizer):
            torch_training.link_scheduler(stepper)
        elif _model_registry.has_state(inner := torch_sharded.local_optimizer(stepper)):
            _optimizer_state.note_arrival(inner, _optimizer_state.layout_of(inner) if inner is stepper else {})


def _share(shared: list[tuple[Any, Any, list[Any]]], table: ObjectTable) -> None:
    added = [(table.add(object_id, obj), changed) for object_id, obj, changed in shared if not objects.is_atom(obj)]
    (hasher := Hasher()).trust_mappings()
    table.track([each for each, _ in added], PartReader(table.find, hasher, on_device=True))
    for each, changed in added:
        for path in changed if each.base else ():
            old = each.base.parts.get(path)  # type: ignore[union-attr]
            # The base is not at hand, only the fact that this part differs from it.
            each.base.parts[path] = old._replace(layout=("changed",)) if hasattr(old, "layout") else "changed"  # type: ignore[union-attr]


def _of_type(reducers: RankReducers, kind: Any) -> list[Any]:
    return [obj for obj in reducers.seen.values() if issubclass(type(obj), kind)]


def _cautions(reducers: RankReducers, size: int) -> Iterator[str]:
    if any(map(torch_training.has_hooks, _of_type(reducers, torch.nn.Parameter))):
        yield "A hook from a weight's `register_hook` was not copied. Register it again on the new ranks."
    is_split = any(map(torch_resharding.is_tensor_parallel, _of_type(reducers, torch.nn.Module)))
    if is_split and size != distributed.world_size():
        yield (
            f"Tensor-parallel layers are now split among {counted(size, 'rank')}. If you had divided a number of heads "
            f"or the like by {distributed.world_size()}, set that again."
        )


def _numbered(reducers: RankReducers) -> set[str]:
    own = (obj for obj in reducers.seen.values() if notebook.module_of(type(obj)) == "__main__")
    return {
        f"{type(obj).__name__}.{name}"
        for obj in own
        for name in _RANK_ATTRIBUTES
        if type(number := objects.variables(obj).get(name)) is int and number == distributed.rank()
    }


def _weights_in(value: object) -> set[int]:
    return {id(obj) for obj in reach.reachable([value]) if issubclass(type(obj), torch.nn.Parameter)}


def _value_of(name: str, is_remote: bool) -> Any:
    if name == SETTINGS:
        now = kernel_state.capture({}, SimpleNamespace(take=dict))  # type: ignore[arg-type]
        return (
            kernel_state.Changes(torch=now.torch)
            if is_remote
            else kernel_state.Changes({}, now.folder, now.path, now.torch)
        )
    if name == STREAMS:
        on_gpu = None
        with contextlib.suppress(RuntimeError):
            on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() and holdings.can_read_gpu() else None
        return torch.get_rng_state(), on_gpu, np.random.get_state(), random.getstate()
    return notebook.lookup(name)


def _set_streams(on_cpu: Any, on_gpu: Any, numpy_state: Any, python_state: Any) -> None:
    torch.set_rng_state(on_cpu)
    if on_gpu is not None and distributed.device().type == "cuda":
        torch.cuda.set_rng_state(on_gpu)
    np.random.set_state(numpy_state)
    random.setstate(python_state)
