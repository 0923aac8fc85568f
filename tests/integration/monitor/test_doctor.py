"""The doctor in the kernel, in groups of other sizes and at work unnoticed. Its rules are in test_doctor_rules.py."""

import contextlib
import textwrap

import pytest
from doctor_programs import MISTAKES, SETUP, codes, told


@pytest.fixture
def clinic(notebook):
    notebook.run(SETUP)
    return notebook


@contextlib.contextmanager
def thresholds(notebook, **seconds):
    """Shorter ones, for the rules about speed. The unit tests have the real ones."""
    notebook.run(
        f"import unittest.mock as _mock\n_patch = _mock.patch.multiple('nbddp._monitor.doctor.workers', **{seconds})"
    )
    notebook.run("_patch.start();")
    try:
        yield
    finally:
        notebook.run("_patch.stop();")


@pytest.mark.parametrize("place", ["lengths", "digests", "training"])
def test_an_error_from_a_signals_handler_is_not_lost_while_a_loop_is_watched(clinic, place):
    result = clinic.fail(f"""
        %%ddp -n 1
        import signal, sys
        def on_alarm(*_): raise TimeoutError("time is up")
        signal.signal(signal.SIGALRM, on_alarm)

        class Rows(Dataset):
            def __len__(self):
                if "{place}" == "lengths" and sys._getframe(1).f_globals["__name__"].endswith(".lengths"):
                    signal.raise_signal(signal.SIGALRM)
                return 4
            def __getitem__(self, index): return X[index], Y[index]

        def strike(frame, event, _):
            name = frame.f_globals.get("__name__")
            if name == "nbddp._monitor.collect.{place}" and frame.f_code.co_name in ("of_batch", "stepped"):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGALRM)

        sys.setprofile(strike)
        stream = torch.utils.data.datapipes.iter.IterableWrapper([(X[0], Y[0])])
        train(DataLoader(stream if "{place}" == "digests" else Rows(), 2))
    """)
    assert "time is up" in result.traceback


def test_teams_are_told_apart(clinic):
    """Ranks 0 and 2 train one model, and 1 and 3 another, as the stages of a pipeline do."""
    cell = """
        %%ddp -n 4
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        model = nbddp.wrap(torch.nn.Linear(4, 1), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x, y in DataLoader(data, 100, sampler=DistributedSampler(data, 2, PART)): step(model, optimizer, x, y)
    """
    clinic.run(cell.replace("PART", "nbddp.rank() // 2"))
    assert codes(clinic) == []
    clinic.run(cell.replace("PART", "nbddp.rank() % 2"))
    assert codes(clinic) == ["unsharded"]


def test_launch_is_examined_too(clinic):
    result = clinic.run("nbddp.launch(lambda: train(DataLoader(data, 100)));")
    assert codes(clinic) == ["unsharded"] and "rather than 5" in told(result)


IN_THE_KERNEL = [
    "a NumPy generator in two workers",
    "an iterable read whole by every worker",
    "a change in the middle of an epoch",
    "a seed in each epoch",
]


@pytest.mark.parametrize("name", IN_THE_KERNEL)
def test_the_kernels_own_loaders_draw_a_warning_each_time(clinic, name):
    code, _, cell = MISTAKES[name]
    for _ in range(2):
        result = clinic.run(cell)
        assert result.stderr.count(f"DoctorWarning: {code}: ") == 1 and not result.displays
        assert codes(clinic) == [code]


def test_slow_starts_are_named_until_the_workers_persist(clinic):
    make = "DataLoader(data, 500, num_workers=1, worker_init_fn=lambda _: time.sleep(0.3), persistent_workers={})"
    with thresholds(clinic, SLOW_START_SECONDS=0.25):
        result = clinic.run(f"for _ in range(2): list({make.format(False)})")
        assert codes(clinic) == ["slow-worker-start"] and result.stderr.count("DoctorWarning: slow-worker-start") == 1
        assert (
            "outside the loop over epochs, with `persistent_workers=True` or as a `nbddp.DataLoader`" in result.stderr
        )
        for fixed in (make.format(True), f"nbddp.{make.format(False)}"):
            clinic.run(f"loader = {fixed}\nfor _ in range(3): list(loader)\ndel loader")
            assert codes(clinic) == []


