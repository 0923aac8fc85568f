"""An interrupt or a failure at any stage of start, send, run, recovery and pull leaves ranks that train on."""

import re

import pytest
from harness import EXHAUSTIVE

SETUP = """
import os, signal, sys, time, torch.distributed as dist
KERNEL = os.getpid()
def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.rand(3, 2)).square().sum().backward()
        optimizer.step()
def weights(model): return [weight.tolist() for weight in model.parameters()]
"""
WRAP = (
    "%%ddp -n 2\nmodel = nbddp.wrap(torch.nn.Linear(2, 2))\noptimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)"
)


def trains_on(notebook):
    before, after = zip(*notebook.by_rank("(weights(model), train(model, optimizer) or weights(model))"), strict=True)
    return before[0] == before[1] != after[0] == after[1]


# --- In the kernel: at the first call of each function of the controller ---

AT_EACH_CALL = """
def run_with(fault, place, line, cell=None):
    '''Run a magic with the fault at that place. Returns how it ended, and the places that it passed.'''
    places = {}
    def on_call(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("nbddp._controller") and frame.f_code.co_name[0] != "<":
            places[f"{module} {frame.f_code.co_name} {frame.f_code.co_firstlineno}"] = None
            if place in places:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT) if fault == "interrupt" else 1 / 0
    shell = get_ipython()
    sys.settrace(on_call)
    try:
        shell.run_cell_magic("ddp", line, cell) if cell else shell.run_line_magic("ddp", line)
        return "ok", list(places)
    except BaseException as error:
        return type(error).__name__, list(places)
    finally:
        sys.settrace(None)
"""
MOST_PLACES = 12
ENDINGS = {"interrupt": {"KeyboardInterrupt"}, "failure": {"ZeroDivisionError", "SendError", "ok"}}


def at_each_place(notebook, fault, arguments, before, most):
    """Yields after each run with a fault. The places are spread evenly, if there are more than `most`."""

    def run(place):
        notebook.run(before)
        notebook.run(f"ending = run_with({fault!r}, {place!r}, {arguments})")
        return notebook.value("ending")

    notebook.run(SETUP + AT_EACH_CALL)
    run(None)
    places = run(None)[1]
    assert len(places) > 20
    for place in places[:: -(-len(places) // most)]:
        ending, passed = run(place)
        assert ending in ENDINGS[fault] | {"RankError"} or place not in passed, place
        yield place


@pytest.mark.parametrize("fault", ENDINGS if EXHAUSTIVE else ["interrupt"])
def test_in_the_kernel_during_a_start(notebook, fault):
    for place in at_each_place(notebook, fault, "'restart -n 3'", "%ddp stop\n%ddp start -n 1", most=MOST_PLACES):
        result = notebook.run("%%ddp\nsize = nbddp.reduce(1)")
        # Either nothing had happened yet, or the ranks are those that were asked for.
        assert notebook.by_rank("size") == [3] * 3 or (notebook.by_rank("size") == [1] and not result.notes), place


@pytest.mark.parametrize("fault", ENDINGS)
@pytest.mark.parametrize(
    "cell", ["train(model, optimizer); seen = data", "data, 1 / nbddp.rank()"], ids=["ok", "error"]
)
def test_in_the_kernel_while_it_sends_runs_recovers_and_pulls(notebook, fault, cell):
    notebook.run(WRAP)
    change = "data = torch.rand(4); os.environ['EDITED'] = str(data[0])"
    for place in at_each_place(notebook, fault, f"'-o model', {cell!r}", change, most=MOST_PLACES):
        assert trains_on(notebook), place
        expected = notebook.value("(data.tolist(), os.environ['EDITED'])")
        assert notebook.by_rank("(data.tolist(), os.environ['EDITED'])") == [expected] * 2, place


# --- In a rank ---

TRIP = """
def trip(stage):
    '''Once, on rank 1: raise, or press stop until that has an effect.'''
    if nbddp.rank() == 1 and os.path.exists(stage):
        fault = open(stage).read()
        os.remove(stage)
        while fault == "interrupt":
            os.kill(KERNEL, signal.SIGINT)
            time.sleep(1.2)
        1 / 0
class Value:
    def __init__(self): self.number = 1
    def __getstate__(self): return trip("serializing") or vars(self)
    def __setstate__(self, state): vars(self).update(trip("loading") or state)
value = Value()
"""
IN_RECOVERY = """
%%ddp
stock = dist.all_gather_object
dist.all_gather_object = lambda *args, **kwargs: trip("recovering") or stock(*args, **kwargs)
"""
STAGES = {
    "comparing": ("serializing", "value.number = 2", "%%ddp\nvalue"),
    "sending": ("loading", "value = Value()", "%%ddp\nvalue"),
    "running": ("running", "pass", "%%ddp\ntrain(model, optimizer); trip('running'); train(model, optimizer)"),
    "recovering": ("recovering", IN_RECOVERY, "%%ddp\ntrain(model, optimizer); assert nbddp.rank()"),
    "pulling": ("serializing", "pass", "%ddp pull value --rank 1"),
}


@pytest.mark.parametrize("fault", ["interrupt", "failure"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))])
def test_in_a_rank(notebook, device, stage, fault):
    file, before, cell = STAGES[stage]
    for code in (SETUP.replace("torch.rand(3, 2)", "torch.rand(3, 2, device=nbddp.device())"), TRIP, WRAP):
        notebook.run(code)
    notebook.run("%%ddp\nvalue, trip;")
    notebook.run(before)
    (notebook.folder / file).write_text(fault)
    result = notebook.start(cell).finish()
    assert not (notebook.folder / file).exists()
    if stage == "recovering":
        assert "AssertionError" in result.traceback and "The next cell" in result.traceback
    elif fault == "interrupt":
        assert result.error == "KeyboardInterrupt"
    assert trains_on(notebook)
    notebook.run("%ddp pull value --rank 1")


