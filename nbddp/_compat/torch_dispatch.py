"""Make collectives raise in one thread, with a mode of torch's dispatcher."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .registry import Feature

COLLECTIVE_GUARD = Feature(
    "collective guard",
    "An exception that holds a sharded tensor can leave its rank waiting for the others.",
    needs=["torch.utils._python_dispatch:TorchDispatchMode"],
)
_NAMESPACES = frozenset({"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"})


@contextlib.contextmanager
def refusing_collectives() -> Iterator[list[str]]:
    """Yields the names of those that were refused."""
    refused: list[str] = []
    with _refusing_mode(refused):
        yield refused


@COLLECTIVE_GUARD.or_else(contextlib.nullcontext())
def _refusing_mode(refused: list[str]) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if operator.namespace in _NAMESPACES:
                refused.append(str(operator))
                raise RuntimeError(f"{operator} cannot run on one rank alone.")
            # A subclass such as DTensor goes first, so that the operators which it calls come here too.
            if any(cls.__name__ not in ("Tensor", "Parameter") for cls in types):
                return NotImplemented
            return operator(*args, **kwargs or {})

    return Refusing()
