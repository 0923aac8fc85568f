"""Under NCCL too, a recovery can be cut off at any step, and the next cell finishes it."""

import pytest
from cut_recoveries import assert_trains_on, cut_at_each_step, fail_and_cut, set_up
from harness import EXHAUSTIVE

pytestmark = pytest.mark.gpu(3)


@pytest.mark.parametrize("first", [0, 1] if EXHAUSTIVE else [1])
def test_one_rank_raises_at_each_step(notebook, first):
    cut_at_each_step(notebook, first, stride=1 if EXHAUSTIVE else 9)


@pytest.mark.exhaustive
def test_stop_is_pressed_while_the_others_wait_for_one_rank(notebook):
    groups = set_up(notebook)
    for step in ("before gloo connects", "between subgroups", "copying weights"):
        fail_and_cut(notebook, step, "wait", rank=2)
        assert_trains_on(notebook, groups, step)
