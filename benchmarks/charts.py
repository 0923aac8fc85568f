"""Whether a long run's charts cost more than a short one's, and what it takes to keep its values."""

import dataclasses
import itertools
import statistics
import time
from array import array

import numpy as np
import psutil
from common import check, in_turns, kernel, ratio, run_parts, seconds, show

from nbddp._ipython.dashboard import render
from nbddp._monitor.aggregate.run import Run
from nbddp._monitor.reports import Report

METRICS, SHORT, LONG, ROUNDS = 50, 10_000, 1_000_000, 15
# A rank reports twice a second, and this is what 10 ms steps add up to by then.
STEPS_PER_REPORT = 50
COLUMNS = tuple((f"{('train', 'val')[n % 2]}/metric {n}", False) for n in range(METRICS))
# A curve has from 60 to 120 points as it grows, and drawing takes time for each: 79 at SHORT, and 62 at LONG.
MOST_RATIO = 1.1


def reports(length):
    """Noisy losses that fall over `length` steps, and then go on."""
    generator = np.random.default_rng(0)
    for first in itertools.count(0, STEPS_PER_REPORT):
        steps = np.arange(first, first + STEPS_PER_REPORT)[:, None]
        values = (0.2 + 2 * np.exp(-8 * steps / length)) * generator.lognormal(0, 0.1, (STEPS_PER_REPORT, METRICS))
        yield Report(tables={COLUMNS: array("d", np.hstack([steps, values]).tobytes())})


def take_in(run, report):
    run.hear(0, report)
    run.examine()


def drawing():
    """The kernel's side alone: take each report in, and then draw all charts as at the end of a run."""

    def grown(length):
        run, more = Run({0: ""}, 1), reports(length)
        taking = [seconds(take_in, run, report) for report in itertools.islice(more, length // STEPS_PER_REPORT)]
        ratio(f"Taking in {length:,} steps, ms for each report", 1000 * statistics.mean(taking))

        def draw():
            take_in(run, next(more))  # So that nothing is left of the last drawing.
            started = time.perf_counter()
            sizes[length] = len(render.html(dataclasses.replace(run.snapshot(), over=True), ""))
            return time.perf_counter() - started

        return draw

    sizes = {}
    times = in_turns(ROUNDS, {length: grown(length) for length in (SHORT, LONG)})
    short, long = (show(f"Drawing {METRICS} charts of {length:,} steps", each) for length, each in times.items())
    check("  the long run against the short one", long / short, MOST_RATIO)
    check(f"  and its HTML, of {sizes[LONG] / 1000:,.0f} kB", sizes[LONG] / sizes[SHORT], MOST_RATIO)


def whole_runs():
    """A rank logs as fast as it can. After its last step, the cell has to take the rest in and draw the summary."""
    with kernel() as notebook:
        notebook.run(f"names = {[name for name, _ in COLUMNS]}\n%ddp start -n 1 --devices cpu")
        process = psutil.Process(notebook.value("__import__('os').getpid()"))
        for length in (100, SHORT, LONG):
            memory, used = process.memory_info().rss, sum(process.cpu_times()[:2])
            result = notebook.run(f"""
                %%ddp
                rows = [dict(zip(names, row)) for row in np.random.rand(997, {METRICS}).tolist()]
                started = time.time()
                for step in range({length}): nbddp.log(**rows[step % 997])
                print(started, time.time())
            """)
            over, (started, ended) = time.time(), map(float, result.stdout.split())
            assert f"at step {length - 1:,}" in result.displays[0]["text/plain"]
            if length >= SHORT:
                print(f"{length:,} steps of {METRICS} metrics")
                ratio("  a call of log, µs", 1e6 * (ended - started) / length)
                ratio("  from the last step to the end of the cell, s", over - ended)
                ratio("  the kernel's processor time, s", sum(process.cpu_times()[:2]) - used)
                ratio("  the kernel's growth, MB", (process.memory_info().rss - memory) / 1e6)
                ratio("  the largest message of the widget, kB", max(map(len, result.widget_values)) / 1000)


if __name__ == "__main__":
    run_parts(drawing, whole_runs)
