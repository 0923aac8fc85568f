"""The pure decisions behind recovery: is it a deadlock, is an abort needed, and which replica is the source."""

import signal
import sys
import threading
from dataclasses import replace

import pytest

from nbddp._controller.stop.deadlock import is_deadlock
from nbddp._controller.stop.release import Verdict, judge
from nbddp._introspect import heap
from nbddp._process import crashes
from nbddp._protocol.messages import Collectives, Position
from nbddp._protocol.stop_messages import Phase
from nbddp._rank.recovery.choose_source_replica import ReplicaStatus, choose_source

ALL = (0, 1, 2)


def at(issued, *pending, waiting=True, exchange=None, offers=()):
    collectives = {"0": Collectives(ALL, issued, pending)}
    return Position(
        0,
        collectives=collectives,
        waiting=waiting and bool(pending or exchange),
        exchange=exchange,
        offers=offers or tuple(filter(None, [exchange])),
    )


@pytest.mark.parametrize(
    ("positions", "finished", "verdict"),
    [
        ([at(5, "all_reduce"), at(4), at(4)], set(), False),
        ([at(5, "all_reduce"), at(4), at(4)], {2}, True),
        # The root of a broadcast is done, and a receiver waits for a slow third.
        ([at(5), at(5, "broadcast"), at(4)], {0}, False),
        ([at(5, "all_reduce")] * 3, set(), False),
        ([at(5, "all_reduce"), at(5, "barrier"), at(4)], set(), True),
        ([at(6, "broadcast", "all_reduce"), at(5, "broadcast"), at(4)], set(), False),
        ([at(5, "barrier"), at(4, exchange=("recv", (0,))), at(5, "barrier")], set(), True),
        ([at(5, "barrier", offers=[("send", (1,))]), at(4, exchange=("recv", (0,))), at(5, "barrier")], set(), False),
        # Rank 0 has only started its collective, and may send before it waits.
        ([at(5, "barrier", waiting=False), at(4, exchange=("recv", (0,))), at(5, "barrier")], set(), False),
        ([at(4, exchange=("send", (1,))), at(4, exchange=("recv", (0,))), at(4)], {2}, False),
        ([at(4, exchange=("recv", (1, 2))), at(4), at(4)], {1}, False),
        ([at(4, exchange=("recv", (1, 2))), at(4), at(4)], {1, 2}, True),
    ],
)
def test_only_a_certain_deadlock_counts(positions, finished, verdict):
    assert is_deadlock(dict(enumerate(positions)), finished) is verdict


def unrecorded(issued, *pending, other=0, waiting=True):
    """Where torch keeps no record, a rank knows of no pending collective but the one that its stack shows."""
    collectives = {"0": Collectives(ALL, issued, pending, partial=True), "1": Collectives(ALL, other, partial=True)}
    return Position(0, collectives=collectives, waiting=waiting)


@pytest.mark.parametrize(
    ("positions", "finished", "verdict"),
    [
        ([unrecorded(5), unrecorded(4), unrecorded(4)], set(), False),
        ([unrecorded(5), unrecorded(5), unrecorded(4)], {2}, True),
        ([unrecorded(5)] * 3, {2}, False),
        ([unrecorded(5), unrecorded(5, "barrier"), unrecorded(4)], set(), False),
        ([unrecorded(5, "all_reduce"), unrecorded(5, "barrier"), unrecorded(4)], set(), True),
        ([unrecorded(5), unrecorded(4, other=1), unrecorded(5)], set(), True),
        ([unrecorded(5), unrecorded(4, other=1, waiting=False), unrecorded(5)], set(), False),
    ],
)
def test_without_a_record_a_lead_in_the_counts_stands_for_a_pending_collective(positions, finished, verdict):
    assert is_deadlock(dict(enumerate(positions)), finished) is verdict


def on_gpu(issued, pending=0, queued=0, phase=Phase.HELD, size="", shielded=False):
    collectives = {"0": Collectives((0, 1), issued, ("all_reduce",) * pending, queued=queued, size=size)}
    return Position(
        0, collectives=collectives, waiting=pending > queued, phase=phase, busy=bool(pending), shielded=shielded
    )


HANDLING = Phase.INTERRUPTED


