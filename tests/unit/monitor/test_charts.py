"""Curves and their charts, from made-up values."""

import html
import math
import re
import time
from array import array
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import curve

from nbddp._ipython.dashboard import render
from nbddp._ipython.dashboard.charts import layout, trends
from nbddp._ipython.dashboard.charts.axes import Axis
from nbddp._ipython.dashboard.live_widget import LiveWidget
from nbddp._monitor.aggregate import text
from nbddp._monitor.aggregate.curves import MOST_POINTS, Curve
from nbddp._monitor.aggregate.run import Run
from nbddp._monitor.reports import Report, RunSnapshot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STEPS = np.arange(3000)
NOISE = np.random.default_rng(0).normal(0, 0.05, len(STEPS))
LOSS = 1 + np.exp(-STEPS / 600) + NOISE


def run_of(*curves, over=True):
    return RunSnapshot(curves=curves, over=over)


def drawn(*curves, earlier=()):
    return render.html(run_of(*curves), "", earlier)


def drawing(markup, mode="auto-fit"):
    return re.search(rf'<svg [^>]*class="[^"]*{mode}.*?</svg>', markup)[0]


def ticks(markup, mode="auto-fit", anchor="end"):
    labels = re.search(rf'<g text-anchor="{anchor}">(.*?)</g>', drawing(markup, mode))[1]
    return re.findall(r">([^<]+)<", labels)


def tips(markup):
    return [html.unescape(each) for each in re.findall(r'<i [^>]*title="([^"]*)"', markup)]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<(style|svg).*?</\1>|<[^>]*>", " ", markup)).split())


@settings(max_examples=40, deadline=None)
@given(st.lists(st.lists(st.tuples(st.integers(-(10**9), 10**9), st.floats()), min_size=1), min_size=1, max_size=4))
def test_any_curve_keeps_its_extremes_and_its_first_nan_and_can_be_drawn(batches):
    growing = Curve("loss")
    for rank, batch in enumerate(batches):
        growing.add(rank, *(array("d", column) for column in zip(*batch, strict=True)))
    shown, logged = growing.snapshot(), [pair for batch in batches for pair in batch]
    finite = [value for _, value in logged if math.isfinite(value)]
    assert np.fmin.reduce(shown.points.low, initial=math.inf) == min(finite, default=math.inf)
    assert np.fmax.reduce(shown.points.high, initial=-math.inf) == max(finite, default=-math.inf)
    assert shown.broken_at == min((step for step, value in logged if not math.isfinite(value)), default=None)
    other = curve("loss", [value for _, value in logged] * 9)
    for markup in (drawn(shown, earlier=[("old", run_of(other))]), drawn(other, earlier=[("old", run_of(shown))])):
        for svg in re.findall("<svg.*?</svg>", markup):
            ElementTree.fromstring(svg)
            assert not re.search(r'nan|inf|d="[^"]*\d{6}', svg)


def test_values_that_come_bit_by_bit_give_the_points_of_all_at_once():
    growing = Curve("loss")
    for start in range(0, len(STEPS), 50):
        growing.add(0, array("d", STEPS[start : start + 50]), array("d", LOSS[start : start + 50]))
    points = growing.snapshot().points
    assert MOST_POINTS / 2 <= len(points.mean) <= MOST_POINTS
    assert np.allclose(points, curve("loss", LOSS).points)
    assert points.mean[1] == pytest.approx(LOSS[int(points.first[1]) : int(points.last[1]) + 1].mean())


def test_the_latest_value_is_that_of_the_ranks_which_got_that_far():
    assert text.curve(curve("loss", [9, 1], [9, 3], [9])) == "loss 2 at step 1"


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (Axis(0, 1), "0 0.2 0.4 0.6 0.8 1"),
        (Axis(0, 999_999), "0 200k 400k 600k 800k"),
        (Axis(-1e-5, 3.1e-4), "0 1e-4 2e-4 3e-4"),
        (Axis(99.9985, 100.0021), "99.999 100 100.001 100.002"),
        (Axis(-5.2, 1.5, True), "1e-4 0.01 1"),
        (Axis(-1.1, 0.4, True), "0.1 0.2 0.5 1 2"),
    ],
)
def test_ticks_are_round_and_tell_each_other_apart(axis, labels):
    assert " ".join(label for _, label in axis.ticks(6)) == labels


