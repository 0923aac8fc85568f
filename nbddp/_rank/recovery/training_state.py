"""All that belongs to the training of one wrapped model, and how to copy it from one rank to the others."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch.optim.lr_scheduler import LRScheduler

from ... import _model_registry, _optimizer_state, distributed
from ..._compat import torch_training
from ..._compat.torch_sharded import is_zero, local_optimizer
from ..._introspect import heap, notebook
from ..._process import machine
from .. import background, gpu
from . import spoiled

_BUCKET_BYTES, _SMALL_BYTES = 2**22, 2**16


class Schedules:
    """The schedulers of some weights, and the scalers."""

    def __init__(self, weights: list[Any], optimizers: list[Any]) -> None:
        self._weights, self._optimizers = weights, optimizers
        self._scalers = heap.instances(torch.amp.GradScaler)
        self._schedulers = [
            each
            for each in heap.instances(LRScheduler)
            if "optimizer" in vars(each) and _model_registry.updates(each.optimizer, self._weights)
        ]

    def schedule(self) -> tuple[int, str]:
        """How far the schedulers and scalers have come, and a digest of that and of the learning rates."""
        epochs = sorted(each.last_epoch for each in self._schedulers if hasattr(each, "last_epoch"))
        scalers = [each.state_dict() for each in self._scalers]
        steps = sum(epochs) + sum(map(torch_training.scaler_streak, scalers))
        rates = sorted(repr(_numbers(group)) for each in self._optimizers for group in each.param_groups)
        return steps, digest([epochs, sorted(map(repr, scalers)), rates])

    def counters(self) -> dict[tuple[str, int], dict[str, Any]]:
        return {
            label: _numbers(each.state_dict()) for label, each in _labelled(self._schedulers + self._scalers).items()
        }

    def set_counters(self, counters: dict[tuple[str, int], dict[str, Any]]) -> None:
        """To another rank's."""
        own = _labelled(self._schedulers + self._scalers)
        for label, state in counters.items():
            if isinstance(own.get(label), torch.amp.GradScaler):
                own[label].load_state_dict(own[label].state_dict() | state)
            elif label in own:
                vars(own[label]).update(state)


class TrainingState(Schedules):
    """A wrapped model with its optimizers, schedulers and scalers."""

    def __init__(self, model: _model_registry.WrappedModel) -> None:
        module: Any = model.module()
        self._buffers = [buffer for name, buffer in module.named_buffers() if name in model.buffer_names]
        found = [each for each in _model_registry.optimizers() if _model_registry.updates(each, model.weights)]
        # ZeRO, torch's or another library's, holds a different share of the state on each rank.
        of_zero = {id(part) for each in found if is_zero(each) for part in (each, local_optimizer(each))}
        is_unknown = any(hasattr(each, "consolidate_state_dict") and not is_zero(each) for each in found)
        super().__init__(model.weights, [each for each in found if not (is_unknown or id(each) in of_zero)])

    def copy_from(self, source: int, group: Any) -> None:
        """On all ranks of the group. Nothing is written on the source, so a copy that was cut off can be repeated.

        The source may also die. So a rank keeps its own state until all of the other has come, if its host has room.
        """
        is_receiver, writes = dist.get_rank() != source, self._transfer(source, group)
        if not is_receiver or self._size() < machine.share_of_free_memory():
            writes = iter(_collect(writes))
        try:
            for write in writes:
                write()
        except BaseException:
            spoiled.mark(self._weights if is_receiver else (), spoiled.HALF_COPIED)
            raise

    def _size(self) -> int:
        states = _optimizer_state.tensors_in([list(each.state.values()) for each in self._optimizers])
        # A rank that is behind may have no state yet.
        weights = sum(each.nbytes for each in (*self._weights, *self._buffers))
        return weights + max(2 * weights, sum(each.nbytes for each in states))

    def _transfer(self, source: int, group: Any) -> Iterator[Callable[[], object]]:
        """Changes nothing. On a receiver it gives the writes to make, which hold their data on the host."""
        is_receiver = dist.get_rank() != source

        def share(value: Any) -> Any:
            box = [value]
            dist.broadcast_object_list(box, source, group)
            return box[0]

        for tensor in (each.detach() for each in (*self._weights, *self._buffers)):
            # Through the host, if a contiguous copy would take memory on the source's GPU.
            device = tensor.device if tensor.is_contiguous() else torch.device("cpu")
            dense = tensor.new_empty(tensor.shape, device=device) if is_receiver else tensor.to(device).contiguous()
            dist.broadcast(dense, source, group)
            if is_receiver:
                gpu.wait()
                yield functools.partial(tensor.copy_, dense.cpu())
        # Matched by label: a rank may have an object that the source lacks, and the other way round.
        optimizers = _labelled(self._optimizers)
        for label in share(list(optimizers)):
            optimizer = optimizers.get(label)
            groups = optimizer.param_groups if optimizer else []
            settings = share([_to_host({k: v for k, v in each.items() if k != "params"}) for each in groups])
            if optimizer and is_receiver:
                yield functools.partial(_set_settings, groups, settings, self._weights[0].device)
            for weights in _buckets(self._weights):
                own = None if is_receiver else [_to_host(optimizers[label].state.get(each) or {}) for each in weights]
                for weight, state in zip(weights, share(own), strict=True):
                    if optimizer and is_receiver:
                        yield functools.partial(_set_state, optimizer, weight, state)
        counters = share(self.counters())
        if is_receiver:
            yield functools.partial(self.set_counters, counters)


