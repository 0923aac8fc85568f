"""On a GPU the host runs ahead, and an abort lets all that it has queued run on garbage. None of that may escape."""

import pytest
from gpu_training import SET_UP, TRAINING, agreed
from harness import eventually

pytestmark = pytest.mark.gpu(2)

# Rank 0 queues three steps that rank 1 never joins. Only after its first ten does DistributedDataParallel let it.
AHEAD = """
for _ in range(12): step()
sound = weights(model), values(optimizer), weights(average), values(model)
if nbddp.rank() == 0:
    for _ in range(3): step()
    open("queued", "w").close()
else:
    wait_for("queued")
"""
KILL = "    os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture
def notebook(notebook):
    notebook.run(TRAINING)
    notebook.run(f"%%ddp{SET_UP}")
    return notebook


@pytest.mark.parametrize(
    "optimizer",
    [
        "AdamW(model.parameters())",
        "AdamW(model.parameters(), fused=True)",
        "AdamW(model.parameters(), foreach=False)",
        "SGD(model.parameters(), 0.01, 0.9)",
    ],
)
def test_the_survivor_of_a_killed_peer_has_its_last_sound_step(notebook, optimizer):
    result = notebook.fail(f"%%ddp\noptimizer = torch.optim.{optimizer}{AHEAD}{KILL}", "RankDied")
    assert "On rank 0, 3 steps had been queued" in result.traceback and "--rank 0" in result.traceback
    notebook.run("%ddp pull model optimizer average sound")
    assert notebook.value("(weights(model), values(optimizer), weights(average), values(model)) == sound")


def test_state_that_only_an_undone_step_had_made_is_dropped(notebook):
    cell = AHEAD.replace("sound =", "optimizer = torch.optim.AdamW(model.parameters())\nsound =")
    notebook.fail(f"%%ddp{cell}{KILL}", "RankDied")
    notebook.run("%ddp pull model optimizer sound")
    assert notebook.value("(weights(model) == sound[0], len(optimizer.state))") == (True, 0)


def test_a_model_that_is_reduced_by_hand_is_kept_too(notebook):
    result = notebook.fail("""
        %%ddp
        plain = torch.nn.Linear(4, 1).cuda()
        sgd, before = torch.optim.SGD(plain.parameters(), 0.1), weights(plain)
        plain(torch.ones(4, device="cuda")).backward()
        if nbddp.rank(): raise ValueError
        for weight in plain.parameters(): dist.all_reduce(weight.grad)
        sgd.step()
    """)
    assert "On rank 0, 1 step had been queued" in result.traceback
    assert notebook.by_rank("weights(plain) == before") == [True, True]


def test_a_host_that_fills_the_queue_is_released_and_levelled(notebook):
    result = notebook.fail("%%ddp\nfor n in range(500):\n    assert (n, nbddp.rank()) != (12, 1)\n    step(0.001)")
    assert "copied from rank 1 to rank 0" in result.traceback
    assert agreed(notebook, "(state(), weights(average), steps(optimizer))")[2] == {12}


def test_a_handler_sees_only_sound_weights(notebook):
    cell = notebook.start(f"""%%ddp{AHEAD}    time.sleep(600)
try:
    open("waiting", "w").close()
    weights(model)
except KeyboardInterrupt:
    torch.save(model.state_dict(), "handled.pt")
    seen = weights(model), values(optimizer), weights(average), values(model)
    raise""")
    assert eventually((notebook.folder / "waiting").exists)
    notebook.interrupt()
    assert "reached no common step within 5 s" in cell.finish().traceback
    notebook.run("%ddp pull seen sound\nsaved = torch.load('handled.pt', map_location='cpu')")
    assert notebook.value("seen == sound and [each.tolist() for each in saved.values()] == sound[3]")
    agreed(notebook)


def test_a_save_behind_a_stuck_collective_ends_and_has_the_sound_weights(notebook):
    result = notebook.fail(f"%%ddp{AHEAD}    raise ValueError('planted')\ntorch.save(model.state_dict(), 'last.pt')")
    assert "rank 1 raised ValueError" in result.traceback and "keep their variables" in result.traceback
    saved = notebook.value("[each.tolist() for each in torch.load('last.pt', map_location='cpu').values()]")
    assert saved == notebook.by_rank("sound[3]")[0]


def test_a_storages_copy_behind_a_stuck_collective_is_released(notebook):
    result = notebook.fail(f"%%ddp{AHEAD}    raise ValueError\nmodel.module[0].weight.untyped_storage().cpu()")
    assert "keep their variables" in result.traceback and agreed(notebook) == notebook.by_rank("sound[:2]")[0]


@pytest.mark.parametrize("call", ["optimizer.step(closure)", "optimizer.step(closure=closure)"])
def test_a_step_with_a_closure_is_undone_too(notebook, call):
    notebook.fail(f"""
        %%ddp
        def closure():
            assert (n, nbddp.rank()) != (12, 1)
            optimizer.zero_grad(); (loss := model(torch.rand(8, 4, device="cuda")).square().mean()).backward()
            return loss
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99)
        for n in range(99):
            loss = {call}
            scheduler.step(); average.update_parameters(model.module); loss.item()
    """)
    assert agreed(notebook, "(state(), weights(average), steps(optimizer), scheduler.last_epoch)")[2:] == ({12}, 12)


