"""Rules about what ought to differ and does not: same-order and cloned-rng."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping

from ..._wording import listing, name_ranks
from .case import LoaderEvidence, Problem, RunEvidence, alike, splits_in_loop
from .evidence import ALWAYS_AUDITED, Audit, GeneratorUse

# Two shuffles agree in this many indices once in half a billion times, at most.
_LEAST_COMPARED = 12
# NumPy's older generators refuse a larger seed.
_RESEED = (
    "in `worker_init_fn`, seed it with `get_worker_info().seed % 2**32`. Or use `nbddp.DataLoader`, which sees to that."
)
_SEED_ONCE = "seed once, before the loop over epochs"


def same_order(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    def repeats(one: Audit, other: Audit) -> bool:
        length = min(len(one.head), len(other.head))
        stuck = one.sampler.epoch is not None and one.sampler.epoch == other.sampler.epoch
        if not one.sampler.shuffles or one.head[:length] != other.head[:length]:
            return False
        if other.optimizer is None and other.is_new_sampler:
            return False  # Such as a sweep that times loaders.
        # Without training, seeding twice to get the same order is a test of reproducibility.
        return length > 1 if stuck else length >= _LEAST_COMPARED and _is_one_trial(one, other)

    if not (found := _epoch_pairs(run, loader, repeats)):
        return
    sampler = found[min(found)][0].sampler
    if sampler.epoch is None:
        why, fix = "Its generator is seeded alike before each.", f"{_SEED_ONCE}."
    else:
        why = f"The sampler's epoch stayed at {sampler.epoch}."
        fix = "`sampler.set_epoch(epoch)` before each epoch. `nbddp.DataLoader` needs no such call."
        fix = "give `set_epoch` each epoch's number, or leave it out." if sampler.own else fix
    what = f"{loader.name} shuffles, but gave the same order in two epochs. {why}"
    yield Problem(found, what, fix)


def cloned_rng(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    return itertools.chain(_across_workers(loader), _across_ranks(run, loader), _across_epochs(run, loader))


def duplicate_workers(audit: Audit) -> list[int]:
    """The workers of an iterable dataset that began with the same batches."""
    by_worker = collections.defaultdict(list)
    for worker, parts in audit.contents if audit.data.iterable else ():
        by_worker[worker].append(parts)
    # A worker's first two batches must differ, since constant data would be alike in all workers.
    return alike({worker: tuple(own[:2]) if len(set(own[:2])) > 1 else None for worker, own in by_worker.items()})


def _across_workers(loader: LoaderEvidence) -> Iterator[Problem]:
    found: dict[int, tuple[str, list[int], bool]] = {}
    for rank, audit in loader.first().items():
        duplicates = duplicate_workers(audit)
        # An iterable dataset that splits itself relies on equal shuffles.
        if duplicates or not (audit.data.iterable and audit.data.asks_worker):
            for name in dict.fromkeys(use.name for use in audit.generator_uses):
                uses = {use.worker: use for use in audit.generator_uses if use.name == name}
                if workers := _in_step(uses, samples_differ=True):
                    found.setdefault(rank, (name, workers, uses[workers[0]].held))
        if duplicates and (names := [use.name for use in audit.generator_uses] or audit.data.generators):
            found.setdefault(rank, (names[0], duplicates, bool(audit.data.generators)))
    if found:
        name, workers, held = found[min(found)]
        fix = _RESEED if held else "leave the seeding out. The loader seeds torch, NumPy and `random` in each worker."
        yield Problem(
            found,
            f"Workers {listing(sorted(workers))} of {loader.name} draw the same random numbers, since "
            + (f"each has a copy of {name}." if held else f"{name} is seeded alike in each."),
            "give the loader `reseed=True`." if loader.totals[min(found)].own else fix,
        )


def _across_ranks(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    first = loader.first()
    tried_out = run.is_only_iterated(loader) and all(audit.sampler.parts > 1 for audit in first.values())
    for audits in [first] if tried_out and first else run.replica_sets(loader):
        some = audits[min(audits)]
        # Ranks that take their parts of one batch must make it alike.
        if splits_in_loop(audits):
            continue
        if some.data.iterable and (some.data.asks_rank or len({each.contents[:1] for each in audits.values()}) > 1):
            continue
        for use in some.generator_uses:
            uses = {rank: same for rank, audit in audits.items() if (same := _counterpart(use, audit))}
            if ranks := _in_step(uses, samples_differ=len({each.head[:1] for each in audits.values()}) == len(audits)):
                why = f"each has a copy of {use.name}" if use.held else f"they seed {use.name} alike"
                yield Problem(
                    ranks,
                    f"{name_ranks(ranks).capitalize()} draw the same random numbers for {loader.name}, since {why}.",
                    "add `nbddp.rank()` to the seed, in the ranks. Or use `nbddp.DataLoader`, which sees to that.",
                )


def _across_epochs(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    def cloned(one: Audit, other: Audit) -> GeneratorUse | None:
        for use in one.generator_uses:
            same = _counterpart(use, other)
            by_accident = _is_one_trial(one, other) or (use.held and use.worker >= 0)
            if same and by_accident and _in_step({0: use, 1: same}, samples_differ=one.head != other.head):
                return use
        return None

    found = _epoch_pairs(run, loader, cloned)
    if found and (use := cloned(*found[min(found)])):
        copied = use.held and use.worker >= 0
        why = f"new workers get a fresh copy of {use.name}" if copied else f"{use.name} is seeded alike for each"
        yield Problem(
            found,
            f"{loader.name} draws the same random numbers in every epoch, since {why}.",
            _RESEED if copied else f"{_SEED_ONCE}{', and not in `worker_init_fn`' * (use.worker >= 0)}.",
        )


def _is_one_trial(one: Audit, other: Audit) -> bool:
    """Whether both epochs train, and a seed between them is not that of a sweep over hyperparameters."""
    return one.optimizer is not None and not other.is_retuned


def _counterpart(use: GeneratorUse, audit: Audit) -> GeneratorUse | None:
    return next((each for each in audit.generator_uses if (each.worker, each.name) == (use.worker, use.name)), None)


def _in_step(uses: Mapping[int, GeneratorUse], samples_differ: bool) -> list[int]:
    """Those that share a stream. A generator that is seeded from the index ends alike for equal samples only."""
    same_start = alike({member: use.before if use.continued else None for member, use in uses.items()})
    return same_start or (alike({member: use.after for member, use in uses.items()}) if samples_differ else [])


def _epoch_pairs(
    run: RunEvidence, loader: LoaderEvidence, test: Callable[[Audit, Audit], object]
) -> dict[int, tuple[Audit, Audit]]:
    """By rank, the first two epochs in a row with one optimizer that pass the test. Evaluation may repeat itself."""
    tried_out = run.is_only_iterated(loader)
    found: dict[int, tuple[Audit, Audit]] = {}
    for rank, audits in loader.audits.items():
        epochs = [each for each in audits if each.optimizer is not None or (tried_out and each.complete)]
        for one, other in itertools.pairwise(epochs):
            # Not all epochs are audited, and another trial may have begun in those between.
            is_next = other.epoch <= one.epoch + 1 or other.epoch <= ALWAYS_AUDITED
            if (
                is_next
                and (one.optimizer, one.data.identity) == (other.optimizer, other.data.identity)
                and test(one, other)
            ):
                found.setdefault(rank, (one, other))
    return found