def test_slow_samples_are_named_until_there_are_workers(clinic):
    cell = """
        %%ddp -n 1
        class Slow(Dataset):
            def __len__(self): return 6
            def __getitem__(self, index): time.sleep(0.3); return index
        for _ in DataLoader(Slow(), num_workers=0): time.sleep(0.15)
    """
    with thresholds(clinic, LONG_RUN_SECONDS=1):
        result = clinic.run(cell)
        assert codes(clinic) == ["data-bound"] and "no workers.\nFix: `num_workers=2`" in told(result)
        clinic.run(cell.replace("num_workers=0", "num_workers=2"))
        assert codes(clinic) == []


def test_ignoring_in_the_kernel_holds_for_its_loops_for_cells_and_for_launch(clinic):
    mistake, in_ranks = MISTAKES["a seed in each epoch"][2], "train(DataLoader(data, 100))"
    result = clinic.run(f"def mistake():{textwrap.indent(mistake, ' ')}\nwith nbddp.ignore('same-order'): mistake()")
    assert not result.stderr and codes(clinic) == []
    assert "doctor" not in told(clinic.run(f"with nbddp.ignore('unsharded'): nbddp.launch(lambda: {in_ranks})"))
    assert not clinic.run("held = nbddp.ignore('unsharded', 'same-order'); held").displays
    try:
        for cell in ("mistake()", f"%%ddp -n 2\n{in_ranks}"):
            assert not (result := clinic.run(cell)).stderr and "doctor" not in told(result) and codes(clinic) == []
        assert "Found, but silenced by nbddp.ignore: unsharded" in clinic.run("%ddp doctor").lines
    finally:
        clinic.run("with held: pass")
    assert "DoctorWarning: same-order" in clinic.run("mistake()").stderr


def test_an_endless_dataset_with_a_generator_is_named_while_the_loop_runs(clinic):
    result = clinic.run("""
        import warnings
        class Endless(IterableDataset):
            def __init__(self): self.rng = np.random.default_rng()
            def __iter__(self):
                while True: yield self.rng.random()
        with warnings.catch_warnings():
            warnings.simplefilter("error", nbddp.DoctorWarning)
            try:
                for _ in DataLoader(Endless(), 4, num_workers=2): pass
            except nbddp.DoctorWarning as warning:
                print(warning)
    """)
    assert result.stdout.startswith("cloned-rng: Workers 0 and 1") and "`dataset.rng`" in result.stdout


def test_a_kernel_optimizer_is_stale_after_its_model_was_pulled(clinic):
    clinic.run("model, optimizer = new()")
    clinic.run("%%ddp -n 2 -o model\nmodel = nbddp.wrap(model)")
    result = clinic.run("for x, y in DataLoader(data, 100): step(model, optimizer, x, y)")
    assert "DoctorWarning: stale-optimizer" in result.stderr


def test_correct_work_in_the_kernel_draws_nothing(clinic):
    result = clinic.run("""
        train(DataLoader(Noisy(), 8, shuffle=True, num_workers=2), 2)
        for _ in range(2): evaluate(DataLoader(Noisy(np.random.default_rng(0)), 8, num_workers=1))
    """)
    more = clinic.run("""
        for _ in range(2): torch.manual_seed(0); list(DataLoader(Noisy(), 8, shuffle=True))
        for rank in range(2): list(DataLoader(data, 100, sampler=DistributedSampler(data, 4, rank)))
    """)
    assert "DoctorWarning" not in result.stderr + more.stderr


def test_it_can_be_turned_off(clinic):
    try:
        clinic.run("%env NBDDP_DOCTOR=0")
        assert "doctor" not in told(clinic.run("%%ddp -n 2\ntrain(DataLoader(data, 100))"))
        assert "Doctor" not in clinic.run(MISTAKES["a NumPy generator in two workers"][2]).stderr
        assert clinic.run("%ddp doctor").lines == ["The doctor is off, since NBDDP_DOCTOR is 0."]
        clinic.run("%env NBDDP_DOCTOR=maybe")
        assert "NBDDP_DOCTOR is 'maybe'" in clinic.fail("%%ddp\npass", "NbddpError").traceback
    finally:
        clinic.run("del os.environ['NBDDP_DOCTOR']")


