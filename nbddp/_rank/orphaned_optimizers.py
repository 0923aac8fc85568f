"""Find optimizers that a delivery has cut off from their model. They would step, and train nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._introspect import notebook

_MOST_LOOKED_AT = 64


def find_orphans(read: Iterable[str], delivered: set[str]) -> list[str]:
    """A line for each optimizer among `read` whose weights look like a model's, but are no variable's."""
    values = {name: value for name, value in notebook.namespace().items() if name[:1] != "_"}
    optimizers = {name: values[name] for name in read if isinstance(values.get(name), torch.optim.Optimizer)}
    if not optimizers:
        return []
    owned = {id(weight) for value in values.values() for weight in _weights_in(value)}
    models = {name: values[name] for name in read if isinstance(values.get(name), torch.nn.Module)}
    lines = []
    for name, optimizer in optimizers.items():
        loose = [w for group in optimizer.param_groups for w in group["params"] if id(w) not in owned]
        for model_name, model in models.items() if loose else ():
            shapes = {weight.shape for weight in model.parameters()}
            if delivered & {name, model_name} and all(weight.shape in shapes for weight in loose):
                lines.append(
                    f"`{name}` holds weights of another copy of `{model_name}`, so its steps will not train those of "
                    f"this one. Make `{name}` again, and in future pull and push the two together."
                )
                break
    return lines


def _weights_in(value: Any, depth: int = 2) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, torch.optim.Optimizer | type | type(torch)):
        inner = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        for item in list(inner.values() if isinstance(inner, dict) else inner)[:_MOST_LOOKED_AT]:
            yield from _weights_in(item, depth - 1)
