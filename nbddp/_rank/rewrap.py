"""Keep DistributedDataParallel in step with a model whose parameters the kernel's edits have changed."""

from __future__ import annotations

from typing import Any

from .. import _log, _model_registry
from .._compat import torch_training
from .._fail_soft import fail_soft


class WrappedModels:
    """Made before the edits."""

    def __init__(self) -> None:
        self._before: dict[Any, list[Any]] = {}
        self._tensors: dict[int, Any] = {}
        with fail_soft("look at the wrapped models"):
            for ddp in list(_model_registry.wrappers):
                self._before[ddp] = _layout(ddp)
                self._tensors |= {id(each): each for each in (*ddp.module.parameters(), *ddp.module.buffers())}

    def holds(self, tensor: object) -> bool:
        """Such a tensor must stay on its wrapper's device."""
        return id(tensor) in self._tensors

    def follow_changes(self) -> None:
        """A reducer would wait for a parameter that is frozen or gone, and would not average a new one's gradient."""
        for ddp, before in self._before.items():
            with fail_soft("fit a wrapper to its changed model. Wrap the model again before you train it"):
                if _layout(ddp) != before and any(weight.requires_grad for weight in ddp.module.parameters()):
                    _log.debug("rebuilding the reducer of a %s", type(ddp.module).__name__)
                    torch_training.drop_reducer(ddp, {})
                    if not ddp.is_multi_device_module:
                        ddp.module.to(ddp.device)
                    torch_training.list_parameters_again(ddp)
                    torch_training.build_reducer(ddp)
                    if model := _model_registry.models.get(id(ddp.module)):
                        model.list_tensors(ddp)


def _layout(ddp: Any) -> list[Any]:
    tensors = (*ddp.module.parameters(), *ddp.module.buffers())
    return [(id(each), each.requires_grad, each.shape, each.stride(), each.dtype) for each in tensors]
