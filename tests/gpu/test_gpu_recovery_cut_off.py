"""Under NCCL too, a recovery can be cut off at any step, and the next cell finishes it."""

import pytest
from cut_recoveries import STEPS, assert_trains_on, fail_and_cut, set_up

pytestmark = pytest.mark.gpu(3)


def test_one_rank_raises_at_each_step(notebook):
    """An error and an interrupt in turns. On the CPU, each step gets both."""
    groups = set_up(notebook)
    for number, step in enumerate(STEPS):
        fail_and_cut(notebook, step, ("error", "interrupt")[number % 2], rank=number % 3)
        assert_trains_on(notebook, groups, step)


def test_stop_is_pressed_while_the_others_wait_for_one_rank(notebook):
    groups = set_up(notebook)
    for step in ("before gloo connects", "between subgroups", "copying weights"):
        fail_and_cut(notebook, step, "wait", rank=2)
        assert_trains_on(notebook, groups, step)
