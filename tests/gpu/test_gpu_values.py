"""Values that are on a GPU, or have been, on their way between the kernel and the ranks."""

import pickle

import pytest
import torch

from nbddp._serialization.pickler import PickleOptions, serialize
from nbddp.distributed import DEVICE_VARIABLE

COUNT = "from simulated_gpu_backend import count"

# --- Optimizers ---

OPTIMIZERS = """
import copy
from functools import partial
from torch import optim

class Momentum(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.rate = 0.01
    def new(self, weight): return torch.zeros_like(weight)
    def take(self, grad, average): return grad
    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad(): closure()
        for weight in self.param_groups[0]["params"]:
            (average,) = self.state[weight].setdefault("averages", (self.new(weight),))
            weight -= average.add_(self.take(weight.grad, average)).to(weight.device) * self.rate

class Offloading(Momentum):
    def new(self, weight): return torch.zeros_like(weight, device="cpu")
    def take(self, grad, average): return grad.cpu()

class OffloadingByDefault(Momentum):
    def new(self, weight): return torch.zeros(weight.shape)
    def take(self, grad, average): return grad.to(average.device)

class LoggingOnTheCpu(Momentum):
    def take(self, grad, average): return print(end=str(grad.cpu())[:0]) or grad

KINDS = {
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9),
    "fused SGD": partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "Adam": partial(optim.Adam, amsgrad=True),
    "fused AdamW": partial(optim.AdamW, fused=True),
    "LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=3),
    **{name: getattr(optim, name) for name in ("AdamW", "NAdam", "ASGD", "Adagrad", "RMSprop", "Adafactor")},
    "Momentum": Momentum,
    "Offloading": Offloading,
}
ONLY_ON_A_GPU = {
    "capturable": lambda weights: optim.Adam(weights, torch.tensor(0.01, device="cuda"), capturable=True),
    "OffloadingByDefault": OffloadingByDefault,
    "LoggingOnTheCpu": LoggingOnTheCpu,
}

def make(kinds, device):
    torch.manual_seed(0)
    models = {name: torch.nn.Linear(3, 2).to(device) for name in kinds}
    return models, {name: kind(models[name].parameters()) for name, kind in kinds.items()}

def step(models, optimizers):
    for name, model in models.items():
        def closure():
            optimizers[name].zero_grad()
            loss = model(torch.eye(3, device=next(model.parameters()).device)).square().sum()
            loss.backward()
            return loss
        optimizers[name].step(closure)

def devices_in(value):
    if isinstance(value, dict): return {key: devices_in(item) for key, item in value.items()}
    if isinstance(value, list | tuple): return [devices_in(item) for item in value]
    return str(value.device) if torch.is_tensor(value) else None

def differences(models, optimizers):
    "The kinds whose state or weights are not as after two steps on this device."
    twins, their_optimizers = make({name: (KINDS | ONLY_ON_A_GPU)[name] for name in models}, nbddp.device())
    for _ in range(2): step(twins, their_optimizers)
    def same_weights(name):
        pairs = zip(models[name].parameters(), twins[name].parameters())
        return all(torch.allclose(one, other, atol=1e-4) for one, other in pairs)
    def same_devices(name):
        return devices_in(optimizers[name].state_dict()) == devices_in(their_optimizers[name].state_dict())
    return [name for name in models if not (same_weights(name) and same_devices(name))]
"""
WRAP = "models = {name: nbddp.wrap(model) for name, model in models.items()}"
BY_HAND = (
    "models = {name: torch.nn.parallel.DistributedDataParallel(model.to(nbddp.device()))"
    " for name, model in models.items()}"
)
STEP = "step(models, optimizers)"
DIFFERENCES = "differences(models, optimizers)"


