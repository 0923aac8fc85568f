"""The job that nbddp exists for, end to end."""

import re
import subprocess
import sys
import venv
from pathlib import Path

import fashion
import pytest
from harness import ROOT, need, run_python

MODEL = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
        )
    def forward(self, x):
        return self.layers(x - 0.3)

def accuracy(model):
    x, y = next(iter(torch.utils.data.DataLoader(Fashion("t10k"), batch_size=10_000)))
    return (model(x).argmax(1) == y).float().mean().item()

def train_epoch(epoch):
    sampler.set_epoch(epoch)
    seen = 0
    for x, y in loader:
        loss = torch.nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        seen += len(y)
    return seen

torch.manual_seed(0)
data, model = Fashion("train"), Net()
model(torch.rand(512, 28, 28)).sum().backward()
"""


@pytest.mark.timeout(400)
@pytest.mark.exhaustive
def test_fashion_mnist_trains_on_two_ranks_with_spawned_workers(notebook):
    need(fashion.FOLDER.exists(), "Debian's dataset-fashion-mnist")
    notebook.run(fashion.DATASET + MODEL)
    first = notebook.run("""
        %%ddp -n 2 -o model
        model = nbddp.wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        sampler = torch.utils.data.DistributedSampler(data)
        loader = torch.utils.data.DataLoader(
            data, 100, sampler=sampler, num_workers=2, multiprocessing_context="spawn", persistent_workers=True
        )
        print(nbddp.reduce(train_epoch(0)))
    """)
    assert first.lines == ["60000", "[rank 1] 60000"]
    for rank in (0, 1):
        counts = [re.search(rf"rank {rank}<.*?(\d+)/300 batches", html) for html in first.widget_values]
        assert len({found[1] for found in counts if found}) > 3
    assert first.widget_values[-1].count('class="nbddp-worker"') == 4
    assert notebook.value("type(model) is Net")
    assert notebook.value("accuracy(model)") >= 0.82

    notebook.run("%%ddp -o model,optimizer\ntrain_epoch(1);")
    assert notebook.value("{int(state['step']) for state in optimizer.state.values()}") == {600}
    assert notebook.value("accuracy(model)") >= 0.82


ON_GPUS = """
def train(loader, scaler):
    for x, y in loader:
        assert x.is_pinned()
        x, y = x.to("cuda", non_blocking=True), y.to("cuda", non_blocking=True)
        with torch.autocast("cuda"):
            logits = model(x)
            loss = torch.nn.functional.cross_entropy(logits, y)
        assert logits.dtype == torch.float16
        optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
        nbddp.log(loss=loss)
"""


@pytest.mark.gpu(2)
@pytest.mark.timeout(400)
def test_fashion_mnist_trains_on_two_gpus_in_mixed_precision(notebook):
    need(fashion.FOLDER.exists(), "Debian's dataset-fashion-mnist")
    notebook.run(fashion.DATASET + MODEL + ON_GPUS)
    result = notebook.run("""
        %%ddp -o model
        model = nbddp.wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        part = torch.utils.data.Subset(data, range(6400))
        train(nbddp.DataLoader(part, 32, shuffle=True, num_workers=2, pin_memory=True), torch.amp.GradScaler())
        print(torch.distributed.get_backend(), next(model.parameters()).device)
    """)
    assert result.lines == ["nccl cuda:0", "[rank 1] nccl cuda:1"]
    assert result.widget_values[-1].count('class="nbddp-worker"') == 4 and "GPU " in result.widget_values[-1]
    assert notebook.value("(len(nbddp.history()), type(model) is Net)") == (200, True)
    assert set(notebook.value("[each.code for each in nbddp.findings()]")) <= {"data-bound", "slow-worker-start"}
    assert notebook.value("accuracy(model)") >= 0.7


def test_two_ranks_give_the_weights_of_one_process_with_the_doubled_batch(notebook):
    notebook.run("""
        import copy
        torch.manual_seed(0)
        x, y = torch.randn(160, 5), torch.randn(160, 1)
        model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        alone, start = copy.deepcopy(model), copy.deepcopy(model)

        def train(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            for batch in torch.arange(160).split(16):
                mine = batch[nbddp.rank() :: nbddp.world_size()]
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x[mine]), y[mine]).backward()
                optimizer.step()

        def distance(a, b):
            return max((p - q).abs().max().item() for p, q in zip(a.parameters(), b.parameters()))

        train(nbddp.wrap(alone))
    """)
    notebook.run("%%ddp -n 2 -o model\nmodel = nbddp.wrap(model)\ntrain(model)")
    assert notebook.value("distance(model, alone)") < 1e-6
    assert notebook.value("distance(model, start)") > 0.01


JOB = """
import sys, nbddp
assert nbddp.__file__.startswith(sys.prefix), nbddp.__file__
print(nbddp.launch(lambda: nbddp.reduce(nbddp.rank() + 1), nprocs=2))
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("form", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_install_outside_the_checkout_runs_a_job(tmp_path, form):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if form == "git":
        need((ROOT / ".git").exists(), "a git checkout")
        source = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, ROOT], check=True, timeout=300)
        (source,) = tmp_path.glob("nbddp-*.whl")
    # A new environment that borrows only the dependencies, which take minutes to install.
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    subprocess.run([*pip, "install", *offline, "--target", packages, source], check=True, timeout=300)
    assert (packages / "nbddp/py.typed").exists()
    assert run_python(tmp_path, JOB, python=python, env={"PYTHONPATH": ""}) == "[3, 3]\n"
