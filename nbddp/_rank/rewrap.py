"""Keep DistributedDataParallel in step with a model whose parameters the kernel's edits have changed."""

from __future__ import annotations

from typing import Any

from .. import _log, _model_registry
from .._compat import torch_training
from .._fail_soft import fail_soft
from .._introspect import notebook
from .._serialization import tensors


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


def left_in_wrappers(name: str, old: object) -> list[str]:
    """A line for each other variable with a wrapper around the model that a push is about to replace."""
    variables = list(notebook.namespace().items()) if tensors.is_model(old) else []
    others = [
        key for key, value in variables if type(key) is str and key[:1] != "_" and key != name and value is not old
    ]
    return [
        f"`{key}` still wraps the earlier `{name}`. To train the new one, run `{key} = nbddp.wrap({name})` with %%ddp."
        for key in others
        if tensors.unwrapped(notebook.lookup(key)) is old
    ]


def _layout(ddp: Any) -> list[Any]:
    held = (*ddp.module.parameters(), *ddp.module.buffers())
    return [(id(each), each.requires_grad, each.shape, each.stride(), each.dtype) for each in held]
