"""The kernel's state that is in no variable: environment, folder, torch's settings, seed, logging and modules.

Only changes are sent, so a setting made in the ranks stays until the kernel's own changes.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..._introspect import user_modules
from . import logging_setup, seeds

# A getter and a setter.
_Setting = tuple[Callable[[], object], Callable[[Any], None]]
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
    # The seed, and how often one has been set: running `torch.manual_seed(0)` again is a change too.
    seeding: tuple[int, int] | None = None
    logging: tuple[Any, ...] = ()
    # Only in changes: the environment variables that were removed, and the modules that were reloaded.
    unset: frozenset[str] = frozenset()
    reloads: user_modules.Reloads | None = None
    # On another machine: the folder with the copies of the user's modules, if those have changed.
    mirror: str | None = None


Changes = KernelState


def capture(without: frozenset[str]) -> KernelState:
    """This process's state, less the environment variables that ranks have their own values of."""
    environment = {name: value for name, value in os.environ.items() if name not in without}
    settings = {name: _read(get) for name, (get, _) in _settings().items()}
    return KernelState(environment, working_folder(), _path(), settings, seeds.current(), logging_setup.capture())


def capture_for_workers() -> KernelState:
    """What the stock loader's workers would pick up by starting anew."""
    return KernelState(dict(os.environ), working_folder(), _path(), {"dtype": _settings()["dtype"][0]()})


def changes(old: KernelState, new: KernelState, reloads: user_modules.Reloads | None = None) -> Changes:
    return Changes(
        dict(new.environment.items() - old.environment.items()),
        new.folder if new.folder != old.folder else None,
        new.path if new.path != old.path else None,
        {name: value for name, value in new.torch.items() if value != old.torch.get(name) and value is not None},
        new.seeding if new.seeding != old.seeding else None,
        tuple(setting for setting in new.logging if setting not in old.logging),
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
    for name, setting in changes.torch.items():
        get, put = _settings()[name]
        if _read(get) != setting:
            put(setting)
    if changes.seeding:
        seeds.derive(changes.seeding[0], rank)
    for each in changes.logging:
        logging_setup.follow(each)
    if changes.mirror:
        user_modules.relocate(changes.mirror)
    if changes.reloads:
        user_modules.reload(changes.reloads)


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def _path() -> tuple[str, ...]:
    return tuple(map(str, sys.path))


def _read(get: Callable[[], object]) -> object:
    # Older versions lack some settings, and newer ones refuse the old getters once the new setters were used.
    with contextlib.suppress(AttributeError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return get()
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
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (
            torch.get_deterministic_debug_mode,
            lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
        ),
        **{path: backend(path) for path in _BACKEND_SETTINGS},
    }