JOB = """
def job(workers, kind):
    import hashlib, pickle
    rank = nbddp.rank()
    torch.manual_seed(rank); np.random.seed(rank); random.seed(rank)
    class Counted(Noisy):
        reads = 0
        def __getitem__(self, index):
            self.reads += 1
            x, y = super().__getitem__(index)
            return x + torch.rand(4) + random.random() + np.random.rand(), y
    counted = Counted(np.random.default_rng(rank))
    loader = sharded(counted, 8, num_workers=workers) if kind == "stock" else nbddp.DataLoader(counted, 8, True, seed=1)
    model = nbddp.wrap(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for x, y in loader: step(model, optimizer, x, y)
    states = [torch.rand(1).item(), np.random.rand(), random.random(), counted.rng.random()]
    weights = [weight.detach().numpy().tobytes() for weight in model.parameters()]
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    return hashlib.sha256(pickle.dumps((states, weights))).hexdigest(), counted.reads, collectives
def jobs(): return [job(0, "stock"), job(2, "stock"), job(0, "ours")]
"""


def test_observing_changes_no_weight_no_random_state_and_no_count(clinic):
    clinic.run(JOB)
    clinic.run("watched = nbddp.launch(jobs)")
    clinic.run("""
        def unwatched_jobs():
            from nbddp._monitor import current
            from nbddp._monitor.collect import hooks
            hooks.uninstall(); current.get_observation = None
            return jobs()
        unwatched = nbddp.launch(unwatched_jobs)
    """)
    assert clinic.value("watched") == clinic.value("unwatched")


UNTOUCHED = """
import collections.abc
touched = []
class Counting(IterableDataset):
    def __iter__(self): return iter(range(4))
    def __len__(self): touched.append("stream"); return 4
class Buckets(Sampler):
    def batches(self): touched.append("sampler"); return [[0, 1], [2, 3]]
    def __iter__(self): return iter([[0, 1], [2, 3]])
    def __len__(self): return len(self.batches())
class Lazy(collections.abc.Mapping):
    def __getitem__(self, key): touched.append("batch")
    def __iter__(self): return iter("ab")
    def __len__(self): return 2
for _ in DataLoader(Counting(), 2, collate_fn=lambda _: Lazy()): pass
for _ in DataLoader(range(4), batch_sampler=Buckets()): pass
print(touched)
"""


@pytest.mark.parametrize("where", ["%%ddp -n 2 --output rank0", ""], ids=["ranks", "kernel"])
def test_nothing_of_the_users_runs_that_a_stock_loop_would_not_run(clinic, where):
    assert clinic.run(where + UNTOUCHED).lines == ["[]"]


def test_the_compiler_does_not_trace_the_watching(clinic):
    result = clinic.run("""
        %%ddp -n 1
        model, optimizer = new(wrap=False)
        traced = []
        def backend(graph, inputs):
            traced.extend(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
            return graph
        @torch.compile(backend=backend)
        def epoch(loader):
            for x, y in loader: step(model, optimizer, x, y); nbddp.log(total=x.sum())
        epoch(DataLoader(data, 250))
        print(bool(traced), [each for each in traced if "_monitor" in each], len(nbddp.history()))
    """)
    assert result.lines == ["True [] 4"] and "_monitor" not in result.stderr


def test_its_memory_does_not_grow_with_the_run(clinic):
    clinic.run("""
        %%ddp -n 2
        import gc, sys, tracemalloc
        model, optimizer = new(wrap=False)
        loaders = [sharded(odd, 30), nbddp.DataLoader(odd, 30), sharded(odd, num_workers=1, persistent_workers=True)]
        def run(epochs):
            for epoch in range(epochs):
                for loader in (*loaders, DataLoader(odd, 60)):
                    for x, y in loader: step(model, optimizer, x, y)
                next(iter(loaders[0]))
            # Python's cache of attributes keeps up to 4,096 names alive, and ast's visitors make theirs anew.
            gc.collect(); sys._clear_type_cache()
            ours = tracemalloc.Filter(True, "*/nbddp/_monitor/*")
            return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).statistics("filename"))
        tracemalloc.start()
        # The least of several, since a report may be on its way.
        early, _, late = run(10), run(26), min(run(1) for _ in range(4))
        tracemalloc.stop(); del loaders
    """)
    assert all(late < early + 6_000 for early, late in clinic.by_rank("(early, late)"))
