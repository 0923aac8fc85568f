"""What copying a wrapper to another rank relies on in torch."""

import pickle

import torch
import torch.distributed as dist

from nbddp._compat import torch_replicas


class Copy:
    def __init__(self, wrapper):
        self.reduction = torch_replicas.reduce_wrapper(wrapper)

    def __reduce__(self):
        return self.reduction


def test_a_wrapper_is_its_attributes_and_a_reducer_that_needs_no_collective():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), find_unused_parameters=True)
        copied = Copy(wrapper)
        del copied.reduction[2]["process_group"]
        copy, issued = pickle.loads(pickle.dumps(copied)), dist.group.WORLD._get_sequence_number_for_group()
        copy.process_group = dist.group.WORLD
        torch_replicas.finish_wrapper(copy, torch.device("cpu"))
        assert dist.group.WORLD._get_sequence_number_for_group() == issued
        copy(torch.ones(2)).backward()
        assert copy.find_unused_parameters and copy.module.weight.grad.tolist() == [[1, 1]]
    finally:
        dist.destroy_process_group()
