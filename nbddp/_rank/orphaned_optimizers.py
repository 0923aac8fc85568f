"""Find optimizers that a send has cut off from their model. They would step, and train nothing."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from .. import _model_registry
from .._introspect import notebook, objects

_MOST_PARTS = 64


def find_orphans(read: Collection[str], received: set[str]) -> Iterator[str]:
    """A line for each optimizer among `read` whose weights look like a model's, but are no variable's."""
    optimizers, models = _variables_of(torch.optim.Optimizer, read), _variables_of(torch.nn.Module, read)
    if not optimizers or not models:
        return
    values = [value for name, value in list(notebook.namespace().items()) if type(name) is str and name[:1] != "_"]
    near = {id(part.obj): part.obj for value in values for part in objects.walk(value, _first_parts, depth=2)}
    modules = [obj for obj in near.values() if issubclass(type(obj), torch.nn.Module)]
    owned = near.keys() | {id(part.obj) for module in modules for part in objects.walk(module, _parts_of_model)}
    for name, optimizer in optimizers.items():
        loose = {w.shape for group in optimizer.param_groups for w in group["params"] if id(w) not in owned}
        for model_name, model in models.items() if loose else ():
            weights = list(model.parameters()) if received & {name, model_name} else []
            if loose <= {weight.shape for weight in weights} and not _model_registry.updates(optimizer, weights):
                yield (
                    f"`{name}` holds weights of another copy of `{model_name}`, so its steps will not train those of "
                    f"this one. Make `{name}` again, and in future pull and push the two together."
                )
                break


def _variables_of(kind: type, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if name[:1] != "_" and issubclass(type(value := notebook.lookup(name)), kind)}


def _first_parts(obj: object) -> Iterable[tuple[objects.Step, object]]:
    is_closed = issubclass(type(obj), torch.optim.Optimizer | torch.nn.Module)
    return () if is_closed else itertools.islice(objects.parts(obj), _MOST_PARTS)


def _parts_of_model(obj: object) -> Iterable[tuple[objects.Step, object]]:
    """Leads to its weights without calling `parameters()`, which is the user's code."""
    return objects.parts(obj) if issubclass(type(obj), torch.nn.Module | dict) else ()
