"""Made-up pictures, for sizes and devices that the tests cannot have."""

from array import array

import numpy as np

from nbddp._monitor.aggregate.curves import Curve
from nbddp._monitor.doctor.evidence import LoopKey
from nbddp._monitor.reports import LoopSnapshot, LoopState, RankSnapshot, RunSnapshot, Section, Vitals, WorkerSnapshot


def picture(ranks, workers, hosts=1, words="loader", slow=(), dead=(), **more):
    shown = tuple(WorkerSnapshot(50, "idle" if n % 3 else "working", 0.4, 0.8, 2**29) for n in range(workers))
    loops = {
        rank: LoopSnapshot(
            LoopKey(words), 200 if rank in slow else 400, 1000, 60, LoopState.RUNNING, 3, 25_600, 6, shown, note=words
        )
        for rank in range(ranks)
    }
    states = {
        rank: RankSnapshot(
            f"{words}{rank * hosts // ranks}", Vitals("running", 2**31, 2**35), "dead" if rank in dead else None, words
        )
        for rank in range(ranks)
    }
    states |= {rank: RankSnapshot(states[rank].host, Vitals("waits for data"), straggles=True) for rank in slow}
    loss = 1 / (1 + np.arange(100_000) / 1e4) + np.random.default_rng(0).normal(0, 0.02, 100_000)
    return RunSnapshot(states, (Section(words, loops, words),), (curve(words, loss),), **more)


def curve(name, *by_rank, steps=None):
    """Of each rank's values."""
    found = Curve(name)
    for rank, values in enumerate(by_rank):
        found.add(rank, array("d", range(len(values)) if steps is None else steps), array("d", values))
    return found.snapshot()
