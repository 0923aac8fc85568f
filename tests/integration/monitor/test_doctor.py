"""The doctor names each planted mistake, in real ranks and in the kernel, and says nothing of correct programs."""

import pytest
from doctor_programs import CORRECT, MISTAKES, SETUP


@pytest.fixture
def clinic(notebook):
    notebook.run(SETUP)
    return notebook


def codes(notebook):
    assert "not examined" not in notebook.run("%ddp doctor").stdout
    return notebook.value("[each.code for each in nbddp.findings()]")


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_once_with_its_numbers_and_its_fix(clinic, name):
    expected, words, cell = MISTAKES[name]
    result = clinic.start(f"%%ddp -n 2\n{cell}").finish()
    assert result.error == ("RankTimeout" if expected == "uneven-batches" else None), result.traceback
    assert codes(clinic) == expected.split()
    message = clinic.value("nbddp.findings()[0].message")
    assert all(each in message for each in words), message
    assert message.splitlines()[-1].startswith("Fix: ") and result.stderr.count(message) == 1


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_raises_nothing(clinic, name):
    result = clinic.run(f"%%ddp -n 2\n{CORRECT[name]}")
    assert codes(clinic) == [] and "nbddp doctor" not in result.stderr, result.stderr


def test_the_summary_and_the_magic_state_each_loaders_coverage(clinic):
    result = clinic.run("""
        %%ddp -n 2
        loader, valid, part = sharded(data), DataLoader(odd, 10), sharded(data, 10)
        train(loader); evaluate(valid); list(zip(range(3), part));
    """)
    coverage = [
        "loader: 1,000 samples: 1,000 read, 0 twice, 0 missed; 5 batches on each rank",
        "valid: 101 samples: 101 read, 101 twice, 0 missed; 11 batches on each rank",
        "part: 1,000 samples: 60 read, 0 twice; left after 3 batches on each rank",
    ]
    assert set(coverage) < set(result.displays[0]["text/plain"].splitlines())
    assert clinic.run("%ddp doctor").lines == ["The doctor found nothing wrong in the last run.", "", *coverage]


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


def test_findings_are_those_of_the_last_run(clinic):
    clinic.run("%%ddp -n 2\ntrain(DataLoader(data, 100))")
    clinic.run("next(iter(DataLoader(data)))")
    assert clinic.value("[(each.code, each.ranks) for each in nbddp.findings()]") == [("unsharded", (0, 1))]
    assert clinic.run("%ddp doctor").lines[0] == "unsharded (ranks 0 and 1)"
    clinic.run("%%ddp\ntrain(sharded(data))")
    assert codes(clinic) == []


def test_uneven_batches_are_named_in_the_dashboard_before_the_hang(clinic):
    cell = clinic.start("""
        %%ddp -n 2
        model, optimizer = new()
        for number, (x, y) in enumerate(DataLoader(Subset(data, [range(500), range(500, 900)][nbddp.rank()]), 100)):
            while number == 1 and not os.path.exists("go"): time.sleep(0.01)
            step(model, optimizer, x, y)
    """)
    cell.wait_until(lambda result: "uneven-batches" in "".join(result.widget_values))
    (clinic.folder / "go").touch()
    assert cell.finish().error == "RankTimeout"


def test_divergence_is_judged_when_a_cell_changes_a_model_on_any_rank(clinic):
    clinic.run("%%ddp -n 2\nmodel = nbddp.wrap(torch.nn.Linear(300, 300))")
    clinic.run("%%ddp --ranks 0\nmodel.module.weight.data.mul_(2);")
    assert codes(clinic) == ["diverged"]
    clinic.run("%%ddp\nprint(1)")
    assert codes(clinic) == []
    clinic.run("%%ddp\nmodel = nbddp.wrap(model.module)")
    assert codes(clinic) == []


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


def test_a_huge_dataset_is_followed_in_part(clinic):
    clinic.run("""
        %%ddp -n 2
        huge = range(5_000_000)
        order = torch.arange(5_000_000).chunk(2)[nbddp.rank()].split(500_000)
        class Huge(Dataset):
            def __len__(self): return 5_000_000
            def __getitem__(self, indices): return len(indices)
        loader = DataLoader(Huge(), None, sampler=order); list(loader);
    """)
    assert "5,000,000 samples: about 5,000,000 read, 0 twice, 0 missed" in clinic.run("%ddp doctor").stdout


def test_launch_is_examined_too(clinic):
    result = clinic.run("nbddp.launch(lambda: train(DataLoader(data, 100)));")
    assert codes(clinic) == ["unsharded"] and "rather than 5" in result.stderr


IN_THE_KERNEL = [
    "a NumPy generator in two workers",
    "an iterable read whole by every worker",
    "a change in the middle of an epoch",
    "a seed in each epoch",
    "slow starts",
]


@pytest.mark.parametrize("name", IN_THE_KERNEL)
def test_the_kernels_own_loaders_draw_a_warning_each_time(clinic, name):
    code, _, cell = MISTAKES[name]
    for _ in range(1 if name == "slow starts" else 2):
        result = clinic.run(cell)
        assert result.stderr.count(f"DoctorWarning: {code}: ") == 1 and not result.displays
        assert codes(clinic) == [code]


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
        assert "doctor" not in clinic.run("%%ddp -n 2\ntrain(DataLoader(data, 100))").stderr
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
        import gc, tracemalloc
        model, optimizer = new(wrap=False)
        loaders = [sharded(odd, 30), nbddp.DataLoader(odd, 30), sharded(odd, num_workers=1, persistent_workers=True)]
        def run(epochs):
            for epoch in range(epochs):
                for loader in (*loaders, DataLoader(odd, 60)):
                    for x, y in loader: step(model, optimizer, x, y)
                next(iter(loaders[0]))
            gc.collect()
            ours = tracemalloc.Filter(True, "*/nbddp/_monitor/*")
            return sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).statistics("filename"))
        tracemalloc.start()
        early, late = run(10), run(50)
        tracemalloc.stop(); del loaders
    """)
    assert all(late < early + 10_000 for early, late in clinic.by_rank("(early, late)"))
