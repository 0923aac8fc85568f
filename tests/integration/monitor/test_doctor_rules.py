"""The doctor names each planted mistake, its fixes work, and it says nothing of correct programs.

These many short cells share a kernel and a group of their own, since starting ranks takes longer than most of them.
"""

import contextlib
import re

import pytest
from doctor_programs import CORRECT, CORRECT_WITH_TRANSFORMERS, FIXES, MISTAKES, SETUP, codes, told
from harness import EXHAUSTIVE, Notebook, strays

from nbddp._monitor.doctor.doctor import CODES

FORGET = """
def forget():
    for name in [name for name in globals() if name not in KEPT and name[0] != "_"]: del globals()[name]
    for seed in (torch.manual_seed, np.random.seed, random.seed): seed(100 + nbddp.rank())
KEPT = {*globals(), "KEPT"}
"""
PROGRAMS = CORRECT | (CORRECT_WITH_TRANSFORMERS if EXHAUSTIVE else {})


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("doctor"))) as notebook:
        notebook.run(f"%load_ext nbddp\nimport nbddp, torch, numpy as np{SETUP}{FORGET}%ddp start -n 2")
        yield notebook
        notebook.run("%ddp stop")
    assert not strays()


@pytest.fixture(autouse=True)
def no_process_left_behind():
    """The ranks go on to the next test, so `running` checks for that."""


@pytest.fixture
def ranks(running):
    running.run("%%ddp\nforget()")
    return running


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_once_with_its_numbers_and_with_fixes_that_work(ranks, name):
    expected, words, cell = MISTAKES[name]
    result = ranks.start(f"%%ddp\n{cell}").finish()
    assert result.error == ("RankTimeout" if expected == "uneven-batches" else None), result.traceback
    assert codes(ranks) == expected.split(), result.stderr
    message = ranks.value("nbddp.findings()[0].message")
    assert all(each in message for each in words), message
    assert message.splitlines()[-1].startswith("Fix: ") and told(result).count(message) == 1
    for advice, replacements in FIXES.get(name, {}).items():
        assert advice in message.splitlines()[-1] and all(old in cell for old in replacements)
        fixed = re.sub("|".join(map(re.escape, replacements)), lambda old: replacements[old[0]], cell)  # noqa: B023
        ranks.run("%%ddp\nforget()")
        assert "nbddp doctor" not in told(ranks.run(f"%%ddp\n{fixed}")) and codes(ranks) == [], fixed


def test_a_fix_is_tried_for_every_code():
    elsewhere = {"slow-worker-start", "data-bound", "wrong-device"}  # In test_doctor.py and test_gpu_monitor.py.
    assert {MISTAKES[name][0] for name in FIXES} == CODES - elsewhere


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_correct_program_raises_nothing(ranks, name):
    result = ranks.run(f"%%ddp\n{PROGRAMS[name]}")
    assert codes(ranks) == [] and "nbddp doctor" not in told(result), told(result)


def test_the_summary_and_the_magic_state_each_loaders_coverage(ranks):
    result = ranks.run("""
        %%ddp
        loader, valid, part = sharded(data), DataLoader(odd, 10), sharded(data, 10)
        train(loader); evaluate(valid); list(zip(range(3), part));
    """)
    coverage = [
        "loader: 1,000 samples: 1,000 read, 0 twice, 0 missed; 5 batches on each rank",
        "valid: 101 samples: 101 read, 101 twice, 0 missed; 11 batches on each rank",
        "part: 1,000 samples: 60 read, 0 twice; left after 3 batches on each rank",
    ]
    assert set(coverage) < set(result.displays[0]["text/plain"].splitlines())
    assert ranks.run("%ddp doctor").lines == ["The doctor found nothing wrong in the last run.", "", *coverage]


