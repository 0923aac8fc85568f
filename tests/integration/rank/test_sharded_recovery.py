"""Sharded models after faults that the matrix does not have. Most tests go through several, on one group."""

import random
import re

import cut_recoveries
import pytest
from doctor_programs import told
from harness import EXHAUSTIVE
from sharded_training import HELPERS

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))]
MADE_UP, UNEVEN = "that step was made up on rank 1", "on rank 1 lack all or part of the last step"
BACKWARD = "loss_of(model, nbddp.device(), *share).backward()"
FAIL = "assert nbddp.rank() == 0"
CLIP = "torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3, foreach=True)"
NO_ROOM = "__import__('nbddp._process.machine')._process.machine.free_memory = lambda: 0"
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def notebook(notebook):
    notebook.run(HELPERS)
    return notebook


def begin(notebook, kind, steps=2):
    notebook.run(f"%%ddp -n 2\nset_up({kind!r})\ntrain({steps})\nstart = saved()")


def fault(notebook, *lines, error="RankError"):
    result = notebook.fail("\n".join(["%%ddp", *lines]), error)
    assert not result.stderr and "The ranks keep their variables." in result.traceback
    return result.traceback


def assert_trains_on(notebook, is_exact=True):
    cell = f"%%ddp\nnow, _ = check(start, {is_exact})\ntrain(2)\nstart, steps = check(now)\nassert steps == 2"
    result = notebook.run(cell)
    assert not result.stderr and "nbddp doctor" not in told(result)


def test_a_step_is_made_up_only_from_the_very_gradients_for_it(notebook):
    # Rank 1 fails only once rank 0 has stepped, which on a busy machine takes longer than a failure leaves it.
    store = "torch.distributed.distributed_c10d._get_default_store()"
    fail, step = f"{FAIL} or {store}.wait(['stepped'])", f"optimizer.step(); {store}.set('stepped', '')"
    begin(notebook, "fully_shard")
    assert UNEVEN in fault(notebook, BACKWARD, fail, CLIP, step)
    assert_trains_on(notebook, is_exact=False)
    assert MADE_UP in fault(notebook, BACKWARD, CLIP, fail, step)
    assert_trains_on(notebook, is_exact=False)

    # The learning rate that the others used, though this rank never came to set it.
    set_rate = "for group in optimizer.param_groups: group['lr'] = 0.5"
    assert MADE_UP in fault(notebook, BACKWARD, fail, set_rate, step)
    notebook.run("%%ddp\nstart['lr'] = 0.5\nassert check(start)[1] == 1")

    scale = "scaler = torch.amp.GradScaler('cpu'); scaler.scale(loss_of(model, 'cpu', *share)).backward()"
    assert UNEVEN in fault(notebook, scale, fail, step)


def test_a_new_optimizer_after_a_fault_trains_what_is_saved(notebook):
    notebook.run("%%ddp -n 2\nset_up('fully_shard')\nstart = saved()")
    # The first pass ever, which only one rank begins, and then one in the midst of accumulated gradients.
    fault(notebook, FAIL, BACKWARD)
    stop = "plan.update(stage='backward', fault='raise everywhere', is_armed=True)"
    fault(notebook, "model.set_requires_gradient_sync(False)", BACKWARD, stop, BACKWARD)
    notebook.run("%%ddp\nplan.clear()\noptimizer, scheduler = optimizer_for(model)\nstart = saved()")
    assert_trains_on(notebook)

    local = f"def fit():\n    adam = Adam(optimizer.param_groups)\n    for n in range(3):\n        {BACKWARD}"
    local += "\n        assert (n, nbddp.rank()) != (1, 1)\n        adam.step(); adam.zero_grad()\nfit()"
    assert MADE_UP in fault(notebook, local)


@pytest.mark.parametrize("kind", ["fully_shard", pytest.param("ZeRO", marks=exhaustive)])
def test_after_the_stop_button_a_sharded_model_trains_on(notebook, kind):
    begin(notebook, kind)
    for _ in range(11 if EXHAUSTIVE else 1):
        cell = notebook.start("%%ddp\ntrain(1); print('going', flush=True); train(10**6)").wait_for("going")
        notebook.interrupt()
        assert "All ranks stopped between the same two steps." in cell.finish().traceback
        assert_trains_on(notebook, is_exact=False)


@exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["fully_shard", "tensor parallel", "ZeRO", "FSDP1"])
def test_a_timeout_at_any_moment_leaves_whole_steps_or_says_so(notebook, kind, device):
    begin(notebook, kind)
    for seconds in random.Random(0).sample(range(150, 400), 8):
        # A small rate keeps the twin's rounding errors from adding up over these many steps.
        notebook.run("%%ddp\nfor group in optimizer.param_groups: group['lr'] = 1e-3\nstart = saved()")
        said = notebook.fail(f"%%ddp --timeout {seconds / 1000}\ntrain(10**6)", "RankTimeout").traceback
        assert "Spoiled" not in said and "keep their variables" in said
        assert_trains_on(notebook, is_exact="lack all or part" not in said)


def test_the_unsharded_layers_of_a_tensor_parallel_model_are_equal_or_a_finding_says_so(notebook):
    begin(notebook, "tensor parallel")
    # The first layer's gradient comes after the last collective, so rank 0 takes a step that rank 1 cannot.
    hook = "hook = model[0].weight.register_hook(lambda grad: grad / 1 if nbddp.rank() == 0 else 1 / 0)"
    said = fault(notebook, hook, "try: train(2)", "finally: hook.remove()")
    assert "The weights of `model` that have replicas were copied to rank 1" in said and UNEVEN in said
    assert_trains_on(notebook, is_exact=False)

    # Layers that were unequal before are the user's business, and the doctor's.
    said = fault(notebook, "model[0].bias.data += nbddp.rank()", hook, "try: train(2)", "finally: hook.remove()")
    assert UNEVEN in said
    assert notebook.by_rank("model[0].bias.mean().item() > 0.6") == [False, True]
    finding = told(notebook.run("%%ddp\ntrain(1)"))
    assert "The replicas of `model` differ between rank 0 and rank 1" in finding and "first `0.weight`" in finding
    (advice,) = re.findall("`(import .*?)`", finding)
    notebook.run(f"%%ddp\n{advice}\noptimizer, scheduler = optimizer_for(model)\ntrain(1)\nstart = saved()")
    assert_trains_on(notebook)

    # They can have an optimizer of their own.
    notebook.run("%%ddp\nhead = torch.optim.SGD(model[4].parameters(), 0.1)")
    assert MADE_UP in fault(notebook, BACKWARD, FAIL, "head.step()")
    assert len(set(notebook.by_rank("model[4].weight.sum().item()"))) == 1


@pytest.mark.gpu(2)
@pytest.mark.parametrize("kind", ["fully_shard", *(pytest.param(each, marks=exhaustive) for each in ("FSDP1", "ZeRO"))])
def test_shards_that_were_spoiled_on_one_rank_are_refused_on_all_until_a_checkpoint_is_loaded(notebook, kind):
    begin(notebook, kind, 12)
    notebook.run("""
        %%ddp
        from copy import deepcopy
        from torch.distributed.checkpoint.state_dict import set_state_dict
        is_zero = hasattr(optimizer, "optim")
        kept = deepcopy(optimizer.optim.state_dict() if is_zero else get_state_dict(model, optimizer))
    """)
    said = fault(notebook, NO_ROOM, "plan.update(stage='loss', fault='raise')", "train(1, armed=0)")
    assert re.search("Spoiled on ranks 0 and 1: .*`optimizer`", said)
    for name in ["optimizer"] + ["model"] * (kind != "ZeRO"):
        assert f"`{name}` is spoiled" in notebook.fail(f"%ddp pull {name} --rank 1").traceback
    assert "is spoiled on this rank" in fault(notebook, "plan.clear(); train(1)")
    notebook.run("""
        %%ddp -o model,optimizer
        if is_zero: optimizer.optim.load_state_dict(kept)
        else: set_state_dict(model, optimizer, model_state_dict=kept[0], optim_state_dict=kept[1])
        for group in optimizer.param_groups: group["lr"] = start["lr"]
    """)
    assert_trains_on(notebook)


