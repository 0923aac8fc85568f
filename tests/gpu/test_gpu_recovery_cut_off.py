"""Under NCCL too, a recovery can be cut off at any step, and the next cell finishes it."""

import pytest
from cut_recoveries import STEPS, assert_trains_on, fail_and_cut, set_up

pytestmark = pytest.mark.gpu(3)


@pytest.mark.parametrize(("how", "first"), [("error", 0), ("interrupt", 1)])
def test_one_rank_raises_at_each_step(notebook, how, first):
    groups = set_up(notebook)
    for number, step in enumerate(STEPS, first):
        fail_and_cut(notebook, step, how, rank=number % 3)
        assert_trains_on(notebook, groups, step)


def test_stop_is_pressed_while_the_others_wait_for_one_rank(notebook):
    groups = set_up(notebook)
    for step in ("before gloo connects", "between subgroups", "copying weights"):
        fail_and_cut(notebook, step, "wait", rank=2)
        assert_trains_on(notebook, groups, step)
