"""`%debug`, breakpoints and input() in the ranks, through a real kernel's stdin."""

import re

import pytest
from gpu_training import agreed
from harness import shown, without_colours

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))]
ON = [f"[rank {rank}] ipdb> " for rank in (0, 1)]
TRAINING = """
import time, torch.distributed as dist
data = torch.rand(8, 4) + 1
data[5] = 0

def loss_of(x):
    scaled = x / x.norm(dim=1, keepdim=True)
    loss = model(scaled).square().mean()
    assert loss.isfinite(), "the loss is NaN"
    return loss

def train():
    for number, x in enumerate(nbddp.DataLoader(data, 1)):
        optimizer.zero_grad(); loss_of(x.to(nbddp.device())).backward(); optimizer.step()
"""
SET_UP = "%%ddp -n 2\nmodel = nbddp.wrap(torch.nn.Linear(4, 1))\noptimizer = torch.optim.SGD(model.parameters(), 0.1)"


def session(notebook, code, *lines):
    """The prompts, all that was printed, and the result."""
    cell = notebook.start(code, keyboard=True)
    prompts, result = cell.type(*lines), cell.finish()
    return prompts, re.sub(r"In\[\d+\]", "In[n]", without_colours(result.stdout)), result


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_on_one_rank_is_found_with_debug_and_training_goes_on(notebook, device):
    notebook.run(TRAINING)
    notebook.run(SET_UP)
    assert "rank 1 raised AssertionError" in notebook.fail("%%ddp\ntrain()").traceback
    lines = ["p x.tolist(), scaled.isnan().all().item()", "up", "bad = number", "p 'batch', bad", "where"]
    lines += ["rank 7", "rank 0", "p 'waits in batch', number", "rank 1", "p 'back', bad", "q"]
    prompts, text, result = session(notebook, "%debug", *lines)
    assert prompts == [ON[1]] * 7 + [ON[0]] * 2 + [ON[1]] * 2 and not result.error and not result.stderr
    assert text.startswith("> Cell In[n](8)loss_of()") and "nbddp/" not in text
    for expected in ("([[0.0, 0.0, 0.0, 0.0]], True)", "('batch', 2)", "('waits in batch', ", "('back', 2)"):
        assert expected in text
    assert "Rank 7 is not paused. Paused now: ranks 0 and 1." in text

    notebook.run(TRAINING.replace("keepdim=True)", "keepdim=True).clamp(min=1e-6)"))
    notebook.run("%%ddp\ntrain()")
    assert agreed(notebook, "model.module.weight.tolist()")


def test_pdb_on_opens_it_and_what_is_assigned_there_stays(notebook):
    notebook.run("%pdb on")
    try:
        prompts, text, result = session(notebook, "%%ddp -n 2\n1 / (nbddp.rank() - 1)", "found = 3", "rank 0", "c")
    finally:
        notebook.run("%pdb off")
    assert prompts == [ON[1], ON[1], ON[0]] and result.error == "RankError" and "had finished the cell" in text
    assert "`%ddp pull found --rank 1`" in notebook.fail("found", "NameError").traceback


def test_debug_says_why_it_cannot_open_and_leaves_other_errors_alone(notebook):
    notebook.fail("%%ddp -n 2\n1 / 0")
    assert notebook.run("%debug").notes[0].startswith("%debug cannot be used here, where nobody can type")
    cell = notebook.start("%debug", keyboard=True)
    cell.prompt()
    notebook.interrupt()
    assert not cell.finish().error and notebook.by_rank("nbddp.reduce(1)") == [2, 2]
    notebook.fail("nbddp.launch(lambda: 1 / 0)")
    assert "have ended, so there is nothing to debug" in notebook.run("%debug").notes[0]
    notebook.fail("1 / 0", "ZeroDivisionError")
    assert session(notebook, "%debug", "q")[0] == ["ipdb> "]


