"""gather, with one process playing each rank in turn. test_gather_in_ranks.py has real ones."""

import collections
import contextlib
import itertools
import random
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from loader_data import Calls, Counting, as_rank, flat, on_ranks
from torch.utils import data

import nbddp
from nbddp import distributed
from nbddp._compat import torch_loader
from nbddp._data import epoch_records


class Waiting(BaseException):
    """A rank has come to a collective that not all have reached yet."""


def outcomes(calls):
    """What `gather(*call)` returns or raises on each rank. All start again until they get past their collectives."""
    rounds, results = collections.defaultdict(dict), {}

    def exchange(rank, numbers, value):
        sent = rounds[next(numbers)]
        sent.setdefault(rank, value)
        if len(sent) < len(calls):
            raise Waiting
        return [sent[each] for each in range(len(calls))]

    for _, (rank, call) in itertools.product(range(5), enumerate(calls)):
        ours = {"ensure_group": lambda: True, "from_all_ranks": lambda value: exchange(rank, numbers, value)}  # noqa: B023
        numbers = itertools.count()
        with as_rank(rank, len(calls)), mock.patch.multiple(distributed, **ours), contextlib.suppress(Waiting):
            try:
                results[rank] = results[rank] if rank in results else nbddp.gather(*call)
            except ValueError as error:
                results[rank] = error
    assert len(results) == len(calls), "a rank would wait for ever"
    return [results[rank] for rank in range(len(calls))]


def gathered(calls):
    first, *others = outcomes(calls)
    assert not isinstance(first, ValueError), first
    assert all(repr(other) == repr(first) for other in others)
    return first


def refusal(calls):
    errors = outcomes(calls)
    assert {type(error) for error in errors} == {ValueError} and len(set(map(str, errors))) == 1, errors
    return str(errors[0])


def alone(*values):
    return [(value,) for value in values]


def looped(world_size, make, collect=list):
    return on_ranks(world_size, lambda rank: (collect(loader := make(rank)), loader))


def distributed_sampler(dataset, **options):
    return data.DistributedSampler(dataset, nbddp.world_size(), nbddp.rank(), **options)


class Buckets:
    def __init__(self, size, batch_size, shuffle):
        self.size, self.batch_size, self.shuffle = size, batch_size, shuffle

    def __iter__(self):
        order = random.sample(range(self.size), self.size) if self.shuffle else list(range(self.size))
        while order:
            cut = random.randint(1, self.batch_size)
            yield order[:cut]
            del order[:cut]


def make_loader(kind, size, batch_size, shuffle, drop_last):
    """Its samples are in ascending order."""
    dataset = data.Subset(range(100, 0, -1), range(size + 2, 2, -1))
    if kind in ("exact", "pad", False):
        return nbddp.DataLoader(dataset, batch_size, shuffle and size > 0, drop_last=drop_last, shard=kind, seed=1)
    if kind == "batch sampler":
        shard = "pad" if drop_last else "exact"
        return nbddp.DataLoader(dataset, batch_sampler=Buckets(size, batch_size, shuffle), shard=shard, seed=1)
    if kind == "stream":
        return nbddp.DataLoader(Counting(size), batch_size, drop_last=drop_last, shard=True)
    sampler = distributed_sampler(dataset, shuffle=shuffle, drop_last=drop_last and size % 2 == 0)
    sampler.set_epoch(size)
    return (data if kind == "stock" else nbddp).DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last)


FORMS = {
    "tensor": (lambda batches: torch.cat(batches) if batches else torch.empty(0), torch.Tensor.tolist),
    "array": (lambda batches: np.array(flat(batches)), np.ndarray.tolist),
    "samples": (flat, list),
    "rows": (lambda batches: [row for batch in batches for row in batch], lambda rows: [int(row) for row in rows]),
    "batches": (list, lambda joined: list(map(int, joined))),
    "dicts": (
        lambda batches: [{"x": batch} for batch in batches],
        lambda joined: joined["x"].tolist() if joined else [],
    ),
}
KINDS = ["exact", "pad", False, "batch sampler", "stream", "stock", "ours with DistributedSampler"]


