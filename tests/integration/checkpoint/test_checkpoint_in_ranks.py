import re
import sys

import pytest
from checkpoint_cells import DEFINITIONS
from harness import EXHAUSTIVE, run_python, shown

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
KINDS = ["ddp", "fsdp", "zero", "tp"]
WHERE = ["cpu", pytest.param("gpus", marks=pytest.mark.gpu(2))]


def set_up(folder, kind="ddp", options="every=1"):
    return f"%%ddp\nrun = make({kind!r})\nnbddp.checkpoint({folder!r}, {options}, **run)\n"


@pytest.mark.parametrize("where", WHERE)
def test_each_kind_of_model_resumes_exactly_and_on_another_number_of_ranks(notebook, where):
    notebook.run(DEFINITIONS)
    notebook.run("%ddp start -n 2")
    kinds, final = KINDS if EXHAUSTIVE or where == "cpu" else ["fsdp"], {}
    for kind in kinds:
        notebook.run(f"%%ddp\nunbroken = make({kind!r})\nfit(**unbroken)")
        final[kind] = notebook.by_rank("weights(unbroken)")
        # At step 5 or 10 an epoch ends, and its validation and its scheduler's step are still to come.
        code = "try: fit(**run, after_step=fail_at(11))\nexcept ZeroDivisionError: pass\n"
        first = notebook.run(set_up(kind, kind, "every=5") + code + set_up(kind, kind, "every=5").partition("\n")[2])
        assert "has no checkpoint yet" in first.notes[0] and "from step 10," in first.notes[1]
        assert not notebook.run("%%ddp\nfit(**run)").notes
        assert notebook.by_rank("weights(run)") == final[kind]
        assert notebook.by_rank("run['counts']['steps']")[0] == notebook.value(f"saved_steps({kind!r})")[-1]
    notebook.run("%ddp restart -n " + ("3" if where == "cpu" else "1"))
    for kind in [each for each in kinds if each != "tp"]:
        assert "It was saved by 2 ranks." in notebook.run(set_up(kind, kind)).notes[0]
        assert notebook.by_rank("weights(run)")[-1] == final[kind][0]
        notebook.run("%%ddp\nfit(**run, epochs=4)")
        steps = "{int(each['step']) for each in getattr(run['optimizer'], 'optim', run['optimizer']).state.values()}"
        assert notebook.by_rank(f"{steps} == {{run['counts']['steps']}}")[-1]


def test_stops_errors_and_running_the_cell_again(notebook):
    notebook.run(DEFINITIONS)
    notebook.run("%%ddp -n 2\nunbroken = make()\nfit(**unbroken)")
    final = notebook.by_rank("weights(unbroken)")

    notebook.run(set_up("run", options="minutes=10") + "loader = run['loader']")
    running = notebook.start("%%ddp\nfit(**run, after_step=wait_at(6))").wait_for("waiting")
    notebook.interrupt()
    (notebook.folder / "go").touch()
    advice = shown(running.finish())[-1]
    (steps,) = notebook.value("saved_steps('run')")
    assert notebook.by_rank("run['counts']['steps']") == [steps] * 2
    assert re.match(rf"`loader` is {steps % 5} batch(es)? into epoch 1\. To go on", advice)
    result = notebook.run(f"%%ddp\n{advice.split('`')[3]}\nread = nbddp.reduce(sum(len(x) for x in loader))")
    assert notebook.by_rank("read") == [40 - 8 * (steps % 5)] * 2
    assert not notebook.value("nbddp.findings()") and not result.notes

    # An error in mid-step saves nothing, and registered objects keep what they have.
    notebook.run(set_up("run", options="minutes=10"))
    failed = notebook.fail("%%ddp\nfit(**run, after_step=fail_at(14))")
    assert "did not end at a step boundary" in failed.notes[0] and notebook.value("saved_steps('run')") == [steps]
    assert not notebook.run("%%ddp\nnbddp.checkpoint('run', **run)\nfit(**run, epochs=3)").notes
    assert notebook.by_rank("run['counts']['steps']") == [15, 15] and notebook.value("saved_steps('run')")[-1] == 15
    assert notebook.by_rank("len(weights(run))") == [len(final[0])] * 2

    # Rank 0 picks a step for all, and a rank that trains alone holds nobody up.
    until = "lambda _: (time.sleep(0.02), nbddp.reduce(len(saved_steps('timed')), 'min') == 2 and 1 / 0)"
    notebook.fail(set_up("timed", options="minutes=0.002") + f"fit(**run, epochs=10**6, after_step={until})")
    alone = notebook.run("""
        %%ddp
        own = torch.nn.Linear(1, 1)
        sgd = torch.optim.SGD(own.parameters())
        nbddp.checkpoint("alone", every=100, model=own)
        for step in nbddp.progress(range(101 * (nbddp.rank() == 0))): sgd.step()
    """)
    assert "different numbers of steps" in alone.notes[-1]
    assert "same arguments" in notebook.fail("%%ddp\nnbddp.checkpoint(f'own{nbddp.rank()}', **run)").traceback


def test_under_torchrun_a_script_saves_as_it_goes_and_at_its_end(tmp_path):
    script = """
torch.distributed.init_process_group("gloo")
unbroken, run = make(), make()
nbddp.checkpoint("run", every=7, **run)
try: fit(**run, after_step=fail_at(9))
except ZeroDivisionError: pass
run = make()
nbddp.checkpoint("run", minutes=0.001, **run)
assert run["counts"]["steps"] == 7
fit(**run)
fit(**(unbroken := make()))
assert weights(run) == weights(unbroken)
torch.distributed.destroy_process_group()
"""
    run_python(tmp_path, DEFINITIONS + script, prefix=TORCHRUN, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert max((tmp_path / "run").iterdir()).name.endswith("-step-15")
