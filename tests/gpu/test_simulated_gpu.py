"""The simulation must be as strict as hardware, or the tests that run on it prove nothing."""

import pytest

pytestmark = pytest.mark.gpu(2, simulated=True)


def test_each_stream_keeps_its_order_while_the_host_and_the_other_streams_go_on(notebook):
    notebook.run("""
        %%ddp -n 1
        x, side, waiting = torch.ones(2, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda._sleep(10**9)
        y = x.add_(1) * 3
        waiting.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side): early = x.tolist()
        ahead = not torch.cuda.current_stream().query()
        with torch.cuda.stream(waiting): late = y.tolist()
    """)
    assert notebook.by_rank("(ahead, early, late)") == [(True, [1, 1], [6, 6])]


def test_queued_kernels_give_the_results_of_the_cpu(notebook):
    notebook.run("""
        %%ddp -n 1
        import copy
        layers = [torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Flatten(), torch.nn.Linear(8, 3)]
        start, x, y = torch.nn.Sequential(*layers), torch.rand(6, 1, 4, 4), torch.arange(6) % 3
        def train(device):
            model, *batch = copy.deepcopy(start).to(device), x.to(device), y.to(device)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
            torch.cuda._sleep(10**8)
            for _ in range(3):
                optimizer.zero_grad(); torch.nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
                optimizer.step()
            return torch.nn.utils.parameters_to_vector(model.parameters()).cpu()
    """)
    assert notebook.by_rank("torch.allclose(train('cpu'), train('cuda'), atol=1e-5)") == [True]


@pytest.mark.parametrize(
    "other", ["torch.ones(2)", "torch.ones(2, device='cuda:1')", "torch.ones((), device='cuda:1')"]
)
def test_mixed_devices_are_refused(notebook, other):
    result = notebook.fail(f"%%ddp --ranks 0\ntorch.ones(2, device='cuda') * torch.tensor(2) + {other}")
    assert "Expected all tensors to be on the same device" in result.traceback


def test_an_abort_releases_the_queue_onto_nan(notebook):
    notebook.run("""
        %%ddp
        group, total = torch.distributed.new_group(), torch.ones(2, device="cuda")
        torch.distributed.barrier(group)
        if nbddp.rank() == 0:
            torch.distributed.all_reduce(total, group=group)
            total.add_(1)
        torch.distributed.distributed_c10d._abort_process_group(group)
    """)
    assert notebook.by_rank("total.isnan().tolist()") == [[True, True], [False, False]]
