"""New ranks get the variables of earlier ones: in the place of a lost rank, or after `%ddp restart --keep`."""

import os
import signal
from importlib.util import find_spec

import pytest
from harness import eventually, need

import nbddp

DEFINE = """
import os, time, torch.distributed as dist
def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
def die(*ranks):
    if nbddp.rank() in ranks: os.kill(os.getpid(), 9)
def step(model, optimizer):
    optimizer.zero_grad()
    (loss := model(torch.ones(3, 4, device=nbddp.device())).square().mean()).backward()
    optimizer.step()
    return round(loss.item(), 5)
def train(epochs=1, victim=None):
    global steps
    for _ in range(epochs):
        for (x,) in loader:
            optimizer.zero_grad()
            scaler.scale(model(x.to(nbddp.device())).square().mean()).backward()
            scaler.step(optimizer); scaler.update(); scheduler.step()
            steps += 1
    if victim is not None:
        state(); dist.barrier(); die(victim); dist.barrier()
def state():
    leaves = torch.utils._pytree.tree_leaves([model.state_dict(), optimizer.state_dict(), scaler.state_dict()])
    return [leaf.tolist() if torch.is_tensor(leaf) else leaf for leaf in leaves], scheduler.last_epoch, steps
data = torch.utils.data.TensorDataset(torch.linspace(0, 1, 96).view(24, 4))
"""
SET_UP = """
model = nbddp.wrap(net(), bucket_cap_mb=1, gradient_as_bucket_view=True)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler, steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), 0
scaler = torch.amp.GradScaler(nbddp.device().type, growth_interval=3)
loader = nbddp.DataLoader(data, 2, shuffle=True, seed=0)
"""
ON_BOTH = pytest.mark.parametrize("devices", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(3))])


@pytest.fixture
def notebook(notebook):
    notebook.run(DEFINE)
    return notebook


def agreed(notebook, expression="state()"):
    first, *others = notebook.by_rank(expression)
    assert others == [first] * len(others)
    return first


@ON_BOTH
def test_whichever_rank_dies_training_ends_with_the_state_of_an_unbroken_run(notebook, devices):
    notebook.run(f"%%ddp -n 2{SET_UP}train(3)")
    unbroken = agreed(notebook)
    notebook.run(f"%%ddp{SET_UP}")
    for victim in (0, 1):
        assert (
            f"The next %%ddp cell replaces rank {victim}."
            in notebook.fail(f"%%ddp\ntrain(1, {victim})", "RankDied").traceback
        )
        # Other options would wrap it again, on the new rank alone.
        notes = notebook.run("%%ddp\nassert nbddp.wrap(model, bucket_cap_mb=1) is model").notes
        assert notes[0] == f"Replaced rank {victim}, with the training state of rank {1 - victim}."
    notebook.run("%%ddp\ntrain()")
    assert agreed(notebook) == unbroken
    notebook.fail("%%ddp\n1 / nbddp.rank()\ntrain()")
    notebook.run("%%ddp\ntrain()")
    assert agreed(notebook) != unbroken


