"""The insides of IPython's %autoreload."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from .registry import Feature

AUTORELOAD = Feature(
    "autoreload",
    "%autoreload no longer reaches modules that only the ranks have imported.",
    # The extension itself, with its `_reloader`, is checked on use: it cannot always be imported (see `superreload`).
    needs=["IPython.core.magic:MagicsManager.registry"],
)

_old_objects: dict[Any, Any] = {}


def is_loaded(shell: Any) -> bool:
    return shell is not None and "AutoreloadMagics" in getattr(shell.magics_manager, "registry", ())


def reloads_all(shell: Any) -> bool:
    """Whether `%autoreload 2` is in force."""
    return is_loaded(shell) and _reloads_all(shell)


def superreload(module: ModuleType) -> None:
    """Reload it, and give existing objects the new code."""
    upgrade = _superreload()
    upgrade(module, importlib.reload, _old_objects) if upgrade else importlib.reload(module)


@AUTORELOAD.or_else(False)
def _reloads_all(shell: Any) -> bool:
    reloader = shell.magics_manager.registry["AutoreloadMagics"]._reloader
    return bool(reloader.enabled and reloader.check_all)


@AUTORELOAD.or_else(None)
def _superreload() -> Any:
    # IPython 7 takes `reload` from `imp`, which Python 3.12 dropped. Whoever has %autoreload there has a stand-in
    # for it in the kernel, and perhaps only there.
    imp = sys.modules.setdefault("imp", importlib)
    try:
        return importlib.import_module("IPython.extensions.autoreload").superreload
    finally:
        if imp is importlib:
            del sys.modules["imp"]
