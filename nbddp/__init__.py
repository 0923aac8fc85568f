"""Multi-process PyTorch in a Jupyter notebook. Start with `%load_ext nbddp`."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._compat import old_pickles as _old_pickles
from ._introspect import heap as _heap
from .errors import NbddpError, RankDied, RankError, RankTimeout, SendError

if _TYPE_CHECKING:
    from ._checkpoint.registration import checkpoint
    from ._data.gathering import gather
    from ._data.loader import DataLoader
    from ._ipython.extension import load_ipython_extension as load_ipython_extension
    from ._ipython.extension import unload_ipython_extension as unload_ipython_extension
    from ._monitor.api import findings, history, ignore, log, progress
    from ._monitor.doctor.case import DoctorWarning
    from ._multiprocessing.pickling import disable, enable
    from .distributed import device, local_rank, rank, reduce, world_size, wrap
    from .group import Group, launch

__all__ = [
    "DataLoader",
    "DoctorWarning",
    "Group",
    "NbddpError",
    "RankDied",
    "RankError",
    "RankTimeout",
    "SendError",
    "checkpoint",
    "device",
    "disable",
    "enable",
    "findings",
    "gather",
    "history",
    "ignore",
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
    "._checkpoint.registration": ("checkpoint",),
    "._data.gathering": ("gather",),
    "._data.loader": ("DataLoader",),
    "._ipython.extension": ("load_ipython_extension", "unload_ipython_extension"),
    "._monitor.api": ("findings", "history", "ignore", "log", "progress"),
    "._monitor.doctor.case": ("DoctorWarning",),
    "._multiprocessing.pickling": ("disable", "enable"),
    ".distributed": ("device", "local_rank", "rank", "reduce", "world_size", "wrap"),
    ".group": ("Group", "launch"),
}

_old_pickles.install()


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            # Imports free little, and one full collection takes as long as all of ours once torch is loaded.
            with _heap.without_collections():
                value = globals()[name] = getattr(_import_module(module, __name__), name)
            # Pickles then hold the public name, which stays valid when the code moves.
            value.__module__ = __name__
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("_") or "ipython" in name)})
