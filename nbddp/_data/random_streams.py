"""Seed, save and restore random generators: the three global ones, and those that a dataset holds."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from .._serialization.environment import seeds
from .cell_state import derive

_T = TypeVar("_T")

KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, torch.Generator)
# Generators, each with a name that is the same in every process.
Held = Sequence[tuple[str, Any]]
# Generators, each with its state at one moment.
_States = list[tuple[Any, Any]]
# The two modules have the methods of a RandomState and of a Random.
_GLOBAL: Held = (("torch", torch.default_generator), ("numpy", np.random), ("random", random))


def seed_all(seed: int, held: Held = (), held_seed: int | None = None) -> None:
    for name, generator in held:
        _seed(generator, derive(seed if held_seed is None else held_seed, name))
    # Not torch.manual_seed, which is slow and seeds the GPUs too. All three are Mersenne Twisters, and with
    # equal seeds torch's and NumPy's would give the same bits.
    torch.default_generator.manual_seed(seed)
    np.random.seed(derive(seed) & 0xFFFFFFFF)
    random.seed(seed)


def isolated(held: Held, work: Callable[[], _T]) -> _T:
    """Do `work`, and leave the generators as they were."""
    saved = _save(held)
    try:
        with seeds.uncounted():
            return work()
    finally:
        _restore(saved)


class RandomStream:
    """Random state of its own, for code that runs bit by bit between other code."""

    def __init__(self, seed: int, held: Held = (), held_seed: int | None = None) -> None:
        self._held, self._state = held, _States()
        self.run(lambda: seed_all(seed, held, held_seed))
        self._start = self._state

    def run(self, work: Callable[[], _T]) -> _T:
        """Do `work` on this stream, and leave the generators as they were."""
        return isolated(self._held, lambda: self.resume(work))

    def resume(self, work: Callable[[], _T]) -> _T:
        """The same, for a caller that has no use for their present state."""
        _restore(self._state)
        try:
            return work()
        finally:
            self._state = _save(self._held)

    def was_used(self) -> bool:
        return _digest(self._state) != _digest(self._start)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed & 0xFFFFFFFF)
        except TypeError:  # It is not a Mersenne Twister.
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        bits = _bits(generator)
        bits.state = type(bits)(seed).state


def state_of(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return _bits(generator).state


def with_global(held: Held = ()) -> Held:
    return (*held, *_GLOBAL)


def as_plain(state: Any) -> Any:
    """A generator's state, in lists, dicts, strings and numbers."""
    if isinstance(state, dict):
        return {key: as_plain(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return [list(each) if isinstance(each, tuple) else each for each in state]
    return state.tolist() if hasattr(state, "tolist") else state


def set_states(held: Held, states: Sequence[Any]) -> None:
    """Each may be `as_plain`."""
    for (_, generator), state in zip(held, map(as_plain, states), strict=True):
        if generator is random or isinstance(generator, random.Random):
            generator.setstate(tuple(tuple(each) if isinstance(each, list) else each for each in state))
        elif generator is np.random or isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        elif isinstance(generator, torch.Generator):
            generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
        else:
            _bits(generator).state = state


def _save(held: Held) -> _States:
    return [(each, state_of(each)) for _, each in with_global(held)]


def _restore(states: _States) -> None:
    for generator, state in states:
        if generator is random or isinstance(generator, random.Random):
            generator.setstate(state)
        elif generator is np.random or isinstance(generator, np.random.RandomState):
            generator.set_state(_with_list_key(state))
        elif isinstance(generator, torch.Generator):
            generator.set_state(state)
        else:
            _bits(generator).state = state


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _digest(states: _States) -> bytes:
    return pickle.dumps([state.numpy().tobytes() if torch.is_tensor(state) else state for _, state in states])


def _with_list_key(state: Any) -> Any:
    # NumPy reads the key one number at a time, which is several times faster from a list.
    if state["bit_generator"] != "MT19937":
        return state
    return {**state, "state": {**state["state"], "key": state["state"]["key"].tolist()}}
