"""The names that recovery, the step hooks and a rank's exit rely on, and what is left when one of them has gone."""

import importlib
import inspect
import re

import pytest
import torch
from harness import run_python

from nbddp._compat import accelerate, stdlib_process, torch_distributed, torch_fsdp, torch_sharded, torch_training
from nbddp._compat.registry import Feature
from nbddp._introspect import heap

MODULES = (accelerate, stdlib_process, torch_distributed, torch_fsdp, torch_sharded, torch_training)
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


def changed_by(*functions):
    """The attributes that their source assigns or clears."""
    return set(re.findall(r"\.(\w+)(?: = |\.clear\(\))", "".join(map(inspect.getsource, functions))))


def test_resetting_fsdp2_covers_all_that_torchs_own_reset_does():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPCommContext, FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState, FSDPStateContext

    if not hasattr(FSDPState, "_reset_iter_state"):
        pytest.skip("this torch has no reset of its own")
    ours = changed_by(torch_fsdp.reset_fsdp2, FSDPStateContext.__init__) | {*torch_fsdp._PENDING_IN_GROUP.split()}
    made_anew = set(re.findall(r"self\.(\w+)", inspect.getsource(FSDPCommContext.lazy_init)))
    made_anew |= vars(FSDPStateContext()).keys()
    theirs = changed_by(FSDPState._reset_iter_state, FSDPParamGroup._reset_iter_state)
    assert len(theirs) > 10 and theirs <= ours | made_anew
    assert "_comm_ctx.lazy_init(" in inspect.getsource(FSDPState._init_shared_state)


def test_resetting_fsdp1_covers_all_that_the_end_of_a_backward_pass_does():
    from torch.distributed.fsdp import _runtime_utils as runtime

    ours = changed_by(torch_fsdp.reset_fsdp1) | {*torch_fsdp._FLAGS_OF_HANDLE.split(), "_post_backward_callback_queued"}
    theirs = changed_by(runtime._post_backward_final_callback, runtime._finalize_params)
    assert len(theirs) > 5 and theirs <= ours | {"_pre_forward_order_index", "_post_forward_index"}


def test_a_zero_step_is_a_local_step_and_a_broadcast():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    calls = re.findall(r"self\.(\w+)\(", inspect.getsource(ZeroRedundancyOptimizer.step))
    assert calls == ["_local_step", "_sync_params"]


def test_clipping_by_norm_goes_through_the_function_that_is_counted(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", lambda *_: calls.append(1))
    torch.nn.utils.clip_grad_norm_([torch.nn.Parameter(torch.ones(1))], 1)
    assert calls == [1]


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
