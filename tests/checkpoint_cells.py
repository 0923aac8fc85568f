"""Cells for the tests of checkpoints: a run with dropout, a random transform and an epoch's scheduler."""

DEFINITIONS = """
import os, random, signal, time, nbddp, numpy as np, torch

class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index): return torch.full((4,), index / 40) + torch.rand(4) + random.random()

def network(width=8):
    layers = torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(), torch.nn.Linear(width, 3)
    return torch.nn.Sequential(*layers)

def make(kind="ddp", lr=0.01, width=8, workers=0):
    torch.manual_seed(0)
    model, make_optimizer = network(width).to(nbddp.device()), torch.optim.AdamW
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard
        mesh = torch.distributed.init_device_mesh(nbddp.device().type, (nbddp.world_size(),))
        fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
    elif kind == "tp":
        from torch.distributed.tensor import parallel
        mesh = torch.distributed.init_device_mesh(nbddp.device().type, (nbddp.world_size(),))
        model[1] = torch.nn.Identity()
        parallel.parallelize_module(model, mesh, {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()})
    else:
        model = nbddp.wrap(model)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer
        make_optimizer = lambda weights, lr: ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=lr)
    torch.manual_seed(nbddp.rank()), np.random.seed(nbddp.rank() * (kind != "tp"))
    optimizer = make_optimizer(model.parameters(), lr=lr)
    return dict(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        loader=nbddp.DataLoader(Noisy(), 4, shuffle=True, seed=0, num_workers=workers, shard=kind != "tp"),
        counts={"steps": 0},
    )

def fit(model, optimizer, scheduler, loader, counts, epochs=3, after_step=lambda steps: None):
    held_out = nbddp.DataLoader(torch.ones(8, 4), 4)
    for epoch in range(loader.epoch, epochs):
        torch.rand(1)  # A resumed epoch draws this a second time.
        model.train()
        for x in loader:
            optimizer.zero_grad()
            (model(x.to(nbddp.device())) - np.random.rand()).square().mean().backward()
            optimizer.step()
            counts["steps"] += 1
            after_step(counts["steps"])
        model.eval()
        with torch.no_grad():
            for x in held_out:
                model(x.to(nbddp.device()))
        scheduler.step()

def whole(tensor): return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()
def weights(run): return [whole(each) for name, each in run["model"].state_dict().items() if "running" not in name]
def saved_steps(folder): return [int(name.split("-")[-1]) for name in sorted(os.listdir(folder)) if "step" in name]

def fail_at(step):
    def after_step(steps):
        if steps == step: raise ZeroDivisionError
    return after_step

def wait_at(step):
    def after_step(steps):
        if steps == step: print("waiting", flush=True)
        while steps == step and not os.path.exists("go"): time.sleep(0.01)
        time.sleep(0.2 * (steps >= step))
    return after_step
"""
