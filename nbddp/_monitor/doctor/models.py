"""Rules about models and optimizers: diverged, unsynced, stale-optimizer and wrong-device."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from ..._wording import counted, listing, name_ranks
from .case import Audits, LoaderEvidence, Problem, RunEvidence, alike, splits_in_loop
from .coverage import cover
from .evidence import ReplicaChecksums
from .sharding import reading_alike, split_sampler

# Ranks may average their models now and then, so a run that is not over gets this long to do so.
_GRACE_SECONDS, _GRACE_STEPS = 30.0, 100


class UnshardedChecksums(ReplicaChecksums):
    """Of the parameters of a tensor-parallel model that every rank has whole. Nothing in torch keeps those equal."""


def diverged(run: RunEvidence) -> Iterator[Problem]:
    for replicas in run.replicas:
        first = replicas[min(replicas)]
        thorough = all(each.fine is not None for each in replicas.values())
        sums = {rank: each.fine if thorough and each.fine else each.coarse for rank, each in replicas.items()}
        columns = zip(first.parameters, zip(*sums.values(), strict=False), strict=False)
        if names := [name for name, values in columns if len(set(values)) > 1]:
            apart = [rank for rank, own in sums.items() if own != sums[min(sums)]]
            yield Problem(
                replicas,
                f"The replicas of {first.name} differ between rank {min(sums)} and {name_ranks(apart)}, in "
                f"{len(names):,} of {counted(len(first.parameters), 'parameter')}, first `{names[0]}`.",
                _how_to_make_equal(first, run.world_size),
                first.name,
            )


def _how_to_make_equal(replica: ReplicaChecksums, world_size: int) -> str:
    if not isinstance(replica, UnshardedChecksums):
        return (
            "call the wrapped model rather than its `.module`, and step, load and change weights alike on all "
            "ranks. `model = nbddp.wrap(model.module)` copies rank 0's weights to the others."
        )
    advice = "seed the ranks alike before you make the layers that are not sharded, and give all the same batches."
    model = replica.name.strip("`")
    copy = (
        " This copies rank 0's to the others, after which you need a new optimizer: "
        "`import torch.distributed.checkpoint.state_dict as s; "
        "o = s.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True); "
        f"s.set_model_state_dict({model}, s.get_model_state_dict({model}, options=o), options=o)`."
    )
    return advice + copy * (len(replica.ranks) == world_size)


def unsynced(run: RunEvidence) -> Iterator[Problem]:
    for loader in run.loaders:
        alone = {}
        for rank, optimizer in run.optimizers(loader.training).items():
            evidence = run.evidence[rank]
            syncs = optimizer.replica_set or evidence.may_have_synced
            is_early = evidence.seconds < _GRACE_SECONDS or optimizer.steps < _GRACE_STEPS
            had_time = run.ok or not is_early or loader.totals[rank].completed > 1
            if optimizer.is_model and optimizer.steps > 1 and had_time and not syncs:
                alone[rank] = optimizer
        if len(alone) < 2:
            continue
        epoch = {rank: loader.training[rank] for rank in alone}
        sampler, found = epoch[min(epoch)].sampler, cover(epoch)
        by_sampler = sampler.parts > 1 and len({audit.sampler.part for audit in epoch.values()}) > 1
        steps = counted(alone[min(alone)].steps, "step")
        whole = "give the loader `shard=False`" if sampler.own else "use `nbddp.DataLoader(dataset, ..., shard=False)`"
        whole += " without a sampler" * (not sampler.own and sampler.parts > 1)
        is_sliced = len({audit.slice_digest for audit in epoch.values()} - {None}) > 1
        if by_sampler or (found and found.disputed and not found.shared) or is_sliced:
            if len(alike({rank: each.digest for rank, each in alone.items()})) == len(alone):
                continue
            yield Problem(
                alone,
                f"{name_ranks(alone).capitalize()} took {steps} on separate shards of {loader.name} without "
                "exchanging a gradient, so each trains a model of its own on a part of the data.",
                "`model = nbddp.wrap(model)` before training."
                + f" For separate experiments, {whole}." * (not is_sliced),
                "model",
            )
        elif ranks := _repeating_one_job(run, loader, epoch):
            is_stream = epoch[min(epoch)].data.iterable
            split = "use `nbddp.DataLoader(dataset, ..., shard=True)`." if is_stream else split_sampler(epoch)
            yield Problem(
                ranks,
                f"{name_ranks(ranks).capitalize()} took {steps} on the same samples of {loader.name}, with the same "
                "settings and without exchanging a gradient. So each trains a model of its own, no faster than one "
                "process would.",
                f"`model = nbddp.wrap(model)` before training, and {split} For an ensemble, {whole}.",
                "model",
            )


def _repeating_one_job(run: RunEvidence, loader: LoaderEvidence, epoch: Audits) -> list[int]:
    """The ranks that train alike on the same samples, unless something shows a sweep or an ensemble."""
    some, optimizers = epoch[min(epoch)], run.optimizers(epoch)
    settings = {(audit.settings_digest, optimizers[rank].settings_digest) for rank, audit in epoch.items()}
    is_meant = len(settings) > 1 or some.settings_digest is None or some.sampler.unsplit
    return [] if is_meant or splits_in_loop(epoch) else reading_alike(loader, epoch)


def stale_optimizer(run: RunEvidence) -> Iterator[Problem]:
    stale: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for rank, evidence in run.evidence.items():
        for optimizer in evidence.optimizers:
            if optimizer.stale_steps:
                stale[optimizer.name][rank] = optimizer.stale_steps
    for name, steps in stale.items():
        yield Problem(
            steps,
            f"In at least {counted(steps[min(steps)], 'step')} in a row, no parameter of {name} got a gradient, so it "
            "trains nothing. Most often, its model was replaced after it was made.",
            "make the optimizer again from `model.parameters()`, and call `backward()` between `zero_grad()` and "
            "`step()`.",
            name,
        )


def wrong_device(run: RunEvidence) -> Iterator[Problem]:
    for host in dict.fromkeys(run.hosts.values()):
        here = {rank: each for rank, each in run.evidence.items() if run.hosts[rank] == host and each.model_gpus}
        used = {gpu for each in here.values() for gpu in each.model_gpus}
        sharing = alike({rank: each.model_gpus if len(each.model_gpus) == 1 else None for rank, each in here.items()})
        if idle := sorted({gpu for rank in sharing if (gpu := here[rank].own_gpu) is not None} - used):
            yield Problem(
                sharing,
                f"{name_ranks(sharing).capitalize()} keep their models on cuda:{min(here[sharing[0]].model_gpus)}, and "
                f"leave {listing(f'cuda:{gpu}' for gpu in idle)} idle.",
                "`model.to(nbddp.device())`, and the same for the batches.",
                host,
            )
