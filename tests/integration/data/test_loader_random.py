import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_data import Calls, Jitter, Noisy, flat, listed, on_ranks
from torch.utils import data

from nbddp import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
RNG = np.random.default_rng(0)


def draws(rows):
    return [value for row in rows for value in row[1:]]


def test_batches_do_not_depend_on_the_number_of_workers():
    def run(num_workers):
        loader = DataLoader(Noisy(), 3, shuffle=True, seed=0, num_workers=num_workers)
        return listed(loader), loader.fetch(range(20)).tolist(), listed(loader)

    assert run(0) == run(1) == run(3)


def test_no_worker_rank_epoch_or_generator_repeats_anothers_stream():
    def work(rank):
        loader = DataLoader(Noisy(), 2, seed=0, num_workers=2, shard=False)
        return flat(loader) + loader.fetch([0, 0]).tolist() + loader.fetch([0, 0]).tolist() + flat(loader)

    values = draws(itertools.chain(*on_ranks(2, work)))
    assert len(set(values)) == len(values) == 2 * 44 * 7


def test_generators_in_globals_closures_and_slots_get_streams_too():
    class Slotted:
        __slots__ = ("rng",)

    slotted, closed = Slotted(), np.random.RandomState(np.random.Philox(0))
    slotted.rng = np.random.Generator(np.random.MT19937(0))

    def read(self, index):
        return torch.tensor([0, RNG.random(), closed.rand(), self.slotted.rng.random(), self.bound()])

    dataset = Calls(read, slotted=slotted, bound=random.Random(0).random)
    rows = flat(DataLoader(dataset, 2, seed=0, num_workers=2))
    assert len(set(draws(rows))) == 80 and rows == flat(DataLoader(dataset, 2, seed=0))


def test_reseed_false_leaves_held_generators_alone():
    expected = np.random.default_rng(0).random(20).tolist()
    for num_workers in (0, 1):
        assert [row[1] for row in flat(DataLoader(Noisy(), 4, reseed=False, num_workers=num_workers))] == expected


class Sampling(data.IterableDataset):
    def __init__(self):
        self.jitter = Jitter()

    def __iter__(self):
        return (torch.tensor([0, *self.jitter()], dtype=torch.float64) for _ in range(4))


def test_copies_of_an_unsplit_iterable_get_their_own_streams():
    loader = DataLoader(Sampling(), 2, seed=0, num_workers=2)
    assert len(set(draws(flat(loader) + flat(loader)))) == 16 * 7


def test_with_an_init_function_an_iterables_generators_are_left_alone():
    first, second = DataLoader(Sampling(), 4, num_workers=2, worker_init_fn=lambda worker: None)
    assert torch.equal(first[:, :5], second[:, :5]) and not (first[:, 5:] == second[:, 5:]).any()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_training_process_keeps_its_random_state(num_workers):
    def state():
        return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate(), pickle.dumps(held)

    dataset, stream = Noisy(), Sampling()
    held = [dataset.transforms[0].modern, dataset.transforms[0].python, stream.jitter.legacy]
    np.random.randn()  # NumPy now holds the second of a pair.
    before = state()
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=num_workers)
    list(loader), loader.fetch([1, 2]), list(DataLoader(stream, num_workers=num_workers))
    assert state() == before


def test_a_dataset_that_seeds_torch_does_not_freeze_the_order():
    dataset = Calls(lambda self, index: torch.manual_seed(7) and index)
    assert flat(DataLoader(dataset, 4, shuffle=True)) != flat(DataLoader(dataset, 4, shuffle=True))


actions = st.one_of(
    st.tuples(st.just("next"), st.integers(0, 1), st.integers(1, 8)),
    st.tuples(st.just("restart"), st.integers(0, 1)),
    st.tuples(st.just("fetch"), st.lists(st.integers(0, 9), min_size=1, max_size=6)),
    st.tuples(st.sampled_from(["level", "scale", "transform", "length", "index", "epoch"]), st.integers(0, 9)),
    st.tuples(st.just("refresh")),
)


def play(script, **options):
    inner = Noisy(30)
    subset = data.Subset(inner, list(range(15)))
    loader = DataLoader(subset, 3, shuffle=True, seed=1, **options)
    passes, seen = [iter(loader), iter(loader)], []
    for action in script:
        match action:
            case "next", which, count:
                seen.append(listed(itertools.islice(passes[which], count)))
            case "restart", which:
                passes[which] = iter(loader)
            case "fetch", indices:
                seen.append(loader.fetch(indices).tolist())
            case "level", value:
                inner.set_level(value)
            case "scale", value:
                inner.transforms[0].scale = value
            case "transform", value:
                inner.transforms = [Jitter(), *inner.transforms[: value % 2]][::-1]
            case "length", value:
                subset.indices = [*subset.indices, value]
            case "index", value:
                subset.indices[value] = 29 - value
            case "epoch", value:
                loader.set_epoch(value)
            case _:
                loader.refresh()
    return [*seen, *map(listed, passes), listed(loader)]


@settings(max_examples=60)
@given(st.lists(actions, min_size=5, max_size=30), st.integers(1, 3), st.integers(1, 3))
@pytest.mark.exhaustive
def test_any_mix_of_passes_changes_fetches_and_early_exits_matches_no_workers(script, num_workers, prefetch_factor):
    assert play(script, num_workers=num_workers, prefetch_factor=prefetch_factor) == play(script)
