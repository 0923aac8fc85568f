"""Private names of torch's, for torch.compile."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

TRACE_RULES = "torch._dynamo.trace_rules"
# What DistributedDataParallel and the optimizers import at their first use, which takes seconds.
SLOW_IMPORTS = ("torch._dynamo", "torch.profiler._cupti_monitor")


def uncompiled(module: Any) -> Any:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return module._orig_mod if frames and isinstance(module, frames.OptimizedModule) else module


def compiled_function_parts(function: Any) -> tuple[Any, Any] | None:
    """The decorator that compiled this function and the function under it, or None for any other."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "self" not in closure or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    return closure["self"].cell_contents, function._torchdynamo_orig_callable


def hide_from_compiler(rules: Any, paths: Iterable[str]) -> None:
    """Have it leave these files and folders alone. `rules` is the module TRACE_RULES."""
    if new := [path for path in paths if path not in rules.SKIP_DIRS]:
        rules.SKIP_DIRS.extend(new)
        rules._recompile_re()
