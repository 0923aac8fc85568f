"""Move an optimizer's state to the GPU after its parameters, which `Module.to` does not do.

Nothing announces a move. So an optimizer that has state for parameters on the CPU is looked at in `wrap` and before
each of its steps, until they have moved.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ._introspect import heap

# By a group's index and a key of its options or its parameters' state: whether that belongs on their device.
Layout = dict[tuple[int, Any], bool]

# torch's optimizers keep these on the CPU, unless they are fused, capturable or ASGD.
_COUNTERS = ("step", "mu_product")


@dataclass
class _Pending:
    # The ids of the parameters whose state has yet to follow them.
    weights: set[int] = field(default_factory=set)
    layout: Layout = field(default_factory=dict)


_pending: weakref.WeakKeyDictionary[Any, _Pending] = weakref.WeakKeyDictionary()


def has_state(obj: object) -> bool:
    """Whether it is an optimizer with state of its own, which accelerate's wrapper is not."""
    import torch

    return issubclass(type(obj), torch.optim.Optimizer) and vars(obj).keys() >= {"state", "param_groups"}


def layout_of(optimizer: Any) -> Layout:
    """Where it keeps its tensors while its parameters are on a GPU, as far as that has been seen."""
    pending = _pending.get(optimizer) or _Pending()
    layout = dict(pending.layout)
    for index, group, weight in _weights(optimizer):
        if not weight.is_cpu and id(weight) not in pending.weights:
            for key, value in (*_options(group), *_state(optimizer, weight).items()):
                if tensors := tensors_in(value):
                    layout[index, key] = not all(tensor.is_cpu for tensor in tensors)
    return layout


def note_arrival(optimizer: Any, layout: Layout) -> None:
    """It has come from another process. Its parameters may have come earlier, and be on the GPU by now."""
    weights = {id(weight) for _, _, weight in _weights(optimizer) if _state(optimizer, weight)}
    _pending[optimizer] = _Pending(weights, layout)
    _follow(optimizer)
    if optimizer in _pending:
        _watch_steps()


def follow_moved(weights: Iterable[Any]) -> None:
    """These parameters have just left the CPU. Move their state, and any other that is due."""
    import torch

    if moved := set(map(id, weights)):
        # A parameter does not know its optimizers.
        for optimizer in filter(has_state, heap.instances(torch.optim.Optimizer)):
            if own := moved.intersection(map(id, optimizer.state)):
                _pending.setdefault(optimizer, _Pending()).weights |= own
    for optimizer in list(_pending):
        _follow(optimizer)


@functools.cache
def _watch_steps() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def before_step(optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and optimizer in _pending:
            _follow(optimizer)

    register_optimizer_step_pre_hook(before_step)


def _follow(optimizer: Any) -> None:
    pending = _pending[optimizer]
    moved = [each for each in _weights(optimizer) if not each[2].is_cpu and id(each[2]) in pending.weights]
    # Without a layout, nothing but its code shows that an optimizer keeps its state on the CPU on purpose.
    offloads = bool(moved) and _names_the_cpu(type(optimizer))
    for index, group, weight in moved:
        state = _state(optimizer, weight)
        for key, value in state.items():
            if pending.layout.get((index, key), not offloads and _is_usually_on_gpu(optimizer, group, key)):
                state[key] = _moved(value, weight.device)
        for key, value in _options(group):
            for tensor in tensors_in(value) if pending.layout.get((index, key)) else ():
                # In place, since the user may hold a learning rate in order to change it.
                tensor.data = tensor.to(weight.device)
        pending.weights.discard(id(weight))
    if not pending.weights:
        del _pending[optimizer]


def _is_usually_on_gpu(optimizer: Any, group: dict[str, Any], key: object) -> bool:
    import torch

    is_special = group.get("fused") or group.get("capturable") or isinstance(optimizer, torch.optim.ASGD)
    return key not in _COUNTERS or bool(is_special)


def _weights(optimizer: Any) -> Iterator[tuple[int, dict[str, Any], Any]]:
    return ((index, group, weight) for index, group in enumerate(optimizer.param_groups) for weight in group["params"])


def _state(optimizer: Any, weight: Any) -> dict[Any, Any]:
    state = optimizer.state.get(weight)
    return state if isinstance(state, dict) else {}


def _options(group: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in group.items() if key not in ("params", "param_names")]


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if hasattr(value, "is_cpu") else []


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            value[key] = _moved(value[key], device)
    elif isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(item, device) for item in value)
    elif getattr(value, "is_cpu", False):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    return value


def _names_the_cpu(kind: type) -> bool:
    """Whether its methods do, apart from those that it has from torch.optim."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.optim.")]
    methods = [inspect.unwrap(each) for base in own for each in vars(base).values() if inspect.isfunction(each)]
    codes = [method.__code__ for method in methods if hasattr(method, "__code__")]
    for code in codes:
        if {"cpu", "pin_memory"} & {*code.co_names, *code.co_consts}:
            return True
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return False
