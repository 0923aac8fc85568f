"""All that belongs to the training of one wrapped model, and how to copy it from one rank to the others."""

from __future__ import annotations

import collections
import gc
import sys
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.optim.lr_scheduler import LRScheduler

from ..._compat import torch_training
from ..._introspect import heap, notebook


class TrainingState:
    """A wrapped model with its optimizers, schedulers and scalers."""

    def __init__(self, weights: list[Any], buffers: list[Any], helpers: list[Any]) -> None:
        self._weights, self._buffers = weights, buffers
        optimizers = [each for each in helpers if isinstance(each, torch.optim.Optimizer) and updates(each, weights)]
        # ZeRO holds a different share of the state on each rank, and accelerate's wrapper holds none.
        sharded = any(hasattr(each, "consolidate_state_dict") for each in optimizers)
        self._optimizers = [each for each in optimizers if "state" in vars(each) and not sharded]
        self._followers = [
            each
            for each in helpers
            if isinstance(each, torch.amp.GradScaler)
            or (isinstance(each, LRScheduler) and any(each.optimizer is other for other in optimizers))
        ]

    def progress(self) -> tuple[int, str]:
        """How far the schedulers and scalers have come, and a digest of that and of the learning rates."""
        epochs = sorted(each.last_epoch for each in self._followers if hasattr(each, "last_epoch"))
        scalers = [each.state_dict() for each in self._followers if isinstance(each, torch.amp.GradScaler)]
        ahead = sum(epochs) + sum(map(torch_training.scaler_streak, scalers))
        rates = sorted(repr(_numbers(group)) for each in self._optimizers for group in each.param_groups)
        return ahead, digest([epochs, sorted(map(repr, scalers)), rates])

    def copy_from(self, source: int, group: Any) -> None:
        weights = self._weights
        for tensor in (*weights, *self._buffers):
            # Through the host, if a contiguous copy would take memory on the GPU.
            dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().cpu().contiguous()
            dist.broadcast(dense, source, group)
            tensor.detach().copy_(dense)

        def share(value: Any) -> Any:
            box = [value]
            dist.broadcast_object_list(box, source, group)
            return box[0]

        # Matched by label: a rank may have an object that the source lacks, and the other way round.
        optimizers, followers = _labelled(self._optimizers), _labelled(self._followers)
        for label in share(list(optimizers)):
            optimizer = optimizers.get(label)
            groups = optimizer.param_groups if optimizer else []
            settings = share([_to_host({k: v for k, v in each.items() if k != "params"}) for each in groups])
            for own, theirs in zip(groups, settings, strict=False):
                own.update(_from_host(theirs, weights[0].device))
            for weight in weights:
                state = share(_to_host(optimizer.state.get(weight) or {}) if optimizer else None)
                if optimizer and dist.get_rank() != source:
                    optimizer.state.pop(weight, None)
                    optimizer.state.update({weight: _from_host(state, weight.device)} if state else {})
        for label, state in share({label: _numbers(each.state_dict()) for label, each in followers.items()}).items():
            if label in followers and dist.get_rank() != source:
                if isinstance(followers[label], torch.amp.GradScaler):
                    followers[label].load_state_dict({**followers[label].state_dict(), **state})
                else:
                    vars(followers[label]).update(state)


def find_helpers() -> list[Any]:
    """Every optimizer, scheduler, scaler and Accelerator in this process."""
    gc.collect()
    accelerator = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    kinds = filter(None, (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler, accelerator))
    return [obj for kind in kinds for obj in heap.instances(kind)]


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


def updates(optimizer: Any, weights: list[Any]) -> bool:
    own = set(map(id, weights))
    return any(id(weight) in own for group in optimizer.param_groups for weight in group["params"])


def _numbers(state: dict[str, Any]) -> dict[str, Any]:
    """The counters and rates in a state, without the functions and inner schedulers."""
    return {
        key: value
        for key, value in state.items()
        if all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))
    }


def _to_host(state: dict[str, Any]) -> dict[str, Any]:
    # A pickled CUDA tensor would arrive on the sender's GPU.
    return {
        key: (value.cpu(), True) if getattr(value, "is_cuda", False) else (value, False) for key, value in state.items()
    }


def _from_host(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: value.to(device) if on_gpu else value for key, (value, on_gpu) in state.items()}


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
