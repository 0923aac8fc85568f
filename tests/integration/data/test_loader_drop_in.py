"""What people rely on in the stock loader."""

import collections
import copy
import inspect
import itertools
import multiprocessing
import os
import pickle
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from loader_data import Calls, Counting, Numbers, SplitsByWorker, flat, listed
from torch.utils import data

from nbddp import DataLoader
from nbddp._data.workers import batch_transfer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
workers = pytest.mark.parametrize("num_workers", [0, 2])
Pair = collections.namedtuple("Pair", "left right")


def test_the_arguments_are_the_stock_ones_and_three_more():
    def defaults(kind):
        return [(each.name, each.kind, each.default) for each in inspect.signature(kind.__init__).parameters.values()]

    assert issubclass(DataLoader, data.DataLoader)
    assert defaults(DataLoader)[:-3] == defaults(data.DataLoader)
    assert [name for name, _, _ in defaults(DataLoader)[-3:]] == ["seed", "shard", "reseed"]


@workers
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 6},
        {"batch_size": 6, "drop_last": True},
        {"batch_size": 50, "drop_last": True},
        {"batch_size": None},
        {"batch_size": None, "collate_fn": str},
        {"batch_size": 3, "sampler": [5, 1, 1, 7]},
        {"batch_size": 3, "sampler": torch.tensor([5, 1, 1, 7])},
        {"batch_sampler": [[3], [4, 5, 6], [0, 0]]},
        {"batch_sampler": data.BatchSampler(range(20), 7, True)},
        {"batch_size": 4, "collate_fn": sum},
    ],
    ids=lambda options: ", ".join(options) or "defaults",
)
def test_batches_and_length_are_the_stock_loaders(options, num_workers):
    stock, ours = data.DataLoader(Numbers(), **options), DataLoader(Numbers(), num_workers=num_workers, **options)
    assert repr(list(ours)) == repr(list(ours)) == repr(list(stock))
    assert len(ours) == len(iter(ours)) == len(stock)


@workers
def test_a_sampler_of_lists_indexes_the_dataset_with_them(num_workers):
    sampler = data.BatchSampler(range(5), 2, False)
    loader = DataLoader(torch.arange(5), batch_size=None, sampler=sampler, num_workers=num_workers)
    assert listed(loader) == [[0, 1], [2, 3], [4]]


@workers
@pytest.mark.parametrize("dataset", [Counting(7), SplitsByWorker(11), Counting(0)], ids=["plain", "split", "empty"])
@pytest.mark.parametrize("options", [{"batch_size": 3}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}])
def test_iterable_datasets_give_the_stock_loaders_batches(dataset, options, num_workers):
    ours = DataLoader(dataset, num_workers=num_workers, **options)
    assert (
        repr(list(ours)) == repr(list(ours)) == repr(list(data.DataLoader(dataset, num_workers=num_workers, **options)))
    )


def test_an_iterable_dataset_has_a_length_only_if_it_says_so():
    class Sized(Counting):
        def __len__(self):
            return self.size

    assert (len(DataLoader(Sized(7), 3)), len(DataLoader(Sized(7), 3, drop_last=True))) == (3, 2)
    with pytest.raises(TypeError):
        len(DataLoader(Counting()))


@workers
def test_a_generator_decides_the_order_as_in_the_stock_loader(num_workers):
    def three_epochs(kind, **options):
        generator = torch.Generator().manual_seed(3)
        loader = kind(Numbers(), 4, shuffle=True, generator=generator, **options)
        epochs = [flat(loader), flat(loader)]
        generator.manual_seed(3)
        return [*epochs, flat(loader)]

    assert three_epochs(DataLoader, num_workers=num_workers) == three_epochs(data.DataLoader)


@workers
def test_endless_and_unsized_samplers(num_workers):
    endless = DataLoader(Numbers(), 3, sampler=itertools.cycle([1, 2]), num_workers=num_workers)
    assert listed(itertools.islice(endless, 2)) == [[1, 2, 1], [2, 1, 2]]
    vast = data.RandomSampler(Numbers(), replacement=True, num_samples=10**12)
    assert len(flat(itertools.islice(DataLoader(Numbers(), 3, sampler=vast, num_workers=num_workers), 4))) == 12


def test_indices_from_a_tensor_travel_without_the_rest_of_it():
    indices = torch.arange(100_000)
    assert len(batch_transfer.pickle_plain([indices[3], indices[7]])) < 1000

    def order(kind, **options):
        sampler = data.SubsetRandomSampler(indices[5:15], torch.Generator().manual_seed(0))
        return flat(kind(Numbers(), 4, sampler=sampler, **options))

    assert order(DataLoader, num_workers=1) == order(data.DataLoader)


