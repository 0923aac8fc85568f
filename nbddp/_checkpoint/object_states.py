"""Get and set the state of each kind of object that a checkpoint can hold, and take it apart into flat entries."""

from __future__ import annotations

import collections
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from .. import _model_registry, distributed
from .._compat import torch_compile, torch_sharded, torch_training
from .._compat.torch_sharded import local_optimizer
from .._compat.torch_tensors import is_dtensor
from .._data import random_streams
from .._serialization.tensors import unwrapped

# Where in a state a value is.
Place = tuple[str | int, ...]
_CONTAINERS = (dict, collections.OrderedDict, list, tuple)


class Registered:
    """One of a checkpoint's objects. Between cells it does not keep that alive, where Python allows."""

    def __init__(self, name: str, given: Any) -> None:
        # So that a checkpoint is the same with and without wrappers.
        obj = unwrapped(given)
        _check(name, obj)
        self.get: Callable[[], Any] = lambda: obj
        with contextlib.suppress(TypeError):
            self.get = weakref.ref(obj)
        self.wrapped_in(given)
        # The settings that it was made with, and those of the one whose state the newest checkpoint has.
        self.settings = self.saved_settings = settings_of(obj)

    def wrapped_in(self, given: Any) -> None:
        wrapper = torch_compile.uncompiled(given)
        self.wrapper = weakref.ref(wrapper) if isinstance(wrapper, DistributedDataParallel) else lambda: None

    def replicated_weights(self) -> list[Any]:
        """Those that are known to be the same on all ranks."""
        ddp = self.wrapper()
        is_everywhere = ddp and ddp.process_group.size() == distributed.world_size()
        return torch_training.ddp_parameters(ddp) if is_everywhere else []


def state_of(obj: Any) -> Any:
    if isinstance(obj, torch.nn.Module):
        return {_plain_key(obj, key): value for key, value in obj.state_dict(keep_vars=True).items()}
    if (local := local_optimizer(obj)) is not obj:
        # Each rank has some of the weights' states, and together they make those of an ordinary optimizer.
        weights = enumerate(_model_registry.weights_of(obj))
        own = {at: local.state[weight] for at, weight in weights if weight in local.state}
        return torch.optim.Optimizer.state_dict(obj) | {"state": own}
    if _is_stateful(obj):
        return obj.state_dict()
    return random_streams.as_plain(random_streams.state_of(obj)) if isinstance(obj, random_streams.KINDS) else obj


def set_state(obj: Any, state: Any) -> None:
    if isinstance(obj, torch.nn.Module):
        # It has the layers' versions too.
        present = obj.state_dict()
        present.update({key: state[_plain_key(obj, key)] for key in present})
        obj.load_state_dict(present)
    elif _is_stateful(obj):
        obj.load_state_dict(state)
    elif isinstance(obj, random_streams.KINDS):
        random_streams.set_states([("", obj)], [state])
    elif isinstance(obj, torch.Tensor):
        with torch.no_grad():
            obj.copy_(state)
    elif isinstance(obj, list):
        obj[:] = state
    else:
        for key, value in state.items():
            # An optimizer may hold it.
            if isinstance(obj.get(key), torch.nn.Parameter):
                set_state(obj[key], value)
            else:
                obj[key] = value


def own_weights(optimizer: Any) -> dict[int, Any]:
    """Those whose state it keeps on this rank, by their numbers in its state."""
    own = set(map(id, _model_registry.weights_of(local_optimizer(optimizer))))
    return {at: weight for at, weight in enumerate(_model_registry.weights_of(optimizer)) if id(weight) in own}


def weights_in(obj: Any) -> list[Any]:
    if isinstance(obj, torch.optim.Optimizer):
        return _model_registry.weights_of(obj)
    if isinstance(obj, torch.nn.Module):
        return list(obj.parameters())
    return [obj] if isinstance(obj, torch.nn.Parameter) else []


def weight_keys(name: str, obj: Any) -> set[str]:
    """The keys of a model's weights, as against its buffers. Empty for any other object."""
    weights = obj.named_parameters(remove_duplicate=False) if isinstance(obj, torch.nn.Module) else ()
    return {f"{name}.{_plain_key(obj, key)}" for key, _ in weights}


def kind_of(obj: Any) -> str:
    """What a state can be loaded into."""
    kinds = {torch.nn.Module: "model", torch.Tensor: "tensor", dict: "dict", list: "list"}
    if isinstance(obj, torch.utils.data.DataLoader):
        return "loader"
    return next((name for kind, name in kinds.items() if isinstance(obj, kind)), type(local_optimizer(obj)).__name__)


def shapes_of(obj: Any, state: Any) -> dict[str, list[int] | None]:
    """What tells one model from another. A lazy layer has no shape yet."""
    if isinstance(obj, torch.optim.Optimizer):
        groups = enumerate(group["params"] for group in obj.param_groups)
        parts = {f"parameter {at} of group {n}": each for n, group in groups for at, each in enumerate(group)}
    else:
        parts = state if isinstance(obj, torch.nn.Module) else {"its data": obj} if torch.is_tensor(obj) else {}
    is_lazy = torch.nn.parameter.is_lazy
    return {
        key: list(each.shape) if torch.is_tensor(each) and not is_lazy(each) else None for key, each in parts.items()
    }