def _buckets(weights: list[Any]) -> Iterator[list[Any]]:
    """Small ones together, since each collective takes about a millisecond."""
    sizes = itertools.accumulate(each.nbytes for each in weights)
    for _, bucket in itertools.groupby(zip(weights, sizes, strict=True), lambda pair: pair[1] // _BUCKET_BYTES):
        yield [weight for weight, _ in bucket]


def _collect(writes: Iterator[Any]) -> list[Any]:
    if distributed.device().type != "cpu":
        return list(writes)
    # If its peer dies in the middle of a large message, gloo waits for good. An interrupt leaves that thread behind.
    return background.join(background.start("resync", lambda: list(writes))).result()


def _set_settings(groups: list[dict[str, Any]], settings: list[dict[str, Any]], device: torch.device) -> None:
    for own, theirs in zip(groups, settings, strict=False):
        own.update(_from_host(theirs, device))


def _set_state(optimizer: Any, weight: Any, state: dict[str, Any]) -> None:
    optimizer.state.pop(weight, None)
    optimizer.state.update({weight: _from_host(state, weight.device)} if state else {})


def _labelled(objects: list[Any]) -> dict[tuple[str, int], Any]:
    """By variable where there is one, else by class and by what tells instances of a class apart."""
    names = {id(value): name for name, value in notebook.namespace().items()}

    def traits(obj: Any) -> str:
        shapes = [[tuple(weight.shape) for weight in group["params"]] for group in getattr(obj, "param_groups", ())]
        return repr([shapes, *(getattr(obj, name, None) for name in ("start_factor", "total_iters", "gamma", "T_max"))])

    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for obj in objects:
        label = names.get(id(obj)) or f"{type(obj).__name__} {digest(traits(obj))}"
        found[label, counts[label]] = obj
        counts[label] += 1
    return found


def _numbers(state: dict[str, Any]) -> dict[str, Any]:
    """The counters and rates in a state, without the functions and inner schedulers."""
    return {
        key: value
        for key, value in state.items()
        if all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))
    }


class _SmallTensor(NamedTuple):
    """torch's own pickling takes ten times as long."""

    data: bytearray
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]


def _to_host(state: dict[str, Any]) -> dict[str, Any]:
    def packed(value: Any) -> tuple[Any, bool]:
        # A pickled CUDA tensor would arrive on the sender's GPU.
        if on_gpu := getattr(value, "is_cuda", False):
            value = value.cpu()
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.is_floating_point() and not vars(value)
        is_dense = is_plain and value.layout is torch.strided and value.is_contiguous() and not value.requires_grad
        if is_dense and 0 < value.nbytes <= _SMALL_BYTES:
            data = bytearray(value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy())
            value = _SmallTensor(data, value.dtype, tuple(value.shape), value.stride())
        return value, on_gpu

    return {key: packed(value) for key, value in state.items()}


def _from_host(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    def unpacked(value: Any, on_gpu: bool) -> Any:
        if type(value) is _SmallTensor:
            value = torch.frombuffer(value.data, dtype=value.dtype).clone().as_strided_(value.size, value.stride)
        return value.to(device) if on_gpu else value

    return {key: unpacked(*each) for key, each in state.items()}


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
