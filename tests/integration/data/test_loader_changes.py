import collections
import dataclasses
import functools
import itertools
import multiprocessing
import os
import sqlite3
import threading
import types

import numpy as np
import pytest
import torch
from loader_data import FORK, Calls, Counting, Numbers, flat, listed, workers_of
from torch.utils import data

from nbddp import DataLoader
from nbddp._data.workers import worker_messages

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_with_ten_workers_a_change_after_batch_three_shows_from_batch_four():
    dataset, seen = Numbers(100), []
    for number, batch in enumerate(DataLoader(dataset, 2, num_workers=10), start=1):
        seen += batch.tolist()
        if number == 3:
            dataset.set_level(12)
    assert seen == [*range(6), *range(12_006, 12_100)]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 0


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))


def closure():
    value = 0

    def put():
        nonlocal value
        value = 1

    return types.SimpleNamespace(get=lambda: value, put=put)


def aliased():
    shared = [0]
    return types.SimpleNamespace(first=shared, second=[1])


# What the dataset holds as `d.it`, how a sample reads it, and a statement that changes it.
CHANGES = {
    "attribute": (lambda: 0, "d.it", "d.it = 1"),
    "new attribute": (lambda: 0, "getattr(d, 'new', 0)", "d.new = 1"),
    "deleted attribute": (lambda: 0, "hasattr(d, 'it')", "del d.it"),
    "nested": (lambda: data.Subset(Numbers(), [0]), "d.it[0]", "d.it.dataset.set_level(1)"),
    "many datasets": (
        lambda: data.ConcatDataset([Numbers(1) for _ in range(1500)]),
        "d.it[-1]",
        "d.it.datasets[-1].level = 1",
    ),
    "dict": (lambda: {"a": {"b": 0}}, "d.it['a']['b']", "d.it['a']['b'] = 1"),
    "dict order": (lambda: collections.OrderedDict(a=0, b=0), "next(iter(d.it))", "d.it.move_to_end('a')"),
    "list": (lambda: [0, 1], "d.it[0]", "d.it.reverse()"),
    "set": (set, "len(d.it)", "d.it.add(1)"),
    "deque": (lambda: collections.deque([0], 1), "d.it[0]", "d.it.append(1)"),
    "long list grows": (lambda: [0] * 5000, "len(d.it)", "d.it.append(1)"),
    "in a tuple": (lambda: (Slotted(),), "d.it[0].value", "d.it[0].value = 1"),
    "small array": (lambda: np.zeros((4, 4))[:, 1], "d.it.sum()", "d.it[2] = 1"),
    "small tensor": (lambda: torch.zeros(4), "d.it.sum()", "d.it += 1"),
    "reshaped tensor": (lambda: torch.zeros(4), "d.it.sum()", "d.it.data = torch.ones(2)"),
    "module": (Scale, "d.it.weight.item(), d.it.training", "d.it.eval().weight.data.fill_(1)"),
    "closure": (closure, "d.it.get()", "d.it.put()"),
    "partial": (lambda: functools.partial(dict, a=0), "d.it()", "d.it.keywords['a'] = 1"),
    "function": (lambda: int, "d.it()", "d.it = lambda: 1"),
    "own method": (lambda: int, "d.it()", "d.it = d.__len__"),
    "swap": (aliased, "d.it.first, d.it.second", "d.it.first, d.it.second = d.it.second, d.it.first"),
    "alias": (aliased, "d.it.first is d.it.second", "d.it.second = d.it.first"),
    "whole __dict__": (lambda: 0, "d.it", "d.__dict__ = {**vars(d), 'it': 1}"),
    "unpicklable": (lambda: None, "d.it is None", "d.it = threading.Lock()"),
}
NEED_NEW_WORKERS = {"reshaped tensor", "unpicklable"}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_in_the_very_next_batch(name):
    make, expression, statement = CHANGES[name]
    dataset = Calls(eval(f"lambda d, index: (index, repr(({expression})))"), 12, it=make())
    context = FORK if name == "unpicklable" else None
    loader = DataLoader(dataset, None, num_workers=2, collate_fn=tuple, multiprocessing_context=context)
    batches, before = iter(loader), dataset[0][1]
    seen, started = [next(batches), next(batches)], workers_of(loader)
    exec(statement, {"d": dataset, "torch": torch, "threading": threading})
    after = dataset[0][1]
    assert before != after
    assert [*seen, *batches] == list(enumerate([before] * 2 + [after] * 10))
    assert (workers_of(loader) == started) == (name not in NEED_NEW_WORKERS)


