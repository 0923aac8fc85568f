"""Multi-process PyTorch in a Jupyter notebook. Start with `%load_ext nbddp`."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._errors import NbddpError, RankDied, RankError, RankTimeout, SendError

if _TYPE_CHECKING:
    from ._doctor.case import DoctorWarning
    from ._group.group import Group, launch
    from ._loader.loader import DataLoader
    from ._notebook.extension import load_ipython_extension as load_ipython_extension
    from ._notebook.extension import unload_ipython_extension as unload_ipython_extension
    from ._reduce import reduce
    from ._ship.stock import disable, enable
    from ._training import device, local_rank, rank, world_size, wrap
    from ._watch.api import findings, history, log, progress

__all__ = [
    "DataLoader",
    "DoctorWarning",
    "Group",
    "NbddpError",
    "RankDied",
    "RankError",
    "RankTimeout",
    "SendError",
    "device",
    "disable",
    "enable",
    "findings",
    "history",
    "launch",
    "local_rank",
    "log",
    "progress",
    "rank",
    "reduce",
    "world_size",
    "wrap",
]

# Every spawned worker imports this package, so a name costs nothing until it is used.
_HOMES = {
    "._doctor.case": ("DoctorWarning",),
    "._group.group": ("Group", "launch"),
    "._loader.loader": ("DataLoader",),
    "._notebook.extension": ("load_ipython_extension", "unload_ipython_extension"),
    "._reduce": ("reduce",),
    "._ship.stock": ("disable", "enable"),
    "._training": ("device", "local_rank", "rank", "world_size", "wrap"),
    "._watch.api": ("findings", "history", "log", "progress"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(_import_module(module, __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