def test_the_summary_counts_samples_and_not_indices_where_the_orders_differ(ranks):
    result = ranks.run("""
        %%ddp
        mine, more = list(range(200)), list(range(5000)); random.shuffle(mine); random.shuffle(more)
        loader, long = nbddp.DataLoader(mine, 10), sharded(more, 500)
        read = torch.cat(list(loader)).tolist(); list(long);
    """)
    one, other = map(set, ranks.by_rank("read"))
    read, twice = len(one | other), len(one & other)
    assert read < 200 and {
        f"loader: 200 samples in an order that differs by rank: {read} read, {twice} twice, {200 - read} missed; "
        "10 batches on each rank",
        "long: 5,000 samples read in an order that differs by rank, so repeats and misses are not counted; "
        "5 batches on each rank",
    } < set(result.displays[0]["text/plain"].splitlines())


def test_a_huge_dataset_is_followed_in_part(ranks):
    ranks.run("""
        %%ddp
        order = torch.arange(2_500_000).chunk(2)[nbddp.rank()].split(250_000)
        class Huge(Dataset):
            def __len__(self): return 2_500_000
            def __getitem__(self, indices): return len(indices)
        loader = DataLoader(Huge(), None, sampler=order); list(loader);
    """)
    assert "2,500,000 samples: about 2,500,000 read, 0 twice, 0 missed" in ranks.run("%ddp doctor").stdout


def test_findings_are_those_of_the_last_run(ranks):
    ranks.run("%%ddp\ntrain(DataLoader(data, 100))")
    ranks.run("next(iter(DataLoader(data)))")
    assert ranks.value("[(each.code, each.ranks) for each in nbddp.findings()]") == [("unsharded", (0, 1))]
    assert ranks.run("%ddp doctor").lines[0] == "unsharded (ranks 0 and 1)"
    ranks.run("%%ddp\ntrain(sharded(data))")
    assert codes(ranks) == []


def test_uneven_batches_are_named_in_the_dashboard_before_the_hang(ranks):
    cell = ranks.start("""
        %%ddp
        model, optimizer = new()
        for number, (x, y) in enumerate(DataLoader(Subset(data, [range(500), range(500, 900)][nbddp.rank()]), 100)):
            while number == 1 and not os.path.exists("go"): time.sleep(0.01)
            step(model, optimizer, x, y)
    """)
    cell.wait_until(lambda result: "uneven-batches" in "".join(result.widget_values))
    (ranks.folder / "go").touch()
    assert cell.finish().error == "RankTimeout"


def test_divergence_is_judged_when_a_cell_changes_a_model_on_any_rank(ranks):
    ranks.run("%%ddp\nmodel = nbddp.wrap(torch.nn.Linear(300, 300))")
    ranks.run("%%ddp --ranks 0\nmodel.module.weight.data.mul_(2);")
    assert codes(ranks) == ["diverged"]
    ranks.run("%%ddp\nprint(1)")
    assert codes(ranks) == []
    ranks.run("%%ddp\nmodel = nbddp.wrap(model.module)")
    assert codes(ranks) == []


@pytest.mark.parametrize(
    ("earlier", "inputs", "wrap"),
    [
        ("config = {'scale': 1 + nbddp.rank()}", "x * config['scale'], y", False),
        ("drop = torch.nn.Sequential(torch.nn.Dropout(0.1 * nbddp.rank()))", "drop(x), y", False),
        ("part = slice(nbddp.rank(), None, 2)", "x[part], y[part]", True),
    ],
    ids=["a setting", "a layer", "a slice"],
)
def test_what_an_earlier_cell_made_differ_by_rank_counts(ranks, earlier, inputs, wrap):
    cell = f"%%ddp\nmodel, optimizer = new({wrap})\nfor x, y in DataLoader(data, 100): step(model, optimizer, {inputs})"
    ranks.run(f"%%ddp\n{earlier}")
    ranks.run(cell)
    assert codes(ranks) == []
    ranks.run(f"%%ddp\n{earlier.replace('nbddp.rank()', '1')}")
    ranks.run(cell)
    assert codes(ranks) == ["unsharded" if wrap else "unsynced"]


