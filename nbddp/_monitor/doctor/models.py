"""Rules about models and optimizers: diverged, unsynced, stale-optimizer and wrong-device."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from ..._wording import counted, listing, name_ranks
from .case import Case, Finding, alike, finding
from .coverage import cover

# Ranks may average their models now and then, so a run that is not over gets this long to do so.
_PATIENCE_SECONDS, _PATIENCE_STEPS = 30.0, 100


def diverged(case: Case) -> Iterator[Finding]:
    for replicas in case.replicas:
        first = replicas[min(replicas)]
        thorough = all(each.fine is not None for each in replicas.values())
        sums = {rank: each.fine if thorough and each.fine else each.coarse for rank, each in replicas.items()}
        columns = zip(first.parameters, zip(*sums.values(), strict=False), strict=False)
        if names := [name for name, values in columns if len(set(values)) > 1]:
            apart = [rank for rank, own in sums.items() if own != sums[min(sums)]]
            yield finding(
                "diverged",
                first.name,
                replicas,
                f"The replicas of {first.name} differ between rank {min(sums)} and {name_ranks(apart)}, in "
                f"{len(names):,} of {counted(len(first.parameters), 'parameter')}, first `{names[0]}`.",
                "call the wrapped model rather than its `.module`, and step, load and change weights alike on all "
                "ranks. `model = nbddp.wrap(model.module)` copies rank 0's weights to the others.",
            )


def unsynced(case: Case) -> Iterator[Finding]:
    for loader in case.loaders:
        alone = {}
        for rank, audit in loader.training.items():
            trainee, evidence = case.trainee(rank, audit), case.evidence[rank]
            if trainee and trainee.is_model and trainee.steps > 1 and not (trainee.team or evidence.may_have_synced):
                patient = evidence.seconds < _PATIENCE_SECONDS or trainee.steps < _PATIENCE_STEPS
                if case.ok or not patient or loader.totals[rank].laps > 1:
                    alone[rank] = trainee
        if len(alone) < 2 or len(alike({rank: each.digest for rank, each in alone.items()})) == len(alone):
            continue
        lap = {rank: loader.training[rank] for rank in alone}
        order, found = lap[min(lap)].order, cover(lap)
        by_sampler = order.parts > 1 and len({audit.order.part for audit in lap.values()}) > 1
        if by_sampler or (found and found.disputed and not found.shared):
            whole = "`shard=False`" if order.own else "all of the data"
            yield finding(
                "unsynced",
                "model",
                alone,
                f"{name_ranks(alone).capitalize()} took {counted(alone[min(alone)].steps, 'step')} on separate shards "
                f"of {loader.name} without exchanging a gradient, so each trains a model of its own on a part of the "
                "data.",
                f"`model = nbddp.wrap(model)` before training. For separate experiments, give the loader {whole}.",
            )


def stale_optimizer(case: Case) -> Iterator[Finding]:
    starved: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for rank, evidence in case.evidence.items():
        for trainee in evidence.trainees:
            if trainee.starved:
                starved[trainee.name][rank] = trainee.starved
    for name, steps in starved.items():
        yield finding(
            "stale-optimizer",
            name,
            steps,
            f"In at least {counted(steps[min(steps)], 'step')} in a row, no parameter of {name} got a gradient, so it "
            "trains nothing. Most often, its model was replaced after it was made.",
            "make the optimizer again from `model.parameters()`, and call `backward()` between `zero_grad()` and "
            "`step()`.",
        )


def wrong_device(case: Case) -> Iterator[Finding]:
    for host in dict.fromkeys(case.hosts.values()):
        here = {rank: each for rank, each in case.evidence.items() if case.hosts[rank] == host and each.model_gpus}
        used = {gpu for each in here.values() for gpu in each.model_gpus}
        crowd = alike({rank: each.model_gpus if len(each.model_gpus) == 1 else None for rank, each in here.items()})
        if idle := sorted({gpu for rank in crowd if (gpu := here[rank].own_gpu) is not None} - used):
            yield finding(
                "wrong-device",
                host,
                crowd,
                f"{name_ranks(crowd).capitalize()} keep their models on cuda:{min(here[crowd[0]].model_gpus)}, and "
                f"leave {listing(f'cuda:{gpu}' for gpu in idle)} idle.",
                "`model.to(nbddp.device())`, and the same for the batches.",
            )