def test_other_names_are_copied_only_if_the_ranks_agreed_on_them(notebook):
    notebook.run("mine, log, config, untouched = 'kernel', [], {'a': 1, 'b': 1}, np.arange(2**18)")
    notebook.run("assigned, edited = 1, {'a': 1}")
    notebook.run("""
        %%ddp -n 3
        import xml.dom.minidom
        from math import pi
        class Local:
            def twice(self): return 2 * rate
        mine, is_main, rate, late, file = nbddp.rank(), nbddp.rank() == 0, 0.5, 0, open("log", "w")
        log.append(mine); config["a"] = 2; untouched, assigned, edited
        alias = changed = []
        share = torch.utils.data.DataLoader(range(mine, 9, 3))
        sampler = torch.utils.data.DistributedSampler(range(9), shuffle=False)
        split = torch.utils.data.DataLoader(range(9), sampler=sampler)
        pair = dist.new_group([0, 2])
        torch.set_float32_matmul_precision("medium")
    """)
    notebook.run("%%ddp --ranks 0\nalias.append(1)")
    notebook.run("assigned = 2\nedited['a'] = 2")
    notebook.fail(
        "%%ddp\nlate = nbddp.rank()\ndef defined(): return assigned + edited['a'] - 1\ndefined()\ndie(0)", "RankDied"
    )
    absent = "`alias`, `changed`, `file`, `is_main`, `late`, `log`, `mine` and `share`"
    assert notebook.run("%%ddp\npass").notes[1:] == [
        f"Absent on rank 0: {absent} (the ranks were not known to agree on it)."
    ]
    copied = "Local().twice(), defined(), pi > 3, xml.dom.minidom.Node.TEXT_NODE, config, int(untouched[-1])"
    assert agreed(notebook, f"({copied})") == (1, 3, True, 3, {"a": 2, "b": 1}, 2**18 - 1)
    assert agreed(notebook, "torch.get_float32_matmul_precision()") == "medium"
    assert notebook.by_rank("[int(each) for each in split]") == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    notebook.run("%%ddp --ranks 0,2\ndist.barrier(pair)")

    # The kernel has a `mine` and a `log` too.
    assert "Rank 0 is new, and did not get `log`" in notebook.fail("%%ddp\nlog").traceback
    assert "`%ddp pull mine --rank 1` and `%ddp push mine`" in notebook.fail("%ddp pull mine", "NbddpError").traceback
    assert "%ddp pull" not in notebook.fail("%%ddp\nfile").traceback
    assert notebook.run("%%ddp --ranks 1,2\nprint(mine, log)").lines == ["[rank 1] 1 [1]", "[rank 2] 2 [2]"]
    notebook.run("%ddp pull mine --rank 1\n%ddp push mine")
    assert agreed(notebook, "mine") == 1

    # The kernel's edits land on the new rank's objects, and conflict with what the ranks had changed.
    notebook.run("config.update(a=3, b=3)")
    assert "the ranks keep theirs" in notebook.run("%%ddp\nconfig").notes[0]
    assert agreed(notebook, "config") == {"a": 2, "b": 3}
    notebook.run("%ddp pull Local")
    assert notebook.value("Local().twice()") == 1


def test_survivors_that_are_a_step_apart_are_resynced_first(notebook):
    notebook.run("%%ddp -n 3\nmodel = nbddp.wrap(net())\noptimizer = torch.optim.Adam(model.parameters())")
    notebook.run(
        "%%ddp\nclass Layer(torch.nn.Identity): rank = None\nmodel.module.append(Layer())[-1].rank = nbddp.rank()"
    )
    cell = """
        %%ddp
        step(model, optimizer)
        model(torch.ones(4)).sum().backward()
        if nbddp.rank() == 2: optimizer.step()
        dist.barrier(); die(0); dist.barrier()
    """
    notebook.fail(cell, "RankDied")
    _, resynced, numbered = notebook.run("%%ddp\npass").notes
    assert "copied from rank 2 to rank 1" in resynced and numbered.startswith("On rank 0, `Layer.rank` is still 1")
    assert (
        agreed(notebook, "(model.module[0].bias.tolist(), [int(s['step']) for s in optimizer.state.values()])")[1]
        == [2] * 4
    )


@pytest.mark.parametrize("devices", ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu(3), pytest.mark.exhaustive])])
def test_a_survivor_keeps_its_model_if_the_one_that_it_copies_dies_too(notebook, devices):
    notebook.run("""
        %%ddp -n 3
        model = nbddp.wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Embedding(2**21, 4)))
        optimizer = torch.optim.SGD(model.module[0].parameters(), 0.1, momentum=0.9)
        def update():
            model.module[0](torch.ones(4, device=nbddp.device())).sum().backward(); optimizer.step()
            return model.module[0].bias.tolist()
        def die_in_mid_message(tensor, *where, stock=dist.broadcast):
            work = stock(tensor, *where, async_op=True)
            if tensor.numel() > 2**20: time.sleep(0.002); die(2)
            work.wait()
    """)
    before = agreed(notebook, "update()")
    ahead = "if nbddp.rank() == 2: update(); dist.broadcast = die_in_mid_message"
    notebook.fail(f"%%ddp\n{ahead}\ndist.barrier(); die(0); dist.barrier()", "RankDied")
    assert "Nothing could stop" not in notebook.fail("%%ddp\npass", "RankDied").traceback
    assert notebook.run("%%ddp\npass").notes == ["Replaced ranks 0 and 2, with the training state of rank 1."]
    assert agreed(notebook, "model.module[0].bias.tolist()") == before


