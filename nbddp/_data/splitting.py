"""Tell from its code whether an iterable dataset or a sampler splits itself."""

from __future__ import annotations

import inspect
import types
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, Sampler

from .._introspect import bytecode
from .._introspect.notebook import module_of
from .live import graph

_RANK_WORDS = frozenset({"get_rank", "RANK", "LOCAL_RANK"})
_WORLD_WORDS = frozenset({"get_world_size", "WORLD_SIZE"})


@dataclass(frozen=True)
class Asks:
    """What the code asks for."""

    worker: bool
    rank: bool
    world_size: bool


def asks(dataset: object, worker_init_fn: object) -> Asks:
    words, ours = _words(dataset)
    init_words, _ = _words(worker_init_fn)
    # One that only seeds a library never reaches for the dataset, or for a global that it reads.
    init_splits = {"get_worker_info", "dataset"} <= init_words or "<global>" in init_words
    return Asks(
        "get_worker_info" in words or init_splits,
        bool(words & _RANK_WORDS or ours & {"rank", "local_rank"}),
        bool((words | init_words) & _WORLD_WORDS or "world_size" in ours),
    )


def sampler_splits(sampler: object) -> bool:
    words, ours = _words(sampler, skip_datasets=True)
    return bool(words & _WORLD_WORDS or "world_size" in ours)


def _words(root: object, *, skip_datasets: bool = False) -> tuple[set[str], set[str]]:
    """The names and strings in the code that `root` reaches, and those that may be nbddp's."""
    parts = [obj for _, obj in graph.walk(root, skip_datasets=skip_datasets).places.values()]
    entered = Sampler if skip_datasets else IterableDataset
    # A library's dataset is no part of the graph's code, and nor is the user's `__init__`.
    kinds = {base for obj in parts if isinstance(obj, entered) for base in type(obj).__mro__}
    methods = [inspect.unwrap(value) for kind in kinds for value in vars(kind).values() if inspect.isfunction(value)]
    words: set[str] = set()
    ours: set[str] = set()
    for function in (*parts, *methods):
        if isinstance(function, types.FunctionType):
            uses = bytecode.uses(function.__code__)
            words |= uses.attributes | uses.strings | ({"<global>"} if uses.writes else set())
            read: list[Any] = [function.__globals__.get(name) for name in uses.reads]
            ours |= {each.__name__ for each in read if inspect.isfunction(each) and "nbddp" in module_of(each)}
            ours |= uses.attributes if "nbddp" in uses.attributes else set()
    return words, ours
