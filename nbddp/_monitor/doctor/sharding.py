"""Rules about who reads what: unsharded, samples-missed, split-differs, padded and uneven-batches."""

from __future__ import annotations

from collections.abc import Iterator

from ..._wording import counted, listing, name_ranks
from .case import Case, Finding, Lap, Loader, alike, finding
from .coverage import Coverage, batches_in_words, cover, is_one_dataset
from .evidence import Audit
from .randomness import echoing_workers

_USE_OURS = "`nbddp.DataLoader(dataset, ...)` without a sampler"
# Fewer indices than this can be equal by chance.
_TELLING_HEAD = 8


def unsharded(case: Case, loader: Loader) -> Iterator[Finding]:
    teams, first = case.teams(loader), loader.first()
    # A DistributedSampler shows the wish to shard, even where nothing trains.
    if case.is_only_iterated(loader) and all("DistributedSampler" in each.order.splitters for each in first.values()):
        teams = [first] if len(first) > 1 else []
    for team in teams:
        # The loop may skip the batches that are other ranks'.
        takes_turns = any(
            len(set(gap)) > 1 for gap in zip(*(each.with_gradients for each in team.values()), strict=False)
        )
        if not takes_turns and (ranks := _reading_alike(loader, team)):
            yield _unsharded(loader, {rank: team[rank] for rank in ranks}, len(team))
    echoes = {rank: workers for rank, audit in first.items() if (workers := echoing_workers(audit))}
    if echoes and not any(audit.draws or audit.data.generators for audit in first.values()):
        workers = echoes[min(echoes)]
        yield finding(
            "unsharded",
            loader.title,
            echoes,
            f"Workers {listing(workers)} of {loader.name} yield the same batches, since each goes through the whole "
            f"iterable dataset. Every sample comes {len(workers)} times.",
            "`nbddp.DataLoader(dataset, ..., shard=True)`, or split by `get_worker_info()` in `__iter__`.",
        )


def _reading_alike(loader: Loader, team: Lap) -> list[int]:
    some = team[min(team)]
    length = min(len(audit.contents) for audit in team.values())
    contents = {rank: tuple(parts for _, parts in audit.contents[:length]) for rank, audit in team.items()}
    # Made-up data is often constant, and batches of unknown types have no digests.
    twins = alike({rank: each if len(set(each)) > 1 else None for rank, each in contents.items()})
    laps = [{rank: lap[rank] for rank in team} for lap in loader.laps]
    if some.data.iterable:
        return twins or (alike({rank: audit.checksum for rank, audit in laps[0].items()}) if laps else [])
    if some.order.parts > 1 and len({audit.order.part for audit in team.values()}) == len(team):
        return []
    if twins or not is_one_dataset(list(team.values())) or len({each.data.digest for each in team.values()}) > 1:
        return twins
    found = cover(team)
    if "DistributedSampler" in some.order.splitters and not (found and found.disputed):
        return alike({rank: audit.order.part for rank, audit in team.items()})
    length = min(len(audit.head) for audit in team.values())
    if length >= (1 if some.order.covers else _TELLING_HEAD):
        ranks = alike({rank: audit.head[:length] for rank, audit in team.items()})
        if ranks and (length >= _TELLING_HEAD or not some.order.shuffles):
            # If nothing in their batches agrees, the samples are made up as they are read.
            one, other = (contents[rank][0] for rank in ranks[:2])
            return ranks if not one or any(a == b for a, b in zip(one, other, strict=False)) else []
    if found and found.disputed:
        return []
    if some.order.covers and found and sum(audit.samples for audit in team.values()) > found.size + len(team):
        return sorted(team)
    whole = cover(laps[0]) if laps and some.order.covers is None else None
    return sorted(team) if whole and not whole.repeats and whole.twice > 0.9 * whole.read else []


