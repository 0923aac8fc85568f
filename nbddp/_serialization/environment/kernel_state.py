"""The kernel's state that is in no variable: environment, folder, torch's settings, seeds, logging and modules.

Only changes are sent, so a setting made in the ranks stays until the kernel's own changes.
"""

from __future__ import annotations

import functools
import importlib
import operator
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ... import distributed
from ..._introspect import user_modules
from . import logging_setup, module_locations, module_settings, seeds
from .seeds import Seeds

# A getter and a setter.
_Setting = tuple[Callable[[], object], Callable[[Any], object]]
# In the order in which they are set. The newer precision switches come last, since the older set them too.
_BACKEND_SETTINGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
)


@dataclass(frozen=True)
class KernelState:
    """The state at one moment, or the parts of it that have changed. The others are then empty or None."""

    environment: dict[str, str] = field(default_factory=dict, repr=False)
    folder: str | None = None
    path: tuple[str, ...] | None = None
    torch: dict[str, object] = field(default_factory=dict)
    seeds: Seeds = field(default_factory=dict)
    logging: tuple[Any, ...] = ()
    locations: module_locations.Locations | None = None
    settings: module_settings.Settings = field(default_factory=dict, repr=False)
    # Only for workers: torchrun's variables in a kernel that is no rank.
    stale: distributed.RankVariables | None = None
    # Only in changes: the environment variables that were removed, and the modules that were reloaded.
    unset: frozenset[str] = frozenset()
    reloads: user_modules.Reloads | None = None
    # On another machine: the folder with the copies of the user's modules, if those have changed.
    mirror: str | None = None

    @property
    def seeding(self) -> tuple[int, int] | None:
        """torch's, which is also the loaders'."""
        return self.seeds.get("torch")


Changes = KernelState


def capture(
    environment: dict[str, str], group_seeds: seeds.GroupSeeds, recent: KernelState | None = None
) -> KernelState:
    """This process's state, for a group that follows these environment variables.

    What is slow to read is taken from a `recent` one, since which no cell has run any code here.
    """
    return KernelState(
        environment,
        working_folder(),
        _path(),
        recent.torch if recent else _read_settings(),
        group_seeds.take(),
        recent.logging if recent else logging_setup.capture(),
        module_locations.capture() or None,
        module_settings.capture(for_ranks=True),
    )


def capture_for_children() -> KernelState:
    """What a fork inherits, and multiprocessing does not give a fresh interpreter."""
    locations, settings = module_locations.capture() or None, module_settings.capture()
    return KernelState(locations=locations, settings=settings, stale=distributed.stale_variables())


def capture_for_workers() -> KernelState:
    """What the stock loader's workers would pick up by starting anew."""
    dtype = {"dtype": _settings()["dtype"][0]()}
    return replace(
        capture_for_children(), environment=dict(os.environ), folder=working_folder(), path=_path(), torch=dtype
    )


def changes(old: KernelState, new: KernelState, reloads: user_modules.Reloads | None = None) -> Changes:
    if old == new:
        return Changes(reloads=reloads)
    return Changes(
        dict(new.environment.items() - old.environment.items()),
        new.folder if new.folder != old.folder else None,
        new.path if new.path != old.path else None,
        {name: value for name, value in new.torch.items() if value != old.torch.get(name) and value is not None},
        dict(new.seeds.items() - old.seeds.items()),
        tuple(setting for setting in new.logging if setting not in old.logging),
        (new.locations or {}) if new.locations != old.locations else None,
        dict(new.settings.items() - old.settings.items()) if new.settings != old.settings else {},
        new.stale if new.stale != old.stale else None,
        frozenset(old.environment.keys() - new.environment.keys()),
        reloads,
    )


def follow(changes: Changes, rank: int) -> None:
    for name in changes.unset:
        os.environ.pop(name, None)
    os.environ.update(changes.environment)
    if changes.folder:
        os.chdir(changes.folder)
    if changes.path is not None:
        sys.path[:] = changes.path
        importlib.invalidate_caches()
    if changes.torch:
        _follow_settings(changes.torch)
    if changes.seeds:
        seeds.derive(changes.seeds, rank)
    if changes.stale:
        distributed.ignore_variables(changes.stale)
    for each in changes.logging:
        logging_setup.follow(each)
    if changes.locations is not None:
        module_locations.follow(changes.locations)
    if changes.mirror:
        user_modules.relocate(changes.mirror)
    if changes.reloads:
        user_modules.reload(changes.reloads)
    module_settings.follow(changes.settings, changes.reloads.names if changes.reloads else ())


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def _path() -> tuple[str, ...]:
    return tuple(map(str, sys.path))


def _read_settings() -> dict[str, object]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {name: _read(get) for name, (get, _) in _settings().items()}


def _follow_settings(wanted: dict[str, object]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, value in wanted.items():
            get, set_ = _settings()[name]
            if _read(get) != value:  # Read only now, since setting one can set others.
                set_(value)


def _read(get: Callable[[], object]) -> object:
    # Older versions lack some settings, and newer ones refuse the old getters once the new setters were used.
    try:
        return get()
    except (AttributeError, RuntimeError):
        return None


@functools.cache
def _settings() -> dict[str, _Setting]:
    import torch

    def backend(path: str) -> _Setting:
        owner, _, name = f"backends.{path}".rpartition(".")
        find_owner = functools.partial(operator.attrgetter(owner), torch)
        return lambda: getattr(find_owner(), name), lambda value: setattr(find_owner(), name, value)

    handles = torch.utils.hooks.RemovableHandle
    return {
        # A module keeps its hooks by number, and a new hook must not take the number of one that was sent.
        "hook id": (lambda: handles.next_id, lambda least: setattr(handles, "next_id", max(handles.next_id, least))),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda mode: torch.set_anomaly_enabled(*mode),
        ),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (
            torch.get_deterministic_debug_mode,
            lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
        ),
        **{path: backend(path) for path in _BACKEND_SETTINGS},
    }
