"""The stop button ends every rank's loop between the same two steps."""

import pytest
from gpu_training import SET_UP, TRAINING, agreed
from harness import eventually, shown

from nbddp._controller.stop.pause import BoundaryPause
from nbddp._protocol.stop_messages import Boundary, NextBoundary, Pause, Paused

AT_BOUNDARY = ["KeyboardInterrupt", "All ranks stopped between the same two steps.", "The ranks keep their variables."]
MODEL = """
import itertools, time, torch.distributed as dist
from tqdm.auto import tqdm
model = nbddp.wrap(torch.nn.Linear(2, 2))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
average = torch.optim.swa_utils.AveragedModel(model.module)
data, steps, batches, epochs = torch.rand(12, 2), 0, 0, 0

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(data)

def backward(x):
    global batches
    model(x).square().sum().backward()
    batches += 1

def step():
    global steps
    optimizer.step(); optimizer.zero_grad()
    # Most of the time goes by between the step and what follows it, so that is where a press lands.
    time.sleep(0.01 * (1 + nbddp.rank()))
    average.update_parameters(model.module)
    steps += 1
    if steps == 3: print("training")

def fit(make_batches, accumulate=1):
    global epochs
    while True:
        for x in make_batches():
            backward(x)
            if batches % accumulate == 0: step()
        time.sleep(0.01)
        scheduler.step()
        epochs += 1

def state(): return [w.tolist() for w in (*model.parameters(), *average.parameters())], int(average.n_averaged)
"""
LOADER = "torch.utils.data.DataLoader(data, 4)"
# With the batches in a step and the steps in an epoch.
LOOPS = {
    "stock loader": (f"fit(lambda: {LOADER})", 1, 3),
    "own loader": ("fit(lambda: nbddp.DataLoader(data, 2))", 1, 3),
    "stream": ("fit(lambda: torch.utils.data.DataLoader(Stream(), 4))", 1, 3),
    "progress": ("fit(lambda: nbddp.progress(data.split(4)))", 1, 3),
    "tqdm": ("fit(lambda: tqdm(data.split(4), disable=nbddp.rank() > 0))", 1, 3),
    "tqdm on one rank": (f"fit(lambda: (iter if nbddp.rank() else tqdm)({LOADER}))", 1, 3),
    "accumulation": ("fit(lambda: torch.utils.data.DataLoader(data, 2), 3)", 3, 2),
    "no loader": ("fit(lambda: data.split(4))", 1, 3),
    "compiled step": (f"optimizer.step = torch.compile(optimizer.step, backend='eager')\nfit(lambda: {LOADER})", 1, 3),
    "compiled model": ("model = torch.compile(model, backend='eager')\nfit(lambda: data.split(4))", 1, 3),
}


def stop(notebook, code, after="training"):
    cell = notebook.start(f"%%ddp\n{code}").wait_for(after)
    notebook.interrupt()
    return cell.finish()


