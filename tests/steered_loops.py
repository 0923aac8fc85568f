"""Cells for the tests of background runs: loops that go on until a file appears. Alike on the CPU and on GPUs."""

LOOPS = """
import itertools, os, random, time, torch.distributed as dist
magic, cell = get_ipython().run_line_magic, get_ipython().run_cell_magic
data, scale = torch.rand(48, 4), 1.0

def set_up(loader_kind=None, shard=False):
    global model, optimizer, critic, critic_optimizer, scheduler, loader, steps, trace
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 4, bias=False))
    if shard:
        from torch.distributed.fsdp import fully_shard
        mesh = dist.init_device_mesh(nbddp.device().type, (nbddp.world_size(),))
        model = fully_shard(layers.to(nbddp.device()), mesh=mesh)
    else:
        model = nbddp.wrap(layers)
    critic = nbddp.wrap(torch.nn.Linear(4, 1))
    optimizer, critic_optimizer = torch.optim.Adam(model.parameters()), torch.optim.SGD(critic.parameters(), 0.001)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = loader_kind(data, 4, shuffle=True) if loader_kind else data.split(4)
    steps, trace = 0, []
    torch.manual_seed(nbddp.rank())

def checksum(model):
    weights = (w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters())
    return sum(w.detach().cpu().double().sum().item() for w in weights)

def is_over():
    return steps % 4 == 0 and nbddp.reduce(int(os.path.exists("end")))

def train(accumulate=1, gan=False, until=None):
    global steps
    while True:
        for n, x in enumerate(loader, 1):
            x = x.to(nbddp.device())
            if gan:
                critic_optimizer.zero_grad()
                critic(model(x).detach()).tanh().mean().backward()
                critic_optimizer.step()
            (scale * (critic(model(x)).tanh() if gan else model(x) - x).square().mean()).backward()
            if n % accumulate == 0:
                optimizer.step(); optimizer.zero_grad()
                # Most moments are between the step and what belongs to it, and the ranks are at different places.
                time.sleep(0.002 * nbddp.rank())
                steps += 1
                trace.append((scale, optimizer.param_groups[0]["eps"], checksum(model), checksum(critic)))
                if steps == 2: open(f"training{nbddp.rank()}", "w").close()
                if steps == until if until else is_over(): return
        scheduler.step()

def wait_for(name):
    deadline = time.monotonic() + 100
    while not os.path.exists(name):
        assert time.monotonic() < deadline, name
        time.sleep(0.01)

def end(): open("end", "w").close()
"""


def start(notebook, code="train()", options="", set_up="torch.utils.data.DataLoader"):
    """A background run that has taken two steps."""
    notebook.run(f"{LOOPS}[os.remove(name) for name in os.listdir() if name in ('end', 'training0')];")
    notebook.run(f"%%ddp -n 2\nset_up({set_up})")
    result = notebook.run(f"%%ddp --background {options}\n{code}")
    notebook.run("wait_for('training0')")
    return result


def finish(notebook):
    return notebook.run("end()\n%ddp wait")
