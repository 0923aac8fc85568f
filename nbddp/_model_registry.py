"""This process's wrapped and sharded models, and its optimizers. Importing it imports no torch."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ._compat import torch_fsdp, torch_tensors, torch_training
from ._fail_soft import fail_soft, ignoring_own_errors
from ._introspect import heap, notebook, objects


class WrappedModel:
    """It keeps neither the wrapper nor the model alive. `key` is the same on all the ranks that wrapped it together."""

    def __init__(self, serial: tuple[int, int], ddp: Any) -> None:
        self.ranks = tuple(sys.modules["torch.distributed"].get_process_group_ranks(ddp.process_group))
        self.key, address = (serial, self.ranks), id(ddp.module)
        self.wrapper = weakref.ref(ddp)
        self.module = weakref.ref(ddp.module, lambda _, forget=models.pop: forget(address, None))  # type: ignore[misc]
        self.class_name = type(ddp.module).__name__
        self.list_tensors(ddp)
        # Recovery's record of its steps in this cell.
        self.history: Any = None

    def list_tensors(self, ddp: Any) -> None:
        """The parameters and the buffers that the wrapper synchronizes."""
        self.weights = torch_training.ddp_parameters(ddp)
        self.buffer_names = torch_training.ddp_buffer_names(ddp)
        self.names = {id(weight): name for name, weight in ddp.module.named_parameters()}


# By the id of the model inside the wrapper. A model that is wrapped again gets a new entry.
models: dict[int, WrappedModel] = {}
# Also those whose models have been wrapped again.
wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_serials = zip(itertools.repeat(0), itertools.count())


def track_wrappers(on_wrap: Callable[[WrappedModel], None]) -> None:
    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def __init__(ddp: Any, *args: Any, **kwargs: Any) -> None:
            stock(ddp, *args, **kwargs)
            with fail_soft("keep track of a wrapped model"):
                wrappers.add(ddp)
                # Wrapping is a collective, so the ranks of a group count alike.
                on_wrap(model := WrappedModel(next(_serials), ddp))
                models[id(ddp.module)] = model

        return __init__

    torch_training.DDP.patch(torch_training.DDP_INIT, wrap)


def restart_serials(generation: int) -> None:
    """After a fault, which may have cut a wrap short on some ranks only."""
    global _serials
    _serials = zip(itertools.repeat(generation), itertools.count())


def modules() -> list[Any]:
    """All on the heap, but for those that are half made."""
    return [each for each in heap.instances(sys.modules["torch"].nn.Module) if "_modules" in objects.variables(each)]


def is_shard(weight: Any) -> bool:
    """Whether FSDP or tensor parallelism has spread it over ranks."""
    return torch_tensors.is_dtensor(weight) or torch_fsdp.is_flat(weight)


def parameters(module: Any) -> dict[str, Any]:
    """By name. Its own `named_parameters` could be the user's code."""
    with ignoring_own_errors():  # It has a part that is half made.
        return dict(sys.modules["torch"].nn.Module.named_parameters(module))
    return {}


def sharded(candidates: Iterable[Any]) -> list[Any]:
    """The outermost of these modules that hold shards."""
    return outermost([each for each in candidates if any(map(is_shard, parameters(each).values()))])


def outermost(found: list[Any]) -> list[Any]:
    """Those of these modules that are no part of another."""
    inner = {id(part) for each in found for part in each.modules() if part is not each}
    return [each for each in found if id(each) not in inner]


def sharded_variables() -> dict[str, Any]:
    """The notebook's sharded models, by name."""
    named = ((name, each) for name, each in list(notebook.namespace().items()) if type(name) is str and name[:1] != "_")
    kind = sys.modules["torch"].nn.Module
    found = {name: each for name, each in named if issubclass(type(each), kind) and "_modules" in vars(each)}
    whole = set(map(id, sharded(found.values())))
    return {name: each for name, each in found.items() if id(each) in whole}


def ranks_holding(weights: Iterable[Any]) -> tuple[int, ...]:
    """Those in the meshes of the DTensors among them."""
    meshes = {weight.device_mesh for weight in weights if torch_tensors.is_dtensor(weight)}
    return tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))


def optimizers() -> list[Any]:
    """Those that `has_state`. It searches the heap, since an optimizer can be made in many ways."""
    return list(filter(has_state, heap.instances(sys.modules["torch"].optim.Optimizer)))


def has_state(obj: object) -> bool:
    """Whether it is an optimizer with state of its own. accelerate's wrapper is not, nor is one that is half made."""
    is_optimizer = issubclass(type(obj), sys.modules["torch"].optim.Optimizer)
    return is_optimizer and objects.variables(obj).keys() >= {"state", "param_groups"}


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def updates(optimizer: Any, weights: list[Any]) -> bool:
    return not set(map(id, weights)).isdisjoint(map(id, weights_of(optimizer)))