@settings(max_examples=250)
@given(
    st.sampled_from(KINDS),
    st.integers(0, 40),
    st.integers(1, 5),
    st.integers(1, 6),
    st.booleans(),
    st.booleans(),
    st.sampled_from(sorted(FORMS)),
)
@example("exact", 1, 5, 1, True, False, "batches")
@example("exact", 9, 4, 2, True, False, "batches")
@example("stream", 2, 5, 3, False, False, "dicts")
@example("stock", 2, 5, 2, True, False, "tensor")
def test_each_sample_that_was_read_comes_once_in_dataset_order(kind, size, world, batch_size, shuffle, drop_last, form):
    calls = looped(world, lambda _: make_loader(kind, size, batch_size, shuffle, drop_last))
    read = sorted({sample for batches, _ in calls for sample in flat(batches)})
    assert drop_last or len(read) == size
    collect, as_list = FORMS[form]
    assert as_list(gathered([(collect(batches), loader) for batches, loader in calls])) == read


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("values", "joined"),
    [
        ([torch.tensor([1, 2]), torch.tensor([]), None, [], torch.tensor([3])], torch.tensor([1, 2, 3])),
        ([torch.tensor([1]), torch.tensor([0.5]).bfloat16()], torch.tensor([1, 0.5]).bfloat16()),
        ([torch.ones(1, 2, requires_grad=True), torch.zeros(2, 1).T], torch.tensor([[1.0, 1], [0, 0]])),
        ([np.array([[1, 2]]), np.array([]), np.array([[3, 4]])], np.array([[1, 2], [3, 4]])),
        ([["a"], [], ["b", {"c": 1}]], ["a", "b", {"c": 1}]),
        ([{}, {"a": [1], "b": None}, {"b": None, "a": [2]}], {"a": [1, 2], "b": None}),
        ([Pair([1], torch.tensor([2])), Pair([3], torch.tensor([4]))], Pair([1, 3], torch.tensor([2, 4]))),
        ([(0.5, "a"), (1.5, "b")], ([0.5, 1.5], ["a", "b"])),
        ([0, torch.tensor(1.5)], torch.tensor([0, 1.5])),
        ([7], [7]),
        ([[], []], []),
    ],
)
def test_without_a_loader_values_follow_in_rank_order(values, joined):
    assert repr(gathered(alone(*values))) == repr(joined)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([torch.ones(2, 3), torch.ones(2, 4)], "shape (2, 3) on rank 0, but (2, 4) on rank 1"),
        ([{"a": torch.ones(1)}, {"a": [1]}], "value['a'] is a tensor on rank 0, but a list on rank 1"),
        ([{"a": [1]}, {"b": [1]}], "keys 'a' on rank 0, but 'b' on rank 1"),
        ([(1, 2), (1,)], "tuple of 2 on rank 0, but of 1 on rank 1"),
        ([np.array(["a"]), np.array([1])], "holds text"),
        ([[1], [threading.Lock()]], "could not send the value on rank 1: TypeError"),
    ],
)
def test_values_that_do_not_fit_are_refused_alike(values, words):
    assert words in refusal(alone(*values))


def test_a_row_is_sent_without_the_tensor_that_it_is_a_view_of():
    rows = gathered(alone(list(torch.ones(50, 4)), []))
    assert [row.untyped_storage().nbytes() for row in rows] == [16] * 50


def shuffled(dataset=range(7), batch_size=3, **options):
    return lambda _: nbddp.DataLoader(dataset, batch_size, True, **{"seed": 0, **options})


def test_batches_can_be_collected_as_they_come():
    dataset = [(np.float32([i, i]), i, str(i)) for i in range(11)]
    x, y, names = gathered(looped(2, shuffled(dataset, 4)))
    assert (x[:, 0].tolist(), y.tolist(), names) == (list(range(11)), list(range(11)), list(map(str, range(11))))
    squeezed = gathered(looped(2, shuffled(range(3)), lambda loader: [batch.squeeze() for batch in loader]))
    assert squeezed.tolist() == [0, 1, 2]
    ragged = gathered(looped(2, shuffled(range(3), 1), lambda loader: [torch.ones(1, int(i)) for i in loader]))
    assert [each.shape[1] for each in ragged] == [0, 1, 2]
    assert gathered(looped(2, shuffled(range(5), None))) == [0, 1, 2, 3, 4]


def test_a_sampler_that_yields_lists_reads_whole_batches():
    calls = looped(2, lambda _: nbddp.DataLoader(torch.arange(5), None, sampler=[[4, 0], [1, 3], [2]]))
    assert gathered(calls).tolist() == [0, 1, 2, 3, 4]


def test_a_sample_that_was_drawn_twice_stays_twice():
    calls = looped(2, lambda _: nbddp.DataLoader(range(9), 1, sampler=[5, 5, 3, 8, 3]), flat)
    assert gathered(calls) == [3, 3, 5, 5, 8]


