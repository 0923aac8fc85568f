"""The loader looks through all that a dataset holds, and none of it may break the loop."""

import itertools
import weakref
from unittest import mock

import pytest
import torch
from loader_data import FORK, Calls, Numbers, SplitsByWorker, flat, on_ranks

from nbddp import DataLoader, _log
from nbddp._compat import torch_workers
from nbddp._data.live import changes

WORKERS = [{}, {"num_workers": 1, "multiprocessing_context": FORK}]


def refuse(*_):
    raise RuntimeError("looked at")


def odd_objects():
    names = ("__getattribute__", "__len__", "__iter__", "__eq__", "__repr__", "items", "values")
    body = {**dict.fromkeys(names, refuse), "__class__": property(refuse)}
    return [
        weakref.proxy(Numbers(1)),
        mock.MagicMock(spec=dict),
        type("Slotted", (), {"__slots__": ("empty",), "__getattr__": refuse})(),
        type("Endless", (list,), {"__iter__": lambda _: itertools.count()})([1]),
        type("Odd", (), body)(),
        type("Odd", (list,), body)([[]]),
        type("Odd", (dict,), body)(a=[]),
    ]


@pytest.mark.parametrize("options", WORKERS)
def test_changes_are_followed_beside_objects_that_raise_when_looked_at(options, capfd):
    dataset = Calls(lambda self, index: self.level, 2, level=0, odd=odd_objects(), many=odd_objects() * 20)
    loader = DataLoader(dataset, **options)
    assert flat(loader) == [0, 0]
    dataset.level = 1
    assert flat(loader) == [1, 1]
    assert not capfd.readouterr().err


def test_a_sampler_or_an_iterable_dataset_may_hold_them_too():
    class Sampler(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(range(4))

    sampler, stream = Sampler(), SplitsByWorker(4)
    for holder in (sampler, stream):
        vars(holder).update({f"odd{at}": each for at, each in enumerate(odd_objects())})
    assert on_ranks(2, lambda _: flat(DataLoader(Numbers(4), sampler=sampler))) == [[0, 2], [1, 3]]
    assert flat(DataLoader(stream)) == [0, 1, 2, 3]


@pytest.mark.parametrize("options", WORKERS)
def test_a_fault_in_following_changes_costs_one_line(options, monkeypatch, capsys):
    monkeypatch.setattr(_log, "_warned", set())
    monkeypatch.setattr(changes.DatasetSnapshot, "differences", refuse)
    dataset = Calls(lambda self, index: self.level, 2, level=0)
    batches = iter(DataLoader(dataset, **options))
    assert next(batches) == 0
    dataset.level = 1
    assert next(batches) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Could not tell what has changed in the dataset" in line


def test_an_exception_that_has_no_text_still_comes_from_a_worker():
    class Mute(Exception):
        __str__ = refuse

    def read(self, index):
        raise Mute

    with pytest.raises(Mute):
        list(DataLoader(Calls(read, 1), **WORKERS[1]))


def test_without_worker_info_no_sample_is_repeated(monkeypatch):
    monkeypatch.setattr(torch_workers.WORKER_INFO, "_is_on", False)
    assert flat(DataLoader(SplitsByWorker(4), num_workers=2, multiprocessing_context=FORK)) == [0, 1, 2, 3]