def test_a_copy_that_was_made_behind_the_stuck_collective_is_marked_and_older_ones_are_not(notebook):
    result = notebook.fail("""
        %%ddp
        with torch.inference_mode(): unversioned = torch.ones(4, 4, device="cuda")
        for n in range(44):
            if (n, nbddp.rank()) == (40, 1): wait_for("queued"); raise ValueError
            step()
            if n == 9: late_average = Average(model)
            if n > 9: late_average.update_parameters(model.module)
            if n == 12: earlier = copy.deepcopy(model.state_dict())
            if n in (13, 42): best = copy.deepcopy(model.state_dict())
        alias = model.state_dict()
        open("queued", "w").close()
    """)
    assert "Spoiled on rank 0: `best`." in result.traceback
    assert "`best` is spoiled" in notebook.fail("%ddp pull best").traceback
    notebook.run("%ddp pull earlier alias\n%ddp pull best --rank 1")
    assert notebook.value("all(each.isfinite().all() and each.any() for each in [*earlier.values(), *best.values()])")
    agreed(notebook, "weights(late_average)")


@pytest.mark.parametrize(
    "setting",
    [
        "TORCH_FR_BUFFER_SIZE=0",
        pytest.param("TORCH_NCCL_BLOCKING_WAIT=1", marks=pytest.mark.exhaustive),
        pytest.param("TORCH_NCCL_ENABLE_TIMING=0", marks=pytest.mark.exhaustive),
        pytest.param("TORCH_DISTRIBUTED_DEBUG=DETAIL", marks=pytest.mark.exhaustive),
    ],
)
def test_pasted_settings_do_not_cost_the_recovery(notebook, setting):
    try:
        notes = notebook.run(f"%env {setting}\n%ddp restart").notes
        result = notebook.fail(f"%%ddp{SET_UP}{AHEAD}    raise ValueError")
    finally:
        notebook.run(f"del os.environ[{setting.partition('=')[0]!r}]")
    assert "3 steps had been queued" in result.traceback and len(notes) == ("DETAIL" in setting)
    assert agreed(notebook) == notebook.by_rank("sound[:2]")[0]


def test_collectives_that_all_ranks_have_issued_finish_first(notebook):
    result = notebook.fail("""
        %%ddp
        for _ in range(12): step()
        step(1.5 * nbddp.rank())
        if nbddp.rank(): raise ValueError
        step().item()
    """)
    assert "keep their variables" in result.traceback
    assert agreed(notebook, "(state(), weights(average), steps(optimizer))")[2] == {13}


def test_the_rank_that_raises_may_itself_be_ahead(notebook):
    result = notebook.fail(f"%%ddp{AHEAD}    time.sleep(600)\nraise ValueError('ahead', model.module[2].bias)")
    assert (
        "rank 0 raised ValueError: ('ahead', Parameter" in result.traceback
        and "keep their variables" in result.traceback
    )
    assert agreed(notebook) == notebook.by_rank("sound[:2]")[0]


NO_ROOM = "__import__('nbddp._process.machine')._process.machine.free_memory = lambda: 0"
OUT_OF_PLACE = """
class Replacing(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - 0.01 * weight.grad
optimizer = Replacing(model.parameters(), {})
"""


@pytest.mark.parametrize("cause", [NO_ROOM, OUT_OF_PLACE], ids=["no room for a copy", "updates out of place"])
def test_what_cannot_be_put_back_is_marked_and_never_handed_out(notebook, cause):
    result = notebook.fail(f"%%ddp\n{cause}{AHEAD}{KILL}", "RankDied")
    assert "Spoiled on rank 0: `model` and `optimizer`." in result.traceback
    assert "Other values can still be pulled" in result.traceback
    assert "`model` is spoiled on this rank" in notebook.fail("%ddp pull model").traceback
    notebook.run("%ddp pull sound")


def test_a_spoiled_replica_cannot_be_saved_and_is_mended_from_a_sound_one(notebook):
    result = notebook.fail(f"""%%ddp\n{NO_ROOM}{AHEAD}    raise ValueError
try:
    weights(model)
finally:
    torch.save(model.state_dict(), "spoiled.pt")""")
    assert "copied from rank 1 to rank 0" in result.traceback and "Spoiled" not in result.traceback
    assert "On rank 0, not all could be copied" in result.traceback
    assert not (notebook.folder / "spoiled.pt").exists()
    assert agreed(notebook) == notebook.by_rank("sound[:2]")[1]
    notebook.run("%ddp pull model optimizer")


def test_loading_a_checkpoint_ends_the_mark(notebook):
    result = notebook.fail(
        f"""%%ddp\n{NO_ROOM}
for _ in range(12): step()
best = copy.deepcopy(model.state_dict())
dist.recv(torch.ones(1, device="cuda"), 1 - nbddp.rank())
step()""",
        "RankTimeout",
    )
    assert "Spoiled on ranks 0 and 1" in result.traceback and "were copied" not in result.traceback
    notebook.fail("%ddp pull model")
    notebook.run("%%ddp -o model\nmodel.load_state_dict(best);")
    assert notebook.value("weights(model)") == agreed(notebook, "weights(model)")
