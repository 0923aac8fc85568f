"""What nbddp knows about the insides of pydantic."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .registry import Feature

_NAMESPACES = "pydantic._internal._namespace_utils"

RESOLVERS = Feature(
    "sending validated functions",
    "A function under `validate_call` cannot be sent. Define it in the process that calls it.",
    needs=[f"{_NAMESPACES}:NsResolver", f"{_NAMESPACES}:NamespacesTuple"],
)


def is_resolver(kind: type) -> bool:
    """Whether its objects hold all the globals around a function, to look up the names in its annotations."""
    return kind.__module__ == _NAMESPACES and kind.__name__ == "NsResolver" and RESOLVERS.is_on


@RESOLVERS.or_else(None)
def notebook_resolver() -> Any:
    module = importlib.import_module(_NAMESPACES)
    return module.NsResolver(module.NamespacesTuple(vars(sys.modules["__main__"]), {}))
