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


@pytest.mark.parametrize(
    "save", ["torch.save(model.state_dict(), 'last.pt')", "model.module[0].weight.untyped_storage().cpu()"]
)
def test_saving_behind_a_stuck_collective_neither_hangs_nor_ruins_the_last_checkpoint(notebook, save):
    (notebook.folder / "last.pt").write_text("good")
    result = notebook.fail(f"%%ddp{AHEAD}    raise ValueError('planted')\n{save}")
    assert "rank 1 raised ValueError" in result.traceback and "keep their variables" in result.traceback
    assert (notebook.folder / "last.pt").read_text() == "good"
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


NO_ROOM = "__import__('nbddp._host.machine')._host.machine.free_memory = lambda: 0"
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
