"""These fail when torch changes a private name that the loader uses."""

import torch
from torch.utils.data import get_worker_info

from nbddp._compat import torch_workers


def test_get_worker_info_returns_what_was_swapped_in():
    info = torch_workers.worker_info(1, 2, 3, "data")
    assert torch_workers.swap_worker_info(info) is None
    try:
        seen = get_worker_info()
    finally:
        assert torch_workers.swap_worker_info(None) is info
    assert (seen.id, seen.num_workers, seen.seed, seen.dataset) == (1, 2, 3, "data")


def test_pinning_goes_through_containers():
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert torch_workers.pin_memory({"x": [Batch()], "name": "a"}) == {"x": ["pinned"], "name": "a"}


def test_the_profiler_is_noticed():
    with torch.autograd.profiler.profile():
        assert torch_workers.is_profiling()
    assert not torch_workers.is_profiling()
