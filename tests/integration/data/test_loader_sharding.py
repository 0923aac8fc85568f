"""Sharding and epochs. One process plays each rank in turn; test_loader_ranks.py has real ones."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from loader_data import Counting, Numbers, SplitsByWorker, as_rank, epoch_by_rank, flat, listed, on_ranks
from torch.utils import data

import nbddp
from nbddp import DataLoader
from nbddp._data import epochs

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def together(ranks):
    return sorted(item for batches in ranks for batch in batches for item in batch)


def in_scripts(world_size, work):
    """Each rank starts afresh, with seeds of its own, as scripts give them."""

    def run(rank):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(100 + rank)
        with mock.patch.object(epochs, "_used", {}):
            return work(rank)

    return on_ranks(world_size, run)


class OwnShuffle(data.Sampler):
    def __init__(self, rank):
        self.rng = np.random.default_rng(rank)

    def __iter__(self):
        order = self.rng.permutation(23)[torch.randperm(23)].tolist()
        random.shuffle(order)
        yield from order


class Buckets:
    def __iter__(self):
        return iter(np.array_split(np.random.permutation(23), 7))


def own_generator(rank):
    return torch.Generator().manual_seed(rank)


ORDERS = {
    "sequential": lambda rank: {"batch_size": 4},
    "shuffle": lambda rank: {"batch_size": 4, "shuffle": True},
    "generator": lambda rank: {"batch_size": 4, "shuffle": True, "generator": own_generator(rank)},
    "subset": lambda rank: {"batch_size": 4, "sampler": data.SubsetRandomSampler(range(23))},
    "weighted": lambda rank: {
        "batch_size": 4,
        "sampler": data.WeightedRandomSampler(range(1, 24), 23, False, own_generator(rank)),
    },
    "own sampler": lambda rank: {"batch_size": 4, "sampler": OwnShuffle(rank)},
    "stock batches": lambda rank: {"batch_sampler": data.BatchSampler(OwnShuffle(rank), 4, False)},
    "own batches": lambda rank: {"batch_sampler": Buckets()},
}


@pytest.mark.parametrize("peeks", [0, 1, 3])
@pytest.mark.parametrize("order", ORDERS)
def test_any_sampler_is_split_exactly_even_after_one_rank_peeked(order, peeks):
    def work(rank):
        loader = DataLoader(Numbers(23), **ORDERS[order](rank))
        for _ in range(peeks if rank == 0 else 0):
            next(iter(loader))
        return listed(loader), listed(loader)

    first, second = zip(*in_scripts(3, work), strict=True)
    for ranks in (first, second):
        assert together(ranks) == list(range(23))
        assert len({len(batches) for batches in ranks}) == 1
    assert (first == second) == (order == "sequential")


def test_a_weighted_draw_with_replacement_is_one_draw_split():
    sampler = data.WeightedRandomSampler([1, 1, 1, 30], 101)
    (whole,) = epoch_by_rank(1, Numbers(4), 10, sampler=sampler)
    assert together(epoch_by_rank(4, Numbers(4), 10, sampler=sampler)) == together([whole])
    assert together([whole]).count(3) > 70


def test_padding_happens_only_where_it_must_and_is_reported():
    def padded(size, batch_size, **options):
        def work(rank):
            batches = iter(DataLoader(Numbers(size), batch_size, **options))
            return len(list(batches)), batches.stats.padded

        return on_ranks(3, work)

    assert padded(7, 2) == [(2, 0)] * 3
    assert padded(7, 1) == padded(7, None) == [(3, 0), (3, 1), (3, 1)]
    assert padded(2, 8) == [(1, 0), (1, 0), (1, 1)]
    assert padded(7, 2, shard="pad") == [(2, 0), (2, 1), (2, 1)]
    assert padded(0, 2) == [(0, 0)] * 3


def test_without_sharding_every_rank_gets_everything_in_one_order():
    first, second = epoch_by_rank(2, Numbers(), 4, shuffle=True, shard=False)
    assert first == second and together([first]) == list(range(20))


def test_the_rank_is_looked_up_when_iterating():
    loader = DataLoader(Numbers(8), 2)
    assert on_ranks(2, lambda _: (len(loader), flat(loader))) == [(2, [0, 2, 4, 6]), (2, [1, 3, 5, 7])]
    assert len(loader) == 4


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_distributed_sampler_is_not_split_again_and_needs_no_set_epoch(wrapped, num_workers):
    def stock(epoch):
        sampler = data.DistributedSampler(Numbers(), 2, 1)
        sampler.set_epoch(epoch)
        return list(sampler)

    sampler = data.DistributedSampler(Numbers(), 2, 1)
    options = {"batch_sampler": data.BatchSampler(sampler, 5, False)} if wrapped else {"sampler": sampler}
    with as_rank(1, 2):
        loader = DataLoader(Numbers(), num_workers=num_workers, **options)
        assert [flat(loader) for _ in range(3)] == [stock(0), stock(1), stock(2)]
        for epoch in (2, 2, 0, 7):
            sampler.set_epoch(epoch)
            assert flat(loader) == stock(epoch)
        assert flat(loader) == stock(8)


def test_a_sampler_that_asks_for_the_world_size_is_not_split_again():
    class Strided(data.Sampler):
        def __iter__(self):
            return iter(range(nbddp.rank(), 20, nbddp.world_size()))

    assert together(epoch_by_rank(2, Numbers(), 4, sampler=Strided())) == list(range(20))


def test_set_epoch_resumes():
    loader = DataLoader(Numbers(), 4, shuffle=True, seed=5)
    orders = [flat(loader) for _ in range(4)]
    assert len(set(map(tuple, orders))) == 4
    resumed = DataLoader(Numbers(), 4, shuffle=True, seed=5)
    resumed.set_epoch(2)
    assert [flat(resumed), flat(resumed)] == orders[2:]
    assert flat(DataLoader(Numbers(), 4, shuffle=True, seed=6)) != orders[0]
    with pytest.raises(ValueError, match="0 or more"):
        resumed.set_epoch(-1)


@pytest.mark.parametrize("world_size", [1, 2])
def test_no_way_of_looping_repeats_an_order(world_size):
    def make():
        return DataLoader(Numbers(400), 8, shuffle=True)

    with as_rank(0, world_size):
        loader = make()
        starts = [flat(itertools.islice(loader, 2))[:8] for _ in range(3)]
        starts += [flat(make())[:8] for _ in range(3)]
        starts += listed(next(zip(make(), make(), strict=True)))
        starts += listed(next(zip(loader, loader, strict=True)))
        assert len(set(map(tuple, starts))) == len(starts)
        assert len({tuple(next(iter(loader)).tolist()) for _ in range(10)}) >= 9


def test_one_peek_leaves_no_trace():
    with as_rank(0, 2):
        loader = DataLoader(Numbers(), 2, shuffle=True, seed=0)
        kept = iter(loader)
        next(kept)
        assert flat(loader) == flat(DataLoader(Numbers(), 2, shuffle=True, seed=0))


def test_alone_the_torch_seed_decides():
    def run(seed):
        torch.manual_seed(seed)
        return flat(DataLoader(Numbers(), 4, shuffle=True))

    assert run(1) == run(1) != run(2)


class Shuffles(data.IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        pool = self.rng.permutation(41).tolist()
        while pool:
            yield pool.pop(random.randrange(len(pool)))


def noisy_collate(samples):
    for _ in range(samples[0]):
        random.random()
    return torch.tensor(samples)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_init_fn": np.random.seed}])
def test_shard_true_splits_an_iterable_that_shuffles(options):
    def run(**options):
        return on_ranks(3, lambda _: two_epochs(DataLoader(Shuffles(), 4, shard=True, seed=0, **options)))

    def two_epochs(loader):
        return listed(loader), listed(loader)

    results = run(collate_fn=noisy_collate, **options)
    first, second = zip(*results, strict=True)
    assert together(first) == together(second) == list(range(41))
    assert first != second and {len(batches) for batches in first} == {4}
    assert results == run()


def test_an_iterable_is_split_only_when_asked():
    assert [together([own]) for own in epoch_by_rank(2, Counting(5), 2)] == [list(range(5))] * 2


def test_an_iterable_that_splits_by_worker_is_split_by_rank_only():
    ranks = epoch_by_rank(2, SplitsByWorker(23), 3, num_workers=2, shard=True)
    assert together(ranks) == list(range(23)) and len(ranks[0]) == len(ranks[1])


class SplitsByRank(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(30), 30)[nbddp.rank() :: nbddp.world_size()])


def test_an_iterable_that_splits_itself_keeps_its_generator_and_is_not_split_twice():
    assert together(epoch_by_rank(2, SplitsByRank(), 4)[:1]) != together(epoch_by_rank(2, SplitsByRank(), 4)[1:])
    ranks = on_ranks(2, lambda _: listed(DataLoader(SplitsByRank(), 4)))
    assert together(ranks) == list(range(30))
    assert together(on_ranks(2, lambda _: listed(DataLoader(SplitsByRank(), 4, reseed=True, seed=0)))) != together(
        ranks
    )
    with as_rank(0, 2), pytest.raises(ValueError, match="split it again"):
        iter(DataLoader(SplitsByRank(), 4, shard=True))
