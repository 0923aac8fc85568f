"""The names that recovery, the step hooks and a rank's exit rely on, and what is left when one of them has gone."""

import importlib
import inspect

import pytest
import torch
from harness import run_python

from nbddp._compat import accelerate, stdlib_process, torch_distributed, torch_training
from nbddp._compat.registry import Feature
from nbddp._introspect import heap

MODULES = (accelerate, stdlib_process, torch_distributed, torch_training)
FEATURES = [each for module in MODULES for each in vars(module).values() if isinstance(each, Feature)]


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)
def test_the_probe_passes(feature):
    pytest.importorskip(feature.library)
    assert feature.probe() == []


@pytest.mark.parametrize(("module", "function"), sorted(torch_distributed.CREATING_FRAMES))
def test_the_frames_of_a_groups_creation_exist(module, function):
    assert f"def {function}(" in inspect.getsource(importlib.import_module(module))


def test_forget_groups_clears_every_table_that_torch_does():
    source = inspect.getsource(torch.distributed.destroy_process_group)
    cleared = {line.split(".")[1] for line in source.splitlines() if line.endswith(".clear()")}
    # `comms` is for torchcomms, which nbddp does not use.
    assert cleared - {"comms"} == set(torch_distributed._TABLES.split())


def test_an_accelerators_accumulation_starts_again():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    synced = []
    for _ in range(2):
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
        accelerate.restart_accumulation(heap.instances)
    assert synced == [False, False]


def test_exit_handlers_can_be_run_early(tmp_path):
    code = "import atexit, os\nfrom nbddp._compat import stdlib_process\natexit.register(print, 'ran', flush=True)\n"
    assert run_python(tmp_path, code + "stdlib_process.run_exit_handlers()\nos._exit(0)") == "ran\n"


@pytest.mark.parametrize("feature", ["GROUPS", "COLLECTIVES", "SCRIPTS"])
def test_ranks_recover_with_a_feature_of_torch_distributed_off(notebook, feature):
    notebook.run(f"""
        %%ddp -n 2
        from nbddp._compat import torch_distributed
        torch_distributed.{feature}.turn_off("planted"); torch_distributed.{feature}.unpatch()
        model = nbddp.wrap(torch.nn.Linear(1, 1))
    """)
    result = notebook.fail("%%ddp\n1 / nbddp.rank()\nmodel(torch.ones(1)).backward()")
    assert "The ranks keep their variables." in result.traceback
    notebook.run("%%ddp\nmodel(torch.ones(1) * nbddp.rank()).backward()")
    assert notebook.by_rank("model.module.weight.grad.item()") == [0.5, 0.5]