def test_a_replacement_that_is_cut_off_runs_again_and_costs_nothing(notebook):
    notebook.run("""
        def load():
            how = open("how").read()
            open("loading", "w").close()
            if how == "die": os.kill(os.getpid(), 9)
            while how == "wait": time.sleep(0.01)
            assert how != "raise", "planted"
        class Trap:
            def __reduce__(self): return load, ()
    """)
    notebook.run(f"%%ddp -n 3{SET_UP}train()\ntrap, mine = Trap(), nbddp.rank()")
    before, pids, how = agreed(notebook), notebook.by_rank("os.getpid()"), notebook.folder / "how"
    os.kill(pids[0], signal.SIGKILL)
    assert eventually(lambda: "dead" in notebook.run("%ddp").stdout)

    def while_loading(act):
        how.write_text("wait")
        (notebook.folder / "loading").unlink(missing_ok=True)
        cell = notebook.start("%%ddp\npass")
        assert eventually((notebook.folder / "loading").exists)
        act()
        return cell.finish()

    result = while_loading(notebook.interrupt)
    assert result.error == "KeyboardInterrupt" and "tries again to replace rank 0" in result.traceback
    assert "has yet to get its variables" in notebook.fail("%ddp pull mine", "NbddpError").traceback
    notebook.run("%ddp pull mine --rank 2")
    how.write_text("die")
    assert "rank 0 was killed" in notebook.fail("%%ddp\npass", "RankDied").traceback
    assert while_loading(lambda: (os.kill(pids[1], signal.SIGKILL), notebook.interrupt())).error
    how.write_text("raise")
    notes = notebook.run("%%ddp\npass").notes
    assert notes[0] == "Replaced ranks 0 and 1, with the training state of rank 2."
    assert "Absent on ranks 0 and 1: `trap` (loading it raised AssertionError: planted)." in notes
    assert agreed(notebook) == before
    notebook.run("%%ddp\ntrain()\nassert nbddp.rank() < 2 or mine == 2")


@pytest.mark.gpu(2)
def test_a_rank_whose_gpu_is_lost_stays_until_the_next_cell_and_keeps_what_can_be_read(notebook):
    notebook.run(f"%%ddp{SET_UP}train()\nmine, there = nbddp.rank(), torch.tensor(nbddp.rank()).cuda()")
    before, pids = agreed(notebook), notebook.by_rank("os.getpid()")
    fatal = "torch.ones(1, device='cuda')[torch.tensor([9], device='cuda')].item()"
    assert "The next %%ddp cell replaces rank 0" in notebook.fail(f"%%ddp --ranks 0\n{fatal}").traceback
    notebook.run("%ddp pull mine")
    assert str(pids[0]) in notebook.run("%ddp").stdout
    assert notebook.run("%%ddp\npass").notes == [
        "Replaced rank 0, with what could be read of rank 0 and the training state of rank 1.",
        "Absent on rank 0: `there` (it was on a GPU that could not be read).",
    ]
    assert agreed(notebook) == before and notebook.by_rank("mine") == [0, 1]

    notebook.run("%ddp pull model")
    notebook.fail(f"%%ddp\n{fatal}")
    assert notebook.by_rank("mine") == [0, 1]
    assert "did not get `model`: it was on a GPU" in notebook.fail("%%ddp\nmodel").traceback


def test_a_group_replaces_a_rank_at_its_next_call():
    with nbddp.Group(2) as group:
        group.execute("import os, nbddp, torch\nmodel = nbddp.wrap(torch.nn.Linear(1, 1))")
        weight = group.pull("model").weight.item()
        with pytest.raises(nbddp.RankDied):
            group.execute("os._exit(1)", ranks=[0])
        assert group.run(nbddp.reduce, (1,)) == [2, 2] and group.pull("model").weight.item() == weight
        with pytest.raises(nbddp.RankDied):
            group.execute("os._exit(1)")
        assert group.run(nbddp.reduce, (1,)) == [2, 2]