@pytest.mark.parametrize("steps_to_fall", [30, 300, 3000])
def test_a_loss_that_falls_from_22_to_1e_5_gets_a_log_scale(steps_to_fall):
    markup = drawn(curve("loss", np.maximum(22 * (1e-5 / 22) ** (STEPS / steps_to_fall), 1e-5)))
    assert "log scale" in drawing(markup) and ticks(markup) == ["1e-4", "0.01", "1"]
    assert "20" in ticks(markup, "linear-full") and "log scale" in drawing(markup, "log-full")


@pytest.mark.parametrize("values", [LOSS, 1e-3 * (1 - STEPS / 3000), -LOSS], ids=["loss", "schedule", "negative"])
def test_other_curves_stay_linear(values):
    assert "log scale" not in drawing(drawn(curve("a", values)))


@pytest.mark.parametrize("length", [12, 100, 3000])
@pytest.mark.parametrize("place", [0, 0.5, 1])
@pytest.mark.parametrize("spike", [1e6, -1e6])
def test_a_spike_is_told_and_flattens_nothing(length, place, spike):
    values = LOSS[:: 3000 // length].copy()
    values[round(place * (length - 1))] = spike
    markup = drawn(curve("loss", values))
    assert all(0.5 <= float(tick) <= 2.5 for tick in ticks(markup)) and len(ticks(markup)) > 1
    assert f"to {spike:,.0f}" in drawing(markup) and f"{spike:,.0f}" in "".join(tips(markup))
    assert any(tick.endswith(("k", "M")) for tick in ticks(markup, "linear-full"))


def test_smoothing_takes_noise_and_spikes_out_without_lag_and_leaves_a_schedule_alone():
    line = np.linspace(3, 1, 100)
    noisy = line + 2 * NOISE[:100]
    noisy[50] = 1e6
    assert np.std(trends.of(curve("loss", noisy)).smoothed - line) < np.std(2 * NOISE) / 2
    assert trends.of(curve("lr", 0.1 ** (STEPS // 1000))).smoothed is None


def test_hovering_gives_the_values_that_were_logged():
    assert tips(drawn(curve("a", [1, 2, math.nan, 4], [1, 4, math.nan, math.inf], steps=[0, 10, 20, 1000.5]))) == [
        "steps 0 to 10\nmean 2 (1 to 4)",
        "step 20\nNaN or inf",
        "step 1,000\n4, and NaN or inf",
    ]


def test_every_metric_shows_with_its_whole_name_in_its_group():
    long = "train/" + "layer." * 40
    names = [f"val/{n}" if n % 2 else f"{long}{n}" for n in range(50)] + ["loss", "val_loss"]
    curves = [curve(name, [1, math.nan if name == "loss" else 2]) for name in names]
    markup = drawn(*curves)
    order = ["loss", *names[:50:2], *names[1:50:2], "val_loss"]
    assert re.findall(r'<b style="word-wrap[^>]*>([^<]*)', markup) == order and markup.count("<img") == 52
    assert re.findall("<summary.*?<b>(.*?)<", markup) == ["train", "val"] and "✕ NaN or inf at 1" in markup
    assert [line.split()[0] for line in text.lines(run_of(*curves))] == names
    assert re.fullmatch(r"loss NaN \|.* 44 more metrics", text.headline(run_of(*curves)))


def test_beyond_the_most_charts_the_rest_is_listed_and_a_nan_is_drawn():
    curves = [curve(f"m{n}", [1, math.nan if n == 69 else n]) for n in range(70)]
    markup = drawn(*curves, curve("test", [0.5]))
    assert markup.count("<img") == layout.MOST_CHARTS and 'alt="m69 NaN' in markup
    assert "Not drawn: 6 more curves" in words(markup) and words(markup).endswith("m68 68 at step 1 test 0.5 at step 0")


def test_earlier_runs_are_overlaid_and_squeeze_the_present_one_in_neither_direction():
    earlier = [("other", run_of(curve("lr", [1, 2]))), ("<old>", run_of(curve("loss", 1000 * LOSS)))]
    markup = drawn(curve("loss", LOSS[:100]), earlier=earlier)
    assert "this run <old> loss" in words(markup) and "other" not in words(markup) and "<old>" not in markup
    assert float(ticks(markup)[-1]) < 3 and ticks(markup, anchor="middle")[-1] == "400"
    assert re.fullmatch(r"step 0\nthis run: [\d.]+\n<old>: [\d,]+", tips(markup)[0])


def test_compared_runs_share_their_axes():
    runs = [("a", run_of(curve("loss", [4, 3]))), ("b", run_of(curve("loss", [2, 1, 0]))), ("c", run_of())]
    markup = render.comparison(runs)
    assert (ticks(markup), ticks(markup, anchor="middle")) == (list("01234"), list("012"))
    assert tips(markup) == ["step 0\na: 4\nb: 2", "step 1\na: 3\nb: 1", "step 2\nb: 0"]
    between = render.comparison([runs[0], ("d", run_of(curve("loss", [7, 8], steps=[0, 9])))])
    assert tips(between)[1] == "step 1\na: 3\nd: 7 at step 0"
    assert words(markup).endswith("a b loss a 3 at step 1 b 0 at step 2 c logged nothing.")
    assert text.comparison(runs) == ["loss", "  a: 3 at step 1", "  b: 0 at step 2", "c logged nothing."]


def test_a_run_can_drop_its_records_and_keep_its_curves():
    run = Run({0: ""}, 1)
    run.hear(0, Report(tables={(("loss", False),): array("d", [0, 0.5] * 100_000)}))
    run.examine()
    assert 1_600_000 < run.nbytes < 1_620_000
    run.drop_records()
    run.hear(0, Report(tables={(("loss", False),): array("d", [1, 0.25])}))
    assert text.lines(run.snapshot()) == ["loss 0.25 at step 1"] and run.nbytes < 20_000 and run.records() == []


@pytest.mark.parametrize("idle_cores", [0, 2])
def test_a_redraw_sends_few_of_50_charts_but_every_name_and_a_first_nan_at_once(monkeypatch, idle_cores):
    import ipywidgets

    def redraw(last):
        """The names of the charts that were sent."""
        sent.clear()
        widget.show("", run_of(*others, curve("m49", [*LOSS, last]), over=False))
        assert sum(map(len, sent)) < 150_000
        return [re.search(r">(m\d+)</b>", each)[1] for each in sent if "<svg" in each]

    monkeypatch.setattr(psutil, "cpu_times", lambda: SimpleNamespace(idle=idle_cores * time.monotonic()))
    monkeypatch.setattr(ipywidgets.HTML, "send_state", lambda html, key=None: sent.append(html.value))
    sent, widget, others = [], LiveWidget(), [curve(f"m{n}", LOSS) for n in range(49)]
    first = redraw(1)
    assert first[0] == "m0" and len(set(re.findall(r">(m\d+)</b>", "".join(sent)))) == 50
    assert redraw(math.nan)[0] == "m49" and "NaN or inf at 3,000" in "".join(sent)
    later = [name for _ in range(15) for name in redraw(math.nan)]
    # With time to spare all get their turn, and what has not changed is not sent again.
    assert later.count("m0") == 0 and (len({*first, *later}) > 44 if idle_cores else len(later) < 5)
    assert len(render.html(run_of(*others, over=False), "")) < 60_000
    widget.close()