@pytest.mark.parametrize(
    ("positions", "finished", "verdict"),
    [
        ([on_gpu(5), on_gpu(5)], set(), Verdict.PROCEED),
        ([on_gpu(5), on_gpu(5, phase=Phase.RUNNING)], set(), Verdict.AWAIT_RANK),
        ([on_gpu(5, 1), on_gpu(5, 1)], set(), Verdict.AWAIT_COLLECTIVE),
        # Rank 0's second can never finish, but its first will once rank 1's GPU has come to it.
        ([on_gpu(6, 2, 1), on_gpu(5, 1, 1)], set(), Verdict.AWAIT_GPU),
        ([on_gpu(6, 1, 1), on_gpu(5)], set(), Verdict.AWAIT_GPU),
        ([on_gpu(6, 1), on_gpu(5)], set(), Verdict.ABORT),
        ([on_gpu(6, 1), on_gpu(5, phase=HANDLING)], set(), Verdict.ABORT),
        ([on_gpu(5, 1, size="1 Float"), on_gpu(5, 1, size="2 Float")], set(), Verdict.ABORT),
        # A handler's collective is left to wait for the other handler.
        ([on_gpu(6, 1, phase=HANDLING), on_gpu(5, phase=HANDLING)], set(), Verdict.AWAIT_COLLECTIVE),
        ([on_gpu(6, 1, phase=HANDLING), on_gpu(5, phase=HANDLING, shielded=True)], set(), Verdict.AWAIT_RANK),
        ([on_gpu(6, 1, phase=HANDLING), on_gpu(5)], {1}, Verdict.ABORT),
    ],
)
def test_only_collectives_that_can_never_finish_are_aborted(positions, finished, verdict):
    assert judge(dict(enumerate(positions)), finished) is verdict


def replica(rank, steps, sound=None, mid_step=False, followers=0, differs=False):
    samples = {step: f"{step}{rank if differs else ''}" for step in range(steps + 1)}
    return ReplicaStatus(rank, steps, steps if sound is None else sound, mid_step, samples, followers, str(followers))


@pytest.mark.parametrize(
    ("replicas", "source"),
    [
        ([replica(0, 3), replica(1, 3)], None),
        ([replica(0, 3), replica(1, 4)], 1),
        ([replica(0, 3, mid_step=True), replica(1, 3)], 1),
        ([replica(0, 4, followers=3), replica(1, 4, followers=4)], 1),
        # On a GPU, rank 0's last steps were released by the abort, and undone.
        ([replica(0, 6, sound=3), replica(1, 3)], 1),
        ([replica(0, 4, sound=3), replica(1, 4, sound=3)], 0),
        ([replace(replica(0, 6), spoiled=True), replica(1, 3, mid_step=True)], 1),
        ([replace(replica(rank, 6), spoiled=True) for rank in (0, 1)], None),
        ([replica(0, 0), replica(1, 9)], None),
        ([replica(0, 3, differs=True), replica(1, 4, differs=True)], None),
    ],
)
def test_the_source_is_the_furthest_sound_replica(replicas, source):
    assert getattr(choose_source(replicas), "rank", None) == source


def test_looking_through_the_heap_breaks_no_tuple_that_another_thread_is_building():
    class Sought(Exception): ...

    sought, done, found = Sought(), threading.Event(), []

    def look():
        found.extend(heap.instances(Sought) for _ in range(5))
        done.set()

    interval, thread = sys.getswitchinterval(), threading.Thread(target=look, daemon=True)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        while not done.is_set():
            assert len(tuple(number for number in range(1000))) == 1000
    finally:
        thread.join(120)
        sys.setswitchinterval(interval)
    assert found == [[sought]] * 5


def test_a_kill_is_blamed_on_memory_only_if_the_system_counted_one(tmp_path, monkeypatch):
    counter = tmp_path / "memory.events"
    monkeypatch.setattr(crashes, "_KILL_COUNTERS", [tmp_path / "absent", counter])
    monkeypatch.setattr(crashes, "_kills_at_mark", 0)
    counter.write_text("oom 9\noom_kill 2\n")
    crashes.mark()
    assert crashes.hints(-signal.SIGKILL) == []
    counter.write_text("oom 9\noom_kill 3\n")
    assert "out of memory" in crashes.hints(-signal.SIGKILL)[0]
