"""A loader goes on from a state. Ranks are played in turn, in this process."""

import contextlib
import itertools
import json
import pickle
import random
from unittest import mock

import pytest
import torch
from harness import EXHAUSTIVE
from torch.utils import data
from tqdm.auto import tqdm

import nbddp
from nbddp._data import epochs


@contextlib.contextmanager
def as_rank(rank, world):
    # Or a loader without a seed would not shuffle as that of the last rank did.
    epochs._used.clear()
    with mock.patch.multiple("nbddp.distributed", rank=lambda: rank, world_size=lambda: world):
        yield


class Noisy(data.Dataset):
    def __init__(self, size=23):
        self.size, self.reads = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return int(index), torch.rand(()).item(), random.random()


class Stream(data.IterableDataset):
    def __iter__(self):
        return ((index, torch.rand(()).item(), random.random()) for index in range(23))


class StatefulStream(data.IterableDataset):
    def __init__(self):
        self.at, self.reads = 0, []

    def __iter__(self):
        while self.at < 23:
            self.at += 1
            self.reads.append(self.at - 1)
            yield self.at - 1, torch.rand(()).item(), random.random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Shuffling(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(23).tolist())


class Buckets(data.Sampler):
    def __iter__(self):
        order = iter(torch.randperm(23).tolist())
        return (list(itertools.islice(order, size)) for size in (4, 2, 5, 3, 4, 2, 3))


def distributed_sampler():
    return data.DistributedSampler(range(23), nbddp.distributed.world_size(), nbddp.distributed.rank())


KINDS = {
    "shuffled": lambda: {"shuffle": True},
    "in order": dict,
    "padded": lambda: {"shuffle": True, "shard": "pad"},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(torch.arange(23))},
    "own sampler": lambda: {"sampler": Shuffling()},
    "batch sampler": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
    "DistributedSampler": lambda: {"sampler": distributed_sampler()},
    "stream": lambda: {"dataset": Stream(), "shard": True},
    "stateful stream": lambda: {"dataset": StatefulStream(), "shard": True},
}


def make(kind="shuffled", **options):
    return nbddp.DataLoader(**{"dataset": Noisy(), "batch_size": 3, "collate_fn": list} | KINDS[kind]() | options)


def run(loader, until):
    """Each batch, and the state after it, as it would come back from a file."""
    found = []
    for _ in range(loader.epoch, until):
        found += [(batch, json.loads(json.dumps(loader.state_dict()))) for batch in loader]
    return [batch for batch, _ in found], [state for _, state in found]


def indices(batches):
    return [sample[0] for batch in batches for sample in batch]


@pytest.mark.parametrize("world", [1, 2, 3] if EXHAUSTIVE else [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_from_any_batch_and_any_ranks_state_the_same_batches_follow(kind, world):
    unbroken = []
    for rank in range(world):
        with as_rank(rank, world):
            unbroken.append(run(make(kind), 2))
    assert all(states == unbroken[0][1] for _, states in unbroken)
    for at, state in enumerate(unbroken[0][1]):
        with as_rank(world - 1, world):
            torch.manual_seed(at)
            loader = make(kind)
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            assert run(loader, 2)[0] == unbroken[-1][0][at + 1 :]


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"padded", "drop_last"}))
def test_with_other_ranks_and_batch_sizes_each_remaining_sample_is_read_once(kind):
    for steps in range(1, 4):
        state, read = None, []
        for world, size, count in (2, 2, steps), (3, 1, 1), (1, 2, 1), (2, 3, None):
            counts = set()
            for rank in range(world):
                with as_rank(rank, world):
                    loader = make(kind, seed=0, **({} if kind == "batch sampler" else {"batch_size": size}))
                    if state:
                        loader.load_state_dict(state)
                    batches = list(itertools.islice(loader, count))
                    read, following = read + indices(batches), loader.state_dict()
                    counts.add(len(batches))
            state = following
            assert len(counts) == 1
            if len(set(read)) == 23:
                break
        assert sorted(read) == list(range(23))


def test_the_evened_out_last_steps_can_be_split_between_two_sizes():
    read = []
    for rank in range(3):
        with as_rank(rank, 3):
            loader = make(dataset=Noisy(19), seed=0)
            read += indices(itertools.islice(loader, 2))
            state = loader.state_dict()
    loader = make(dataset=Noisy(19))
    loader.load_state_dict(state)
    assert len(read) < 18 and sorted(read + indices(loader)) == list(range(19))


