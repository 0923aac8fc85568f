"""Sharded values come back whole and ordinary, and the user hears what a pull has left old."""

import pytest

SHARDED = """
%%ddp -n 2 -o parallel,x,y,model,zero,reference
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

torch.manual_seed(0)
x, device = torch.randn(2, 4).to(nbddp.device()), nbddp.device()
parallel = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).to(device)
parallelize_module(parallel, init_device_mesh(device.type, (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
parallel[2].register_forward_hook(lambda _, inputs, output: output * 2)
y = parallel(x).detach() + 0

model = nbddp.wrap(torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Linear(2, 1)))
zero = ZeroRedundancyOptimizer(model.module[0].parameters(), torch.optim.Adam, lr=0.1)
zero.add_param_group({"params": list(model.module[1].parameters()), "lr": 0.2})
model(x).sum().backward()
zero.step()
zero.consolidate_state_dict()
reference = zero.state_dict() if nbddp.rank() == 0 else None
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))])
def test_tensor_parallel_models_and_zero_optimizers_work_in_the_kernel(notebook, device):
    notebook.run(SHARDED)
    result = notebook.run("""
        torch.testing.assert_close(parallel(x), y)
        torch.testing.assert_close(zero.state_dict()["state"], reference["state"])
        assert type(zero) is torch.optim.Adam and len(zero.state) == 4 and zero.param_groups[1]["lr"] == 0.2
        assert zero.param_groups[0]["params"][0] is model[0].weight
        zero.param_groups[0]["lr"] = 0.5
    """)
    assert result.notes == []
    notebook.run("%%ddp\nzero.step()")
    assert notebook.by_rank("[group['lr'] for group in zero.optim.param_groups]") == [[0.5, 0.2]] * 2
    notebook.run("%ddp pull model zero --rank 1\nmodel(x).sum().backward(); zero.step()")
    assert notebook.value("[int(state['step']) for state in zero.state.values()]") == [3] * 4


def test_a_model_is_one_object_though_rank_0_has_more_beside_it(notebook):
    notebook.run("""
        %%ddp -n 2 -o state
        state = {"best": torch.zeros(1)} if nbddp.rank() == 0 else {}
        state |= {"weights": torch.ones(1), "model": torch.nn.Linear(1, 1)}
    """)
    assert notebook.run("state['model'].eval(); state['model'](torch.ones(1)); state['weights'] += 1").notes == []
    assert notebook.by_rank("(state['model'].training, state['weights'].item())") == [(False, 2)] * 2


def test_a_failed_output_says_that_the_kernels_copy_is_old(notebook):
    notebook.run("model, steps = torch.nn.Linear(1, 1), 0")
    error = notebook.fail(
        "%%ddp -n 2 -o model,steps\nmodel.lock = __import__('threading').Lock(); steps = 5", "SendError"
    )
    assert "Nothing was pulled for `model` and `steps`, so the kernel's copy is old" in error.traceback
    notebook.run("%ddp pull steps")
    assert notebook.value("steps") == 5


def test_sending_a_holder_of_the_model_from_before_a_pull_draws_a_line(notebook):
    notebook.run("model = torch.nn.Linear(1, 1); holder = {'model': model}")
    notebook.run("%%ddp -n 1 -o model\nholder['model'].bias.data += 1")
    notebook.run("%ddp restart")
    (line,) = notebook.run("%%ddp\nholder;").notes
    assert line.startswith("`holder` has the weights from before `model` was pulled")
    notebook.run("holder = {'model': model}")
    assert notebook.run("%%ddp -o model,holder\nholder['model'].bias.data += 1").notes == []
    notebook.run("%ddp restart")
    assert notebook.run("%%ddp\nholder;").notes == []
