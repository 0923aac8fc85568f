"""`%%ddp --background`, `%ddp wait` and `%ddp interrupt`."""

import nbclient
import nbformat
from gpu_training import agreed
from harness import PATIENCE, shown, without_colours
from steered_loops import LOOPS, finish, start

STOPPED = ["All ranks stopped between the same two steps.", "The ranks keep their variables."]
IS_OVER = "any(thread.name == 'nbddp-background' for thread in __import__('threading').enumerate())"
UNTIL_OVER = f"end()\nwhile {IS_OVER}: time.sleep(0.01)\n"


def test_ordinary_cells_run_meanwhile_and_their_stop_button_leaves_the_run_alone(notebook):
    start(notebook, "train()\nprint('from the run')")
    for code, sign in [
        ("print('asleep', flush=True); time.sleep(600)", "asleep"),
        ("print('waiting', flush=True)\n%ddp wait", "waiting"),
        ("%%ddp -o steps\nsteps = -1", "This waits for the end of the background run"),
    ]:
        cell = notebook.start(code).wait_for(sign)
        notebook.interrupt()
        assert cell.finish().error == "KeyboardInterrupt"
    assert shown(cell.result) == ["KeyboardInterrupt", "The background run goes on."]
    assert notebook.run("%ddp status").stdout.count(" running\n") == 2
    assert "from the run" not in notebook.run(f"{UNTIL_OVER}%ddp wait").stdout
    assert agreed(notebook, "steps") >= 4


def test_outputs_arrive_between_cells_and_never_in_one(notebook):
    start(notebook, "train()\nscore = 7", "-o score")
    assert notebook.run(f"{UNTIL_OVER}print('score' in globals())").lines == ["False"]
    assert notebook.value("score") == 7


def test_interrupt_stops_at_a_boundary_pulls_the_outputs_and_leaves_no_error(notebook):
    start(notebook, options="-o steps")
    result = notebook.run("%ddp interrupt")
    assert result.notes == ["Pulled `steps` as of the interrupt.", "Stopped the background run."]
    assert result.stderr.splitlines()[-2:] == STOPPED
    assert not notebook.run("%ddp wait").stderr and not notebook.run("%ddp interrupt").stderr
    assert agreed(notebook, "(steps, len(trace))") == (notebook.value("steps"),) * 2


def test_a_failure_is_told_once(notebook):
    start(notebook, "train()\n1 / nbddp.rank()", "-o steps")
    notebook.run(UNTIL_OVER)
    assert "failed: rank 0 raised ZeroDivisionError" in notebook.run("1").notes[0]
    debugger = notebook.start("%debug", keyboard=True)
    assert debugger.type("q") == ["[rank 0] ipdb> "] and "1 / nbddp.rank()" in without_colours(debugger.finish().stdout)
    assert not notebook.run("2").stderr and not notebook.run("%%ddp\n3").stderr
    assert "Nothing was pulled for `steps`" in notebook.fail("%ddp wait").traceback
    notebook.run("%ddp wait")

    start(notebook, "train()\n1 / nbddp.rank()")
    notebook.run("end()")
    assert "ZeroDivisionError" in notebook.fail("%%ddp\nsteps = -1").traceback
    assert agreed(notebook, "steps") > 0

    start(notebook, "train(until=2)\nwait_for('end')\n1 / 0")
    waiting = notebook.start("%%ddp --now\nsteps = -1").wait_for("no step boundary")
    (notebook.folder / "end").touch()
    assert "ZeroDivisionError" in waiting.finish().traceback and agreed(notebook, "steps") == 2


def test_an_assignment_during_the_run_comes_after_the_runs_own(notebook):
    notebook.run("count, net = 0, None")
    start(notebook, "net = 'first'\ntrain()\ncount = other = 5", "-o net,other")
    notebook.run("count, net = 0, 'second'")
    notebook.run("%ddp pull steps")
    assert finish(notebook).notes[0].startswith("The kernel keeps the `net` that it assigned")
    assert notebook.value("(net, other)") == ("second", 5)
    assert agreed(notebook, "(count, net, other)") == (0, "second", 5)


def test_using_the_kernels_untrained_copy_draws_a_line_once(notebook):
    notebook.run("net, losses, sizes = torch.nn.Linear(1, 1), [], [1]")
    start(notebook, "net, losses, sizes\ntrain()")
    assert not notebook.run("print(net, sizes, data.sum())").notes
    assert notebook.run("torch.save(net.state_dict(), 'net.pt'), len(losses)").notes == [
        "This cell used the kernel's `net` and `losses`, which the background run does not update. "
        "`%ddp pull net losses` brings the run's."
    ]
    assert not notebook.run("torch.save(net.state_dict(), 'net.pt')").notes
    finish(notebook)


def test_stopping_the_ranks_ends_the_run_and_options_are_checked(notebook):
    assert "not allowed with" in notebook.usage_error("%%ddp --background --now\n1")
    start(notebook, options="-o steps")
    assert "Stopped the background run." in notebook.run("%ddp stop").notes and notebook.value("steps") >= 2
    notebook.run("%ddp wait")
    assert notebook.run("%%ddp -n 1 --now\n1").notes == ["No background run is going, so this runs as any %%ddp cell."]
    notebook.run("%%ddp --background --timeout 0.3\ntime.sleep(600)")
    notebook.fail("%ddp wait", "RankTimeout")


def test_run_all_gives_what_it_gives_without_the_option(tmp_path):
    def cells(option):
        return [
            f"%%ddp -n 2 {option} -o steps\nset_up(); print('begun'); train(until=9); print('over')\nsteps",
            f"%%ddp {option} -o steps,trace\ntrain(until=steps + 3)",
            "%ddp wait",
            "print(steps, trace)",
        ]

    sources = [f"%load_ext nbddp\nimport nbddp, torch{LOOPS}", *cells(""), "del steps, trace", *cells("--background")]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(book, cwd=str(tmp_path), timeout=PATIENCE, coalesce_streams=True)
    plain, background = book.cells[1:5], book.cells[6:]
    assert background[-1].outputs == plain[-1].outputs and plain[-1].outputs[0].text.startswith("12 [(1.0")
    text = "".join(each.get("data", {}).get("text/plain", "") + "\n" for each in background[0].outputs)
    assert {"begun", "over", "[rank 1] over", "9"} <= set(text.splitlines())
