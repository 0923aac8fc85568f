"""Cells that train a sharded model, and an ordinary twin to compare it with. Alike on the CPU and on GPUs."""

HELPERS = """
import os, sys, time, warnings, torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

plan = {}

def strike(stage):
    is_victim = nbddp.rank() == nbddp.world_size() - 1 or plan.get("fault") == "raise everywhere"
    if not (plan.get("is_armed") and plan["stage"] == stage and is_victim):
        return
    if plan["fault"].startswith("raise"): raise ValueError("planted")
    if plan["fault"] == "deadlock": sys.exit(0)
    open("struck", "w").close()
    time.sleep(600)

class Strike(torch.nn.Module):
    def forward(self, x):
        strike("forward")
        x = x.tanh()
        if x.requires_grad: x.register_hook(lambda _: strike("backward"))
        return x

class Adam(torch.optim.Adam):
    def _init_group(self, group, *lists):
        if group is self.param_groups[1]: strike("optimizer")
        return super()._init_group(group, *lists)

def network():
    torch.manual_seed(0)
    Linear = torch.nn.Linear
    return torch.nn.Sequential(Linear(4, 6), Linear(6, 12), Strike(), Linear(12, 6), Linear(6, 1, bias=False))

def optimizer_for(model, make=Adam):
    weights = list(model.parameters())
    optimizer = make([{"params": weights[:3]}, {"params": weights[3:]}], lr=0.01, foreach=False)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

def set_up(kind):
    global model, optimizer, scheduler, share
    warnings.simplefilter("ignore", FutureWarning)
    device, size, make = nbddp.device(), nbddp.world_size(), Adam
    model, share = network().to(device), (nbddp.rank(), size)
    layers, mesh = {"1": ColwiseParallel(), "3": RowwiseParallel()}, None
    if kind == "tensor parallel":
        parallelize_module(model, dist.init_device_mesh(device.type, (size,)), layers)
        share = (0, 1)
    if kind in ("hybrid", "2D"):
        mesh = dist.init_device_mesh(device.type, (2, size // 2), mesh_dim_names=("outer", "inner"))
    if kind == "2D":
        parallelize_module(model, mesh["inner"], layers)
        mesh, share = mesh["outer"], (mesh["outer"].get_local_rank(), 2)
    if kind in ("fully_shard", "hybrid", "2D"):
        for module in (model[1], model[3], model): fsdp.fully_shard(module, mesh=mesh)
    if kind == "FSDP1":
        policy = lambda module, recurse, **_: recurse or getattr(module, "in_features", 0) == 6
        model = fsdp.FullyShardedDataParallel(model, device_id=device, auto_wrap_policy=policy, use_orig_params=True)
    if kind == "DDP":
        model = nbddp.wrap(model)
    if kind == "ZeRO":
        model, make = nbddp.wrap(model), lambda groups, **options: ZeroRedundancyOptimizer(groups, Adam, **options)
    optimizer, scheduler = optimizer_for(model, make)

def loss_of(model, device, part=0, parts=1):
    x = torch.linspace(-1, 1, 48).reshape(12, 4).mul(9).sin()[part::parts].to(device)
    return (model(x) - x.sum(1, keepdim=True)).square().mean()

def train(steps, armed=None):
    for index in range(steps):
        plan["is_armed"] = index == armed
        loss = loss_of(model, nbddp.device(), *share)
        strike("loss")
        loss.backward()
        strike("gradients")
        optimizer.step()
        strike("scheduler")
        scheduler.step(); optimizer.zero_grad()

def saved():
    '''What a checkpoint would hold: the weights, and the optimizer's state for each.'''
    plan.clear()
    names = [name for name, _ in network().named_parameters()]
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        for rank in range(nbddp.world_size()):
            optimizer.consolidate_state_dict(rank)
            if rank == nbddp.rank(): state = {names[at]: each for at, each in optimizer.state_dict()["state"].items()}
        weights = model.module.state_dict()
    else:
        weights, whole = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        state = whole["state"]
    found = {name: {"weight": weights[name], **state.get(name, {})} for name in names}
    found = torch.utils._pytree.tree_map(lambda tensor: tensor.detach().cpu().clone(), found)
    return found | {"lr": optimizer.param_groups[0]["lr"]}

def twin(start, steps):
    '''An ordinary model that goes on from a saved state: its own state afterwards, and its loss.'''
    plain = network()
    adam, schedule = optimizer_for(plain)
    for group in adam.param_groups: group["lr"] = start["lr"]
    for name, weight in plain.named_parameters():
        state = {key: tensor.clone() for key, tensor in start[name].items()}
        weight.data, adam.state[weight] = state.pop("weight"), state
    for _ in range(steps):
        adam.zero_grad(); loss_of(plain, "cpu").backward(); adam.step(); schedule.step()
    state = {name: {"weight": weight.detach(), **adam.state[weight]} for name, weight in plain.named_parameters()}
    return state, loss_of(plain, "cpu").item()

def check(start, is_exact=True):
    '''That all ranks would save the same, which is what the twin reaches. Returns that, and the steps since.'''
    now, everyone = saved(), [None] * nbddp.world_size()
    dist.all_gather_object(everyone, (now, scheduler.last_epoch))
    torch.testing.assert_close(everyone, everyone[:1] * len(everyone), rtol=0, atol=0)
    steps = int(now["0.weight"].get("step", 0) - start["0.weight"].get("step", 0))
    if is_exact:
        state, expected = twin(start, steps)
        torch.testing.assert_close({name: now[name] for name in state}, state, rtol=1e-3, atol=1e-5)
        with torch.no_grad(): loss = nbddp.reduce(loss_of(model, nbddp.device(), *share).item()) / len(everyone)
        assert abs(loss - expected) < 1e-4, (loss, expected)
    return now, steps
"""
