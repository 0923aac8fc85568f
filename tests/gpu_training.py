"""Cells for the tests of faults on GPUs. They run alike on real ones and on the simulated."""

# `slow` queues work on the GPU, behind which the host runs ahead. A GPU's clock is between 1 and 2 GHz.
TRAINING = """
import copy, os, signal, time, torch.distributed as dist
from datetime import timedelta

def slow(seconds): torch.cuda._sleep(int(seconds * 1e9))

def step(seconds=0):
    slow(seconds)
    loss = model(torch.rand(8, 4, device="cuda")).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    average.update_parameters(model.module)
    return loss

def values(*holders):
    leaves = torch.utils._pytree.tree_leaves([holder.state_dict() for holder in holders])
    return [leaf.tolist() for leaf in leaves if torch.is_tensor(leaf)]

def weights(model): return [weight.tolist() for weight in model.parameters()]
def state(): return weights(model), values(optimizer)
def steps(optimizer): return {int(each["step"]) for each in optimizer.state.values()}

def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)

class Average:
    def __init__(self, model): self.shadow = [weight.detach().clone() for weight in model.parameters()]
    def update_parameters(self, model):
        for mean, weight in zip(self.shadow, model.parameters()): mean.lerp_(weight.detach(), 0.1)
    def parameters(self): return self.shadow
"""
SET_UP = """
model = nbddp.wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
average = Average(model)
"""


def agreed(notebook, expression="state()"):
    """Its value, which must be the same on all ranks. A NaN fails too, since it is no literal."""
    first, *others = notebook.by_rank(expression)
    assert others == [first] * len(others)
    return first
