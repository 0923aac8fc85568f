"""Private names of torch.compile."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from .registry import Feature

TRACE_RULES = "torch._dynamo.trace_rules"
# What DistributedDataParallel and the optimizers import at their first use, which takes seconds.
SLOW_IMPORTS = ("torch._dynamo", "torch.profiler._cupti_monitor")
_EVAL_FRAME = "torch._dynamo.eval_frame"

UNWRAPPING = Feature(
    "unwrapping compiled code",
    "Compiled models and functions may fail to be sent or pulled. Send the uncompiled ones.",
    needs=[f"{_EVAL_FRAME}:OptimizedModule._orig_mod"],
)
SKIPPING = Feature(
    "hiding from the compiler",
    "torch.compile may trace nbddp's own code, which makes compiling slower.",
    needs=[f"{TRACE_RULES}:SKIP_DIRS", f"{TRACE_RULES}:_recompile_re"],
)


def uncompiled(module: Any) -> Any:
    # The probe would import the compiler, and nothing has been compiled before that.
    wrapper = getattr(sys.modules.get(_EVAL_FRAME), "OptimizedModule", ())
    return getattr(module, "_orig_mod", module) if issubclass(type(module), wrapper) and UNWRAPPING.is_on else module


def compiled_function_parts(function: Any) -> tuple[Any, Any] | None:
    """The decorator that compiled this function and the function under it, or None for any other."""
    if function.__globals__.get("__name__") != _EVAL_FRAME or not UNWRAPPING.is_on:
        return None
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    inner = getattr(function, "_torchdynamo_orig_callable", None)
    return (closure["self"].cell_contents, inner) if "self" in closure and inner is not None else None


def clear_rule_caches() -> None:
    """As `init_process_group` does, which then finds them empty."""
    getattr(sys.modules.get(TRACE_RULES), "clear_lru_cache", lambda: None)()


@SKIPPING.or_else(None)
def hide_from_compiler(rules: Any, paths: Iterable[str]) -> None:
    """Have it leave these files and folders alone. `rules` is the module TRACE_RULES."""
    if new := [path for path in paths if path not in rules.SKIP_DIRS]:
        rules.SKIP_DIRS.extend(new)
        rules._recompile_re()