FAILS_AT_START = """
import os, signal, sys, time
if os.environ.get("RANK") == "1" and os.path.exists("starting"):
    fault = open("starting").read()
    os.remove("starting")
    os._exit(3) if fault == "failure" else (os.kill(os.getppid(), signal.SIGINT), time.sleep(600))
"""


def test_a_start_that_was_interrupted_or_failed_is_repeated_with_its_options(new_kernel, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAILS_AT_START)
    notebook = new_kernel(NBDDP_START="spawn", PYTHONPATH=f"{tmp_path}:{__import__('os').environ['PYTHONPATH']}")
    notebook.run("%load_ext nbddp\nimport nbddp")
    for fault, cell, error in (
        ("interrupt", "%ddp restart -n 3", "KeyboardInterrupt"),
        ("failure", "%%ddp\n1", "RankDied"),
    ):
        (tmp_path / "starting").write_text(fault)
        notebook.fail(cell, error)
    result = notebook.run("%%ddp --output rank0\nprint(nbddp.reduce(1))")
    assert result.lines == ["3"]
    assert result.notes == ["The last start did not finish, so it runs again: `%ddp start -n 3`."]


@pytest.mark.parametrize("call", ["nbddp.launch(id, [Slow()])", "with nbddp.Group(1) as group: group.push(x=Slow())"])
def test_a_press_while_the_kernel_packs_values_shows_none_of_its_frames(notebook, call):
    notebook.run("import signal\nclass Slow:\n    def __reduce__(self): signal.raise_signal(signal.SIGINT)")
    assert notebook.fail(call, "KeyboardInterrupt").traceback == "KeyboardInterrupt"


# --- Presses in quick succession ---

PRESS = """
def press(times):
    for _ in range(times):
        os.kill(KERNEL, signal.SIGINT)
        time.sleep(0.05)
"""


@pytest.mark.parametrize("presses", [2, 3])
def test_repeated_presses_stop_once_and_still_pull(notebook, presses):
    for code in (SETUP + PRESS, WRAP):
        notebook.run(code)
    result = notebook.fail(
        f"%%ddp -o model\nif nbddp.rank(): press({presses})\nwhile True: train(model, optimizer)", "KeyboardInterrupt"
    )
    assert result.notes == ["Pulled `model` as of the interrupt."] and trains_on(notebook)


def test_a_press_just_after_an_error_lets_the_recovery_finish(notebook):
    for code in (SETUP + PRESS, WRAP, "def trip(_): nbddp.rank() and press(1)", IN_RECOVERY):
        notebook.run(code)
    text = notebook.fail("%%ddp\nassert nbddp.rank()").traceback
    assert text.endswith("The ranks keep their variables.") and trains_on(notebook)


# --- The debug log ---


def test_the_debug_log_has_the_kernels_and_the_ranks_doings_with_times(notebook):
    try:
        lines = notebook.fail(
            "%env NBDDP_DEBUG=1\nget_ipython().run_cell_magic('ddp', '-n 2', '1 / 0')"
        ).stderr.splitlines()
        assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} nbddp (kernel|rank [01]): ", line) for line in lines)
        states = [line.split()[-1] for line in lines if "the group is" in line]
        assert states == ["READY", "FAULTED", "RECOVERING", "READY"] and any("nbddp rank 1: " in line for line in lines)
        notebook.run("import logging\nlogging.getLogger('nbddp').addHandler(logging.FileHandler('log'))")
        assert notebook.run("%%ddp\npass").stderr == "" and "is Execute" in (notebook.folder / "log").read_text()
    finally:
        notebook.run("%env NBDDP_DEBUG=0\n__import__('logging').getLogger('nbddp').handlers.clear()")
    assert notebook.run("%%ddp\npass").stderr == ""