@pytest.mark.parametrize("name", LOOPS)
def test_counters_schedulers_and_averages_agree_after_a_stop(notebook, name):
    code, batches_in_step, steps_in_epoch = LOOPS[name]
    for _ in range(3):
        notebook.run(f"%%ddp -n 2{MODEL}")
        result = stop(notebook, code)
        assert shown(result) == AT_BOUNDARY and "Warning" not in result.stderr
        taken = "int(optimizer.state[model.module.bias]['step'])"
        (_, averaged), *counts = agreed(notebook, f"(state(), steps, {taken}, batches, epochs, scheduler.last_epoch)")
        assert counts == [averaged, averaged, averaged * batches_in_step, *[averaged // steps_in_epoch] * 2]


def test_a_kept_iterator_loses_no_batch(notebook):
    notebook.run(f"%%ddp -n 2{MODEL}numbers = iter(torch.utils.data.DataLoader(range(10**6)))")
    stop(notebook, "for _ in numbers: backward(data); step()")
    assert agreed(notebook, "next(numbers).item() - steps") == 0


@pytest.mark.parametrize("mode", ["torch.no_grad()", "torch.enable_grad()"])
def test_a_loop_that_does_not_train_stops_at_a_batch(notebook, mode):
    notebook.run(f"%%ddp -n 2{MODEL}")
    result = stop(
        notebook,
        f"with {mode}:\n    for x in nbddp.progress(itertools.repeat(data)):\n        model.module(x); dist.barrier()\n"
        "        time.sleep(0.02 * nbddp.rank())\n        batches += 1\n        print('evaluating')",
        after="evaluating",
    )
    assert shown(result) == AT_BOUNDARY and agreed(notebook, "batches") > 0


def test_a_rank_that_waits_for_a_held_one_moves_the_target_on(notebook):
    notebook.run(f"%%ddp -n 2{MODEL}")
    # Only rank 0 evaluates, and the other waits for it in the next step.
    evaluate = "[time.sleep(0.02) or print('evaluating') for _ in nbddp.progress(range(30 * (1 - nbddp.rank())))]"
    result = stop(
        notebook,
        f"while True:\n    for x in {LOADER}: backward(x); step()\n    {evaluate}\n    dist.barrier()",
        "evaluating",
    )
    assert shown(result) == AT_BOUNDARY
    assert agreed(notebook, "(state(), steps)")[1] > 3


def test_handlers_can_take_their_time_and_use_collectives(notebook):
    notebook.run(f"%%ddp -n 2{MODEL}")
    handler = "time.sleep(1.5 * nbddp.rank())\n    total = nbddp.reduce(steps)\n    list(nbddp.progress(range(3)))"
    assert (
        shown(stop(notebook, f"try: {LOOPS['stock loader'][0]}\nexcept KeyboardInterrupt:\n    {handler}"))
        == AT_BOUNDARY
    )
    assert agreed(notebook, "total - 2 * steps") == 0


@pytest.mark.parametrize("again", [False, True], ids=["5 s pass", "a second press"])
def test_a_step_that_does_not_end_is_not_waited_for_for_ever(notebook, again):
    notebook.run(f"%%ddp -n 2{MODEL}")
    cell = notebook.start(f"%%ddp\nfor x in {LOADER}:\n    backward(x); step()\n    time.sleep(600 * (steps == 3))")
    cell.wait_for("training")
    notebook.interrupt()
    cell.wait_for_status("Stopping after this step")
    # A press counts again only after 2 s, and this one ends no process.
    while again and not cell.is_over_within(0.5):
        notebook.interrupt()
    text = cell.finish().traceback
    assert ("reached no common step within 5 s" in text) != again and "keep their variables" in text
    assert agreed(notebook, "(state(), steps)")[1] == 3


@pytest.mark.gpu(2, simulated=True)
@pytest.mark.parametrize("loop", ["nbddp.progress(range(99))", "range(99)"], ids=["progress", "no loader"])
@pytest.mark.parametrize("wait", [".item()", ""], ids=["in step with the GPU", "ahead of it"])
def test_a_stop_during_a_slow_step_on_the_gpu_aborts_nothing(notebook, loop, wait):
    notebook.run(TRAINING)
    notebook.run(f"%%ddp{SET_UP}from simulated_gpu_backend import count\nfor _ in range(12): step()\ndone = 12")
    cell = notebook.start(f"""
        %%ddp
        for n in {loop}:
            loss = step(1.5 * (n == 0))
            open("slow", "w").close()
            loss{wait}
            done += 1
            time.sleep(0.05)
    """)
    assert eventually((notebook.folder / "slow").exists)
    notebook.interrupt()
    assert shown(cell.finish()) == AT_BOUNDARY
    assert agreed(notebook, "(state(), weights(average), steps(optimizer) == {done}, count('aborts'))")[2:] == (True, 0)


def test_the_target_is_the_highest_answer_and_follows_the_furthest_rank():
    sent = []
    meeting = BoundaryPause(Pause(7), [0, 1], lambda rank, message: sent.append(message) if rank == 0 else None)
    number = sent[0].number
    meeting.hear(0, NextBoundary(7, Boundary(5, 1), number))
    meeting.hear(1, NextBoundary(7, Boundary(9, 9), number - 1))  # To a pause that was called off.
    meeting.hear(1, NextBoundary(7, Boundary(5, 2), number))
    meeting.hear(0, Paused(7, Boundary(5, 2), number))
    meeting.hear(1, Paused(7, Boundary(6, 1), number))
    meeting.hear(1, Paused(7, Boundary(6, 1), number))
    assert sent == [Pause(7, target, number) for target in (None, (5, 2), (6, 1))] and not meeting.has_met
    meeting.hear(0, Paused(7, Boundary(6, 1), number))
    assert meeting.has_met and not meeting.has_failed