@pytest.mark.gpu(2)
def test_pulled_optimizers_go_on_as_if_they_had_never_left_the_gpu(notebook):
    notebook.run(OPTIMIZERS)
    notebook.run(f"%%ddp\nmodels, optimizers = make(KINDS | ONLY_ON_A_GPU, nbddp.device())\n{WRAP}\n{STEP}")
    notebook.run("%ddp pull models optimizers")
    for move in (WRAP, BY_HAND):
        notebook.run("%ddp restart")
        notebook.run(f"%%ddp\n{move}\n{STEP}")
        assert notebook.by_rank(DIFFERENCES) == [[], []]
    notebook.run(f"for model in models.values(): model.cuda()\n{STEP}")
    assert notebook.value(DIFFERENCES) == []


@pytest.mark.gpu(2)
def test_state_from_steps_on_the_cpu_follows_the_model_to_the_gpu(notebook):
    notebook.run(f"{OPTIMIZERS}\nmodels, optimizers = make(KINDS, 'cpu')\n{STEP}")
    for move in (WRAP, BY_HAND):
        notebook.run("%ddp stop")
        # The optimizers arrive before the models move, and then after.
        notebook.run(f"%%ddp\n{'optimizers' if move == WRAP else ''}\n{move}")
        notebook.run(f"%%ddp\n{STEP}")
        assert notebook.by_rank(DIFFERENCES) == [[], []]
    notebook.run(f"{WRAP}\n{STEP}")
    assert notebook.value(DIFFERENCES) == []


@pytest.mark.gpu(2)
def test_a_pull_between_the_move_and_the_next_step_does_not_leave_the_state_on_the_cpu(notebook):
    notebook.run(f"{OPTIMIZERS}\nmodels, optimizers = make(KINDS, 'cpu')\n{STEP}")
    notebook.run(f"%%ddp\noptimizers\n{BY_HAND}")
    notebook.run("%ddp pull models optimizers\n%ddp restart")
    notebook.run(f"%%ddp\n{WRAP}\n{STEP}")
    assert notebook.by_rank(DIFFERENCES) == [[], []]


@pytest.mark.gpu(2)
def test_mixed_precision_with_a_schedule_and_an_average_resumes_after_a_restart(notebook):
    notebook.run("""
        from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(torch.eye(3, device="cuda")).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            average.update_parameters(model)
    """)
    notebook.run("""
        %%ddp
        model = nbddp.wrap(torch.nn.Linear(3, 2))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler(init_scale=2, growth_interval=2)
        average = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn())
        step()
    """)
    notebook.run("%ddp pull model optimizer schedule scaler average\n%ddp restart")
    notebook.run("%%ddp\nmodel = nbddp.wrap(model)\nstep()\naverage.cuda()\nstep()")
    progress = "(scaler.get_scale(), average.n_averaged.item(), optimizer.state[model.module.bias]['step'].item())"
    assert notebook.by_rank(progress) == [(4, 3, 3)] * 2


def test_a_change_in_place_reaches_the_ranks_own_optimizer(notebook):
    notebook.run("optimizer = torch.optim.LBFGS(torch.nn.Linear(1, 1).parameters())")
    notebook.run("%%ddp\nheld = [optimizer]")
    notebook.run("optimizer.param_groups[0]['lr'] = 0.5")
    assert notebook.by_rank("(optimizer is held[0], optimizer.param_groups[0]['lr'])") == [(True, 0.5)] * 2


# --- Copies to the host ---


def copied_by_ranks(notebook, cell):
    """The bytes that each rank copies to the host for it, less the doctor's checksum at the end of any cell."""
    earlier, before = (notebook.by_rank("count('bytes_to_host')") for _ in range(2))
    notebook.run(cell)
    after = notebook.by_rank("count('bytes_to_host')")
    return [(third - second) - (second - first) for first, second, third in zip(earlier, before, after, strict=True)]


