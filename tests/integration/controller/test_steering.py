"""Pulls, pushes and `--now` cells act at one step boundary of a background run, on all ranks."""

import pytest
from doctor_programs import told
from gpu_training import agreed
from harness import shown
from steered_loops import LOOPS, finish, start

GOES_ON = "The background run goes on."
SEEDED = "lambda *args, **options: nbddp.DataLoader(*args, **options, seed=1)"
# With the loader, if any, and the arguments of `train`.
KINDS = {
    "accumulation": ("torch.utils.data.DataLoader", "accumulate=3"),
    "two optimizers": (SEEDED, "gan=True"),
    "two optimizers, no loader": ("None", "gan=True"),
    "sharded": (f"{SEEDED}, shard=True", "accumulate=2"),
}
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))]
# Each kind is steered at 25 moments and read at 25 more, which makes 200 on each device.
MOMENTS = 25
STEER = f"""
moments, pulled = random.Random(0), []
def read():
    magic("ddp", "pull model critic steps")
    pulled.append((steps, checksum(model), checksum(critic)))

def steer(actions):
    for n in range(1, {MOMENTS} + 1):
        time.sleep(moments.random() / 100)
        moments.choice(actions)(n)

def push(n):
    global scale
    scale = 1 + n / 100
    magic("ddp", "push scale")
    changes.append((0, scale))

def change(n):
    cell("ddp", "--now", f"optimizer.param_groups[0]['eps'] = {{n}}e-7")
    changes.append((1, float(f"{{n}}e-7")))

def evaluate(n):
    cell("ddp", "--now", "model.eval()\\nwith torch.no_grad(): [model(x.to(nbddp.device())) for x in loader]")
"""


def stay_out_of_it(notebook):
    """The kernel's copies are of no more use, and are not to be sent."""
    notebook.run("del model, critic, steps")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_changes_land_on_one_step_and_reading_changes_nothing(notebook, kind, device):
    set_up, arguments = KINDS[kind]
    start(notebook, f"train({arguments})", set_up=set_up)
    notebook.run(f"{STEER}\nchanges = []\nsteer([push, change])\nread()")
    finish(notebook)
    trace, changes = agreed(notebook, "trace"), notebook.value("changes")
    assert len(changes) == MOMENTS and all(any(row[column] == value for row in trace) for column, value in changes)

    stay_out_of_it(notebook)
    start(notebook, f"train({arguments})", set_up=set_up)
    notebook.run("pulled.clear()\nsteer([lambda n: read(), lambda n: read(), evaluate])")
    finish(notebook)
    trace, pulled = agreed(notebook, "trace"), notebook.value("pulled")
    assert len(pulled) > 10 and [sums for _, *sums in pulled] == [list(trace[step - 1][2:]) for step, *_ in pulled]

    stay_out_of_it(notebook)
    notebook.run(f"%%ddp\nset_up({set_up})\ntrain({arguments}, until={len(trace)})")
    assert agreed(notebook, "trace") == trace


