"""Every probe passes on the installed versions, and a cell trains whichever of them fails."""

import importlib
import os
import pkgutil

import pytest
from harness import EXHAUSTIVE

import nbddp._compat
from nbddp._compat.registry import FEATURES

MODULES = [f"nbddp._compat.{each.name}" for each in pkgutil.iter_modules(nbddp._compat.__path__)]
for module in MODULES:
    importlib.import_module(module)

FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torchvision", "transformers")
# In every process: the probes of the features in $FAILING fail. A new rank probes again, though it is a fork.
SITECUSTOMIZE = """
import os, wrapt
@wrapt.when_imported("nbddp._compat.registry")
def fail_probes(registry):
    stock = registry.Feature.probe
    def probe(feature):
        return ["library:_gone"] if {feature.name, "all"} & {*os.environ["FAILING"].split("|")} else stock(feature)
    def forget():
        for feature in registry.FEATURES.values():
            feature._is_on = None
    registry.Feature.probe, registry.forget = probe, forget
    os.register_at_fork(after_in_child=lambda: os.environ["FAILING"] == "all" or "RANK" in os.environ or forget())
"""
DEFINE = """
import nbddp, torch
torch.manual_seed(0)
x = torch.rand(32, 2)
data, model = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), torch.nn.Linear(2, 1)
"""
TRAIN = """
%%ddp -n 2 -o model,losses
model = nbddp.wrap(model)
optimizer = torch.optim.SGD(model.parameters(), 0.2)
scheduler, losses = torch.optim.lr_scheduler.StepLR(optimizer, 100), []
stock = torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))
for loader in [stock, nbddp.DataLoader(list(data), 4, shuffle=True, num_workers=1)] * 2:
    for x, y in loader:
        optimizer.zero_grad()
        loss = (model(x.to(nbddp.device())) - y.to(nbddp.device())).square().mean()
        loss.backward(); optimizer.step(); scheduler.step()
    losses.append(nbddp.reduce(loss.item()))
"""


@pytest.mark.parametrize("name", FEATURES)
def test_the_probe_passes(name):
    pytest.importorskip(FEATURES[name].library)
    assert FEATURES[name].probe() == []


@pytest.fixture
def with_failing(new_kernel, tmp_path, gpu_environment):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join([str(tmp_path), gpu_environment.get("PYTHONPATH", os.environ["PYTHONPATH"])])
    return lambda name: new_kernel(PYTHONPATH=path, FAILING=name)


def train(notebook, before):
    """Returns what the user was told."""
    results = [notebook.run(cell) for cell in (before, DEFINE, TRAIN)]
    first, *_, last = notebook.value("losses")
    assert last < first
    weights = notebook.run("%%ddp\nprint(model.module.weight.tolist())").lines
    assert weights[1] == f"[rank 1] {weights[0]}" and notebook.value("model.weight.tolist()") == eval(weights[0])
    return [note for result in results for note in result.notes]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("device", ["cpu"] * EXHAUSTIVE + [pytest.param("gpu", marks=pytest.mark.gpu(2))])
def test_a_cell_trains_with_each_probe_failed_in_turn(with_failing, device):
    notebook = with_failing("")
    assert train(notebook, "%load_ext nbddp") == []
    told = 0
    # The frameworks' are tested with the frameworks.
    features = {name: each for name, each in FEATURES.items() if each.library not in FRAMEWORKS}
    # Unless EXHAUSTIVE, a few fail together.
    turns = len(features) if EXHAUSTIVE else 10
    for names in (list(features)[first::turns] for first in range(turns)):
        notes = train(notebook, f"%ddp stop\n%env FAILING={'|'.join(names)}\nnbddp._compat.registry.forget()")
        losses = tuple(features[name].loss for name in names)
        assert len(set(notes)) == len(notes) <= len(names) and all(n.endswith(losses) for n in notes), (names, notes)
        told += len(notes)
    # A module that is not in use is not probed.
    assert told > 0.75 * len(features)


def test_a_cell_trains_with_all_probes_failed_from_the_start(with_failing):
    notes = train(with_failing("all"), "%load_ext nbddp")
    assert len(set(notes)) == len(notes) > 10
