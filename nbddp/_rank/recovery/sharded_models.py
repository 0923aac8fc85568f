"""Take FSDP's models out of the pass that a fault has cut short, and refuse sharded models that cannot go on."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from ... import _model_registry
from ..._compat import torch_fsdp, torch_sharded, torch_training
from ..._fail_soft import fail_soft
from ..._monitor.collect import labels
from ...errors import NbddpError
from . import sharded_steps, spoiled

_UNKNOWN_FSDP = (
    "{0} cannot be used after a fault, since nbddp could not reset its FSDP state. "
    "Shard a new model, and load into it a checkpoint, or what `%ddp pull` brings of this one."
)
_OVERLAPPED = (
    "{0} cannot be used after a fault, since its ZeroRedundancyOptimizer has overlap_with_ddp=True. "
    "Its weights are kept: wrap its `module` again, and make a new optimizer."
)

# The models and optimizers that have a hook which refuses them.
_refused: weakref.WeakSet[Any] = weakref.WeakSet()


def reset() -> list[str]:
    """On each rank by itself. Returns a line for each model that this fault has put beyond use."""
    modules, lost = _model_registry.modules(), []
    fsdp2, fsdp1 = torch_fsdp.under_fsdp2(modules), torch_fsdp.under_fsdp1(modules)
    for found, reset_all in ((fsdp2, torch_fsdp.reset_fsdp2), (fsdp1, torch_fsdp.reset_fsdp1)):
        is_reset = not found
        with fail_soft("reset FSDP's state"):
            is_reset = is_reset or reset_all(found)
        if not is_reset:
            with fail_soft("put a model's shards back in place"):
                for module in found if found is fsdp2 else ():
                    module.reshard()
            lost += [(module, _UNKNOWN_FSDP) for module in _model_registry.sharded(found)]
    # Its shares follow the buckets of the reducer, which a recovery replaces.
    for zero in filter(torch_sharded.is_zero, _model_registry.optimizers()):
        for model in _model_registry.models.values() if torch_sharded.steps_in_backward(zero) else ():
            is_hooked = (wrapper := model.wrapper()) is not None and torch_training.has_comm_hook(wrapper)
            lost += [(wrapper, _OVERLAPPED)] if is_hooked and _model_registry.updates(zero, model.weights) else []
    return [_refuse_for_good(module, why.format(_name_of(module))) for module, why in lost if module not in _refused]


def refuse_spoiled() -> None:
    """A shard has no replica to be copied from, and its garbage would spread to all the others in one step."""
    for model in _model_registry.sharded(_model_registry.modules()):
        # Ahead of the hooks that call collectives.
        _refuse_while_spoiled(model, functools.partial(model.register_forward_pre_hook, prepend=True))
    for optimizer in filter(sharded_steps.follows, _model_registry.optimizers()):
        _refuse_while_spoiled(optimizer, optimizer.register_step_pre_hook)


def _refuse_for_good(module: Any, line: str) -> str:
    def refuse(*_: object) -> None:
        raise NbddpError(line)

    module.register_forward_pre_hook(refuse, prepend=True)
    _refused.add(module)
    return line


def _refuse_while_spoiled(holder: Any, register: Any) -> None:
    if holder not in _refused and spoiled.reason(holder):
        register(UseGuard())
        _refused.add(holder)


class UseGuard:
    """A hook that raises for as long as its model or optimizer is spoiled.

    It stays afterwards, since an optimizer's hooks cannot be removed while they run. A copy of it does nothing.
    """

    def __init__(self, is_armed: bool = True) -> None:
        self._is_armed = is_armed

    def __call__(self, used: Any, *_: object) -> None:
        if self._is_armed:
            spoiled.refuse(used, _name_of(used))
            _refused.discard(used)
            self._is_armed = False

    def __reduce__(self) -> Any:
        return UseGuard, (False,)


def _name_of(holder: Any) -> str:
    names = labels.variables(lambda value: value is holder)
    return f"`{names[0]}`" if names else f"This {type(holder).__name__}"
