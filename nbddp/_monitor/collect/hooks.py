"""Install the hooks through which loaders and optimizers are watched, as each library is imported."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from ..._compat import torch_compile, torch_loader
from ..._fail_soft import fail_soft
from .. import current
from . import loader_hooks

# What runs inside a user's loop on our behalf, relative to the package.
UNCOMPILED = (
    *("_compat", "_data", "_introspect", "_process", "_serialization", "_fail_soft.py", "_log.py"),
    *("_rank/step_boundaries.py", "_rank/gpu.py", "_rank/debugging", "_checkpoint"),
)

# Of the optimizer hooks. None while nothing is to be watched, and empty until torch is imported.
_handles: list[Any] | None = None


def install() -> None:
    global _handles
    if _handles is None:
        _handles = []
        on_import("torch", _watch_torch)
        on_import("nbddp._data.loader", loader_hooks.watch_own_loader)
        hide_from_compiler()


def uninstall() -> None:
    global _handles
    handles, _handles = _handles, None
    for handle in handles or ():
        handle.remove()
    torch_loader.WATCHING.unpatch()


def on_import(name: str, watch: Callable[[Any], None]) -> None:
    """Call `watch` with the module, now if it is imported and else when it is. The import succeeds regardless."""

    def hook(module: Any) -> None:
        with fail_soft(f"watch {name}"):
            watch(module)

    wrapt.register_post_import_hook(hook, name)


@functools.cache
def hide_from_compiler() -> None:
    """A compiled function that loops over a loader, or logs, would have it trace all that we do for that."""
    here = Path(__file__)
    # Not this file: a compiled optimizer step must be able to pass through our hook.
    paths = [path for path in here.parents[1].rglob("*.py") if path != here]
    paths += [here.parents[2] / name for name in UNCOMPILED]
    on_import(
        torch_compile.TRACE_RULES, lambda rules: torch_compile.hide_from_compiler(rules, map(Path.as_posix, paths))
    )


def _watch_torch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    # Not those of nbddp._step_hooks, which stay after unloading, would swallow a DoctorWarning that a filter has made
    # an error, and report a compiled step only later, when its gradients may be gone.
    def on_step(finished: bool, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and (seen := current.observation()) and seen.doctor:
            seen.step_guard(seen.stepped, optimizer, finished)

    # The extension may have been unloaded, or loaded twice, before torch was imported.
    if _handles == []:
        _handles.append(register_optimizer_step_pre_hook(functools.partial(on_step, False)))
        _handles.append(register_optimizer_step_post_hook(functools.partial(on_step, True)))
        loader_hooks.watch_stock_loader()
