import multiprocessing
import os

import numpy as np
import pytest
import torch
from loader_data import Calls, Counting, Noisy, Numbers, flat, listed

from nbddp import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
workers = pytest.mark.parametrize("num_workers", [0, 2])


@workers
def test_any_form_of_indices_is_read_in_row_order(num_workers):
    loader = DataLoader(Numbers(), 4, num_workers=num_workers)
    rows = [[7, 7, 2], [19, 0, 7]]
    forms = [
        rows,
        np.array(rows),
        torch.tensor(rows),
        torch.tensor(rows).t().contiguous().t(),
        list(torch.tensor(rows)),
    ]
    for indices in [*forms, (7, 7, np.int8(2), -1, 0, torch.tensor(7))]:
        assert loader.fetch(indices).tolist() == [7, 7, 2, 19, 0, 7]
    assert loader.fetch(torch.tensor(3)).tolist() == [3]
    assert loader.fetch(list(range(20)) * 30).tolist() == list(range(20)) * 30


@workers
@pytest.mark.parametrize(
    ("indices", "error", "words"),
    [
        ([1, 20], IndexError, "index 20, but the dataset has 20"),
        ([-21], IndexError, "index -21"),
        ([], ValueError, "at least one"),
        (torch.tensor([0.5]), TypeError, "whole numbers"),
        (np.array([True]), TypeError, "not a mask"),
        (3, TypeError, r"write \[index\]"),
    ],
)
def test_bad_indices_raise_in_the_caller_and_leave_the_loader_usable(indices, error, words, num_workers):
    loader = DataLoader(Numbers(), 4, num_workers=num_workers)
    batches = iter(loader)
    with pytest.raises(error, match=words):
        loader.fetch(indices)
    assert loader.fetch([1]).tolist() == [1] and flat(batches) == list(range(20))


def test_an_iterable_dataset_has_no_fetch():
    with pytest.raises(TypeError, match="map-style"):
        DataLoader(Counting()).fetch([0])


@workers
def test_fetching_does_not_disturb_the_epoch(num_workers):
    loader = DataLoader(Noisy(), 4, shuffle=True, seed=0, num_workers=num_workers)
    loader.fetch([0])
    seen = [batch.tolist() for batch in loader if len(loader.fetch([1, 2, 3]))]
    assert seen == listed(DataLoader(Noisy(), 4, shuffle=True, seed=0))


def test_the_workers_read_side_by_side():
    both = multiprocessing.Barrier(2)
    loader = DataLoader(Calls(lambda self, index: (both.wait(60), os.getpid())[1]), num_workers=2)
    assert len(set(loader.fetch([0, 1]).tolist()) - {os.getpid()}) == 2


def test_a_fetch_goes_ahead_even_of_a_batch_that_is_being_read():
    begun, fetched = multiprocessing.Event(), multiprocessing.Event()

    def read(self, index):
        begun.set()
        # Until the fetch is served, the batch would take ten minutes.
        fetched.set() if index == 99_999 else fetched.wait(0.02)
        return index, torch.rand(())

    loader = DataLoader(Calls(read, 100_000), 30_000, sampler=range(30_000), seed=0, num_workers=1)
    batches = iter(loader)
    assert begun.wait(60)
    assert loader.fetch([99_999])[0].tolist() == [99_999]
    assert listed(next(batches)) == listed(next(iter(DataLoader(loader.dataset, 30_000, seed=0))))


@workers
def test_collation_is_the_loaders(num_workers):
    class Columns(Numbers):
        def __getitems__(self, indices):
            return [torch.tensor(indices), -torch.tensor(indices)]

    columns = DataLoader(Columns(), 4, num_workers=num_workers, collate_fn=lambda batch: batch)
    assert listed(columns.fetch([3, 1, 2])) == [[3, 1, 2], [-3, -1, -2]]
    assert DataLoader(Numbers(), 4, num_workers=num_workers, collate_fn=tuple).fetch([3, 1]) == (3, 1)
    assert DataLoader(Numbers(), None, num_workers=num_workers, collate_fn=float).fetch([3, 1]).tolist() == [3.0, 1.0]
    assert DataLoader({"a": 1, 50: 2}, num_workers=num_workers).fetch([50, "a"]).tolist() == [2, 1]
