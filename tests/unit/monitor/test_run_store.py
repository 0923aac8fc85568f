"""Which runs are kept, and which of them is the latest."""

import gc
import weakref
from array import array

import pytest

from nbddp._monitor.aggregate import kept_runs, run_table
from nbddp._monitor.aggregate.run import Run
from nbddp._monitor.reports import Report
from nbddp.errors import OptionError


@pytest.fixture
def store():
    return kept_runs.RunStore()


def begin(store, steps=0, name=None, metric="loss", **options):
    kept = kept_runs.KeptRun(Run({0: ""}, 1), name, **options)
    store.begin(kept)
    if steps:
        rows = array("d", [value for step in range(steps) for value in (step, 1 / (1 + step))])
        kept.run.hear(0, Report(tables={((metric, float),): rows}))
    return kept


def end(store, kept, error=None):
    kept.run.conclude()
    store.end(kept, error)
    return kept


def run(store, *arguments, error=None, **options):
    return end(store, begin(store, *arguments, **options), error)


def latest(store):
    return store.latest(), store.latest_logged(), store.latest_examined()


@pytest.mark.parametrize("name", ["3", "1e-3", "-1", "nan", "", " a", "-a", "a\nb", "a" * 61])
def test_a_name_that_could_not_be_asked_for_is_refused(name):
    with pytest.raises(OptionError):
        kept_runs.check_name(name)


def test_a_name_that_is_used_again_means_the_latest_and_the_earlier_keeps_its_number(store):
    kept_runs.check_name(name := "lr=0.1, größer")
    first, _, second = run(store, 5, name), run(store), run(store, 1, name)
    assert (store.find(1), store.find("2"), store.find(name)) == (first, second, second)
    assert len(first.records()) == 5 and "A name stands for the latest" in run_table.table(store.all(), 0)
    with pytest.raises(OptionError, match=rf"There is no run `3`. The runs are 2 \({name}\) and 1 "):
        store.find(3)


def test_nothing_that_happens_during_a_background_run_or_does_no_work_takes_its_place(store):
    run(store, 5)
    background = begin(store, in_background=True)
    assert latest(store) == (background,) * 3 and background.records() == []
    background.run.hear(0, Report(tables={(("loss", float),): array("d", [0, 1])}))
    run(store, 3)
    assert latest(store) == (background,) * 3 and len(background.records()) == 1
    end(store, background)
    run(store)
    run(store, error=ValueError())
    assert latest(store) == (background,) * 3
    later = run(store, 2)
    assert latest(store) == (later,) * 3
    idle = run(store)
    assert latest(store) == (later, later, idle)


def test_the_recent_curves_of_the_same_name_are_overlaid(store):
    for steps, metric in [(5, "loss")] * 4 + [(5, "other"), (1, "loss")]:
        run(store, steps, metric=metric)
    store.notice(live := begin(store, 2))
    run(store, 5)
    assert [label for label, _ in store.earlier(live, live.snapshot())] == ["run 4", "run 3", "run 2"]


def test_beyond_the_memory_limit_the_largest_run_loses_its_records_and_says_so(store, monkeypatch):
    small, large = run(store, 100), run(store, 100_000, "large")
    monkeypatch.setattr(kept_runs, "MOST_BYTES", 10**6)
    run(store, error=ValueError())
    assert len(large.records()) == 100_000
    run(store, 1)
    with pytest.raises(OptionError, match=r"The records of run 2 \(large\) were dropped"):
        large.records()
    assert len(small.records()) == 100 and large.snapshot().curves[0].step == 99_999
    assert small.nbytes + large.nbytes < 10**6 and "are left of: 2." in run_table.table(store.all(), store.dropped)


def test_a_flood_of_errors_pushes_out_no_run_that_trained(store, monkeypatch):
    monkeypatch.setattr(kept_runs, "MOST_RUNS", 5)
    run(store, 5), run(store, 5)
    for _ in range(10):
        run(store, error=ValueError())
    assert [kept.number for kept in store.all()] == [1, 2, 10, 11, 12] and store.dropped == 7
    with pytest.raises(OptionError, match="Run 3 was dropped"):
        store.find(3)


def test_a_kept_error_holds_no_frame_and_no_object(store):
    class Model:
        pass

    def train(model):
        raise ValueError("diverged", model)

    alive = weakref.ref(model := Model())
    try:
        train(model)
    except ValueError as error:
        kept = run(store, error=error)
    del model
    gc.collect(0)
    assert alive() is None and "in train" in kept.error and kept.state == "failed"