def test_frames_are_kept_until_the_next_cell(notebook):
    notebook.run(
        "%%ddp -n 1\nimport weakref\ndef f():\n    global seen\n    seen = weakref.ref(x := torch.ones(1))\n    1 / 0"
    )
    notebook.fail("%%ddp\nf()")
    assert "True" in session(notebook, "%debug", "seen() is x", "q")[1]
    assert notebook.by_rank("seen()") == [None]


@pytest.mark.gpu(2)
def test_kept_frames_hold_no_memory_after_it_has_run_out(notebook):
    notebook.run("""
        %%ddp -n 2
        model = nbddp.wrap(torch.nn.Linear(1024, 1024))
        room = torch.cuda.memory_reserved() + 2**26
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        def fill(size):
            first, layer, kept = torch.full((2,), 7.0, device="cuda"), model.module, []
            while True: kept.append(model(torch.ones(size, 1024, device="cuda")))
        before = torch.cuda.memory_allocated()
    """)
    assert "keep their variables" in notebook.fail("%%ddp\nfill(512)").traceback
    lines = ["up"] * 9 + ["down", "p first, size, layer is model.module, kept[0].shape"]
    text = session(notebook, "%debug", *lines, "p torch.cuda.memory_allocated() - before < 2**24", "q")[1]
    assert "copies of their tensors on the CPU" in text and text.endswith("True\n")
    assert "(tensor([7., 7.]), 512, True, torch.Size([512, 1024]))" in text
    notebook.run("%%ddp\nmodel(torch.ones(512, 1024, device='cuda')).sum().backward()")


def test_paused_ranks_take_turns_and_one_that_waits_gives_way(notebook):
    code = """
        %%ddp -n 2
        print("before")
        rank = mine = 10 + nbddp.rank() + nbddp.reduce(0)
        breakpoint()
        mine += 100
        total = nbddp.reduce(mine)
        print(total)
    """
    lines = ["rank", "n", "mine = 1", "n", "n", "p 'second', mine", "c", "p 'summed', total", "c"]
    prompts, text, result = session(notebook, code, *lines)
    assert prompts == [ON[0]] * 5 + [ON[1]] * 2 + [ON[0]] * 2 and not result.error
    assert "\n10\n" in text and "Rank 0 waits for another rank that is paused." in text and "('summed', 212)" in text
    assert text.index("[rank 1] before") < text.index("('second', 11)") and "--Call--" not in text


@pytest.mark.parametrize("device", DEVICES)
def test_no_timeout_runs_during_a_pause_and_quitting_keeps_the_state(notebook, device):
    notebook.run(TRAINING)
    notebook.run(SET_UP)
    code = """
        %%ddp --timeout 2 -o reached
        from datetime import timedelta
        hasty = dist.new_group(timeout=timedelta(seconds=1))
        for reached in range(5):
            if reached == 1 and nbddp.rank(): breakpoint()
            dist.all_reduce(torch.ones(1, device=nbddp.device()), group=hasty)
            model(data.to(nbddp.device())).sum().backward(); optimizer.step()
            dist.breakpoint(rank=0, skip=3)
    """
    prompts, text, result = session(notebook, code, "time.sleep(4.5)", "c", "p 'at', reached", "q")
    assert prompts == [ON[1], ON[1], ON[0], ON[0]] and "('at', 3)" in text
    assert shown(result) == ["KeyboardInterrupt", "The ranks keep their variables."]
    assert result.notes == ["Pulled `reached` as of the interrupt."] and notebook.value("reached") == 3
    assert (
        agreed(notebook, "(model.module.weight.tolist(), hasty._get_backend(nbddp.device()).options._timeout.seconds)")[
            1
        ]
        == 1
    )


def test_a_hook_in_a_backward_pass_pauses_in_its_own_frame(notebook):
    code = """
        %%ddp -n 1
        from pdb import set_trace
        def hook(gradient):
            set_trace()
            return gradient
        (x := torch.ones(1, requires_grad=True)).register_hook(hook)
        (3 * x).backward()
    """
    text = session(notebook, code, "p gradient", "where", "c")[1]
    assert "tensor([3.])" in text and re.findall(r"(?m)^[ >] (\S.*)\(\d+\)", text)[1] == "Cell In[n]"
    assert "nbddp/" not in text and not notebook.run("%ddp pull set_trace").notes


