"""Rules about loaders' workers: stale-dataset, shared-file, slow-worker-start and data-bound."""

from __future__ import annotations

from collections.abc import Iterator

from ..._wording import counted
from .case import LoaderEvidence, Problem, RunEvidence

# Starting workers is slow if it takes this long each time, and this share of the run.
SLOW_START_SECONDS, SLOW_START_SHARE = 1.0, 0.2
LONG_RUN_SECONDS, WAITING_SHARE = 15.0, 0.5


def stale_dataset(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    if stale := {rank: totals for rank, totals in loader.totals.items() if totals.stale}:
        totals = stale[min(stale)]
        until = "for as long as they persist" if totals.persistent else "until the next epoch"
        yield Problem(
            stale,
            f"{totals.stale} changed, but {loader.name} has {counted(totals.workers, 'worker')} with an older copy, "
            f"which is used {until}.",
            "with `nbddp.DataLoader`, a change shows in the next batch."
            + " Or set `persistent_workers=False`, and change it between epochs." * totals.persistent,
        )


def shared_file(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    if sharing := {rank: totals for rank, totals in loader.totals.items() if totals.shared_file}:
        totals = sharing[min(sharing)]
        yield Problem(
            sharing,
            f"The {totals.workers} workers of {loader.name} read {totals.shared_file}, which was open before they were "
            "forked. They share its position, so now and then one reads another's bytes.",
            "open it again in `worker_init_fn`. Or use `nbddp.DataLoader`, whose workers each have their own position.",
        )


def slow_worker_start(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    slow = {
        rank: totals
        for rank, totals in loader.totals.items()
        if totals.starts > 1
        # The slowest start is left out, since it may include that of multiprocessing's fork server.
        and totals.starting - totals.slowest_start >= SLOW_START_SECONDS * (totals.starts - 1)
        and totals.starting >= SLOW_START_SHARE * run.evidence[rank].seconds
    }
    if slow:
        totals, seconds = slow[min(slow)], run.evidence[min(slow)].seconds
        keep = "make the loader once, outside the loop over epochs"
        yield Problem(
            slow,
            f"Starting the workers of {loader.name} takes {totals.starting / totals.starts:.1f} s in each epoch, "
            f"which is {min(1, totals.starting / seconds):.0%} of the run.",
            f"{keep}."
            if totals.own or totals.persistent
            else f"{keep}, with `persistent_workers=True` or as a `nbddp.DataLoader`.",
        )


def data_bound(run: RunEvidence, loader: LoaderEvidence) -> Iterator[Problem]:
    shares = {
        rank: totals.waited / seconds
        for rank, totals in loader.totals.items()
        if (seconds := run.evidence[rank].seconds) >= LONG_RUN_SECONDS and totals.batches > 1
    }
    if waiting := {rank: share for rank, share in shares.items() if share > WAITING_SHARE}:
        worst = max(waiting, key=waiting.__getitem__)
        totals = loader.totals[worst]
        workers = totals.workers
        fix = (
            f"`num_workers={max(2, 2 * workers)}` if cores are free. If not, make samples cheaper: decode them once, "
            "or transform whole batches on the GPU."
        )
        if totals.is_light:
            fix = "use larger batches. It reads each at once already, and more workers would not help."
        who = "The loop" if run.world_size == 1 else f"Rank {worst}"
        yield Problem(
            waiting,
            f"{who} spent {min(1, waiting[worst]):.0%} of {run.evidence[worst].seconds:,.0f} s waiting for "
            f"{loader.name}, which has {counted(workers, 'worker') if workers else 'no workers'}."
            + f" It cannot read whole batches at once because of {totals.obstacle}."
            * bool(totals.obstacle),
            fix,
        )