@workers
def test_a_batch_sampler_may_refill_one_list(num_workers):
    class Refills:
        def __iter__(self):
            batch = []
            for index in range(6):
                batch[:] = [index]
                yield batch

    assert flat(DataLoader(Numbers(), batch_sampler=Refills(), num_workers=num_workers)) == list(range(6))


@workers
def test_getitems_is_used_also_inside_a_subset(num_workers):
    class Many(Numbers):
        def __getitems__(self, indices):
            return [len(indices) * 100 + index for index in indices]

    assert listed(DataLoader(data.Subset(Many(), [4, 5, 6]), 2, num_workers=num_workers)) == [[204, 205], [106]]


def test_workers_know_who_they_are_and_run_the_init_function_once():
    def init(worker):
        info = data.get_worker_info()
        info.dataset.calls.append((worker, info.id, info.num_workers, info.seed == torch.initial_seed()))

    def read(self, index):
        assert data.get_worker_info().dataset is self and torch.get_num_threads() == 1
        self.both.wait(60)
        return self.calls

    dataset = Calls(read, 2, calls=[], both=multiprocessing.Barrier(2))
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=init, collate_fn=tuple)
    assert sorted(loader) == sorted(loader) == [((0, 0, 2, True),), ((1, 1, 2, True),)]
    assert data.get_worker_info() is None and dataset.calls == []


def test_collate_fn_runs_in_the_worker_and_can_be_replaced():
    loader = DataLoader(Numbers(2), 2, num_workers=1, collate_fn=lambda samples: data.get_worker_info().id)
    assert list(loader) == [0]
    loader.collate_fn = tuple
    assert list(loader) == [(0, 1)]


@workers
@pytest.mark.parametrize("dataset", [Numbers(), SplitsByWorker()], ids=["map", "iterable"])
def test_two_iterators_at_once_and_leaving_early(dataset, num_workers):
    loader = DataLoader(dataset, 2, num_workers=num_workers, persistent_workers=bool(num_workers))
    whole = listed(loader)
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)] == list(
        zip(whole, whole, strict=True)
    )
    for stop in range(4):
        assert listed(itertools.islice(loader, stop)) == whole[:stop]
    ended = iter(loader)
    assert listed(ended) == whole and list(ended) == [] and iter(ended) is ended


