"""The pure parts of the dashboard and the doctor, on made-up input."""

import io
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pictures import picture

from nbddp._data import lengths
from nbddp._ipython.dashboard import render
from nbddp._monitor import api, ignoring, metric_log
from nbddp._monitor.aggregate import text
from nbddp._monitor.aggregate.run import stragglers
from nbddp._monitor.collect import digests, index_sets
from nbddp._monitor.collect.sample_sketches import SampleRecorder
from nbddp._monitor.doctor import coverage, doctor, overlap
from nbddp._monitor.doctor.case import Finding, RunEvidence, match
from nbddp._monitor.doctor.evidence import (
    Audit,
    DatasetProfile,
    Evidence,
    IndexSets,
    LoaderTotals,
    LoopKey,
    SamplerProfile,
)
from nbddp._monitor.reports import LoopSnapshot, Section, Vitals


@pytest.mark.parametrize("over", [False, True])
@pytest.mark.parametrize("ranks", [2, 64])
def test_text_stays_text(ranks, over):
    evil = "<script>\"'`<b>`"
    shown = picture(ranks, 2, 2, evil, findings=(Finding("code", evil, (0,)),), over=over)
    markup = render.html(shown, evil)
    assert "&lt;script&gt;" in markup and "<script" not in markup and "\"'" not in markup


@pytest.mark.parametrize(("ranks", "hosts"), [(8, 1), (64, 1), (64, 8), (512, 64)])
def test_a_large_group_stays_readable_and_its_troubles_show(ranks, hosts):
    shown = picture(ranks, 8, hosts, slow=[5], dead=[ranks - 1])
    markup = render.html(shown, "")
    assert len(re.findall('class="nbddp-', markup)) <= 36 and len(markup) < 60_000 and len(text.lines(shown)) <= 10
    words = " ".join(re.sub("<[^>]*>", " ", markup).split())
    assert "rank 5 ▲ straggler" in words and f"rank {ranks - 1} ✕ dead" in words and "GPU 32.0 GiB" in words
    assert markup.count('"nbddp-worker"') == 8
    assert all(f"loader{host}" in words for host in range(hosts if 1 < hosts <= 8 else 0))


def test_a_frameworks_numbers_are_taken_and_leave_the_users_names_and_steps_alone():
    kept = metric_log.MetricLog()
    kept.add(None, {"loss": 1})
    assert kept.adopt(50, {"loss": 2, "lr": torch.tensor(0.5), "text": "a", "rank": 3, "each": torch.ones(2), 7: 1})
    assert not kept.adopt(51, {"loss": 3})
    kept.add(None, {"loss": 4})
    assert metric_log.records({0: kept.tables}) == [
        {"rank": 0, "step": 0, "loss": 1},
        {"rank": 0, "step": 1, "loss": 4},
        {"rank": 0, "step": 50, "lr": 0.5},
    ]


def test_a_step_lasts_until_a_name_comes_again():
    kept = metric_log.MetricLog()
    steps = [None, None, None, None, 10, None, 3, None]
    for step, names in zip(steps, ["a", "b", "a", "ab", "a", "c", "d", "a"], strict=True):
        kept.add(step, dict.fromkeys(names, 1))
    assert [each["step"] for each in metric_log.records({0: kept.tables})] == [0, 0, 1, 2, 3, 10, 10, 11]


@pytest.mark.parametrize(
    ("step", "metrics", "words"),
    [
        (None, {"loss": torch.ones(3)}, "`loss` is of shape (3,). Take its `.mean()`"),
        (None, {"loss": "0.5"}, "`loss` is of type str"),
        (None, {"good": 1, "loss": None}, "`loss` is None"),
        (None, {"rank": 1}, "another name"),
        ("first", {"loss": 1}, "step must be a finite number"),
        (math.nan, {"loss": 1}, "step must be a finite number"),
    ],
    ids=["shape", "str", "none", "rank", "step", "nan"],
)
def test_log_refuses_what_is_no_number_and_keeps_no_half_of_it(step, metrics, words):
    kept = metric_log.MetricLog()
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        kept.add(step, metrics)
    assert not kept.take_new()


