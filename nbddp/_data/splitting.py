"""Tell from its code whether an iterable dataset or a sampler splits itself."""

from __future__ import annotations

from types import FunctionType
from typing import NamedTuple

from torch.utils.data import IterableDataset, Sampler

from .._introspect import bytecode
from .._introspect.notebook import module_of
from .live import graph

# With "nbddp." for our own functions, whose bare names are common ones.
_RANK_WORDS = frozenset({"get_rank", "RANK", "LOCAL_RANK", "nbddp.rank", "nbddp.local_rank"})
_WORLD_WORDS = frozenset({"get_world_size", "WORLD_SIZE"})


class Queries(NamedTuple):
    """What the code asks about the process that it runs in."""

    worker: bool
    rank: bool
    world_size: bool


def queries(dataset: object, worker_init_fn: object) -> Queries:
    words, init_words = _words(dataset, IterableDataset), _words(worker_init_fn, IterableDataset)
    # A worker_init_fn that only seeds a library neither touches the dataset nor assigns a global.
    init_splits = {"get_worker_info", "dataset"} <= init_words or "<global>" in init_words
    return Queries(
        "get_worker_info" in words or init_splits,
        bool(words & _RANK_WORDS),
        bool((words | init_words) & _WORLD_WORDS) or "nbddp.world_size" in words,
    )


def sampler_splits(sampler: object) -> bool:
    return bool(_words(sampler, Sampler) & {*_WORLD_WORDS, "nbddp.world_size"})


def _words(root: object, kind: type) -> set[str]:
    """The names and strings in the code that `root` reaches."""
    parts = [obj for _, obj in graph.walk(root, skip_datasets=kind is Sampler).places.values()]
    # The graph leaves out libraries' classes and a dataset's `__init__`, but for this `kind` they count.
    classes = {id(type(obj)): type(obj) for obj in parts if type.__subclasscheck__(kind, type(obj))}
    words: set[str] = set()
    for function in (*parts, *(method for cls in classes.values() for method in bytecode.methods(cls))):
        if type(function) is FunctionType:
            uses = bytecode.uses(function.__code__)
            read = map(function.__globals__.get, uses.reads)
            ours = {each.__name__ for each in read if type(each) is FunctionType and "nbddp" in module_of(each)}
            ours |= uses.attributes if "nbddp" in uses.attributes else set()
            words |= uses.attributes | uses.strings | {f"nbddp.{name}" for name in ours}
            words |= {"<global>"} if uses.writes else set()
    return words
