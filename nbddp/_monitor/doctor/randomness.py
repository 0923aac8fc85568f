"""Rules about what ought to differ and does not: same-order and cloned-rng."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping

from ..._wording import listing, name_ranks
from .case import Case, Finding, Loader, alike, finding
from .evidence import Audit, Draw

# Two shuffles agree in this many indices once in half a billion times, at most.
_TELLING_HEAD = 12
_RESEED = "in `worker_init_fn`, seed it from `get_worker_info().seed`. Or use `nbddp.DataLoader`, which sees to that."


def same_order(case: Case, loader: Loader) -> Iterator[Finding]:
    def repeats(one: Audit, other: Audit) -> bool:
        length = min(len(one.head), len(other.head))
        stuck = one.order.epoch is not None and one.order.epoch == other.order.epoch
        if not one.order.shuffles or one.head[:length] != other.head[:length]:
            return False
        # Without training, seeding twice to get the same order is a test of reproducibility.
        return length > 1 if stuck else length >= _TELLING_HEAD and one.trainee is not None

    found = {rank: pair for rank in loader.audits if (pair := _two_epochs(case, loader, rank, repeats))}
    if not found:
        return
    order = found[min(found)][0].order
    if order.epoch is None:
        why, fix = "Its generator is seeded alike before each.", "seed once, before the loop over epochs."
    else:
        why = f"The sampler's epoch stayed at {order.epoch}."
        fix = "`sampler.set_epoch(epoch)` before each epoch. `nbddp.DataLoader` needs no such call."
        fix = "give `set_epoch` each epoch's number, or leave it out." if order.own else fix
    what = f"{loader.name} shuffles, but gave the same order in two epochs. {why}"
    yield finding("same-order", loader.title, found, what, fix)


def cloned_rng(case: Case, loader: Loader) -> Iterator[Finding]:
    yield from _across_workers(loader)
    yield from _across_ranks(case, loader)
    yield from _across_epochs(case, loader)


def echoing_workers(audit: Audit) -> list[int]:
    """The workers of an iterable dataset that began with the same batches."""
    by_worker = collections.defaultdict(list)
    for worker, parts in audit.contents if audit.data.iterable else ():
        by_worker[worker].append(parts)
    # Two batches that differ, or the data may be a constant.
    return alike({worker: tuple(own[:2]) if len(set(own[:2])) > 1 else None for worker, own in by_worker.items()})


def _across_workers(loader: Loader) -> Iterator[Finding]:
    found: dict[int, tuple[str, list[int], bool]] = {}
    for rank, audit in loader.first().items():
        echoing = echoing_workers(audit)
        # An iterable dataset that splits itself relies on equal shuffles.
        if echoing or not (audit.data.iterable and audit.data.asks_worker):
            for name in dict.fromkeys(draw.name for draw in audit.draws):
                draws = {draw.worker: draw for draw in audit.draws if draw.name == name}
                if workers := _in_step(draws, samples_differ=True):
                    found.setdefault(rank, (name, workers, draws[workers[0]].held))
        if echoing and (names := [draw.name for draw in audit.draws] or audit.data.generators):
            found.setdefault(rank, (names[0], echoing, bool(audit.data.generators)))
    if found:
        name, workers, held = found[min(found)]
        fix = _RESEED if held else "leave the seeding out. The loader seeds torch, NumPy and `random` in each worker."
        yield finding(
            "cloned-rng",
            loader.title,
            found,
            f"Workers {listing(sorted(workers))} of {loader.name} draw the same random numbers, since "
            + (f"each has a copy of {name}." if held else f"{name} is seeded alike in each."),
            "give the loader `reseed=True`." if loader.totals[min(found)].own else fix,
        )


def _across_ranks(case: Case, loader: Loader) -> Iterator[Finding]:
    first = loader.first()
    tried_out = case.is_only_iterated(loader) and all(audit.order.parts > 1 for audit in first.values())
    for team in [first] if tried_out and first else case.teams(loader):
        some = team[min(team)]
        if some.data.iterable and (some.data.asks_rank or len({each.contents[:1] for each in team.values()}) > 1):
            continue
        for draw in some.draws:
            draws = {rank: twin for rank, audit in team.items() if (twin := _twin(draw, audit))}
            if ranks := _in_step(draws, samples_differ=len({each.head[:1] for each in team.values()}) == len(team)):
                why = f"each has a copy of {draw.name}" if draw.held else f"they seed {draw.name} alike"
                yield finding(
                    "cloned-rng",
                    loader.title,
                    ranks,
                    f"{name_ranks(ranks).capitalize()} draw the same random numbers for {loader.name}, since {why}.",
                    "add `nbddp.rank()` to the seed, in the ranks. Or use `nbddp.DataLoader`, which sees to that.",
                )


def _across_epochs(case: Case, loader: Loader) -> Iterator[Finding]:
    def cloned(one: Audit, other: Audit) -> Draw | None:
        for draw in one.draws:
            twin = _twin(draw, other)
            by_accident = one.trainee is not None or (draw.held and draw.worker >= 0)
            if twin and by_accident and _in_step({0: draw, 1: twin}, samples_differ=one.head != other.head):
                return draw
        return None

    found = {rank: pair for rank in loader.audits if (pair := _two_epochs(case, loader, rank, cloned))}
    if found and (draw := cloned(*found[min(found)])):
        copied = draw.held and draw.worker >= 0
        why = f"new workers get a fresh copy of {draw.name}" if copied else f"{draw.name} is seeded alike for each"
        yield finding(
            "cloned-rng",
            loader.title,
            found,
            f"{loader.name} draws the same random numbers in every epoch, since {why}.",
            _RESEED if draw.worker >= 0 else "seed once, before the loop over epochs.",
        )


def _twin(draw: Draw, audit: Audit) -> Draw | None:
    return next((each for each in audit.draws if (each.worker, each.name) == (draw.worker, draw.name)), None)


def _in_step(draws: Mapping[int, Draw], samples_differ: bool) -> list[int]:
    """Those that share a stream. A generator that is seeded from the index ends alike for equal samples only."""
    same_start = alike({member: draw.before if draw.went_on else None for member, draw in draws.items()})
    return same_start or (alike({member: draw.after for member, draw in draws.items()}) if samples_differ else [])


def _two_epochs(
    case: Case, loader: Loader, rank: int, test: Callable[[Audit, Audit], object]
) -> tuple[Audit, Audit] | None:
    """Two passes in a row of one training, or of none, that pass the test. Evaluation may repeat itself."""
    tried_out = case.is_only_iterated(loader)
    passes = [each for each in loader.audits[rank] if each.trainee is not None or (tried_out and each.complete)]
    for one, other in itertools.pairwise(passes):
        if (one.trainee, one.data.identity) == (other.trainee, other.data.identity) and test(one, other):
            return one, other
    return None