def test_a_row_waits_for_its_slot_without_asking_the_device(monkeypatch):
    """The GPU's part is played here: its copies land only when the test says so."""
    copies, zeros = [], torch.zeros
    monkeypatch.setattr(metric_log, "_is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(metric_log, "_PinnedRing", type("Slots", (metric_log._PinnedRing,), {}))
    monkeypatch.setattr(torch, "zeros", lambda *size, pin_memory, **options: zeros(*size, **options))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda slot, value, non_blocking: copies.append((slot, value.item())))
    kept = metric_log.MetricLog()
    for value in (torch.tensor(math.nan), 2.0, torch.tensor([3.0])):
        kept.add(None, {"loss": value})
    for expected in ([], ["nan", "2.0"], ["3.0"]):
        assert [repr(each["loss"]) for each in metric_log.records({0: kept.take_new()})] == expected
        if copies:
            torch.Tensor.fill_(*copies.pop(0))


class Steps:
    def __init__(self, inner):
        self.inner, self.size = inner, 2

    @property
    def steps(self):
        return math.ceil(len(self.inner) / self.size)

    def __len__(self):
        return self.steps


class Lines(Steps):
    def __len__(self):
        return len(self.inner.readlines())


class Counted(Steps):
    def __len__(self):
        return sum(1 for _ in self.inner)


def test_a_length_is_asked_for_only_if_it_is_a_sum_of_what_is_there():
    data, file = torch.utils.data, io.StringIO("a\nb\n")
    assert lengths.if_harmless(data.BatchSampler(data.RandomSampler(range(9)), 2, False)) == 5
    assert lengths.if_harmless(Steps(Steps([0] * 9))) == 3
    unasked = [Lines(file), Counted(file), Steps(Lines(file)), data.BatchSampler(Counted(file), 2, False), iter(())]
    assert [lengths.if_harmless(each) for each in unasked] == [None] * 5 and file.tell() == 0


def test_stragglers():
    def section(*done):
        return [Section("", {rank: LoopSnapshot(LoopKey(""), count, 100, epoch=1) for rank, count in enumerate(done)})]

    def syncing(*shares):
        return {rank: Vitals(syncing=share) for rank, share in enumerate(shares)}

    assert stragglers(syncing(0.8, 0.2, 0.7), section(50, 50, 50)) == {1}
    assert stragglers(syncing(0.6, 0.5, 0.7), section(50, 49, 50)) == set()
    assert stragglers(syncing(0, 0), section(80, 30)) == {1}
    assert stragglers(syncing(None, None), section(80, 30)) == set()


def test_loops_are_matched_across_ranks_by_name_and_then_by_size():
    valid, train, shorter = LoopKey("loader", 100, 10), LoopKey("loader", 500, 10), LoopKey("loader", 499, 10)
    assert match({0: [valid, train], 1: [shorter]}) == {"loader": {0: valid}, "loader (2)": {0: train, 1: shorter}}


@given(st.lists(st.lists(st.integers(0, 19)), min_size=1, max_size=4))
def test_coverage_counts_as_a_simple_tally_does(reads):
    def audit(indices):
        counts = np.bincount(np.array(indices, int), minlength=20)
        marks = IndexSets(1, None, index_sets.pack(counts > 0), index_sets.pack(counts > 1))
        return Audit(
            LoopKey(""),
            1,
            0,
            True,
            DatasetProfile(root_size=20),
            SamplerProfile(),
            None,
            1,
            len(indices),
            indices=marks,
        )

    found = coverage.cover(dict(enumerate(map(audit, reads))))
    counts = np.bincount(np.array(sum(reads, []), int), minlength=20)  # noqa: RUF017
    assert (found.size, found.read, found.twice) == (20, (counts > 0).sum(), (counts > 1).sum())


def test_digests_of_samples_ignore_order_and_batching_only():
    x, y = torch.randn(8, 3, 5), [f"label {n}" for n in range(8)]

    def total(*batches):
        return sorted(n for each in batches for n in digests.of_samples({"x": x[each], "y": [y[n] for n in each]}))

    assert total([0, 1, 2], [3]) == total([3, 1], [2, 0]) != total([0, 1, 2], [4])
    assert digests.of_samples(torch.tensor([0, 3])).sum() != digests.of_samples(torch.tensor([1, 2])).sum()