def test_restart_keeps_the_variables_also_for_another_number_of_ranks(notebook):
    notebook.run(f"%%ddp -n 2{SET_UP}train(2)")
    unbroken = agreed(notebook)
    notebook.run("config = {'a': 1}")
    notebook.run(f"%%ddp{SET_UP}train()\nmine, world, drawn = nbddp.rank(), 2, torch.get_rng_state()\nconfig")
    pids = notebook.by_rank("os.getpid()")
    assert notebook.run("%ddp restart --keep").notes == []
    assert notebook.by_rank("(mine, torch.equal(drawn, torch.get_rng_state()))") == [(0, True), (1, True)]
    assert not set(pids) & set(notebook.by_rank("os.getpid()"))
    notebook.run("%%ddp\ntrain()")
    assert agreed(notebook) == unbroken

    assert notebook.run("%ddp restart --keep -n 3").notes == [
        "Kept as they were made for 2 ranks, each on its own rank: `mine`.",
        "Still 2, the earlier number of ranks: `world`.",
        "Absent on rank 2: `mine` (the ranks were not known to agree on it).",
    ]
    assert agreed(notebook) == unbroken
    notebook.run("config['a'] = 2")
    notebook.run("%%ddp\ntrain()")
    assert agreed(notebook, "(state(), len(loader), config)")[1:] == (4, {"a": 2})


def test_a_restart_that_fails_or_is_interrupted_loses_nothing(notebook):
    notebook.run("""
        def load():
            open("loading", "w").close()
            while not os.path.exists("raise"): time.sleep(0.01)
            raise ValueError("planted")
        class Trap:
            def __reduce__(self): return load, ()
    """)
    notebook.run("%%ddp -n 2\ntrap = Trap()")
    pids = notebook.by_rank("os.getpid()")
    cell = notebook.start("%ddp restart --keep -n 3")
    assert eventually((notebook.folder / "loading").exists)
    notebook.interrupt()
    assert "Nothing was restarted" in cell.finish().traceback
    (notebook.folder / "raise").touch()
    assert "Nothing was restarted" in notebook.fail("%ddp restart --keep").traceback
    notebook.usage_error("%ddp restart --keep -n 0")
    assert notebook.by_rank("type(trap) is Trap and os.getpid()") == pids


@pytest.mark.gpu(2)
def test_old_ranks_make_room_on_the_gpu_and_get_their_tensors_back_if_that_is_not_enough(notebook):
    notebook.run("""
        def load(times):
            with open(f"loads{times}.{nbddp.rank()}", "a") as file:
                file.write("x")
                if file.tell() <= times: torch.empty(2**50, device="cuda")
        class Large:
            def __init__(self, times): self.times = times
            def __reduce__(self): return load, (self.times,)
    """)
    notebook.run(f"%%ddp{SET_UP}train()\nlarge = Large(2)")
    before = agreed(notebook)
    assert "Nothing was restarted" in notebook.fail("%ddp restart --keep").traceback
    assert agreed(notebook) == before
    notebook.run("%%ddp\ntrain()\nlarge.times = 1")
    before = agreed(notebook)
    notebook.run("%ddp restart --keep")
    assert agreed(notebook) == before


SHARDED = """
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
model = net(); fully_shard(model[0]); fully_shard(model)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
whole = nbddp.wrap(net())
zero = ZeroRedundancyOptimizer(whole.parameters(), torch.optim.Adam, lr=0.01)
held = {"model": fully_shard(net())}
"""
BOTH_STEPS = "[(step(model, optimizer), step(whole, zero)) for _ in range(3)]"


@ON_BOTH
@pytest.mark.parametrize("kind", ["fully_shard"])
def test_shards_are_dealt_out_anew_and_those_of_a_dead_rank_come_from_a_checkpoint(notebook, kind, devices):
    notebook.run(f"%%ddp -n 2{SHARDED}")
    unbroken = [agreed(notebook, BOTH_STEPS) for _ in range(3)]
    notebook.run(f"%%ddp{SHARDED}{BOTH_STEPS}")
    assert notebook.run("%ddp restart --keep -n 3").notes == []
    assert agreed(notebook, BOTH_STEPS) == unbroken[1]
    assert notebook.by_rank("len(model[0].weight.to_local())") == [3, 3, 2]
    assert agreed(notebook, "torch.equal(held['model'][0].weight.full_tensor().cpu(), net()[0].weight)")

    notebook.run("""
        %%ddp
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id="saved")
    """)
    notebook.fail("%%ddp\ndie(1)", "RankDied")
    why = "a rank that held some of its shards was lost"
    assert why in notebook.fail("%%ddp\nstep(model, optimizer)").traceback
    assert why in notebook.fail("%ddp pull model").traceback
    assert why in notebook.fail("%%ddp\nheld['model'](torch.ones(4))").traceback
    assert why in notebook.fail("%%ddp\nstep(whole, zero)").traceback
    notebook.run("""
        %%ddp
        checkpoint.load(saved := dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id="saved")
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    """)
    assert agreed(notebook, "[step(model, optimizer) for _ in range(3)]") == [loss for loss, _ in unbroken[2]]


