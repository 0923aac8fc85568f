"""These fail when torch changes a private name that the loader uses."""

import torch
from torch.utils.data import get_worker_info

from nbddp import _torch_private


def test_get_worker_info_returns_what_was_swapped_in():
    info = _torch_private.worker_info(1, 2, 3, "data")
    assert _torch_private.swap_worker_info(info) is None
    try:
        seen = get_worker_info()
    finally:
        assert _torch_private.swap_worker_info(None) is info
    assert (seen.id, seen.num_workers, seen.seed, seen.dataset) == (1, 2, 3, "data")


def test_pinning_goes_through_containers():
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert _torch_private.pin_memory({"x": [Batch()], "name": "a"}) == {"x": ["pinned"], "name": "a"}


def test_the_profiler_is_noticed():
    with torch.autograd.profiler.profile():
        assert _torch_private.is_profiling()
    assert not _torch_private.is_profiling()