def test_a_change_of_length_shows_at_the_next_epoch():
    dataset = Numbers(10)
    loader = DataLoader(dataset, 2, shuffle=True, num_workers=2)
    batches = iter(loader)
    first = next(batches).tolist()
    dataset.size = 15
    assert sorted(first + flat(batches)) == list(range(10))
    assert sorted(flat(loader)) == list(range(15)) and len(loader) == 8
    dataset.size = 3
    assert sorted(flat(loader)) == [0, 1, 2]


LARGE = {
    "array": (lambda: np.zeros(10**6), "d.it[5]", "d.it[5] += 1"),
    "tensor": (lambda: torch.zeros(10**6), "d.it[5].item()", "d.it[5] += 1"),
    "list": (lambda: [0] * 5000, "d.it[5]", "d.it[5] += 1"),
    "dict": (lambda: dict.fromkeys(range(5000), 0), "d.it[5]", "d.it[5] += 1"),
    "huge array": (lambda: np.zeros(5 * 10**6), "d.it[5]", "d.it[5] += 1"),
    "records": (lambda: [{"label": 0} for _ in range(200)], "d.it[5]['label']", "d.it[5]['label'] += 1"),
    "tuple of records": (lambda: tuple([0] for _ in range(200)), "d.it[5][0]", "d.it[5][0] += 1"),
    "bytes": (lambda: bytearray(9), "d.it[5]", "d.it[5] += 1"),
}


@pytest.mark.parametrize("name", LARGE)
def test_refresh_shows_a_change_inside_something_large(name):
    make, expression, statement = LARGE[name]
    dataset = Calls(eval(f"lambda d, index: {expression}"), 12, it=make())
    loader = DataLoader(dataset, None, num_workers=2)
    batches = iter(loader)
    started = workers_of(loader)
    for expected in (1, 2):
        next(batches)
        exec(statement, {"d": dataset})
        loader.refresh()
        assert next(batches) == expected
    assert workers_of(loader) == started


def test_forks_start_without_reading_a_huge_array_and_its_first_refresh_replaces_them():
    dataset = Calls(lambda d, index: d.it[-1, 0].item(), 4, it=torch.zeros(1, 10).expand(10**9, -1))
    loader, started = DataLoader(dataset, None, num_workers=1), []
    for expected in range(2):
        assert list(loader) == [expected] * 4
        started += workers_of(loader)
        dataset.it[0] += 1
        loader.refresh()
    assert list(loader) == [2] * 4 and started[0] != started[1]


@pytest.mark.parametrize("name", ["array", "tensor", "list", "dict"])
def test_labels_changed_in_place_show_at_the_next_pass_without_refresh(name):
    make, expression, statement = LARGE[name]
    dataset = Calls(eval(f"lambda d, index: {expression}"), 6, it=make())
    loader = DataLoader(dataset, None, num_workers=2)
    assert list(loader) == [0] * 6
    exec(statement, {"d": dataset})
    assert list(loader) == [1] * 6


