"""The seeds of torch, NumPy and `random`: notice each time that one is set, and derive a rank's streams from them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._compat import global_seeding, torch_seeding
from ..._fail_soft import fail_soft

# By stream: the seed, and a serial number, since setting the same seed again is a change too.
Seeds = Mapping[str, tuple[int, int]]

_STREAMS = ("torch", "numpy", "random")


@dataclass
class _Seed:
    value: int
    serial: int = field(default_factory=itertools.count().__next__)
    # Numbers the groups that use it.
    users: Iterator[int] = field(default_factory=itertools.count)


_thread = threading.local()
_seedings = 0
# The arguments of NumPy's and `random`'s last seeding, until a group uses it.
_pending: dict[str, tuple[Any, ...]] = {}
# What groups use now, and torch's seeding when that was decided.
_latest: dict[str, _Seed] = {}
_latest_for: tuple[int, int] | None = None
# In a rank, by stream: its own seed and the group's.
_derived: dict[str, tuple[int, int]] = {}


class GroupSeeds:
    """The first group to use a seed gets that seed, and each later one another that is derived from it.

    So repeated experiments differ, though nothing draws from the kernel's generators.
    """

    def __init__(self) -> None:
        self._seeds: dict[str, tuple[int, int]] = {}

    def take(self) -> Seeds:
        import numpy as np

        _settle()
        for stream, seed in _latest.items():
            if stream not in self._seeds or self._seeds[stream][1] != seed.serial:
                user = next(seed.users)
                later = int(np.random.SeedSequence(seed.value, spawn_key=[user]).generate_state(1, np.uint64)[0])
                self._seeds[stream] = later if user else seed.value, seed.serial
        return dict(self._seeds)


def current() -> tuple[int, int]:
    """torch's seed, and how often one has been set since the first call of this."""
    import torch

    _watch_torch()
    return torch.initial_seed(), _seedings


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For code whose seeding is undone afterwards."""
    before, _thread.is_uncounted = _is_uncounted(), True
    try:
        yield
    finally:
        _thread.is_uncounted = before


def watch() -> None:
    """Notice NumPy's and `random`'s seeds from now on."""
    global_seeding.on_each_seeding(_note)


def stop_watching() -> None:
    global _latest_for
    torch_seeding.SEEDING.unpatch()
    global_seeding.stop()
    _watch_torch.cache_clear()
    _latest_for = None


def derive(seeds: Seeds, rank: int) -> None:
    """Give this rank a stream of its own for each of these seeds."""
    from unittest import mock

    import numpy as np
    import torch

    setters: tuple[Any, ...] = (torch.manual_seed, np.random.seed, random.seed)
    # torch formats the stack for each type of device, and reading its source files is a tenth of a launch.
    with mock.patch.object(sys, "tracebacklimit", 0, create=True):
        for stream, (seed, _) in seeds.items():
            at = _STREAMS.index(stream)
            own = int(np.random.SeedSequence([seed, rank]).generate_state(3)[at])
            setters[at](own)
            _derived[stream] = own, seed


def before_derivation(seed: int) -> int:
    """If this rank's torch seed was derived, the one that all ranks have it from. Any other is returned as it is."""
    own, common = _derived.get("torch", (seed, seed))
    return common if seed == own else seed


def _settle() -> None:
    """A new seed of torch's is for all three streams, except those that were given another one along with it."""
    global _latest_for
    watch()
    now, before = current(), _latest_for
    if now != before:
        _latest_for = now
        _latest.update({stream: _Seed(now[0]) for stream in _STREAMS})
    for stream in _STREAMS[1:]:
        arguments = _pending.pop(stream, None)
        if arguments is None and (before or torch_seeding.was_seeded()):
            continue
        if not (now != before and arguments and type(arguments[0]) is int and arguments[0] == now[0]):
            with fail_soft(f"derive the ranks' seeds from {stream}'s"):
                _latest[stream] = _Seed(_first_draw(stream, arguments))


def _first_draw(stream: str, arguments: tuple[Any, ...] | None) -> int:
    """After a seeding with these arguments. Without them, from the present state, which may have been seeded unseen."""
    import numpy as np

    copy: Any = random.Random() if stream == "random" else np.random.RandomState()
    if arguments is not None:
        copy.seed(*arguments)
    elif stream == "random":
        copy.setstate(random.getstate())
    else:
        copy.set_state(np.random.get_state())
    return int(copy.random() * 2**53)


def _is_uncounted() -> bool:
    return getattr(_thread, "is_uncounted", False)


def _note(stream: str, arguments: tuple[Any, ...]) -> None:
    if not _is_uncounted():
        _pending[stream] = arguments


@functools.cache
def _watch_torch() -> None:
    def count() -> None:
        global _seedings
        _seedings += not _is_uncounted()

    torch_seeding.on_each_seeding(count)
