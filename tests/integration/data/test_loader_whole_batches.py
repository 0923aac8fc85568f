"""Whole batches with workers, and the workers that are skipped."""

import subprocess
import sys

import pytest
import torch
from harness import PATIENCE
from image_data import described, images, sample_by_sample
from loader_data import listed, workers_of
from torch.utils.data import TensorDataset, default_collate, get_worker_info
from torchvision import transforms as T

from nbddp import DataLoader


@pytest.mark.parametrize("last", [torch.nn.Identity(), torch.flatten, T.RandomErasing()], ids=["all", "some", "few"])
def test_workers_give_the_batches_of_reading_one_by_one(last):
    steps = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.3, 0.4), last]
    dataset = images("CIFAR10", T.Compose(steps), 150, (32, 32))
    loader = DataLoader(dataset, 100, True, seed=0, num_workers=2, multiprocessing_context="fork")
    ours = [*loader, loader.fetch(range(70))]
    assert len(workers_of(loader)) == 2
    with sample_by_sample():
        loader = DataLoader(dataset, 100, True, seed=0)
        assert described(ours) == described([*loader, loader.fetch(range(70))])


def test_workers_that_have_an_effect_are_started():
    def negate(_):
        get_worker_info().dataset.neg_()

    loader = DataLoader(torch.arange(4), 2, num_workers=1, worker_init_fn=negate, multiprocessing_context="fork")
    assert listed([*loader, loader.fetch([3])]) == [[0, -1], [-2, -3], [-3]]
    assert iter(DataLoader(torch.arange(4), 2, num_workers=1, timeout=60)).stats.worker_count == 1


def test_skipped_workers_start_when_a_change_needs_them():
    loader = DataLoader(torch.arange(8), 2, num_workers=2, multiprocessing_context="fork")
    batches = iter(loader)
    assert next(batches).tolist() == [0, 1] and batches.stats.workers() == []
    loader.collate_fn = lambda samples: (default_collate(samples).tolist(), get_worker_info().num_workers)
    assert list(batches) == [([2, 3], 2), ([4, 5], 2), ([6, 7], 2)]
    started, loader.collate_fn = workers_of(loader), default_collate
    assert listed(loader)[-1] == [6, 7] and workers_of(loader) == started


def test_an_index_out_of_range_is_still_a_workers_error():
    batches = iter(
        DataLoader(
            TensorDataset(torch.arange(4)),
            batch_sampler=torch.utils.data.BatchSampler([0, 4, 1], 1, False),
            num_workers=1,
        )
    )
    assert next(batches)[0].tolist() == [0]
    with pytest.raises(IndexError, match="in DataLoader worker 0 while reading index 4"):
        next(batches)
    assert next(batches)[0].tolist() == [1]


def test_the_dashboard_and_the_doctor_tell_how_batches_were_read(notebook):
    result = notebook.run("""
        %%ddp -n 2
        import nbddp, torch
        loader = nbddp.DataLoader(torch.arange(41), 4, shuffle=True, num_workers=2)
        assert nbddp.gather([batch for batch in loader], loader).tolist() == list(range(41))
    """)
    (shown,) = filter(None, result.displays)
    assert "epoch 1, 6 batches" in shown["text/plain"] and "41 read, 0 twice" in shown["text/plain"]
    assert "worker" not in shown["text/plain"] and 'class="nbddp-worker' not in shown["text/html"]

    result = notebook.run("""
        %%ddp
        for batch in loader:
            loader.collate_fn = list
    """)
    (shown,) = filter(None, result.displays)
    assert shown["text/plain"].count("by worker") == 2 and not result.notes

    notebook.run("""
        import nbddp, time, torch, unittest.mock
        with unittest.mock.patch("nbddp._monitor.doctor.workers.LONG_RUN_SECONDS", 0.01):
            %ddp stop
            slow = nbddp.DataLoader(torch.arange(4), collate_fn=lambda _: time.sleep(0.2))
            nbddp.launch(lambda: list(slow), nprocs=1)
    """)
    assert "because of the `collate_fn`" in notebook.value("str(nbddp.findings()[0])")


def test_torchvision_is_not_imported():
    code = "import nbddp, sys, torch; list(nbddp.DataLoader(torch.ones(9), 4)); sys.exit('torchvision' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)