def test_threads_can_each_run_a_pass():
    loader, results = DataLoader(Numbers(200), 2, num_workers=2), []
    flat(loader)
    threads = [threading.Thread(target=lambda: results.append(flat(loader)), daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert results == [list(range(200))] * 3


@pytest.mark.parametrize("iterable", [False, True])
def test_out_of_order_batches_do_not_wait_for_a_slow_one(iterable):
    release = multiprocessing.Event()

    def read(self, index):
        return index if index or release.wait(60) else None

    class Stream(SplitsByWorker):
        def __iter__(self):
            return (read(self, index) for index in super().__iter__())

    batches = iter(DataLoader(Stream(8) if iterable else Calls(read, 8), None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(4)]
    release.set()
    assert 0 not in early and sorted([*early, *batches]) == list(range(8))


@pytest.mark.parametrize("factor", [1, 3])
def test_prefetch_factor_limits_how_far_the_sampler_is_read(factor):
    drawn = []
    sampler = (drawn.append(index) or index for index in range(20))
    next(iter(DataLoader(Numbers(), sampler=sampler, num_workers=2, prefetch_factor=factor)))
    assert len(drawn) == 2 * factor + 1


SAMPLES = {
    "dict": {"x": torch.arange(6.0).view(2, 3), "name": "a", "pair": Pair(np.ones(2), 3)},
    "dtypes": [torch.ones(2, dtype=kind) for kind in (torch.bfloat16, torch.bool, torch.complex64, torch.uint8)],
    "layouts": [torch.arange(6).view(2, 3).t(), torch.arange(9)[::4], torch.tensor(1), torch.ones(0, 3)],
    "expanded": torch.ones(1).expand(3),
    "special": [torch.eye(2).to_sparse(), torch.ones(2, requires_grad=True), torch.tensor([1j]).conj()],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_any_kind_of_sample_arrives_as_it_left(name):
    (arrived,) = DataLoader([SAMPLES[name]], None, num_workers=1, collate_fn=lambda sample: sample)
    assert repr(arrived) == repr(SAMPLES[name])


@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)], ids=["default", "own"])
def test_large_batches_are_writable_keep_their_layout_and_hold_no_descriptor(collate_fn):
    images = torch.rand(300, 3, 80, 80)
    loader = DataLoader(images, num_workers=2, collate_fn=collate_fn)
    next(iter(loader))
    before = psutil.Process().num_fds()
    kept = [batch.add_(1) for batch in loader]
    assert psutil.Process().num_fds() <= before
    assert torch.equal(torch.cat(kept), images + 1)
    loader.collate_fn = lambda samples: torch.stack(samples).to(memory_format=torch.channels_last)
    assert next(iter(loader)).is_contiguous(memory_format=torch.channels_last)


def test_a_batch_goes_to_disk_or_through_the_pipe_when_shared_memory_has_no_room(tmp_path):
    batch = torch.rand(100_000)
    for folders in ([tmp_path / "full", tmp_path], [tmp_path / "full"]):
        assert torch.equal(batch_transfer.receive(batch_transfer.pack_batch(batch, folders)).load(), batch)
    assert not os.listdir(tmp_path)


@workers
def test_pin_memory_without_an_accelerator_warns(num_workers):
    with pytest.warns(UserWarning, match="no effect"):
        assert flat(DataLoader(Numbers(4), 2, pin_memory=True, num_workers=num_workers)) == [0, 1, 2, 3]


class Pinnable:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return self.samples, threading.current_thread() is threading.main_thread()


@workers
def test_batches_are_pinned_off_the_training_thread(num_workers):
    fake = {"is_available": lambda: True, "current_accelerator": lambda: torch.device("cuda")}
    with mock.patch.multiple(torch.accelerator, **fake, current_device_index=lambda: 3, set_device_index=mock.Mock()):
        for dataset in (SplitsByWorker(1), Numbers(1)):
            loader = DataLoader(dataset, pin_memory=True, num_workers=num_workers, collate_fn=Pinnable)
            assert list(loader) == [([0], not num_workers)]
        assert loader.fetch([0]) == ([0], True)
        assert {call.args for call in torch.accelerator.set_device_index.mock_calls} == (
            {(3,)} if num_workers else set()
        )


@pytest.mark.gpu(1)
def test_pinning_and_gpu_indices(new_kernel):
    notebook = new_kernel()
    notebook.run("%load_ext nbddp\nimport nbddp, torch")
    notebook.run("loader = nbddp.DataLoader(list(torch.arange(8)), 4, num_workers=2, pin_memory=True)")
    assert notebook.value("[batch.is_pinned() for batch in loader]") == [True, True]
    notebook.run("light = nbddp.DataLoader(torch.arange(8), 4, num_workers=2, pin_memory=True)")
    assert notebook.value("[batch.is_pinned() for batch in (*light, light.fetch([1]))]") == [True] * 3
    assert notebook.value("loader.fetch(torch.tensor([5, 2]).cuda()).tolist()") == [5, 2]
    notebook.run("on_gpu = torch.utils.data.TensorDataset(torch.arange(8).cuda())")
    failed = notebook.fail("[x + 1 for x, in nbddp.DataLoader(on_gpu, 4, num_workers=1)]", "SendError")
    assert "on_gpu.tensors[0]" in failed.traceback
    notebook.fail("list(nbddp.DataLoader(on_gpu, batch_sampler=[[0, 8]]))", "IndexError")
    notebook.run("batches = iter(nbddp.DataLoader(on_gpu, batch_sampler=[[7, 2]]))")
    assert notebook.value("[(x.is_cuda, x.tolist()) for x, in batches]") == [(True, [7, 2])]
    assert notebook.value("batches.stats.assessment.obstacle") is None


def test_a_copy_of_a_running_loader_has_its_own_workers():
    loader = DataLoader(Numbers(), 4, shuffle=True, seed=1, num_workers=1)
    first = flat(loader)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(copy.deepcopy(loader)) == first
    with pytest.raises(TypeError, match="iterator"):
        pickle.dumps(iter(loader))


def test_a_length_that_takes_work_is_asked_for_only_when_the_user_asks():
    class ReadOnce(data.IterableDataset):
        def __init__(self):
            self.items = iter(range(4))

        def __iter__(self):
            return self.items

        def __len__(self):
            return sum(1 for _ in self.items)

    for options in ({"dataset": ReadOnce()}, {"dataset": range(4), "sampler": ReadOnce()}):
        assert [batch.tolist() for batch in DataLoader(batch_size=2, **options)] == [[0, 1], [2, 3]]
    assert len(iter(DataLoader(ReadOnce(), 2))) == 2


def test_datapipes_and_the_profiler_work():
    assert flat(DataLoader(data.datapipes.iter.IterableWrapper(range(4)), 2)) == [0, 1, 2, 3]
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader(Numbers(2)))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"shard": "yes"}, ValueError, "shard must be"),
        ({"shard": 1}, ValueError, "shard must be"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"reseed": "no"}, TypeError, "reseed must be"),
        ({"num_workers": 1, "prefetch_factor": 0}, ValueError, "at least 1"),
        ({"timeout": 1}, ValueError, "needs num_workers"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        ({"dataset": Counting(), "shard": "pad"}, ValueError, "use shard=True"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        iter(DataLoader(**{"dataset": Numbers(), **options}))