def settings_of(obj: Any) -> Any:
    """The numbers that a user may edit in the cell that makes an optimizer or a scheduler."""
    if isinstance(obj, torch.optim.Optimizer):
        return {"param_groups": [_numbers(group | {"params": None}) for group in obj.param_groups]}
    return _numbers(obj.state_dict()) if isinstance(obj, LRScheduler) else None


def with_edits(saved: Any, before: Any, now: Any) -> Any:
    """The saved state, but with the settings that differ between two objects that were made by the same cell."""
    if before == now or before is None or now is None:
        return saved
    if all(isinstance(each, dict) for each in (saved, before, now)):
        merged = {key: with_edits(value, before.get(key), now.get(key)) for key, value in saved.items()}
        if all(each.get("initial_lr") and "lr" in each for each in (saved, before, now)):
            # The schedule goes on from where it was, at the new scale.
            merged["lr"] = saved["lr"] * (merged["initial_lr"] / saved["initial_lr"])
        return merged
    if all(isinstance(each, list | tuple) for each in (saved, before, now)):
        is_alike = len(saved) == len(before) == len(now)
        return type(saved)(map(with_edits, saved, before, now)) if is_alike else saved
    return saved.new_tensor(now) if torch.is_tensor(saved) else now


def is_dense(value: Any) -> bool:
    """Whether torch.distributed.checkpoint can store it as a tensor."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_dtensor(value) or (is_plain and value.layout is torch.strided and not value.is_quantized)


def take_apart(state: Any, place: Place, entries: dict[str, tuple[Place, Any]]) -> Any:
    """Add each tensor, and each part that has none, to `entries`. Returns the state with their keys in their places."""
    if type(state) in _CONTAINERS and any(map(is_dense, _leaves(state))):
        if isinstance(state, dict):
            return {key: take_apart(value, (*place, str(key)), entries) for key, value in state.items()}
        return type(state)(take_apart(value, (*place, at), entries) for at, value in enumerate(state))
    key = ".".join(map(str, place))
    while key in entries:
        key += "_"
    entries[key] = place, state
    return key


def put_together(outline: Any, value_of: Callable[[str], Any]) -> Any:
    if isinstance(outline, str):
        return value_of(outline)
    if isinstance(outline, dict):
        return {key: put_together(each, value_of) for key, each in outline.items()}
    return type(outline)(put_together(each, value_of) for each in outline)


def keys_in(outline: Any) -> list[str]:
    return list(_leaves(outline))


def random_state() -> dict[str, Any]:
    """Of this process's global generators."""
    states = {
        name: random_streams.as_plain(random_streams.state_of(each)) for name, each in random_streams.with_global()
    }
    return states | ({"cuda": torch.cuda.get_rng_state().tolist()} if torch.cuda.is_initialized() else {})


def set_random_state(states: dict[str, Any]) -> None:
    generators = random_streams.with_global()
    random_streams.set_states(generators, [states[name] for name, _ in generators])
    if "cuda" in states and distributed.device().type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(states["cuda"], dtype=torch.uint8, device="cpu"), distributed.device())


def _check(name: str, obj: Any) -> None:
    if isinstance(obj, type):
        raise TypeError(f"`{name}` is the class {obj.__name__}. Pass an instance of it.")
    if isinstance(obj, torch.utils.data.DataLoader) and not _is_stateful(obj):
        raise TypeError(f"`{name}` cannot tell its position. Use nbddp.DataLoader in its place, or leave it out.")
    if not (_is_stateful(obj) or isinstance(obj, (torch.Tensor, dict, list, *random_streams.KINDS))):
        raise TypeError(
            f"`{name}` is of type {type(obj).__name__}, which cannot be restored in place. Pass an object with "
            f'state_dict() and load_state_dict(), or keep it in a dict, as in `counters={{"{name}": {name}}}`.'
        )
    if isinstance(obj, dict | list) and (held := next(filter(_is_stateful, _leaves(obj)), None)) is not None:
        raise TypeError(f"`{name}` holds a {type(held).__name__}. Pass that by itself, under a name of its own.")
    if getattr(obj, "_metadata", None) is not None and isinstance(obj, dict):
        raise TypeError(f"`{name}` is a model's state_dict(). Pass the model itself.")
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    if isinstance(obj, torch.nn.Module) and any(isinstance(each, fsdp) for each in obj.modules()):
        raise TypeError(f"`{name}` is under FullyShardedDataParallel, which is not supported. Use fully_shard.")
    if torch_sharded.is_zero(obj) and torch_sharded.steps_in_backward(obj):
        raise TypeError(f"`{name}` has no state that can be saved. Make it without overlap_with_ddp.")


def _is_stateful(obj: Any) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def _plain_key(module: Any, key: str) -> str:
    """Without the parts that wrappers inside the model add."""
    if "module." not in key and "_orig_mod." not in key:
        return key
    parts = []
    for part in key.split("."):
        module = torch_compile.uncompiled(module)
        if part != "_orig_mod":
            parts += [] if part == "module" and isinstance(module, DistributedDataParallel) else [part]
            module = getattr(module, part, None)
    return ".".join(parts)


def _leaves(state: Any) -> Iterator[Any]:
    if type(state) in _CONTAINERS:
        for each in state.values() if isinstance(state, dict) else state:
            yield from _leaves(each)
    else:
        yield state


def _numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_numbers, value))
    if torch.is_tensor(value) and not value.ndim:
        return value.item()
    return value if isinstance(value, int | float) else None