@pytest.mark.parametrize("kind", ["shuffled", "own sampler", "stateful stream"])
def test_no_skipped_sample_is_read(kind):
    batches, states = run(make(kind), 1)
    loader = make(kind)
    loader.load_state_dict(states[3])
    list(loader)
    assert loader.dataset.reads == indices(batches[4:])


def test_a_hugging_face_stream_resumes_and_then_starts_from_its_beginning():
    datasets = pytest.importorskip("datasets")

    def stream():
        return nbddp.DataLoader(
            datasets.Dataset.from_dict({"n": range(9)}).to_iterable_dataset().with_format("torch"), 2
        )

    loader, other = stream(), stream()
    list(itertools.islice(loader, 2))
    assert loader.state_dict()["copies"][0]["snapshot"]["steps"] == 2
    other.load_state_dict(loader.state_dict())
    assert [[int(n) for batch in other for n in batch["n"]] for _ in range(2)] == [[4, 5, 6, 7, 8], list(range(9))]


@pytest.mark.parametrize("world", [1, 2])
def test_peeks_set_epoch_copies_and_tqdm_leave_a_loaded_position_alone(world):
    with as_rank(0, world):
        batches, states = run(make(seed=0), 2)
        loader = make()
        loader.load_state_dict(states[1])
        loader, found = pickle.loads(pickle.dumps(loader)), []
        assert next(iter(loader)) == batches[2]
        loader.set_epoch(0)
        for epoch in range(2):
            for batch in tqdm(loader, disable=True):
                found.append(batch)
            assert loader.epoch == epoch + 1
        assert found == batches[2:]
        loader.set_epoch(0)
        assert next(iter(loader)) == batches[0]


def test_a_peek_inside_a_loop_does_not_move_the_position():
    loader = make()
    for _ in itertools.islice(loader, 3):
        before = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == before or before["read"][0]["batches"] == 1


def test_an_epoch_that_follows_peeks_resumes_too():
    read = []
    for rank in range(2):
        with as_rank(rank, 2):
            loader = make(seed=0)
            for _ in range(4):
                next(iter(loader))
            batches, states = run(loader, 1)
            loader.load_state_dict(states[1])
            assert states[1]["shift"] and list(loader) == batches[2:]
            read += indices(batches[:2])
    loader = make()
    loader.load_state_dict(states[1])
    assert sorted(read + indices(loader)) == list(range(23))


def test_fetch_goes_on_with_the_same_random_numbers():
    loader, other = make(), make()
    found = [(loader.fetch([1]), loader.state_dict()) for _ in loader]
    other.load_state_dict(found[2][1])
    assert [other.fetch([1]) for _ in other] == [batch for batch, _ in found[3:]]


def test_gather_orders_the_rest_of_an_epoch_and_refuses_more():
    batches, states = run(make(), 1)
    loader = make()
    loader.load_state_dict(states[2])
    rest = indices(loader)
    assert nbddp.gather(rest, loader) == sorted(rest)
    with pytest.raises(ValueError, match="cannot join"):
        nbddp.gather(indices(batches), loader)


def test_a_state_that_does_not_fit_is_refused_with_advice_that_works():
    state = run(make(), 1)[1][2]
    loader = make(dataset=Noisy(30))
    for bad, words in (
        (state, "23 samples, but the dataset has 30"),
        (state | {"version": 2}, "version 2.*Upgrade"),
        (state | {"iterable": True}, "an iterable dataset"),
        (state | {"epoch": -1}, "damaged"),
        (torch.nn.Linear(1, 1).state_dict(), "has no 'version'"),
    ):
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(bad)
    loader.load_state_dict({**state, "read": []})
    assert len(indices(loader)) == 30

    with as_rank(0, 2):
        state = run(make("stream", shard="exact"), 1)[1][2]
    loader = make("stream", shard="exact")
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match=r"as many ranks \(2\)") as raised:
        iter(loader)
    exec(str(raised.value).split("`")[1])
    assert len(indices(loader)) == 23


def test_an_attribute_called_epoch_can_still_be_assigned():
    loader = make()
    loader.epoch = 7
    assert (loader.epoch, loader.state_dict()["epoch"]) == (7, 0)