def test_a_padded_pass_that_is_gathered_with_its_loader_draws_nothing(ranks):
    ranks.run("""
        %%ddp
        gathered, other = sharded(odd, 10), sharded(odd, 20)
        results = [y for x, y in gathered], [y for x, y in other]
        if not results: nbddp.gather(results[0], gathered), nbddp.gather(results[1]), torch.gather(X, 0, other)
    """)
    assert ranks.value("[(each.code, '`other`' in each.message) for each in nbddp.findings()]") == [("padded", True)]


@pytest.mark.parametrize("place", ["note_batch", "_in_root"])
def test_an_interrupt_in_the_doctors_own_records_is_no_missed_sample(ranks, place):
    ranks.fail(
        f"""
        %%ddp
        import sys
        def strike(frame, event, _):
            if frame.f_code.co_name == "{place}": raise KeyboardInterrupt
        for number, _ in enumerate(sharded(data, 50)):
            if number == 8: sys.setprofile(strike)
        """
    )
    assert codes(ranks) == []


def test_an_epoch_that_goes_on_after_an_interrupt_is_no_missed_sample(ranks):
    ranks.run("%%ddp\nloader = sharded(data); batches = iter(loader)\nfor _ in range(1 + nbddp.rank()): next(batches)")
    ranks.run("%%ddp\nlist(batches); list(loader);")
    assert codes(ranks) == []
    ranks.run("%%ddp\nbatches = iter(loader)\nfor _ in zip(range(4 + 2 * nbddp.rank()), batches): pass")
    ranks.run("%%ddp\nlist(batches)\nfor epoch in range(3): loader.sampler.set_epoch(epoch); list(loader)")
    assert codes(ranks) == []


def test_ranks_that_catch_an_interrupt_in_different_epochs_have_missed_no_sample(ranks):
    cell = ranks.start("""
        %%ddp
        loader, epochs = sharded(data), itertools.count()
        try:
            for _ in range(1 + 2 * nbddp.rank()): loader.sampler.set_epoch(next(epochs)); list(loader)
            dist.barrier(); print("waiting")
            for _ in nbddp.progress(itertools.count()): time.sleep(0.01)
        except KeyboardInterrupt:
            pass
    """).wait_until(lambda result: "waiting" in result.stdout)
    ranks.interrupt()
    cell.finish()
    assert codes(ranks) == []


def test_ranks_that_left_different_epochs_early_are_not_compared_across_epochs(ranks):
    ranks.run("""
        %%ddp
        loader = sharded(data)
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            list(itertools.islice(loader, 4 if epoch == nbddp.rank() else None))
    """)
    assert codes(ranks) == []


def test_ignoring_in_a_rank_holds_for_a_block_or_from_then_on(ranks):
    ranks.run("""
        %%ddp
        inside, outside = sharded(odd, 10), sharded(odd, 20)
        with nbddp.ignore("padded", "unsynced"): train(sharded(data), wrap=False); evaluate(inside)
        evaluate(outside)
    """)
    assert ranks.value("[(each.code, '`outside`' in each.message) for each in nbddp.findings()]") == [("padded", True)]
    ranks.run("%%ddp --ranks 1\nheld = nbddp.ignore('padded')")
    try:
        assert "doctor" not in told(ranks.run("%%ddp\nevaluate(outside)")) and codes(ranks) == []
        ranks.run("%%ddp\nwith nbddp.ignore('padded'): pass\nevaluate(outside); train(DataLoader(data, 100))")
        assert codes(ranks) == ["unsharded"]
    finally:
        ranks.run("%%ddp --ranks 1\nwith held: pass")
    ranks.run("%%ddp\nevaluate(outside)")
    assert codes(ranks) == ["padded"]
