"""Made-up pictures, for sizes and devices that the tests cannot have."""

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
    curve, steps = Curve(words), np.arange(1_000_000.0)
    curve.add(0, steps, 1 / (1 + steps / 1e5) + np.random.default_rng(0).normal(0, 0.02, len(steps)))
    return RunSnapshot(states, (Section(words, loops, words),), (curve.snapshot(),), **more)
