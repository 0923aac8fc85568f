"""The rule order-differs: ranks put the same data in different orders, and then split it by position."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..._wording import name_ranks
from . import overlap
from .case import Audits, LoaderEvidence, Problem, RunEvidence, alike, splits_in_loop
from .coverage import cover_by_item, how_often
from .randomness import duplicate_workers
from .sharding import reading_alike


def order_differs(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    return itertools.chain(_in_dataset(run, loader), _in_stream(run, loader), _in_loader(run, loader))


def _in_dataset(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    sharded = all(audit.sampler.parts > 1 for audit in loader.first().values())
    for epoch in loader.first_epochs if sharded else run.replica_sets(loader):
        if shuffled := overlap.shuffled_column(epoch):
            if sharded and (found := cover_by_item(epoch, shuffled)):
                again = f"{found.twice:,} of them {how_often(found, epoch)}"
                result = f"only {found.read:,} of {found.size:,} samples were read, {again}"
            else:
                rest = "others by none" if sharded else "a split by position leaves others to none"
                result = f"some samples are read by several ranks, and {rest}"
            # A library's private attribute would mean nothing to the user.
            name = shuffled.name.partition("._indices")[0]
            yield Problem(
                epoch,
                f"{name_ranks(epoch).capitalize()} hold the same samples of {loader.name} in different orders, as when "
                f"each shuffles its own `{name}`. So {result}.",
                "shuffle with one seed on all ranks, as `random.Random(0).shuffle` does, or in an ordinary cell. "
                "Or leave the shuffling to the loader.",
            )


def _in_stream(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    first = loader.first(lambda audit: audit.sketches)
    # Ranks that train by themselves may have overlapping parts on purpose, as in cross-validation.
    for epoch in run.replica_sets(loader) if loader.training else [first] if first else []:
        some = epoch[min(epoch)]
        # Part of the way through, ranks that each go through all of it in their own order look the same.
        is_split = some.sampler.parts > 1 or some.data.asks_world_size
        is_over = all(audit.complete for audit in epoch.values()) and (loader.training or some.data.asks_rank)
        if (is_split or is_over) and not _is_read_whole(epoch) and (share := overlap.shared_in_stream(epoch)):
            who = name_ranks(epoch) if len(some.sketches) < 2 else f"the workers of {name_ranks(epoch)}"
            yield Problem(
                epoch,
                f"{who.capitalize()} overlap in {loader.name}: about {share:.0%} of its samples came more than once, "
                "as when each shuffles the stream in its own way before it is split. Others then never come.",
                "shuffle with one seed in all ranks and workers, as `random.Random(epoch).shuffle` does, "
                "or only after the split.",
            )


def _is_read_whole(epoch: Audits) -> bool:
    """By several ranks or workers, which is for the rule `unsharded` to judge."""
    starts = {rank: audit.contents[:2] or None for rank, audit in epoch.items()}
    sums = {rank: audit.checksum if audit.complete else None for rank, audit in epoch.items()}
    return bool(alike(starts) or alike(sums) or any(map(duplicate_workers, epoch.values())))


def _in_loader(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    for audits in run.replica_sets(loader):
        sampler, length = audits[min(audits)].sampler, min(len(audit.head) for audit in audits.values())
        differ = len({audit.head[:length] for audit in audits.values()}) > 1
        if differ and sampler.shuffles and splits_in_loop(audits) and (ranks := reading_alike(loader, audits)):
            yield Problem(
                ranks,
                f"The loop splits the batches of {loader.name} by rank, but {name_ranks(ranks)} shuffle them in "
                "different orders. So some samples are used by several ranks, and others by none.",
                "use `nbddp.DataLoader(dataset, ..., shuffle=True)`, and take whole batches in the loop."
                + " Or give the loader `generator=torch.Generator().manual_seed(0)`." * (not sampler.own),
            )