def test_another_ranks_error_waits_for_the_end_of_a_pause(notebook):
    code = "%%ddp -n 2\nnbddp.reduce(0)\ndef f(x):\n    if not nbddp.rank(): breakpoint()\n    return 1 / x\nf(0)"
    _, text, result = session(notebook, code, "__import__('time').sleep(1.5)", "x = 2", "c")
    assert "Meanwhile, rank 1 raised ZeroDivisionError" in text and "rank 1 raised" in shown(result)[0]


def test_input_asks_for_each_rank_and_the_stop_button_ends_it(notebook):
    prompts, _, _ = session(notebook, "%%ddp -n 2\nnbddp.reduce(0)\nname = input('name? ')", "a", "b")
    assert prompts == ["[rank 0] name? ", "[rank 1] name? "] and notebook.by_rank("name") == ["a", "b"]
    cell = notebook.start("%%ddp --ranks 1\nimport getpass\nname = getpass.getpass()", keyboard=True)
    assert cell.prompt() == {"prompt": "Password: ", "password": True}
    notebook.interrupt()
    assert cell.finish().error == "KeyboardInterrupt" and notebook.by_rank("name") == ["a", "b"]


@pytest.mark.parametrize("call", ["input('name?')", "breakpoint()"])
def test_where_nobody_can_type_it_is_a_clear_error(notebook, call):
    what = f"{call.partition('(')[0]}() cannot be used"
    assert f"{what} here, where nobody can type" in notebook.fail(f"%%ddp -n 2\n{call}\npass").traceback
    notebook.start(f"%%ddp --background\n{call}\npass", keyboard=True).finish()
    assert f"{what} in a background run" in notebook.fail("%ddp wait").traceback
    notebook.run(f"class Asking:\n    def __len__(self): return 4\n    def __getitem__(self, _): return {call}")
    for code in ("%%ddp\nlist(torch.utils.data.DataLoader", "list(nbddp.DataLoader"):
        result = notebook.start(f"{code}(Asking(), num_workers=1))", keyboard=True).finish()
        assert f"{what} in a loader's worker" in result.traceback
    notebook.fail("1 / 0", "ZeroDivisionError")  # IPython keeps the last error, and that one has the loader.


def test_status_and_a_stalled_dashboard_give_each_ranks_stack(notebook):
    notebook.run("""
        import time, nbddp._controller.stop.stall as stall
        def rest(): open("resting", "w").close(); time.sleep(600)
        def work():
            for n in nbddp.progress(range(3)): rest() if nbddp.rank() else time.sleep(600)
    """)
    stacks = [
        "rank 0: running at Cell In[n], line 4: for n in",
        "    called from Cell In[n], line 2: work()",
        "rank 1: running at Cell In[n], line 2: def rest()",
        "    called from Cell In[n], line 4: for n in",
        "    called from Cell In[n], line 2: work()",
    ]

    def has_stacks(text):
        lines = re.sub(r"In\[\d+\]", "In[n]", text[text.find("rank 0: running") :]).splitlines()[:5]
        return len(lines) == 5 and all(map(str.startswith, lines, stacks))

    notebook.run("%%ddp -n 2 --background\nwork()")
    notebook.run("while not __import__('os').path.exists('resting'): time.sleep(0.01)")
    assert has_stacks(notebook.run("%ddp status").stdout)
    notebook.run("%ddp interrupt\nusual, stall.SECONDS = stall.SECONDS, 0.5")
    cell = notebook.start("%%ddp\nwork()").wait_for_status("No rank has come to another batch")
    texts = [each.get("text/plain", "") for each in cell.result.displays]
    notebook.interrupt()
    cell.finish()
    notebook.run("stall.SECONDS = usual")
    assert any(map(has_stacks, texts)), texts