@pytest.mark.gpu(2)
def test_an_abort_spares_running_statistics_and_marks_a_copy_on_all_ranks(notebook):
    notebook.run("""
        %%ddp
        model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 1)).cuda()
        fsdp.fully_shard(model, mp_policy=fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float64))
        optimizer, share = torch.optim.SGD(model.parameters(), 0.1), (nbddp.rank(), 2)
        def step(): loss_of(model, "cuda", *share).backward(); optimizer.step(); optimizer.zero_grad()
        step(); sound = model[1].running_mean.tolist()
    """)
    fault(notebook, FAIL, BACKWARD)
    assert notebook.by_rank("model[1].running_mean.tolist() == sound") == [True, True]
    copy = "best = {name: each.clone() for name, each in model.named_parameters()}"
    assert "Spoiled on ranks 0 and 1: `best`." in fault(notebook, "step()", "if nbddp.rank() == 0: step()", copy, FAIL)
    notebook.run("%%ddp -o model\nstep()")
    assert notebook.value("all(each.isfinite().all() for each in model.state_dict().values())")
    assert "`best` is spoiled" in notebook.fail("%ddp pull best --rank 1").traceback


@pytest.mark.gpu(2)
def test_what_the_watchdog_logs_is_shown_unless_it_follows_our_own_abort(notebook):
    # Planted, since the watchdog logs it only if it looks at the very moment of the abort.
    report = (
        "[rank0]:[E0101 00:00:00.0 ProcessGroupNCCL.cpp:1] [PG GUID 0(default_pg) Rank 0] Collective WorkNCCL(SeqNum=1)"
        " raised the following async exception: NCCL error\n\nException raised from x:\nframe #0: a\nframe #1: b\n\n"
    )
    log = f"__import__('os').write(2, {report.encode()} + b'own\\n')"
    assert "frame #1" in notebook.run(f"%%ddp --ranks 0\n{log};").stderr
    waits = "torch.distributed.all_reduce(torch.ones(1).cuda()); torch.cuda.synchronize()"
    assert notebook.fail(f"%%ddp\n{FAIL}\ntry: {waits}\nfinally: {log}", "RankError").stderr == "own\n"


def test_what_cannot_be_recovered_is_refused_and_can_be_pulled(notebook):
    begin(notebook, "fully_shard")
    notebook.run("""
        %%ddp
        from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, default_hooks
        __import__("nbddp._compat.torch_fsdp")._compat.torch_fsdp.FSDP2.turn_off("planted")
        wrapped = nbddp.wrap(network())
        zero = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.01)
        dist.get_backend, stock = lambda group: "nccl", dist.get_backend
        wrapped.register_comm_hook(None, ddp_zero_hook.hook_with_zero_step(default_hooks.allreduce_hook, wrapped, zero))
        dist.get_backend = stock
    """)
    said = fault(notebook, "plan.update(stage='loss', fault='raise')", "train(1, armed=0)")
    for name, why in (("model", "could not reset its FSDP state"), ("wrapped", "overlap_with_ddp=True")):
        refusal = rf"`{name}` cannot be used after a fault, since .*{why}"
        assert re.search(refusal, said) and re.search(refusal, fault(notebook, f"{name}(torch.ones(4))"))
    notebook.run("%ddp pull model wrapped start\nmodel(torch.ones(4)); wrapped(torch.ones(4))")
    assert notebook.value("all(each.equal(start[name]['weight']) for name, each in model.named_parameters())")
    notebook.run("%%ddp\nagain = nbddp.wrap(wrapped.module)\nloss_of(again, 'cpu').backward()")


@exhaustive
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["fully_shard", "tensor parallel", "ZeRO"])
def test_a_recovery_of_shards_that_is_cut_off_is_finished_by_the_next_cell(notebook, kind, device):
    notebook.run(cut_recoveries.HELPERS)
    begin(notebook, kind)
    places = [
        ("recovery.sharded_models.reset", 1, True),
        ("collectives.process_groups.ProcessGroups.destroy", 1, True),
        ("recovery.resync_shards._compare", 1, True),
        ("recovery.sharded_steps.drop_gradients", 1, False),
        ("recovery.resync_shards._copy", 1, False),
        ("recovery.resync_shards._copy", 1, True),
    ]
    for place in places:
        for rank in (0, 1):
            cut = f"if nbddp.rank() == {rank}: cut(*{place}, 'error')"
            result = notebook.fail(f"%%ddp\n{cut}\nplan.update(stage='gradients', fault='raise')\ntrain(3, armed=1)")
            assert "The next cell tries once more" in result.traceback, place
            notebook.run("%%ddp\nstart, steps = check(start)\nassert steps == 2")