def test_a_loop_that_was_left_early_or_skipped_a_batch_gives_what_it_read():
    def surviving(loader):
        batches, iterator = [], iter(loader)
        for _ in range(3):
            with contextlib.suppress(ZeroDivisionError):
                batches.append(next(iterator))
        return batches

    calls = looped(2, lambda _: nbddp.DataLoader(Calls(lambda _, index: index + 0 // (index - 5)), 2), surviving)
    assert gathered(calls).tolist() == [0, 1, 2, 3, 4, 6, 8, 9, 10, 11]


def test_a_peek_or_a_fetch_does_not_take_the_place_of_the_epoch():
    def collect(loader):
        batches = [batch for batch in loader if len(next(iter(loader)))]
        loader.fetch([0])
        return batches

    assert gathered(looped(2, shuffled(range(20)), collect)).tolist() == list(range(20))


def test_the_latest_epoch_counts():
    assert gathered(looped(2, shuffled(), lambda loader: [list(loader), list(loader)][1])).tolist() == list(range(7))


def test_a_stock_sampler_may_have_its_next_epoch_already():
    def collect(loader):
        batches = list(loader)
        loader.sampler.set_epoch(1)
        return batches

    torch_loader.note_sampler_epochs()
    calls = looped(2, lambda _: data.DataLoader(range(9), 2, sampler=distributed_sampler(range(9))), collect)
    assert gathered(calls).tolist() == list(range(9))


def test_ranks_may_split_the_dataset_by_hand():
    backwards = data.Subset(range(9), range(8, -1, -1))
    subsets = looped(2, lambda rank: data.DataLoader(data.Subset(backwards, range(rank, 9, 2)), 2))
    slices = looped(2, lambda rank: data.DataLoader(backwards, 2, sampler=range(rank, 9, 2)))
    assert gathered(subsets).tolist() == gathered(slices).tolist() == list(range(8, -1, -1))


def test_a_loader_that_does_not_split_gives_each_sample_once():
    noisy = Calls(lambda _, index: index + random.random() / 2, 6)
    assert gathered(looped(2, shuffled(noisy, shard=False))).int().tolist() == list(range(6))
    for make in (shuffled(shard=False), lambda _: data.DataLoader(range(7), 2)):
        only_one = looped(3, make, lambda loader: list(loader) if nbddp.rank() == 1 else None)
        assert gathered(only_one).tolist() == list(range(7))


class OwnStream(Counting):
    def __iter__(self):
        return iter(range(nbddp.rank(), self.size, 2))


UNKNOWN = {
    "RandomSampler may not repeat": (lambda _: data.DataLoader(range(8), 2, shuffle=True), list),
    "stock loader over a stream": (lambda _: data.DataLoader(Counting()), list),
    "a stream of its own": (lambda _: nbddp.DataLoader(OwnStream(), 2), list),
    "not the DataLoader itself": (lambda _: [1, 2], list),
    "not integers": (lambda _: nbddp.DataLoader({"a": 1, "b": 2}, sampler=["a", "b"]), list),
    "ranks 0 and 1 did not loop": (shuffled(), lambda _: [1]),
    "rank 1 did not loop": (shuffled(), lambda loader: [] if nbddp.rank() else list(loader)),
    "has 2 rows on rank 1, but the loader's latest epoch gave that rank 3 samples in 2 batches": (
        shuffled(),
        lambda loader: torch.cat(list(loader))[nbddp.rank() :],
    ),
    "has 8 rows on rank 0": (shuffled(), lambda loader: flat(loader) + flat(loader)),
    "use nbddp.reduce()": (shuffled(), lambda loader: [batch.sum() for batch in loader]),
    "could be samples, or parts": (shuffled([(1, 2)] * 8, 2), list),
    "two loops over it": (shuffled(range(20)), lambda loader: [a for a, _ in zip(loader, loader, strict=True)]),
    "shuffled differently": (lambda rank: shuffled(range(20), seed=rank)(rank), list),
    "different datasets": (lambda rank: data.DataLoader(range(rank, 9, 2), 2), list),
    "different samples under the same indices": (lambda rank: data.DataLoader(range(rank, 8, 2), 2), list),
    "the ranks have different samples": (
        lambda rank: data.DataLoader(range(rank, 8, 2), 2),
        lambda loader: [0 * batch for batch in loader],
    ),
    "different Subsets": (lambda rank: nbddp.DataLoader(data.Subset(range(9), range(rank, rank + 6)), 2), list),
}


@pytest.mark.parametrize("words", UNKNOWN)
def test_an_order_that_is_not_known_is_refused_alike(words):
    assert words in refusal(looped(2, *UNKNOWN[words]))


def test_all_ranks_must_pass_the_loader():
    first, (batches, _) = looped(2, shuffled())
    assert "rank 1 passed no loader" in refusal([first, (batches,)])


def test_it_works_in_a_process_that_is_no_rank():
    loader = nbddp.DataLoader(range(9), 2, shuffle=True, generator=torch.Generator())
    assert nbddp.gather(list(loader), loader).tolist() == list(range(9))


@pytest.mark.parametrize("kind", ["stream", "sampler"])
def test_an_endless_epoch_keeps_no_growing_record(kind, monkeypatch):
    monkeypatch.setattr(epoch_records, "_LEAST_INDICES", 1000)
    options = {"sampler": itertools.cycle(range(4))} if kind == "sampler" else {}
    loader = nbddp.DataLoader(range(4) if options else Counting(10**12), 8, collate_fn=list, **options)
    batches, sizes = iter(loader), []
    for _ in range(3):
        collections.deque(itertools.islice(batches, 150), 0)
        sizes.append(sum(map(sys.getsizeof, vars(batches._record).values())))
    assert sizes[0] == sizes[2] < 1000
    if options:
        assert "too long" in refusal([([], loader)])
