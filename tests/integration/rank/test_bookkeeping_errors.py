"""Whatever goes wrong in a rank's bookkeeping, the rank lives, the cell ends, and the user gets one line."""

import pytest

BREAK = """
def sabotage(path, name):
    from nbddp._rank import server
    owner = eval(path, vars(server))
    stock = getattr(owner, name)
    def broken(*args, **kwargs):
        setattr(owner, name, stock)
        raise ReferenceError(f"planted in {path}.{name}")
    setattr(owner, name, broken)
"""
STEPS = [
    "Releaser.begin",
    "QueuedSteps.begin",
    "StepBoundaries.begin",
    "classes.set_scope",
    "cell_state.enter",
    "crashes.mark",
    "Recovery.begin",
    "Reporter.begin",
    "Variables.note_bindings",
    "Variables.take_assigned",
    "assignments.take",
    "Reporter.pause",
    "Capture.finish",
    "Reporter.conclude",
    "ProcessGroups.end_cell",
    "Variables.tidy",
    "user_modules.imported_files",
    "PositionTracker.collectives",
    "spoiled.names",
    "cell_state.take_reports",
]


def test_an_error_in_any_step_around_a_cell_costs_one_line(notebook):
    notebook.run(BREAK)
    notebook.run("%%ddp -n 2\nkept = 7")
    for step in STEPS:
        results = [notebook.run(f"%%ddp\nsabotage(*{step.split('.')})"), notebook.run("%%ddp\nkept")]
        notes = [note for result in results for note in result.notes]
        assert len(notes) == 1 and notes[0].startswith("Could not") and f"planted in {step}" in notes[0], step
    assert notebook.by_rank("nbddp.reduce(kept)") == [14, 14]


@pytest.mark.parametrize("step", ["failures.describe", "Releaser.is_settled", "QueuedSteps.drop_partial_state"])
def test_an_error_while_a_failure_is_handled_does_not_hide_it(notebook, step):
    notebook.run(BREAK)
    result = notebook.fail(f"%%ddp -n 1\nsabotage(*{step.split('.')})\nraise KeyError")
    assert "KeyError" in result.traceback and f"planted in {step}" in result.stderr
    assert notebook.by_rank("1") == [1]


def test_a_dead_proxy_in_a_variable_harms_nothing(notebook):
    notebook.run("%%ddp -n 2\nimport weakref\nm = torch.nn.Linear(1, 1); p = weakref.proxy(m); del m")
    notebook.run("%%ddp\nmodel = nbddp.wrap(torch.nn.Linear(1, 1))\nsgd = torch.optim.SGD(model.parameters())")
    result = notebook.fail("%%ddp\nmodel(torch.ones(1)).backward()\n1 / nbddp.rank()\nsgd.step()")
    assert "`model` a step apart" in result.traceback and notebook.by_rank("nbddp.reduce(1)") == [2, 2]


def test_errors_in_the_hooks_on_steps_and_wrappers_stay_out_of_the_loop(notebook):
    result = notebook.run("""
        %%ddp -n 1
        from nbddp import _model_registry, _step_hooks
        hooks = _step_hooks.step_hooks()
        for listeners in (hooks.on_call, hooks.on_update, hooks.on_end): listeners.insert(0, lambda optimizer: 1 / 0)
        _model_registry.WrappedModel = None
        model = nbddp.wrap(torch.nn.Linear(1, 1))
        sgd = torch.optim.SGD(model.parameters())
        for _ in range(3): model(torch.ones(1)).backward(); sgd.step()
    """)
    assert [note.partition(" (")[0] for note in result.notes] == [
        "Could not keep track of a wrapped model",
        "Could not keep track of an optimizer's step",
    ]


def test_a_signals_handler_that_raises_between_cells_ends_no_rank(notebook):
    notebook.run("%%ddp -n 1\nimport os, signal\nsignal.signal(signal.SIGUSR1, lambda *_: 1 / 0);")
    notebook.run(f"import os, signal\nos.kill({notebook.by_rank('os.getpid()')[0]}, signal.SIGUSR1)")
    notebook.start("%%ddp\npass").finish()  # The signal may yet arrive in this one.
    assert notebook.by_rank("1") == [1]
