"""Every kind of fault, at every stage of a cell, on 2 and 3 ranks, on the CPU and on GPUs. It hits the last rank."""

import itertools
import re

import pytest
from harness import EXHAUSTIVE, eventually

TRAINING = """
import ctypes, os, signal, sys, time

def strike(stage):
    if os.environ.get("STAGE") != stage or nbddp.rank() != nbddp.world_size() - 1 or nbddp.world_size() == 1:
        return
    fault = os.environ["FAULT"]
    if fault == "raise": raise ValueError("planted")
    if fault == "exit": sys.exit(3)
    if fault == "kill": os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault": ctypes.string_at(0)
    open("struck", "w").close()
    time.sleep(600)

class Parcel:
    def __getstate__(self): strike("returning"); return {"a": 1}
    def __setstate__(self, state): strike("receiving")

class Data(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, index):
        if index == 1: strike("worker")
        return torch.rand(4)

class Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, armed): ctx.armed = armed; return x.clone()
    @staticmethod
    def backward(ctx, grad):
        if ctx.armed: strike("backward")
        return grad, None

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
    def forward(self, x, armed): return self.second(Late.apply(self.first(x), armed))

class HalfWay(torch.optim.Adam):
    def step(self, armed):
        if armed and os.environ.get("STAGE") == "optimizer" and nbddp.rank() == nbddp.world_size() - 1:
            model.module.first.weight.data += 1
            strike("optimizer")
        super().step()

def train(workers=0, slowness=30_000_000):
    # Only a fork is there before a timeout's half second is over.
    context = "fork" if workers and os.environ["FAULT"] == "timeout" else None
    loader = torch.utils.data.DataLoader(Data(), num_workers=workers, multiprocessing_context=context)
    for index, x in enumerate(loader):
        armed = index == 1
        if armed: strike("forward")
        x = x.to(nbddp.device(), non_blocking=True)
        if x.is_cuda: torch.cuda._sleep(slowness)
        loss = model(x, armed).square().sum()
        if armed: strike("loss")
        optimizer.zero_grad(); loss.backward(); optimizer.step(armed); scheduler.step()

def state():
    moments = [each["exp_avg"].tolist() for each in optimizer.state.values()]
    return [weight.tolist() for weight in model.parameters()], moments, scheduler.last_epoch, scheduler.get_last_lr()

def identity(): return os.getpid(), id(model), id(optimizer)
"""
SET_UP = """
model = nbddp.wrap(Net(), bucket_cap_mb=1e-5)
optimizer = HalfWay(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
# For its first ten steps DistributedDataParallel keeps the host from running ahead of a GPU.
for _ in range(4): train(slowness=0)
"""
STAGES = ("receiving", "forward", "loss", "backward", "optimizer", "worker", "returning")
FAULTS = ("raise", "exit", "kill", "segfault", "interrupt", "timeout")
SIGNALS = {"kill": "SIGKILL", "segfault": "SIGSEGV"}


@pytest.fixture
def armed(notebook):
    yield notebook
    notebook.run("for name in ('STAGE', 'FAULT'): __import__('os').environ.pop(name, None)")


def cases():
    """Each fault at each stage. Unless EXHAUSTIVE, every other one runs, on one kind of device and size."""
    for (row, fault), (column, stage) in itertools.product(enumerate(FAULTS), enumerate(STAGES)):
        for on_gpus, size in itertools.product((False, True), (2, 3)):
            if EXHAUSTIVE or (row + column) % 8 == on_gpus + 2 * (size - 2):
                name = f"{fault}-{stage}-{size}{' GPUs' * on_gpus}"
                yield pytest.param(fault, stage, size, marks=[pytest.mark.gpu(size)] * on_gpus, id=name)


@pytest.mark.parametrize(("fault", "stage", "size"), list(cases()))
def test_the_cell_ends_and_the_model_survives(armed, fault, stage, size):
    notebook, victim = armed, size - 1
    notebook.run(TRAINING)
    notebook.run(f"%%ddp -n {size}\n{SET_UP}")
    identities = notebook.by_rank("identity()")
    notebook.run(f"os.environ.update(STAGE='{stage}', FAULT='{fault}')\nparcel = Parcel()")

    limit = "--timeout 0.5" * (fault == "timeout")
    body = {"receiving": "parcel;", "returning": "made = Parcel()", "worker": "train(1)"}.get(stage, "train()")
    pull = "-o made" * (stage == "returning")
    only = f"--ranks {victim}" * (stage == "returning")
    cell = notebook.start(f"%%ddp {limit} {pull} {only}\n{body}")
    if fault == "interrupt":
        assert eventually((notebook.folder / "struck").exists)
        notebook.interrupt()
    result = cell.finish()
    notebook.run("del os.environ['STAGE']")

    dies = fault in SIGNALS and stage != "worker"
    expected = {"interrupt": "KeyboardInterrupt", "timeout": "RankTimeout"}.get(
        fault, "RankDied" if dies else "RankError"
    )
    if stage == "returning" and fault == "raise":
        expected = "SendError"
    assert result.error == expected, result.traceback
    # On a busy machine the time can be up while all ranks are still on one line, and they are then named together.
    named = rf"ranks? (0(, 1)? and )?{victim}" if fault == "timeout" else f"rank {victim}"
    assert fault == "interrupt" or expected == "SendError" or re.search(named, result.traceback)
    assert "nbddp/_" not in result.traceback
    if fault in SIGNALS:
        assert f"was killed by {SIGNALS[fault]}" in result.traceback
    if fault == "segfault":
        assert "ctypes.string_at(0)" in result.traceback
    if dies:
        assert "%ddp pull NAME --rank 0" in result.traceback
        notebook.run("%ddp pull model optimizer")
        assert notebook.value("type(model) is Net and all(weight.isfinite().all() for weight in model.parameters())")
        assert notebook.value("{int(each['step']) for each in optimizer.state.values()}") in ({12}, {13}, {14}, {15})

    before, *others = notebook.by_rank("state()")
    assert others == [before] * victim
    notebook.run("%%ddp\ntrain()")
    after, *others = notebook.by_rank("state()")
    assert others == [after] * victim and after[0] != before[0]
    assert notebook.by_rank("identity()")[: -1 if dies else None] == identities[: -1 if dies else None]
