"""Seed, save and restore random generators: the three global ones, and those that a dataset holds."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from .cell_state import derive

_T = TypeVar("_T")

KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, torch.Generator)
# Generators, each with a name that is the same in every process.
Held = Sequence[tuple[str, Any]]


def seed_all(seed: int, held: Held = (), held_seed: int | None = None) -> None:
    for name, generator in held:
        _seed(generator, derive(seed if held_seed is None else held_seed, name))
    # Not torch.manual_seed, which is slow and seeds the GPUs too. All three are Mersenne Twisters, and with
    # equal seeds torch's and NumPy's would give the same bits.
    torch.default_generator.manual_seed(seed)
    np.random.seed(derive(seed) & 0xFFFFFFFF)
    random.seed(seed)


class SavedStates:
    """The states at one moment."""

    def __init__(self, held: Held = ()) -> None:
        self._global = (torch.default_generator.get_state(), np.random.get_state(legacy=False), random.getstate())
        self._held = [(generator, state_of(generator)) for _, generator in held]

    def restore(self) -> None:
        for generator, state in self._held:
            _restore(generator, state)
        torch.default_generator.set_state(self._global[0])
        np.random.set_state(_with_list_key(self._global[1]))
        random.setstate(self._global[2])

    def digest(self) -> bytes:
        states = [*self._global, *(state for _, state in self._held)]
        return pickle.dumps([state.numpy().tobytes() if torch.is_tensor(state) else state for state in states])


def isolated(held: Held, work: Callable[[], _T]) -> _T:
    """Do `work`, and leave the generators as they were."""
    saved = SavedStates(held)
    try:
        return work()
    finally:
        saved.restore()


class RandomStream:
    """Random state of its own, for code that runs bit by bit between other code."""

    def __init__(self, seed: int, held: Held = (), held_seed: int | None = None) -> None:
        def start() -> SavedStates:
            seed_all(seed, held, held_seed)
            return SavedStates(held)

        self._held = held
        self._start = self._state = isolated(held, start)

    def run(self, work: Callable[[], _T]) -> _T:
        """Do `work` on this stream, and leave the generators as they were."""
        return isolated(self._held, lambda: self.resume(work))

    def resume(self, work: Callable[[], _T]) -> _T:
        """The same, for a caller that has no use for their present state."""
        self._state.restore()
        try:
            return work()
        finally:
            self._state = SavedStates(self._held)

    def was_used(self) -> bool:
        return self._state.digest() != self._start.digest()


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        _seed_legacy(generator, seed)
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state


def _seed_legacy(generator: np.random.RandomState, seed: int) -> None:
    try:
        generator.seed(seed & 0xFFFFFFFF)
    except TypeError:  # It is not a Mersenne Twister.
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_with_list_key(state))
    else:
        getattr(generator, "bit_generator", generator).state = state


def _with_list_key(state: Any) -> Any:
    # NumPy reads the key one number at a time, which is several times faster from a list.
    if state["bit_generator"] != "MT19937":
        return state
    return {**state, "state": {**state["state"], "key": state["state"]["key"].tolist()}}
