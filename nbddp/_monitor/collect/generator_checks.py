"""See which random generators one batch uses, by reading their states before and after. Nothing is drawn from them."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np
import torch
import xxhash

from ..._data import random_streams
from ..._data.live import graph
from ..doctor.evidence import GeneratorUse

# A Mersenne Twister keeps no trace of its seed, so its copy is run this far in search of the later state.
_MOST_WORDS = 2**18


class GeneratorCheck:
    def __init__(self, dataset: object, collate_fn: object, worker: int) -> None:
        self._root, self._worker = {"dataset": dataset, "collate_fn": collate_fn}, worker
        self._before = {name: state for name, (state, _) in self._states().items()}

    def finish(self) -> tuple[GeneratorUse, ...]:
        uses = []
        for name, (state, held) in self._states().items():
            old = self._before.get(name)
            before, after = None if old is None else _digest(old), _digest(state)
            if before != after:
                uses.append(GeneratorUse(self._worker, name, held, before, after, _continued(old, state)))
        return tuple(uses)

    def _states(self) -> dict[str, tuple[Any, bool]]:
        libraries = {
            "torch's generator": torch.default_generator,
            "`np.random`": np.random.get_state.__self__,  # type: ignore[attr-defined]
            "`random`": random.getstate.__self__,  # type: ignore[attr-defined]
        }
        held = {name: each for name, each in held_by(graph.walk(self._root)) if each not in libraries.values()}
        return {name: (_state(each), name in held) for name, each in (held | libraries).items()}


def held_by(parts: graph.Graph) -> list[tuple[str, Any]]:
    """The generators in a graph of a dataset, each named as the user would."""
    return [(f"`{graph.in_words(parts.places[id(each)][0])}`", each) for _, each in parts.generators]


def _state(generator: Any) -> Any:
    """As NumPy has it: a dict with the kind of generator and its state."""
    state = random_streams.state_of(generator)
    if isinstance(generator, torch.Generator):
        return {"bit_generator": "torch", "state": {"key": generator.initial_seed(), "all": state.numpy().tobytes()}}
    if isinstance(generator, random.Random):
        return {"bit_generator": "MT19937", "state": {"key": np.array(state[1][:-1], np.uint32), "pos": state[1][-1]}}
    return state


def _digest(state: Any) -> int:
    plain = {name: part.tobytes() if isinstance(part, np.ndarray) else part for name, part in state["state"].items()}
    return xxhash.xxh3_64_intdigest(pickle.dumps((plain, state.get("buffer_pos"), state.get("has_uint32"))))


def _continued(before: Any, after: Any) -> bool:
    if before is None or before["bit_generator"] != after["bit_generator"]:
        return False
    if before["bit_generator"] != "MT19937":
        fields = before["state"].keys() & {"inc", "key"}
        return all(np.array_equal(before["state"][field], after["state"][field]) for field in fields)
    return _words(after, 4) in _words(before, _MOST_WORDS)


def _words(state: Any, count: int) -> bytes:
    clone = np.random.MT19937(0)
    clone.state = {"bit_generator": "MT19937", "state": state["state"]}
    return clone.random_raw(count).tobytes()
