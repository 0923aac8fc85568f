"""Whatever fails in watching, the user's loop gives the same results, and the user gets one line."""

import subprocess
import sys
import uuid

import pytest
from harness import eventually, run_python, shown

SETUP = """
import pkgutil, time, unittest.mock, weakref
from torch.utils.data import DataLoader, Dataset, Sampler
from tqdm import tqdm

def job(workers=0):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.arange(24.0).view(-1, 1) / 24
    loader = DataLoader(data, 2, num_workers=workers)
    for _ in tqdm(nbddp.progress(range(2)), mininterval=0, file=None if RANKS else __import__("io").StringIO()):
        for x in nbddp.progress(loader):
            loss = model(x).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            nbddp.log(loss=loss)
    return round(model.weight.item(), 6)

def broken(name, error=ZeroDivisionError("planted")):
    '''For a `with` block, or to `start`. The mock that it gives counts the calls.'''
    module, _, path = f"nbddp.{name}".partition(":")
    *owners, attribute = path.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}")
    return unittest.mock.patch.object(owner, attribute, side_effect=error)
"""
COLLECT = "_monitor.collect."
IN_ANY_PROCESS = [
    COLLECT + name
    for name in (
        "watched_epoch:prepare",
        "watched_epoch:WatchedEpoch.__init__",
        "watched_epoch:WatchedEpoch.before_batch",
        "watched_epoch:WatchedEpoch.after_batch",
        "watched_epoch:WatchedEpoch.close",
        "watched_epoch:WatchedEpoch.snapshot",
        "stock_loader:StockStats.__init__",
        "stock_loader:StockStats.take",
        "generator_checks:GeneratorCheck.__init__",
        "audits:Auditor.__init__",
        "audits:Auditor.note_batch",
        "audits:Auditor.note_loop_body",
        "audits:Auditor.send",
        "training:StepTracker.stepped",
        "training:StepTracker.add_to",
        "bars:Bar.__init__",
        "bars:Bar.show",
        "bars:Bar.close",
        "bars:Bar.snapshot",
        "vitals:gpu_memory",
    )
] + ["_monitor.metric_log:MetricLog._add"]
IN_RANKS = [COLLECT + name for name in ("tqdm_bars:_adopt", "tqdm_bars:_follow", "training:StepTracker.conclude")]
IN_THE_KERNEL = [
    "_monitor.aggregate.run:Run._take_in",
    "_monitor.aggregate.curves:Curve.add",
    "_monitor.aggregate.run:Run.snapshot",
    "_monitor.doctor.doctor:Doctor.add",
    "_monitor.doctor.doctor:Doctor.gathered",
    "_monitor.doctor.sharding:cover",
    "_ipython.dashboard.render:html",
]
FOR_THE_KERNELS_LOOPS = [f"_monitor.in_process:LocalRun.{name}" for name in ("__init__", "appeared", "catch_up", "end")]


@pytest.fixture
def kernel(notebook):
    notebook.run(SETUP + "RANKS = False\nexpected = job()")
    return notebook


def planted(name):
    """Each error has its own text, since a line that was given once is not given again."""
    return f"patch = broken({name!r}, ZeroDivisionError({uuid.uuid4().hex!r})); mock = patch.start()"


def assert_one_line(result, name):
    assert len(result.notes) == 1 and "Could not " in result.notes[0], (name, result.stderr)
    assert "ZeroDivisionError" in result.notes[0] and "Traceback" not in result.stderr, (name, result.stderr)


def test_an_error_at_any_entry_point_in_a_rank(kernel):
    kernel.run("%%ddp -n 2\nRANKS = True")
    for name in (*IN_ANY_PROCESS, *IN_RANKS):
        result = kernel.run(f"%%ddp\n{planted(name)}\nassert job() == expected")
        assert_one_line(result, name)
        # The cell that looks has guards of its own, and so may call it once more.
        assert all(calls <= 2 for calls in kernel.by_rank("(mock.call_count, patch.stop())[0]")), name
    assert "0 missed" in kernel.run("%%ddp\njob();").displays[0]["text/plain"]


def test_an_error_at_any_entry_point_in_the_kernels_own_loop(kernel):
    for name in (*IN_ANY_PROCESS, *IN_THE_KERNEL, *FOR_THE_KERNELS_LOOPS):
        try:
            result = kernel.run(f"{planted(name)}\nassert job() == expected")
        finally:
            calls = kernel.value("(mock.call_count, patch.stop())[0]")
        assert_one_line(result, name)
        assert calls <= 2, name
    assert not kernel.run("job();").notes
    assert eventually(lambda: "nbddp-view" not in kernel.value("str(__import__('threading').enumerate())"))


def test_an_error_in_aggregating_or_drawing_hides_neither_result_nor_error(kernel):
    kernel.run("%%ddp -n 2\nRANKS = True")
    for name in IN_THE_KERNEL:
        try:
            kernel.run(planted(name))
            result = kernel.run("%%ddp\njob() == expected")
            failure = kernel.fail("%%ddp\njob(); raise KeyError('mine')")
        finally:
            kernel.run("patch.stop()")
        assert_one_line(result, name)
        assert {"text/plain": "True"} in result.displays and "KeyError: 'mine'" in failure.traceback
        assert not any("application/vnd.jupyter.widget-view+json" in each for each in result.displays)