def test_only_what_changed_is_sent(monkeypatch):
    updates, send = [], worker_messages.send

    def recording(pipe, message):
        if isinstance(message, worker_messages.Update) and message.payload:
            (entry,) = message.payload.entries
            updates.append(sum(getattr(part, "size", None) or len(part) for part in entry.parts))
        send(pipe, message)

    monkeypatch.setattr(worker_messages, "send", recording)
    images, labels = np.random.rand(10**6), np.zeros(20_000)
    files = [(f"{number}.png", number) for number in range(5000)]
    dataset = Calls(lambda d, index: d.level + d.labels[0], images=images, labels=labels, files=files)
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context=FORK)
    list(loader), list(loader), loader.refresh()
    dataset.level = 0.0
    dataset.wrapped = data.Subset(images, [0])
    assert next(iter(loader)) == 0
    dataset.level = 0.0 * len(labels)
    labels[0] = 3
    loader.refresh()
    assert next(iter(loader)) == 3
    assert len(updates) == 2 and updates[0] < 1000 and labels.nbytes < updates[1] < labels.nbytes + 1000


def test_what_a_worker_writes_stays_there_across_changes():
    def read(self, index):
        self.reads += 1
        return self.reads

    dataset = Calls(read, 4, reads=0)
    loader = DataLoader(dataset, None, num_workers=1)
    assert list(loader) == [1, 2, 3, 4]
    dataset.level = 1
    assert next(iter(loader)) > 4 and dataset.reads == 0


@pytest.mark.parametrize("module", [None, property()])
def test_a_class_may_have_no_name_for_its_module(module):
    dataset = Numbers(2)
    dataset.odd = type("Odd", (), {"__module__": module})()
    assert flat(DataLoader(dataset, num_workers=1, multiprocessing_context=FORK)) == [0, 1]


def test_a_handle_that_getstate_holds_back_is_not_sent():
    class Lazy(Numbers):
        db = None

        def __getstate__(self):
            return {**vars(self), "db": None}

        def __getitem__(self, index):
            self.db = self.db or sqlite3.connect(":memory:")
            return self.db.execute("select ?", (self.level,)).fetchone()[0]

    dataset = Lazy(4)
    loader = DataLoader(dataset, 4, num_workers=1)
    assert flat(loader) == [0] * 4
    started = workers_of(loader)
    dataset.level = dataset[0] + 1
    assert flat(loader) == [1] * 4 and workers_of(loader) == started


@pytest.mark.parametrize("kind", ["value", "tensor"])
def test_memory_shared_on_purpose_is_not_read_before_its_epoch(kind):
    level = multiprocessing.Array("i", 1) if kind == "value" else torch.zeros(1).share_memory_()
    loader = DataLoader(Calls(lambda d, index: int(d.shared[0]), 6, shared=level), num_workers=2)
    for epoch in range(4):
        level[0] = epoch
        assert flat(loader) == [epoch] * 6


def test_the_folder_environment_and_dtype_follow_at_the_next_pass(tmp_path, monkeypatch):
    dataset = Calls(lambda d, index: (os.getcwd(), os.environ.get("LEVEL"), torch.ones(1).dtype), 1)
    loader = DataLoader(dataset, None, num_workers=1, collate_fn=tuple)
    list(loader)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "3")
    torch.set_default_dtype(torch.float64)
    try:
        assert list(loader) == [(str(tmp_path), "3", torch.float64)]
    finally:
        torch.set_default_dtype(torch.float32)


class Levelled(Counting):
    level, lock = 0, None

    def __iter__(self):
        return ((index, self.level) for index in range(self.size))


def test_an_iterable_follows_once_its_prefetched_batches_are_used():
    dataset = Levelled(12)
    loader = DataLoader(dataset, None, num_workers=1)
    batches = iter(loader)
    seen = [next(batches)]
    dataset.level = 1
    indices, levels = zip(*seen, *batches, strict=True)
    assert indices == tuple(range(12)) and levels[3:] == (1,) * 9


def test_an_iterables_pass_goes_on_after_a_change_that_cannot_be_copied():
    dataset = Levelled(12)
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=FORK)
    batches = iter(loader)
    dataset.level, dataset.lock = 1, threading.Lock()
    with pytest.warns(UserWarning, match="from the next pass on"):
        assert flat(levels for _, levels in batches) == [0] * 12
    assert listed(levels for _, levels in itertools.islice(loader, 1)) == [[1, 1]]
