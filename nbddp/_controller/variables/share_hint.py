"""Say so when a value that was pulled holds only one rank's share of a dataset."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..._data import lengths
from ..._introspect import notebook, objects
from ..._monitor.aggregate.kept_runs import store
from ..._monitor.doctor.case import LoaderEvidence
from ..._monitor.doctor.evidence import Audit
from ..._monitor.reports import LoopSnapshot, LoopState

# A value with fewer rows than this can have as many as a rank has samples by chance.
_LEAST_ROWS = 4


def hints(
    values: Mapping[str, Any], is_own: Callable[[str], bool], ranks_have: Callable[[str], bool], world_size: int
) -> Iterator[str]:
    """For rank 0's values. `is_own` tells whether the other ranks have other values under a name, and may ask them."""
    splits = list(_split_loaders(world_size))
    for name, value in values.items():
        fitting = [(loader, loop) for loader, loop in splits if _has_a_row_for_each(value, loop)]
        if not fitting or not is_own(name):
            continue
        (loader, loop), *others = fitting
        audit = loader.audits[0][-1]
        is_named = not others and ranks_have(loader.title) and _may_be(notebook.lookup(loader.title), audit)
        total = f"{audit.key.size:,} samples" if audit.key.size and not others else "samples"
        share = f"`{name}` holds only rank 0's {loop.samples:,} of the {total}"
        start = "" if notebook.lookup("nbddp") is sys.modules["nbddp"] or ranks_have("nbddp") else "import nbddp; "
        if is_named and _has_known_order(audit, loop):
            fix = f"{name} = nbddp.gather({name}, {loader.title})"
            yield f"{share}. To pull all, in the dataset's order, first run `{start}{fix}` in the ranks."
        else:
            fix = f"first run `{start}{name} = nbddp.gather({name})` in the ranks"
            yield f"{share}. To pull all, rank by rank, {fix}. That is not the dataset's order."


def _split_loaders(world_size: int) -> Iterator[tuple[LoaderEvidence, LoopSnapshot]]:
    """Those of the last run that all ranks have read a part of to its end, each with rank 0's latest epoch."""
    if world_size < 2 or not (run := store.last and store.last.run):
        return
    loops = {section.title: section.loops.get(0) for section in run.snapshot().sections}
    evidence = run.evidence()
    # People keep a loss for each step or each epoch, and with 10 epochs of batches of 10 there is one for each sample.
    counts = {optimizer.steps for each in evidence.evidence.values() for optimizer in each.optimizers}
    for loader in evidence.loaders:
        counts |= {n for each in loader.totals.values() if each.begun > 1 for n in (each.begun, each.batches)}
    for loader in evidence.loaders:
        loop = loops.get(loader.title)
        is_split = loader.audits.keys() == set(range(world_size)) and loader.audits[0][-1].sampler.parts > 1
        is_telling = loop and loop.samples >= _LEAST_ROWS and loop.samples not in counts
        if is_split and loop and loop.state is LoopState.FINISHED and is_telling:
            yield loader, loop


def _may_be(kernels: object, audit: Audit) -> bool:
    """A function's own `loader` has the same title as the notebook's."""
    dataset = objects.variables(kernels).get("dataset")
    return dataset is None or audit.data.iterable or lengths.of_map(dataset) == audit.key.size


def _has_known_order(audit: Audit, loop: LoopSnapshot) -> bool:
    sampler = audit.sampler
    if sampler.shuffles and loop.epoch != 1:
        return False  # The value may be from an earlier epoch than the one that gather would go by.
    if audit.data.iterable:
        return sampler.own and not (audit.data.asks_worker or audit.data.asks_rank)
    return sampler.own or sampler.words.startswith("DistributedSampler(")


def _has_a_row_for_each(value: Any, loop: LoopSnapshot) -> bool:
    if type(value) is list and len(value) == loop.done < loop.samples:
        rows = [_rows(item) for item in value]
        return all(rows) and sum(filter(None, rows)) == loop.samples
    if objects.container_type(value) not in (None, list) and (parts := _parts(value)):
        return all(_has_a_row_for_each(part, loop) for part in parts)
    return _rows(value) == loop.samples


def _rows(value: Any) -> int | None:
    """The length of a list, a tensor or an array, or the one that all parts of a dict or a tuple have."""
    if type(value) is list:
        return len(value)
    if f"{notebook.module_of(type(value))}.{type(value).__name__}" in ("torch.Tensor", "numpy.ndarray"):
        return len(value) if value.ndim else None
    counts = {_rows(part) for part in _parts(value)}
    return counts.pop() if len(counts) == 1 else None


def _parts(value: Any) -> list[Any]:
    return [part for _, part in objects.items(value)] if issubclass(type(value), dict | tuple) else []