def test_a_failing_rule_costs_no_other_finding(kernel):
    kernel.run(planted("_monitor.doctor.sharding:duplicate_workers"))
    try:
        kernel.run("""
            sampler = torch.utils.data.DistributedSampler(range(50), 1, 0)
            for _ in range(2): list(DataLoader(sampler.dataset, sampler=sampler))
        """)
    finally:
        kernel.run("patch.stop()")
    assert kernel.value("[each.code for each in nbddp.findings()]") == ["same-order"]
    assert "The run was not examined: ZeroDivisionError" in kernel.run("%ddp doctor").stdout


@pytest.mark.parametrize(
    "name",
    [
        "generator_checks:GeneratorCheck.__init__",
        "generator_checks:GeneratorCheck.finish",
        "stock_workers:_Queues.stand_in",
        "staleness:Staleness.find",
        "stock_loader:StockStats.drew",
    ],
)
def test_an_error_around_stock_workers_costs_one_line_for_all_epochs(kernel, name):
    if sys.version_info >= (3, 14) or sys.platform != "linux":
        pytest.skip("workers that are not forked lack the planted error")
    try:
        assert_one_line(kernel.run(f"{planted(COLLECT + name)}\nassert job(workers=2) == expected"), name)
    finally:
        kernel.run("patch.stop()")


def test_an_interrupt_passes_the_guards(kernel):
    name = COLLECT + "audits:Auditor.note_batch"
    kernel.fail(f"with broken({name!r}, KeyboardInterrupt()): job()", "KeyboardInterrupt")


def test_the_stop_button_works_when_the_watching_has_failed(kernel):
    cell = kernel.start(f"""
        %%ddp -n 2
        model = nbddp.wrap(torch.nn.Linear(1, 1))
        optimizer, steps = torch.optim.SGD(model.parameters(), 0.01), 0
        with broken("{COLLECT}watched_epoch:prepare"), broken("{COLLECT}training:StepTracker.stepped"):
            numbers = iter(DataLoader(range(10**6)))
            for _ in numbers:
                model(torch.ones(1)).sum().backward(); optimizer.step()
                time.sleep(0.01 * (1 + nbddp.rank()))
                steps += 1
                if steps == 3: print("training")
    """).wait_for("training")
    kernel.interrupt()
    assert "All ranks stopped between the same two steps." in shown(cell.finish())
    assert kernel.by_rank("next(numbers).item() - steps") == [0, 0]


ODD = """
touched = []
class Touchy:
    def __getattribute__(self, name): touched.append(name); raise RuntimeError("touched")
class Net(torch.nn.Module):
    def __getattribute__(self, name):
        if name in ("training", "parameters", "named_parameters"): touched.append(name)
        return super().__getattribute__(name)
class Key:
    def __repr__(self): touched.append("repr"); return "key"
def scene():
    gone = torch.nn.Linear(1, 1)
    odd = dict(proxy=weakref.proxy(gone), touchy=Touchy(), net=Net(), loaders={Key(): DataLoader(range(4))})
    del gone
    globals().update(odd)
    try:
        touched.clear()
        for loader in [*odd["loaders"].values()]: list(loader)
        list(nbddp.progress(range(2)))
        return job() == expected, touched
    finally:
        for name in odd: del globals()[name]
print(scene())
"""


@pytest.mark.parametrize("where", ["%%ddp -n 2 --output rank0", ""], ids=["ranks", "kernel"])
def test_labelling_runs_no_code_of_the_variables(kernel, where):
    result = kernel.run(where + ODD)
    assert (result.lines, result.notes) == (["(True, [])"], [])


def test_objects_that_raise_when_looked_at_cost_a_line_each(kernel):
    result = kernel.run("""
        %%ddp -n 1
        class Shy(Sampler):
            def __iter__(self): return iter(range(4))
            def __getattr__(self, name): raise KeyError("no such thing")
        class Unreadable(float):
            def item(self): raise OverflowError("too much")
        shy = DataLoader(range(4), sampler=Shy())
        for _ in range(2):
            for x in shy: nbddp.log(bad=Unreadable()); nbddp.log(good=x)
        print([each["good"] for each in nbddp.history()])
    """)
    assert result.lines == ["[0, 1, 2, 3, 0, 1, 2, 3]"]
    assert [note.partition(" (")[0] for note in result.notes] == ["Could not examine `shy`", "Could not log `bad`"]
    assert "`shy` was not examined: KeyError" in kernel.run("%ddp doctor").stdout


def test_a_script_goes_on(tmp_path):
    (tmp_path / "script.py").write_text(
        "import nbddp, torch\nfrom nbddp._monitor.aggregate import text\ntext.lines = None\n"
        "print([x.item() for x in nbddp.progress(torch.utils.data.DataLoader(range(3)))])"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "[0, 1, 2]\n")
    (line,) = done.stderr.splitlines()
    assert line.startswith("nbddp: Could not draw the progress")


def test_a_failing_hook_breaks_no_import(tmp_path):
    code = """
        import nbddp
        from nbddp._monitor.collect import hooks, tqdm_bars
        hooks._watch_torch = tqdm_bars._watch_tqdm = None
        nbddp.log(n=1); tqdm_bars.adopt_tqdm()
        import torch, tqdm
        print(len(list(tqdm.tqdm(torch.utils.data.DataLoader(range(3))))))
    """
    assert run_python(tmp_path, code) == "3\n"
