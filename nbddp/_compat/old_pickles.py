"""Load pickles and checkpoints from nbddp's first release, which name modules that have moved since."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Each had some of the public names, or of those below. Newer pickles name `nbddp` itself, so this need not grow.
_OLD_MODULES = (
    *("_doctor.case", "_errors", "_group.group", "_loader.epochs", "_loader.loader", "_loader.samplers"),
    *("_notebook.extension", "_reduce", "_ship.stock", "_training", "_watch.api"),
)
_PRIVATE_NAMES = {
    "Epochs": ("nbddp._data.epochs", "EpochCounter"),
    "_OurEpoch": ("nbddp._data.samplers", "AssignedEpoch"),
    "Finding": ("nbddp._monitor.doctor.case", "Finding"),
    "_Progress": ("nbddp._monitor.api", "_Progress"),
    "OptionError": ("nbddp.errors", "OptionError"),
}


class _OldModules:
    """Last in `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if path is None or not any(f"nbddp.{old}.".startswith(f"{name}.") for old in _OLD_MODULES):
            return None
        return import_module("importlib.machinery").ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find


def install() -> None:
    sys.meta_path.append(_OldModules())


def _find(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    module, name = _PRIVATE_NAMES.get(name, ("nbddp", name))
    return getattr(import_module(module), name)
