"""Bars and states show what happened, whatever way a loop or a rank ended."""

import contextlib
import re

import pytest

from nbddp._ipython.dashboard import render
from nbddp._monitor import api, current
from nbddp._monitor.aggregate.run import Run
from nbddp._monitor.collect.observation import Observation
from nbddp._monitor.doctor.case import Finding
from nbddp._monitor.doctor.evidence import LoopKey
from nbddp._monitor.reports import LoopSnapshot, LoopState, Report, RunSnapshot, Vitals, WorkerSnapshot


def shown(done, total, state, batches=(), ending=None):
    workers = tuple(WorkerSnapshot(count, "working", 0.1, 0.9, 2**20) for count in batches)
    loop = LoopSnapshot(LoopKey("loader"), done, total, 5, state, 1, done, 1, workers)
    run = Run({0: ""}, 1)
    run.hear(0, Report((loop,), Vitals(memory=2**30)))
    if ending:
        run.ended(0, ending)
    return render.html(run.snapshot(), "")


@pytest.mark.parametrize(
    ("done", "total", "state", "batches", "widths"),
    [
        (1, 1, LoopState.FINISHED, (1, 0), [100, 100, 0]),
        (10, 10, LoopState.FINISHED, (8, 2), [100, 100, 25]),
        (3, None, LoopState.FINISHED, (3, 0), [100, 100, 0]),
        (3, 8, LoopState.LEFT, (2, 1), [37.5, 50, 25]),
        (4, 10, LoopState.FINISHED, (), [40]),
        (0, 0, LoopState.FINISHED, (0,), [0, 0]),
        (0, None, LoopState.RUNNING, (0,), [0, 0]),
    ],
)
def test_a_bar_is_as_long_as_what_was_done(done, total, state, batches, widths):
    assert list(map(float, re.findall(r"width:([\d.]+)%;height:100%", shown(done, total, state, batches)))) == widths


@pytest.mark.parametrize("ending", ["dead", "failed", "stopped"])
def test_a_rank_that_has_ended_has_nothing_under_way(ending):
    markup = shown(3, 8, LoopState.RUNNING, (2, 1), ending)
    assert not re.search(r"\d left|working|done|CPU", markup) and markup.count("stopped") >= 2
    assert ("RAM" in markup) == (ending != "dead")


@pytest.mark.parametrize(("leaves", "state"), [(False, LoopState.FINISHED), (True, LoopState.LEFT)])
def test_a_loop_of_unknown_length_that_is_left_is_not_finished(monkeypatch, leaves, state):
    listener = type("Listener", (), {"appeared": lambda _: None})()
    seen = Observation(listener, doctor=False, shows_all=True, has_peers=False)
    monkeypatch.setattr(current, "get_observation", lambda: seen)
    with contextlib.suppress(ZeroDivisionError):
        for item in api.progress(iter([1, int(not leaves), 1])):
            assert 1 / item
    assert seen.report().loops[0].state is state


def test_all_findings_stay_boxes_when_the_run_is_over():
    findings = tuple(Finding("padded", f"About `loader{n}`.", (0,)) for n in range(9))
    markup = render.html(RunSnapshot(findings=findings, over=True), "")
    assert markup.count("nbddp-finding") == markup.count("<code>loader") == 9 and "`" not in markup