def test_an_ordinary_cells_edits_reach_the_run_only_when_they_are_pushed(notebook):
    notebook.run("config, table = {'rate': 1}, np.zeros(10**6)")
    start(notebook, "config, table\ntrain()")
    notebook.run("%ddp pull model")
    notebook.run("scale, table, fresh = 5.0, None, [3]\nconfig['rate'] = 2\nmodel.eval()\ntorch.manual_seed(99);")
    notebook.run("%ddp pull steps")
    result = notebook.run("%%ddp --now --output rank0\nprint(config, len(table), model.module.training, fresh)\ntrain;")
    assert result.lines[0] == "{'rate': 1} 1000000 True [3]"
    (line,) = result.notes
    assert line.startswith("The run keeps its own `")
    assert sorted(line.partition("%ddp push ")[2].partition("`")[0].split()) == ["config", "model", "scale", "table"]
    notebook.run("%%ddp --now\nassert trace[-1][0] == 1 and torch.initial_seed() == nbddp.rank()")
    notebook.run("%ddp push config")
    result = notebook.run("%%ddp --now --output rank0\nprint(config, scale)")
    assert result.lines == ["{'rate': 2} 5.0"] and result.notes == ["The run now has the kernel's `scale` too."]
    notebook.run("end()")
    notebook.run("%%ddp --now\nmodel;")
    assert agreed(notebook, "(model.module.training, table)") == (False, None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shard", [False, True], ids=["wrapped", "sharded"])
def test_pushing_a_model_loads_its_weights_into_the_one_that_trains(notebook, shard, device):
    start(notebook, set_up=f"nbddp.DataLoader, shard={shard}")
    notebook.run("%ddp pull model\nbest = __import__('copy').deepcopy(model)\nmodel.eval();")
    notebook.run("%%ddp --now\nkind, optimizer.param_groups[0]['lr'] = type(model), 0\nmodel(data.to(nbddp.device()));")
    state = "%%ddp --now --output rank0\nprint(checksum(model), [*model.modules()][-2].p)"
    for before in ("pass", "model = best; model[1].p = 0.5; model[0].bias.data += 1"):
        assert notebook.run(f"{before}\n%ddp push model").notes[0].startswith("The run's `model` now has these weights")
        result = notebook.run(state)
        assert result.lines == notebook.run("print(checksum(model), model[1].p)").lines and not result.notes
    notebook.run("model = torch.nn.Linear(4, 4)")
    assert "does not fit" in notebook.fail("%ddp push model", "SendError").traceback
    notebook.run("del model\ncell('ddp', '--now', 'optimizer.param_groups[0][\"lr\"] = 0.1')\n%ddp pull steps")
    finish(notebook)
    assert agreed(notebook, "type(model) is kind and all(part.training for part in model.modules())")
    assert agreed(notebook, "trace[-1][2]") != float(result.stdout.split()[0])


def test_a_now_cell_leaves_the_loops_batch_its_gradients_and_its_validation_alone(notebook):
    run = """
set_up(); total = 0
for step in range(10**6):
    x, y = torch.rand(4, 4), torch.rand(4, 4)
    (model(x) - y).square().mean().backward(); optimizer.step(); optimizer.zero_grad(set_to_none=False)
    steps += 1; total += 1
    model.eval()
    with torch.no_grad(): [model(x) for _ in range(3)]
    model.train(); open("training0", "w").close()
    if {}: break
"""
    start(notebook, run.format("is_over()"))
    cell = "%%ddp --now\nassert model.training\nfor x in data.split(24):\n    y = x + 50; model(y).sum().backward()"
    assert notebook.run(cell).notes == [
        "The run's loop still needs its own `y`, so that is put back. Use other names here."
    ]
    assert notebook.run("%%ddp --now\ntotal = -10**6").notes == ["The run's loop goes on with this cell's `total`."]
    finish(notebook)
    steps, weights = agreed(notebook, "(steps, checksum(model))")
    assert agreed(notebook, "total") < 0
    notebook.run("%%ddp" + run.format(f"steps == {steps}"))
    assert agreed(notebook, "checksum(model)") == weights


def test_a_now_cell_leaves_accelerates_accumulation_as_it_was(notebook):
    pytest.importorskip("accelerate")
    run = """
import accelerate
accelerator, DataLoader = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), torch.utils.data.DataLoader
net = torch.nn.Linear(4, 1)
net, sgd = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0))
rows, held_out = accelerator.prepare(DataLoader(data[:12]), DataLoader(data[:12]))
while not nbddp.reduce(int(os.path.exists("end"))):
    trace.append([])
    for x in rows:
        with accelerator.accumulate(net): accelerator.backward(net(x).sum()); sgd.step(); sgd.zero_grad()
        trace[-1].append(accelerator.sync_gradients)
    open("training0", "w").close()
"""
    start(notebook, run)
    notebook.run("for code in ['list(rows);', 'next(iter(held_out));'] * 3: cell('ddp', '--now', code)")
    finish(notebook)
    assert agreed(notebook, "{*map(tuple, trace)}") == {(False, False, False, True, False, True)}


def test_a_now_cell_logs_to_the_run_and_leaves_it_fit_to_train(notebook):
    persistent = "lambda *args, **options: torch.utils.data.DataLoader(*args, num_workers=1, persistent_workers=True)"
    start(notebook, "nbddp.log(loss=1)\ntrain()", set_up=persistent)
    result = notebook.run("""
        %%ddp --now --output rank0
        model(next(iter(loader))).sum().backward()
        model.eval()
        nbddp.log(accuracy=0.5)
        len(list(loader))
    """)
    assert result.notes == ["`model` was left in eval mode. It is back in training mode, for the run."]
    assert {"text/plain": "12"} in result.displays
    finish(notebook)
    assert notebook.value("[row['accuracy'] for row in nbddp.history() if 'accuracy' in row]") == [0.5, 0.5]
    trace = agreed(notebook, "trace")
    notebook.run(f"%%ddp\nset_up({persistent})\ntrain(until={len(trace)})")
    assert agreed(notebook, "trace") == trace


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_in_a_now_cell_ends_the_run_only_if_it_breaks_the_group(notebook, device):
    start(notebook, set_up="nbddp.DataLoader, shard=True")
    for code in ("1 / 0", "1 / nbddp.rank()", "model(torch.ones(9, device=nbddp.device()))", "if nbddp.rank(): 1 / 0"):
        assert shown(notebook.fail(f"%%ddp --now\n{code}"))[-1] == GOES_ON, code
    slow = notebook.start("%%ddp --now\nprint('sleeping')\ntime.sleep(600)").wait_for("sleeping")
    notebook.interrupt()
    assert shown(slow.finish()) == ["KeyboardInterrupt", GOES_ON]
    notebook.fail("%ddp pull missing", "NbddpError")

    result = notebook.fail("%%ddp --now\nlast = steps\n1 / nbddp.rank()\nnbddp.reduce(1)")
    assert "That broke the process group, so the background run has ended." in shown(result)
    assert "broke the process group" in notebook.fail("%ddp wait", "NbddpError").traceback
    notebook.run("%%ddp\nassert steps == last\ntrain(until=steps + 3)")
    assert len(agreed(notebook, "trace")) == agreed(notebook, "last") + 3


def test_a_rank_that_dies_in_a_now_cell_is_replaced(notebook):
    start(notebook)
    assert (
        "background run has ended" in notebook.fail("%%ddp --now\nnbddp.rank() and os._exit(3)", "RankDied").traceback
    )
    notebook.fail("%ddp wait", "RankDied")
    notebook.run("%%ddp\nmodel(data).sum().backward(); optimizer.step()")
    assert agreed(notebook, "checksum(model)")


def test_a_wait_for_a_boundary_says_so_and_can_be_cancelled(notebook):
    start(notebook, "train(until=2)\nwait_for('go')\ntrain()")
    for command in ("%ddp pull steps", "%%ddp --now\nsteps = -1"):
        waiting = notebook.start(command).wait_for("no step boundary in 3 s")
        notebook.interrupt()
        assert shown(waiting.finish()) == ["KeyboardInterrupt", f"That is cancelled. {GOES_ON}"]
    notebook.run("open('go', 'w').close()\n%ddp pull steps")
    assert notebook.value("steps") > 2
    finish(notebook)


def test_steering_never_lands_in_a_validation_loop(notebook):
    code = """
while not nbddp.reduce(int(os.path.exists("end"))):
    phase = "training"
    for x in torch.utils.data.DataLoader(data, 24): model(x).sum().backward(); optimizer.step()
    phase = "validation"
    with torch.no_grad(): [time.sleep(0.01) for _ in torch.utils.data.DataLoader(range(3 + 5 * nbddp.rank()))]
    open("training0", "w").close()
"""
    start(notebook, code)
    notebook.run("for _ in range(8): cell('ddp', '--now', 'assert phase == \"training\" and torch.is_grad_enabled()')")
    finish(notebook)


def test_a_rank_that_waits_for_a_held_one_moves_the_change_to_a_later_step(notebook):
    # After three steps of four, the ranks' barriers lie on opposite sides of the boundary.
    code = """
for x in nbddp.progress(itertools.repeat(data)):
    if steps % 4 and nbddp.rank(): dist.barrier()
    model(x).sum().backward(); optimizer.step(); steps += 1
    if steps % 4 and not nbddp.rank(): dist.barrier()
    open("training0", "w").close()
"""
    start(notebook, code)
    for _ in range(2):
        notebook.run("%%ddp --now\nassert steps % 4 == 0 and nbddp.reduce(steps) == 2 * steps")
    notebook.run("%ddp interrupt")


def test_a_rate_that_the_scheduler_would_overwrite_draws_a_line_whose_fix_works(notebook):
    start(notebook, "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)\ntrain()")
    assert notebook.run("%%ddp --now\noptimizer.param_groups[0]['lr'] = 0.5").notes == [
        "`scheduler` overwrites the new learning rate at its next step. For a change that lasts, scale its `base_lrs`."
    ]
    assert not notebook.run("%%ddp --now\nscheduler.base_lrs = [rate / 2 for rate in scheduler.base_lrs]").stderr
    # Only one rank's replica is looked at, and it has moved since the other's was.
    assert "diverged" not in told(notebook.run("%%ddp --now --ranks 0\nscheduler.step()"))
    finish(notebook)
    assert notebook.by_rank("optimizer.param_groups[0]['lr']")[0] == 0.0005


def test_a_group_is_steered_while_a_future_is_pending(notebook):
    notebook.run(f"""{LOOPS}
def job(loader_kind): set_up(loader_kind); train(); return steps
with nbddp.Group(2) as group:
    future = group.submit(job, (nbddp.DataLoader,))
    first = group.pull("steps", None)
    group.push(scale=2.0)
    assert first[0] == first[1] < group.pull("steps") and future.running() and group.pull("trace")[-1][0] == 2
    end()
    assert future.result(100) == group.pull("steps", None)

    os.remove("end")
    future = group.submit(job, (None,))
    group.pull("steps")
    assert future.cancel() and __import__("concurrent.futures").futures.wait([future], 100).done
    assert len(set(group.run(lambda: steps))) == 1
    assert isinstance(group.submit(lambda: 1 / 0).exception(100), ZeroDivisionError)
    future = group.submit(job, (None,))
assert "closed" in str(future.exception(100))
""")
