"""Move an optimizer's state to the GPU after its parameters, which `Module.to` does not do.

Nothing announces a move. So an optimizer that has state for parameters on the CPU is looked at in `wrap` and before
each of its steps, until they have moved.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import _model_registry
from ._introspect import bytecode
from ._model_registry import has_state as has_state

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
        from ._step_hooks import step_hooks  # It imports torch.

        if _follow not in step_hooks().on_call:
            step_hooks().on_call.append(_follow)


def follow_moved(weights: Iterable[Any]) -> None:
    """These parameters have just left the CPU. Move their state, and any other that is due."""
    if moved := set(map(id, weights)):
        # A parameter does not know its optimizers.
        for optimizer in _model_registry.optimizers():
            if own := moved.intersection(map(id, optimizer.state)):
                _pending.setdefault(optimizer, _Pending()).weights |= own
    for optimizer in list(_pending):
        _follow(optimizer)


def _follow(optimizer: Any) -> None:
    if not _pending or (pending := _pending.get(optimizer)) is None:
        return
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
    uses = [bytecode.uses(method.__code__) for method in bytecode.methods(kind, skip="torch.optim.")]
    return any({"cpu", "pin_memory"} & (each.attributes | each.strings) for each in uses)