def _unsharded(loader: Loader, alike: Lap, team_size: int) -> Finding:
    audit = alike[min(alike)]
    order, what = audit.order, f"{name_ranks(alike).capitalize()} read the same samples of {loader.name}"
    total = audit.total or (audit.batches if audit.complete else None)
    if total and order.parts < team_size:
        fair = -(-total * order.parts // team_size)
        what += f", so each rank runs {counted(total, 'batch', 'batches')} rather than {fair:,}"
    if audit.data.iterable:
        why = "Nothing splits its iterable dataset."
        fix = "`nbddp.DataLoader(dataset, ..., shard=True)`, or split by `nbddp.rank()` in `__iter__`."
    elif "DistributedSampler" in order.splitters:
        why = f"On each of them the sampler is {order.words}, but there are {team_size} ranks."
        fix = f"`DistributedSampler(dataset)`, made in the ranks, finds both numbers itself. Or use {_USE_OURS}."
    elif order.own and not order.splitters:
        why, fix = "It has `shard=False`.", "leave `shard=False` out."
    else:
        why = f"Its sampler, {order.words}, does not split them."
        fix = f"`sampler=DistributedSampler(dataset)`, or {_USE_OURS}."
    return finding("unsharded", loader.title, alike, f"{what}. {why}", fix)


def samples_missed(case: Case, loader: Loader) -> Iterator[Finding]:
    # In one process, a part of the data may well be what is wanted.
    if case.world_size == 1 and not loader.training:
        return
    if absent := _absent_readers(case, loader):
        yield absent
        return
    for lap in loader.laps:
        order = lap[min(lap)].order
        if order.parts > len(lap) and len(lap) < case.world_size:
            continue  # The others may yet come.
        found = cover(lap)
        if not found or order.covers is False or (found.disputed and found.shared > len(lap)):
            continue
        slack = sum(audit.order.slack for audit in lap.values()) + found.estimated * found.size // 20
        # Who splits by hand often cuts off what does not divide.
        slack += 0 if order.covers else len(lap) - 1
        reads = sum(audit.samples for audit in lap.values())
        # Of a sampler that we do not know, only its count can show that it means to read everything.
        meant = order.covers or (len(lap) > 1 and not found.repeats and abs(reads - found.size) <= slack + len(lap))
        if meant and found.missed > slack:
            why, fix = _why_missed(lap, found)
            what = f"In a full epoch of {loader.name}, no rank read {found.missed:,} of {found.size:,} samples. {why}"
            yield finding("samples-missed", loader.title, lap, what, fix)


def _absent_readers(case: Case, loader: Loader) -> Finding | None:
    if not case.ok or not loader.audits:
        return None
    most = max(totals.laps for totals in loader.totals.values())
    readers = {rank: audits[0].order for rank, audits in loader.audits.items() if loader.totals[rank].begun >= most}
    parts = {order.part for order in readers.values()}
    order = readers[min(readers)] if readers else None
    if not most or not order or len(readers) == case.world_size or len(parts) >= order.parts:
        return None
    size = loader.totals[min(readers)].key.size
    unread = f"about {size - size * len(parts) // order.parts:,} of {size:,} samples" if size else "the other parts"
    return finding(
        "samples-missed",
        loader.title,
        readers,
        f"{loader.name} is split in {order.parts} parts, but only {name_ranks(readers)} went through it, "
        f"so no rank read {unread}.",
        f"for one rank alone, {'give the loader `shard=False`' if order.own else 'leave the DistributedSampler out'}. "
        "Or loop on every rank, and add the results up with `nbddp.reduce`.",
    )


def _why_missed(lap: Lap, found: Coverage) -> tuple[str, str]:
    order = lap[min(lap)].order
    if len(order.splitters) > 1:
        return f"They are split twice, by {listing(order.splitters)}.", "leave your own sampler out."
    if order.parts > 1 and (found.separate or found.disputed):
        fix = "give the loader `shard=False`." if "nbddp" in order.splitters else "leave the DistributedSampler out."
        return f"They are split twice: each rank has its own part, which {order.splitters[0]} splits again.", fix
    if len({audit.order.part for audit in lap.values()}) < order.parts:
        there = "there is 1 rank" if len(lap) == 1 else f"there are {len(lap)} ranks"
        return (
            f"On rank {min(lap)} the sampler is {order.words}, but {there}, and some parts go to none.",
            "`DistributedSampler(dataset)`, made in the ranks, finds both numbers itself.",
        )
    if not found.twice:
        return f"Their sampler, {order.words}, leaves them out.", f"{_USE_OURS} reads each sample once."
    return (
        f"The ranks disagree on the order, and {found.twice:,} were read twice.",
        f"give the sampler the same seed and epoch on every rank, or use {_USE_OURS}.",
    )


def split_differs(case: Case, loader: Loader) -> Iterator[Finding]:
    first = loader.first()
    sharded = all(audit.order.parts > 1 for audit in first.values())
    # Ranks that train by themselves may have overlapping subsets on purpose, as in cross-validation.
    for lap in [first] if sharded or case.is_only_iterated(loader) else case.teams(loader):
        found = cover(lap) if len(lap) > 1 else None
        if found and found.disputed and found.shared > len(lap):
            yield finding(
                "split-differs",
                loader.title,
                lap,
                f"The ranks' subsets for {loader.name} differ, yet overlap: {found.disputed:,} of their "
                f"{found.size:,} samples are in it on some ranks only. One rank's validation data is then another's "
                "training data.",
                "`random_split(dataset, lengths, generator=torch.Generator().manual_seed(0))`, "
                "or split in an ordinary cell.",
            )


def padded(case: Case, loader: Loader) -> Iterator[Finding]:
    something_trains = any(each.training for each in case.loaders)
    for lap in loader.laps:
        order = lap[min(lap)].order
        # accelerate pads too, and its gather_for_metrics takes the padding out again.
        if order.parts != len(lap) or "accelerate" in order.splitters or any(map(_trains, lap.values())):
            continue
        if not something_trains and any(any(audit.with_gradients) for audit in lap.values()):
            continue
        reads, found = sum(audit.samples for audit in lap.values()), cover(lap)
        extra = sum(audit.padding for audit in lap.values())
        if order.parts > 1 and order.covers is not False and found and not (found.missed or found.separate):
            extra = reads - found.size if 0 < reads - found.size < len(lap) else extra
        if extra:
            own = "use a batch size of at least 2, without `shard='pad'`; or `shard=False` on one rank."
            yield finding(
                "padded",
                loader.title,
                lap,
                f"To even out the ranks, {loader.name} repeated {counted(extra, 'sample')} in a pass without "
                f"gradients. Unless they are dropped, a metric counts {reads:,} samples rather than {reads - extra:,}.",
                own if "nbddp" in order.splitters else f"{_USE_OURS} reads each sample once.",
            )


def _trains(audit: Audit) -> bool:
    return audit.trainee is not None


def uneven_batches(case: Case, loader: Loader) -> Iterator[Finding]:
    for team in case.teams(loader):
        if any(trainee.joins for rank, audit in team.items() if (trainee := case.trainee(rank, audit))):
            continue
        if case.ok and len({loader.totals[rank].batches for rank in team}) == 1:
            continue  # The loop itself saw to it.
        counts = {rank: audit.total for rank, audit in team.items() if audit.total is not None}
        least = ""
        if team[min(team)].data.iterable or len(counts) < len(team):
            # Only a rank that is past another's end shows it.
            counts = {
                rank: audit.batches if audit.complete else loader.totals[rank].current for rank, audit in team.items()
            }
            ends = [audit.batches for audit in team.values() if audit.complete]
            if not ends or max(counts.values()) <= min(ends):
                continue
            counts = {rank: count for rank, count in counts.items() if count >= min(ends)}
            least = "" if len(ends) == len(team) else " so far"
        if len(set(counts.values())) > 1:
            yield finding(
                "uneven-batches",
                loader.title,
                team,
                f"{loader.name} has {batches_in_words(counts, case.world_size)}{least}. At the end of an epoch, "
                "a rank with more waits for ever, or is paired with the others' next collective.",
                f"give every rank the whole dataset and use {_USE_OURS} (`shard=True` for an iterable one), "
                "or put the loop under `with model.join():`.",
            )
