"""`%ddp runs`, `%ddp show` and `history(run=...)`."""

import re

WIDGET = "application/vnd.jupyter.widget-view+json"


def words(result):
    return [each["text/plain"] for each in result.displays if "text/plain" in each]


def test_a_run_is_shown_again_and_compared_after_later_ones(notebook):
    notebook.run("%%ddp -n 2 --name 'lr 0.1'\nfor n in range(500): nbddp.log(loss=n)\nprint('trained')\n'result'")
    notebook.run("%%ddp\nnbddp.log(loss=7)")
    notebook.run("%%ddp\nprint('no run')")
    notebook.fail("%%ddp\nprint('before')\n1 / 0")
    notebook.run("value = nbddp.launch(lambda: nbddp.log(accuracy=1) or 'model', nprocs=1)\nprint('after')\nvalue")
    launched = notebook.run("%ddp show")
    assert launched.lines == ["after"] and "model" in words(launched)[1]
    rows = [re.split(r"  +", row) for row in notebook.run("%ddp runs").lines if row[0].isdigit()][-4:]
    assert [(row[-4], row[-1]) for row in rows] == [
        ("done", "step 499, loss 499"),
        ("done", "step 0, loss 7"),
        ("failed", "RankError: ranks 0 and 1 raised ZeroDivisionError: division by zero"),
        ("done", "step 0, accuracy 1"),
    ]
    first, second, third, _ = (row[0] for row in rows)
    assert notebook.value(f"[len(nbddp.history(run)) for run in ('lr 0.1', {second}, {third}, None)]") == [
        1000,
        2,
        0,
        1,
    ]

    again = notebook.run("%ddp show 'lr 0.1'")
    assert again.lines == ["trained", "[rank 1] trained", "[rank 1] 'result'"] and words(again)[1] == "'result'"
    assert re.fullmatch(rf"Run {first} \(lr 0.1\): done after [\d:]+\nloss 499 at step 499", words(again)[0])
    failed = notebook.run(f"%ddp show {third}")
    assert "before" in failed.lines and "ZeroDivisionError" in failed.stderr and "1 / 0" in failed.stderr
    assert words(notebook.run(f"%ddp show {first} {second}")) == [
        f"loss\n  run {first} (lr 0.1): 499 at step 499\n  run {second}: 7 at step 0"
    ]
    assert f"{first} (lr 0.1)" in notebook.usage_error("%ddp show nowhere")
    assert "a number" in notebook.usage_error("%%ddp --name 3\npass")
    assert "name or number" in notebook.fail("nbddp.history(1.5)", "TypeError").traceback
    assert "kept in the kernel" in notebook.fail("%%ddp\nnbddp.history(1)").traceback


def test_the_kernels_own_runs_keep_their_output_result_and_error(notebook):
    notebook.run("print('first')\nfor n in range(3): nbddp.log(loss=n)\ndisplay('figure')\n'result'")
    notebook.run("%%capture\nprint('no run')")
    again = notebook.run("%ddp show")
    assert (again.lines, words(again)[1:], again.stderr) == (["first"], ["'figure'", "'result'"], "")
    cell = "def train():\n    for _ in nbddp.progress(range(3)): 1 / 0\ntrain()"
    assert "failed" in next(filter(None, notebook.fail(cell, "ZeroDivisionError").displays))["text/html"]
    assert re.match(r"Traceback.*\n  Cell In\[\d+\], line 3.*Error: division", notebook.run("%ddp show").stderr, re.S)


def test_a_background_run_stays_the_latest_and_is_live_wherever_it_is_shown(notebook):
    notebook.run("import os, time")
    first = notebook.run("""
        %%ddp -n 1 --background
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        for _ in nbddp.progress(iter(lambda: os.path.exists("end"), True)):
            optimizer.step(); nbddp.log(loss=1); time.sleep(0.01)
        print("over")
    """)
    notebook.run("while len(nbddp.history()) < 3: time.sleep(0.01)")
    notebook.run("%%ddp --now\nnbddp.log(accuracy=1)")
    assert notebook.value("list(nbddp.history()[-1])") == ["rank", "step", "loss"]
    again = notebook.run("%ddp show")
    widgets = [[each[WIDGET] for each in result.displays if WIDGET in each] for result in (first, again)]
    assert widgets[0] == widgets[1] != []
    last = notebook.run("open('end', 'w').close()\n%ddp wait")
    assert last.stdout == "" and not any(each["msg_type"] == "display_data" for each in last.messages)
    notebook.fail("%%ddp\n1 / 0")
    again = notebook.run("%ddp show")
    assert again.lines == ["over"] and again.notes[0].startswith("Later, but without training or logging: run ")
