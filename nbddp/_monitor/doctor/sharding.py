"""Rules about who reads what: unsharded, samples-missed, split-differs, padded and uneven-batches."""

from __future__ import annotations

from collections.abc import Iterator

from ..._wording import counted, listing, name_ranks
from .case import Audits, LoaderEvidence, Problem, RunEvidence, alike, splits_in_loop
from .coverage import Coverage, batches_in_words, cover, how_often, is_one_dataset
from .evidence import Audit
from .randomness import duplicate_workers

_USE_OURS = "`nbddp.DataLoader(dataset, ...)` without a sampler"
_NO_NUMBERS = "make the sampler in the ranks, and leave `num_replicas` and `rank` out."
_REPLACED = {
    "SequentialSampler": "`sampler=DistributedSampler(dataset, shuffle=False)`",
    "RandomSampler": "`sampler=DistributedSampler(dataset)` in place of `shuffle=True`, and call "
    "`loader.sampler.set_epoch(epoch)` before each epoch",
}
# Fewer indices than this can be equal by chance.
_LEAST_COMPARED = 8


def unsharded(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    replica_sets, first = run.replica_sets(loader), loader.first()
    # A DistributedSampler shows the wish to shard, even where nothing trains.
    if run.is_only_iterated(loader) and all("DistributedSampler" in each.sampler.splitters for each in first.values()):
        replica_sets = [first] if len(first) > 1 else []
    for audits in replica_sets:
        if not splits_in_loop(audits) and (ranks := reading_alike(loader, audits)):
            yield _unsharded(loader, {rank: audits[rank] for rank in ranks}, len(audits))
    duplicates = {rank: workers for rank, audit in first.items() if (workers := duplicate_workers(audit))}
    if duplicates and not any(audit.generator_uses or audit.data.generators for audit in first.values()):
        workers = duplicates[min(duplicates)]
        yield Problem(
            duplicates,
            f"Workers {listing(workers)} of {loader.name} yield the same batches, since each goes through the whole "
            f"iterable dataset. Every sample comes {len(workers)} times.",
            _split_stream(first[min(duplicates)], "`get_worker_info()`"),
        )


def reading_alike(loader: LoaderEvidence, audits: Audits) -> list[int]:
    """Those of these ranks that read the same samples, in whatever order."""
    some = audits[min(audits)]
    length = min(len(audit.contents) for audit in audits.values())
    contents = {rank: tuple(parts for _, parts in audit.contents[:length]) for rank, audit in audits.items()}
    # Made-up data is often constant, and batches of unknown types have no digests.
    same_batches = alike({rank: each if len(set(each)) > 1 else None for rank, each in contents.items()})
    epochs = [{rank: epoch[rank] for rank in audits} for epoch in loader.epochs]
    if some.data.iterable:
        return same_batches or (alike({rank: audit.checksum for rank, audit in epochs[0].items()}) if epochs else [])
    if some.sampler.parts > 1 and len({audit.sampler.part for audit in audits.values()}) == len(audits):
        return []
    if (
        same_batches
        or not is_one_dataset(list(audits.values()))
        or len({each.data.digest for each in audits.values()}) > 1
    ):
        return same_batches
    found = cover(audits)
    if "DistributedSampler" in some.sampler.splitters and not (found and found.disputed):
        return alike({rank: audit.sampler.part for rank, audit in audits.items()})
    length = min(len(audit.head) for audit in audits.values())
    if length >= (1 if some.sampler.covers else _LEAST_COMPARED):
        ranks = alike({rank: audit.head[:length] for rank, audit in audits.items()})
        if ranks and (length >= _LEAST_COMPARED or not some.sampler.shuffles):
            # If nothing in their batches agrees, the samples are made up as they are read.
            one, other = (contents[rank][0] for rank in ranks[:2])
            return ranks if not one or any(a == b for a, b in zip(one, other, strict=False)) else []
    if found and found.disputed:
        return []
    if some.sampler.covers and found and sum(audit.samples for audit in audits.values()) > found.size + len(audits):
        return sorted(audits)
    whole = cover(epochs[0]) if epochs and some.sampler.covers is None else None
    return sorted(audits) if whole and not whole.repeats and whole.twice > 0.9 * whole.read else []


def _unsharded(loader: LoaderEvidence, alike: Audits, set_size: int) -> Problem:
    audit = alike[min(alike)]
    sampler, what = audit.sampler, f"{name_ranks(alike).capitalize()} read the same samples of {loader.name}"
    total = audit.total or (audit.batches if audit.complete else None)
    if total and sampler.parts < set_size:
        fair = -(-total * sampler.parts // set_size)
        what += f", so each rank runs {counted(total, 'batch', 'batches')} rather than {fair:,}"
    if audit.data.iterable:
        why = "Nothing splits its iterable dataset."
        in_step = len({each.contents[:1] for each in alike.values()}) == 1
        fix = _split_stream(audit, "`nbddp.rank()`" if in_step else "`nbddp.rank()`, before any shuffling,")
    elif "DistributedSampler" in sampler.splitters:
        why = f"On each of them the sampler is {sampler.words}, but there are {set_size} ranks."
        fix = f"{_NO_NUMBERS} Or use {_USE_OURS}."
    elif sampler.own and not sampler.splitters:
        why, fix = "It has `shard=False`.", "leave `shard=False` out."
    else:
        why = f"Its sampler, {sampler.words}, does not split them."
        fix = split_sampler(alike)
    return Problem(alike, f"{what}. {why}", fix)


def split_sampler(audits: Audits) -> str:
    """The fix for a stock loader whose sampler gives each rank everything."""
    audit, ours = audits[min(audits)], "use `nbddp.DataLoader` with the same arguments"
    # A DistributedSampler in the place of any other would lose its weights, its subset or its batches.
    if not (audit.key.batch_size and audit.sampler.covers and audit.key.sampler in _REPLACED):
        is_own_order = audit.sampler.covers is None and len({each.head[:1] for each in audits.values()}) > 1
        return f"{ours}{', and make the sampler with one seed on all ranks' * is_own_order}."
    return f"{ours}. Or pass {_REPLACED[audit.key.sampler]}."


def _split_stream(audit: Audit, by: str) -> str:
    # shard=True is refused for a dataset that seems to split itself.
    return "`nbddp.DataLoader(dataset, ..., shard=True)`, or " * (not audit.data.asks_world_size) + (
        f"split by {by} in `__iter__`."
    )


def samples_missed(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    # In one process, a part of the data may well be what is wanted.
    if run.world_size == 1 and not loader.training:
        return
    if absent := _absent_readers(run, loader):
        yield absent
        return
    for epoch in loader.epochs:
        sampler = epoch[min(epoch)].sampler
        if sampler.parts > len(epoch) and len(epoch) < run.world_size:
            continue  # The other ranks may not have reached this loader yet.
        found = cover(epoch)
        if not found or sampler.covers is False or (found.disputed and found.shared > len(epoch)):
            continue
        # Epochs are paired by their count, which is off once the ranks have left different ones early.
        if found.twice >= len(epoch) and len({audit.left_before for audit in epoch.values()}) > 1:
            continue
        slack = sum(audit.sampler.slack for audit in epoch.values()) + found.estimated * found.size // 20
        # A split by hand often cuts off the remainder.
        slack += 0 if sampler.covers else len(epoch) - 1
        reads = sum(audit.samples for audit in epoch.values())
        # An unknown sampler is taken to be meant to cover the dataset if it yields about that many indices.
        meant = sampler.covers or (
            len(epoch) > 1 and not found.repeats and abs(reads - found.size) <= slack + len(epoch)
        )
        if meant and found.missed > slack:
            why, fix = _why_missed(epoch, found)
            what = f"In a full epoch of {loader.name}, no rank read {found.missed:,} of {found.size:,} samples. {why}"
            yield Problem(epoch, what, fix)


def _absent_readers(run: RunEvidence, loader: LoaderEvidence) -> Problem | None:
    # A rank that could not examine its loader may have read it all the same.
    if not run.ok or not loader.audits or any(each.failures for each in run.evidence.values()):
        return None
    most = max(totals.completed for totals in loader.totals.values())
    readers = {rank: audits[0].sampler for rank, audits in loader.audits.items() if loader.totals[rank].begun >= most}
    parts = {sampler.part for sampler in readers.values()}
    sampler = readers[min(readers)] if readers else None
    if not most or not sampler or len(readers) == run.world_size or len(parts) >= sampler.parts:
        return None
    size = loader.totals[min(readers)].key.size
    unread = f"about {size - size * len(parts) // sampler.parts:,} of {size:,} samples" if size else "the other parts"
    return Problem(
        readers,
        f"{loader.name} is split in {sampler.parts} parts, but only {name_ranks(readers)} went through it, "
        f"so no rank read {unread}.",
        f"for one rank alone, {_no_split(sampler.own)} "
        "Or loop on every rank, and add the results up with `nbddp.reduce`.",
    )


def _no_split(own: bool) -> str:
    return "give the loader `shard=False`." if own else "leave the DistributedSampler out."


def _why_missed(epoch: Audits, found: Coverage) -> tuple[str, str]:
    sampler = epoch[min(epoch)].sampler
    if len(sampler.splitters) > 1:
        return f"They are split twice, by {listing(sampler.splitters)}.", "leave your own sampler out."
    if sampler.parts > 1 and (found.separate or found.disputed):
        fix = _no_split("nbddp" in sampler.splitters)
        return f"They are split twice: each rank has its own part, which {sampler.splitters[0]} splits again.", fix
    if len({audit.sampler.part for audit in epoch.values()}) < sampler.parts:
        there = "there is 1 rank" if len(epoch) == 1 else f"there are {len(epoch)} ranks"
        return (
            f"On rank {min(epoch)} the sampler is {sampler.words}, but {there}, and some parts go to none.",
            _NO_NUMBERS,
        )
    if not found.twice:
        return f"Their sampler, {sampler.words}, leaves them out.", f"{_USE_OURS} reads each sample once."
    return (
        f"The ranks disagree on the order, and {found.twice:,} were read {how_often(found, epoch)}.",
        f"use the same seed and epoch on every rank, for the sampler and for any shuffle before it. "
        f"Or leave all shuffling to {_USE_OURS}.",
    )


def split_differs(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    first = loader.first()
    sharded = all(audit.sampler.parts > 1 for audit in first.values())
    # Ranks that train by themselves may have overlapping subsets on purpose, as in cross-validation.
    for epoch in [first] if sharded or run.is_only_iterated(loader) else run.replica_sets(loader):
        found = cover(epoch) if len(epoch) > 1 else None
        if found and found.disputed and found.shared > len(epoch):
            yield Problem(
                epoch,
                f"The ranks' subsets for {loader.name} differ, yet overlap: {found.disputed:,} of their "
                f"{found.size:,} samples are in it on some ranks only. One rank's validation data is then another's "
                "training data.",
                "`random_split(dataset, lengths, generator=torch.Generator().manual_seed(0))`, "
                "or split in an ordinary cell.",
            )


def padded(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    something_trains = any(each.training for each in run.loaders)
    for epoch in loader.epochs:
        sampler = epoch[min(epoch)].sampler
        # accelerate pads too, and its gather_for_metrics takes the padding out again.
        if sampler.parts != len(epoch) or "accelerate" in sampler.splitters or run.optimizers(epoch):
            continue
        if any(audit.handles_padding for audit in epoch.values()):
            continue
        if not something_trains and any(any(audit.with_gradients) for audit in epoch.values()):
            continue
        reads, found = sum(audit.samples for audit in epoch.values()), cover(epoch)
        extra = sum(audit.padding for audit in epoch.values())
        if sampler.parts > 1 and sampler.covers is not False and found and not (found.missed or found.separate):
            extra = reads - found.size if 0 < reads - found.size < len(epoch) else extra
        if extra:
            own = "use a batch size of at least 2, without `shard='pad'`; or `shard=False` on one rank."
            stock = _USE_OURS + ", with a batch size of at least 2," * (epoch[min(epoch)].key.batch_size == 1)
            yield Problem(
                epoch,
                f"To even out the ranks, {loader.name} repeated {counted(extra, 'sample')} in a pass without "
                f"gradients. Unless they are dropped, a metric counts {reads:,} samples rather than {reads - extra:,}.",
                own if "nbddp" in sampler.splitters else f"{stock} reads each sample once.",
            )


def uneven_batches(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    for audits in run.replica_sets(loader):
        if any(optimizer.joins for optimizer in run.optimizers(audits).values()):
            continue
        if run.ok and len({loader.totals[rank].batches for rank in audits}) == 1:
            continue  # The loop evened them out itself.
        counts = {rank: audit.total for rank, audit in audits.items() if audit.total is not None}
        least = ""
        if audits[min(audits)].data.iterable or len(counts) < len(audits):
            # Without lengths, it shows only once a rank has gone past another's last batch.
            counts = {
                rank: audit.batches if audit.complete else loader.totals[rank].current for rank, audit in audits.items()
            }
            ends = [audit.batches for audit in audits.values() if audit.complete]
            if not ends or max(counts.values()) <= min(ends):
                continue
            counts = {rank: count for rank, count in counts.items() if count >= min(ends)}
            least = "" if len(ends) == len(audits) else " so far"
        if len(set(counts.values())) > 1:
            yield Problem(
                audits,
                f"{loader.name} has {batches_in_words(counts, run.world_size)}{least}. At the end of an epoch, "
                "a rank with more waits for ever, or is paired with the others' next collective.",
                f"give every rank the whole dataset and use {_USE_OURS} (`shard=True` for an iterable one), "
                "or put the loop under `with model.join():`.",
            )