@pytest.mark.gpu(2, simulated=True)
def test_only_the_rank_that_is_pulled_from_copies_to_the_host(notebook):
    notebook.run(COUNT)
    notebook.run("""
        %%ddp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        model = nbddp.wrap(torch.nn.Linear(32, 32, bias=False))
        scripted = torch.jit.script(torch.nn.Linear(32, 32, bias=False).cuda())
        from torch.distributed.fsdp import FullyShardedDataParallel
        flat = FullyShardedDataParallel(torch.nn.Linear(32, 32, bias=False).cuda())
        sharded = distribute_tensor(torch.ones(32, 32), init_device_mesh("cuda", (2,)), [Shard(0)])
    """)
    for name in ("model", "scripted", "sharded", "flat"):
        assert copied_by_ranks(notebook, f"%ddp pull {name}") == [4096, 0], name
    assert notebook.value("sharded.sum().item()") == 1024
    notebook.run("optimizer = torch.optim.SGD(model.parameters())")
    assert notebook.by_rank("optimizer.param_groups[0]['params'][0] is model.module.weight") == [True, True]
    assert copied_by_ranks(notebook, "%ddp pull model --rank 1") == [0, 4096]


@pytest.mark.gpu(2, simulated=True)
def test_a_send_copies_each_tensor_to_the_host_once_and_only_in_the_kernel(notebook):
    notebook.run(f"""
        {COUNT}
        model = torch.nn.Linear(512, 512, bias=False).cuda()
        optimizer = torch.optim.Adagrad(model.parameters())
        small = torch.ones(4, device="cuda")
        before = count("bytes_to_host")
    """)
    # After a cell, a rank reads an 8-byte checksum of each tensor under each name, in case it has to be replaced.
    assert copied_by_ranks(notebook, "%%ddp\nmodel, optimizer, small;") == [4 * 8] * 2
    assert notebook.value("count('bytes_to_host') - before") == 2 * 2**20 + 16
    # The ranks still tell a value that they have changed from one that they have not.
    notebook.run("%%ddp\nsmall.add_(1);")
    notebook.run("small.add_(5), model.weight.data.zero_()")
    assert notebook.by_rank("(small.sum().item(), model.weight.sum().item())") == [(8, 0)] * 2


@pytest.mark.gpu(2, simulated=True)
def test_ranks_do_not_copy_a_model_to_the_host_to_learn_that_they_have_moved_it(notebook):
    notebook.run(f"{COUNT}\nmodel = torch.nn.Linear(1024, 512, bias=False)")
    notebook.run("%%ddp\nmodel.cuda();")
    notebook.run("model.eval()")
    assert copied_by_ranks(notebook, "%%ddp\nassert not model.training") == [8, 8]  # Its checksum.


# --- Objects that pickle their own device ---

SELF_PLACING = """
from typing import List
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

class Shifted(torch.nn.Module):
    words: List[str]
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
        self.on_cpu, self.where = torch.ones(2), self.weight.device
        self.words = [f"cuda:{number}" for number in range(2)]
    def forward(self, x):
        return x.to(self.where) * self.weight + torch.arange(2, device=x.device)

class Boxed(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
    def __init__(self, inner): self.inner = inner
    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})

def build():
    ones, constant = torch.ones(2, device="cuda"), torch.arange(2, device="cuda")
    scripts = {
        "script": torch.jit.script(Shifted()),
        "trace": torch.jit.trace(Shifted(), ones),
        "frozen": torch.jit.freeze(torch.jit.script(Shifted().eval())),
        "function": torch.jit.trace(lambda x: x * torch.ones(2, device=x.device) + constant, ones),
        "fx": make_fx(lambda x: x * torch.ones(2, device=x.device) + constant)(ones),
    }
    eye = torch.eye(2)
    tensors = [eye.to_sparse(), eye.to_sparse_csr(), torch.quantize_per_tensor(eye, 0.5, 0, torch.qint8)]
    tensors = [each.cuda() for each in tensors] + [Boxed(ones), torch.nested.nested_tensor([ones], layout=torch.jagged)]
    return scripts, tensors

def check(scripts, tensors, device):
    for name, script in scripts.items():
        result = script(torch.ones(2, device=device))
        assert (result.device, result.tolist()) == (device, [1, 2]), name
    script = scripts["script"]
    assert (script.weight.device, script.on_cpu.is_cpu) == (device, True)
    assert script.words == [f"cuda:{number}" for number in range(2)]
    assert [each.device for each in tensors] == [device] * len(tensors)
"""