@pytest.mark.parametrize(
    ("own", "models", "hosts", "ranks"),
    [
        ([0, 1, 2], [{0}, {0}, {0}], "aaa", (0, 1, 2)),
        ([0, 1, 2], [{0}, {0}, {2}], "aaa", (0, 1)),
        ([0, 1], [{0}, {1}], "aa", None),
        ([0, 1], [{1}, {0}], "aa", None),
        ([0, 0], [{0}, {0}], "aa", None),
        ([0, 0], [{0}, {0}], "ab", None),
        ([0, 1], [{0, 1}, {0, 1}], "aa", None),
        ([0, 1], [{0}, set()], "aa", None),
    ],
    ids=["all", "two", "own", "swapped", "shared on purpose", "two hosts", "model parallel", "one rank"],
)
def test_wrong_device(own, models, hosts, ranks):
    evidence = {rank: Evidence(own_gpu=own[rank], model_gpus=frozenset(models[rank])) for rank in range(len(own))}
    found = doctor.Doctor({}, 0).examine(RunEvidence(len(own), evidence, hosts=dict(enumerate(hosts))))
    assert [(each.code, each.ranks) for each in found] == ([("wrong-device", ranks)] if ranks else [])


@pytest.mark.parametrize(
    ("seconds", "facts", "codes"),
    [
        (100, {"waited": 80}, ["data-bound"]),
        (100, {"waited": 30}, []),
        (5, {"waited": 5}, []),
        (100, {"waited": 10, "starts": 1, "starting": 70}, []),
        (100, {"waited": 10, "starts": 7, "starting": 70}, ["slow-worker-start"]),
        (1000, {"waited": 70, "starts": 7, "starting": 70}, []),
        (6, {"starts": 3, "starting": 5.2, "slowest_start": 5}, []),
        (1, {"waited": 0.9, "starts": 9, "starting": 0.9}, []),
    ],
)
def test_waiting_is_named_only_where_it_matters(seconds, facts, codes):
    examiner = doctor.Doctor({0: ""}, 1)
    examiner.add(0, Evidence(seconds, (LoaderTotals(LoopKey("loader"), batches=100, **facts),)))
    assert [each.code for each in examiner.examine(examiner.gathered())] == codes


@pytest.mark.parametrize(
    ("facts", "told", "not_told"),
    [
        ({"obstacle": "the transform `Blur`"}, "because of the transform `Blur`.", "larger"),
        ({"is_light": True}, "larger", "num_"),
    ],
)
def test_waiting_is_put_down_to_the_step_that_is_done_sample_by_sample(facts, told, not_told):
    examiner = doctor.Doctor({0: ""}, 1)
    examiner.add(0, Evidence(100, (LoaderTotals(LoopKey("loader"), batches=100, waited=80, **facts),)))
    (finding,) = examiner.examine(examiner.gathered())
    assert told in str(finding) and not_told not in str(finding)


def test_ignore_refuses_what_is_no_code_and_then_silences_nothing():
    with pytest.raises(ValueError, match=r"no code 'paded'\. Its codes are: cloned-rng, .*padded, .*wrong-device\."):
        api.ignore("unsynced", "paded")
    with pytest.raises(TypeError, match="not a list"):
        api.ignore(["padded"])
    assert not ignoring.in_force()


def test_nested_blocks_each_take_back_their_own_codes():
    with api.ignore("padded"):
        with pytest.raises(KeyError), api.ignore("padded", "unsynced"):
            raise KeyError
        assert ignoring.in_force() == {"padded"}
    assert not ignoring.in_force()


@pytest.mark.parametrize(("seeds", "share"), [((0, 0), 0), ((0, 1), 1 / 3)])
def test_long_streams_are_compared_in_little_memory(seeds, share):
    epoch = {}
    for rank, seed in enumerate(seeds):
        recorder = SampleRecorder(0)
        for batch in np.random.default_rng(seed).permutation(200_000)[rank::2].reshape(-1, 100):
            recorder.add(0, batch)
        (sketch,) = recorder.sketches()
        assert len(sketch.digests) <= 2**15
        epoch[rank] = Audit(LoopKey(""), 1, 0, True, DatasetProfile(), SamplerProfile(), None, sketches=(sketch,))
    assert overlap.shared_in_stream(epoch) == pytest.approx(share, rel=0.1)
