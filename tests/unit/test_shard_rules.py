"""Which ranks of a sharded model make up a step, what is copied, and what is said."""

from nbddp._rank.recovery.choose_source_replica import ReplicaStatus, choose_source
from nbddp._rank.recovery.choose_source_shard import (
    ShardStatus,
    StepInputs,
    behind,
    explain,
    missed_step,
    plan_copies,
    schedule_source,
)

STEP = StepInputs((5, 5, 4, 0), (0.1,))


def test_a_step_is_made_up_only_with_the_same_gradients_and_sound_shards():
    ahead = ShardStatus(0, 5, inputs={4: STEP})

    def missed(**own):
        late = ShardStatus(1, **{"steps": 4, "pending": STEP._replace(rates=(0.2,))} | own)
        return missed_step(late, [ahead, late])

    assert missed() == STEP
    assert missed(pending=None) is missed(pending=StepInputs((5, 4, 4, 0), (0.1,))) is None
    assert missed(mid_step=True) is missed(steps=5) is missed(spoiled=(None, "garbage")) is None


def test_who_is_behind():
    def late(*ranks):
        return behind([ShardStatus(rank, steps, mid_step=mid) for rank, (steps, mid) in enumerate(ranks)])

    assert late((3, False), (3, False)) == set()
    assert late((4, False), (3, False)) == late((4, False), (3, True)) == {1}
    assert late((3, True), (3, False)) == late((3, True), (3, True)) == {0, 1}


def test_replicas_are_copied_and_shards_are_reported():
    everyone = [ShardStatus(rank, 4 - (rank == 1), shards=["whole", rank]) for rank in range(3)]
    assert plan_copies(everyone) == ([(0, 0, 1)], {1})
    assert "on rank 1 lack all or part of the last step" in explain("`model`", everyone, everyone)[-1]

    hybrid = [ShardStatus(rank, 4 - (rank == 3), shards=[rank % 2]) for rank in range(4)]
    assert plan_copies(hybrid) == ([(0, 1, 3)], set())
    # The optimizer is gone on one rank, so nothing is known of its weights.
    assert plan_copies([*hybrid[:3], ShardStatus(3, 3)]) == ([], {3})


def test_the_schedule_comes_from_a_rank_whose_host_did_not_run_ahead():
    ahead = ShardStatus(0, 4, ran_ahead=True, is_alive=True, schedule_steps=7, schedule_digest="7")
    other = ShardStatus(1, 4, is_alive=True, schedule_steps=4, schedule_digest="4")
    assert schedule_source([ahead, other]) is other and schedule_source([other, other]) is None


def test_replicas_under_zero_that_differ_are_copied_though_no_step_was_counted():
    def source(has_zero):
        replicas = [ReplicaStatus(r, 0, 0, False, {}, 0, "", now=str(r), has_zero=has_zero) for r in range(2)]
        return choose_source(replicas)

    assert source(True).rank == 0 and source(False) is None