@pytest.mark.gpu(2)
def test_traced_code_and_unusual_tensors_land_on_the_ranks_own_device(notebook):
    notebook.run(f"{SELF_PLACING}\nscripts, tensors = build()")
    for devices in ("0,1", "cpu"):
        notebook.run(f"%ddp stop\n%ddp start --devices {devices}")
        notebook.run("%%ddp\ncheck(scripts, tensors, nbddp.device())")
        assert notebook.by_rank("len(scripts)") == [5, 5]


@pytest.mark.gpu(2, simulated=True)
def test_no_value_makes_a_context_in_the_kernel_or_on_another_ranks_gpu(new_kernel):
    notebook = new_kernel()
    notebook.run(f"%load_ext nbddp\nimport nbddp, torch\n{COUNT}\n{SELF_PLACING}")
    notebook.run("%%ddp\nscripts, tensors = build()\ngenerator = torch.Generator(nbddp.device())")
    notebook.run("%ddp pull scripts tensors generator --rank 1")
    assert notebook.value("count('contexts')") == 0
    notebook.run("check(scripts, tensors, torch.device('cpu'))\nscripts, tensors = build()")
    notebook.run("%%ddp -i generator\ncheck(scripts, tensors, nbddp.device())")
    assert notebook.by_rank("count('contexts')") == [1, 1]


@pytest.mark.gpu(2)
def test_a_generator_keeps_its_stream_on_a_gpu_and_works_on_the_cpu(notebook):
    notebook.run("""
        def draw(): return torch.rand(2, device=nbddp.device(), generator=generator).tolist()
        generator = torch.Generator("cuda:0").manual_seed(1)
        draw()
    """)
    assert notebook.by_rank("(generator.device.index, draw())") == [
        (rank, drawn) for drawn in [notebook.value("draw()")] for rank in range(2)
    ]
    notebook.run("%ddp pull generator --rank 1")
    assert notebook.by_rank("draw()") == [notebook.value("draw()")] * 2
    notebook.run("%ddp stop\n%ddp start --devices cpu")
    one, other = notebook.by_rank("(generator.device.type, draw())")
    assert one == other and one[0] == "cpu"


# --- Other accelerators ---


class StorageOn:
    """Stands in for the storage of an accelerator that this machine lacks."""

    __class__ = torch.UntypedStorage

    def __init__(self, device):
        self.device = torch.device(device)

    def nbytes(self):
        return 0


@pytest.mark.parametrize("kind", ["cuda:1", "mps", "mps:0", "xpu", "xpu:1", "hpu", "mtia"])
@pytest.mark.parametrize("own", ["cpu", "meta"])
def test_tensors_and_devices_of_any_accelerator_arrive_on_the_ranks_device(kind, own, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, own)
    device, storage = pickle.loads(serialize((torch.device(kind), StorageOn(kind))).pickled)
    assert device == storage.device == torch.device(own)


def test_other_devices_stay_as_they_are(monkeypatch):
    devices = [torch.device(kind) for kind in ("cpu", "meta", "mps", "xpu:1")]
    assert pickle.loads(serialize(devices).pickled) == devices
    monkeypatch.setenv(DEVICE_VARIABLE, "cuda:1")
    assert pickle.loads(serialize(devices[:2]).pickled) == devices[:2]
    assert pickle.loads(serialize(devices, PickleOptions(returning=True)).pickled) == devices
