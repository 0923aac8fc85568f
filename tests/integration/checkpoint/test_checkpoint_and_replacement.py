"""A checkpoint brings a dead rank's shards back, and new ranks go on saving."""

import pytest

SET_UP = """
%%ddp -n 2
import os
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
device = nbddp.device()
mesh = torch.distributed.device_mesh.init_device_mesh(device.type, (2,))
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)).to(device), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4, device=nbddp.device())).square().sum().backward(); optimizer.step()
def total(): return sum(weight.full_tensor().double().sum().item() for weight in model.parameters())
"""


def newest(notebook):
    return max(path.name for path in (notebook.folder / "run").glob("checkpoint-*")).rpartition("-")[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))])
def test_lost_shards_come_from_the_checkpoint_and_saving_goes_on(notebook, device):
    notebook.run(f"{SET_UP}train(5)")
    unbroken = notebook.by_rank("total()")
    notebook.run(f"{SET_UP}nbddp.checkpoint('run', model=model, optimizer=optimizer); train(3)")
    notebook.fail("%%ddp --ranks 0\nos._exit(1)", "RankDied")
    result = notebook.run("%%ddp\ntrain(2)")
    assert "step 3" in result.stderr and "cannot be used" not in result.stderr
    assert notebook.by_rank("total()") == unbroken and newest(notebook) == "5"
    notebook.run("%ddp restart --keep -n 1")
    notebook.run("%%ddp\ntrain(2)")
    assert newest(notebook) == "7"


def test_saving_stops_with_a_line_if_a_new_rank_lacks_an_object(notebook):
    notebook.run("""
        %%ddp -n 2
        model, mine = nbddp.wrap(torch.nn.Linear(1, 1)), {"rank": nbddp.rank()}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def train(): model(torch.ones(1)).backward(); optimizer.step()
        nbddp.checkpoint("run", model=model, mine=mine); train()
    """)
    notebook.fail("%%ddp --ranks 1\n__import__('os')._exit(1)", "RankDied")
    assert "since a new rank lacks `mine`" in notebook.run("%%ddp\ntrain()").stderr
    assert newest(notebook) == "1"
    notebook.run("%%ddp\nmine = {'rank': -1}\nnbddp.checkpoint('run', model=model, mine=mine); train()")
    assert notebook.by_rank("mine") == [{"rank": 0}, {"rank": 1}] and newest(notebook) == "2"