def test_a_restart_refuses_shards_that_cannot_be_dealt_out(notebook):
    notebook.run("""
        %%ddp -n 2
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        model = parallelize_module(net(), dist.init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()})
    """)
    text = notebook.fail("%ddp restart --keep -n 3", "NbddpError").traceback
    assert "`model` cannot be carried over: it has a tensor-parallel layer 8 wide" in text and "`del model`" in text
    notebook.run("%ddp pull model")
    assert "divided a number of heads or the like by 2" in notebook.run("%ddp restart --keep -n 1").stderr
    assert agreed(notebook, "torch.equal(model(torch.ones(4)), net()(torch.ones(4)))")


def test_what_accelerate_has_prepared_is_carried_over(notebook):
    need(find_spec("accelerate"), "accelerate")
    notebook.run("""
        %%ddp -n 2
        from accelerate import Accelerator
        accelerator, model = Accelerator(mixed_precision="bf16"), net()
        loader = torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4), 2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
        def epoch():
            seen = []
            for x in loader:
                optimizer.zero_grad(); accelerator.backward(model(x).sum()); optimizer.step()
                seen += accelerator.gather(x[:, 0]).tolist()
            return sorted(seen), [int(each["step"]) for each in optimizer.state.values()], model(x * 0).tolist()
        epoch()
    """)
    notebook.fail("%%ddp\ndie(0)", "RankDied")
    assert notebook.run("%%ddp\npass").notes == ["Replaced rank 0, with the training state of rank 1."]
    assert agreed(notebook, "epoch()")[:2] == (list(range(0, 32, 4)), [4] * 4)
    assert notebook.by_rank("accelerator.process_index") == [0, 1]


@pytest.mark.exhaustive
def test_a_trainer_is_named_as_absent_and_its_model_is_carried_over(notebook):
    need(find_spec("transformers"), "transformers")
    make = "trainer = Trainer(model, arguments, train_dataset=[{'x': torch.ones(4)}] * 8)\ntrainer.train()"
    notebook.run("""
        class Net(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).square().mean()}
        model = Net(4, 1)
    """)
    notebook.run(
        "%%ddp -n 2\nfrom transformers import Trainer, TrainingArguments\n"
        f"arguments = TrainingArguments('out', use_cpu=True, report_to=[], save_strategy='no')\n{make}"
    )
    trained = agreed(notebook, "model.weight.tolist()")
    notebook.fail("%%ddp\ndie(0)", "RankDied")
    assert "`trainer` (it is a Trainer, which" in " ".join(notebook.run("%%ddp\npass").notes)
    assert agreed(notebook, "model.weight.tolist()") == trained
    notebook.run(f"%%ddp\n{make}")
    assert agreed(notebook, "model.weight.tolist()") != trained


def test_a_loader_goes_on_in_the_middle_of_its_epoch_on_all_ranks(notebook):
    notebook.run("%%ddp -n 2\nloader = nbddp.DataLoader(range(24), 2, shuffle=True)")
    read = "for _, batch in zip(range({}), loader): print(*batch.tolist(), file=open('read', 'a'), flush=True)"
    notebook.fail(f"%%ddp\n{read.format(2)}\ndist.barrier(); die(0); dist.barrier()", "RankDied")
    assert "The next loop over `loader` goes on in the middle of its epoch." in notebook.run("%%ddp\npass").notes
    notebook.run(f"%%ddp\n{read.format(1)}")
    notebook.run("%ddp restart --keep -n 3")
    notebook.run(f"%%ddp\n{read.format(99)}")
    assert sorted(map(int, (notebook.folder / "read").read_text().split())) == list(range(24))
