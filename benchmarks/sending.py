"""What many small things cost on 2 ranks. Name parts to run only those: records, names, recovery."""

import contextlib
import time

from common import check, kernel, ratio, run_parts, seconds, show

RECORDS = "records = [{'id': n, 'text': f'sample {n}', 'label': n % 10, 'score': n / 7} for n in range(10**6)]"
MANY_TENSORS = """
model = nbddp.wrap(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers))))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(4)).sum().backward()
optimizer.step()
"""
ONE_RANK_FAILS = "%%ddp\nassert nbddp.rank() == 0\noptimizer.step()"


@contextlib.contextmanager
def with_ranks():
    with kernel() as notebook:
        notebook.run("%ddp start -n 2 --devices cpu")
        yield notebook


def records():
    times = {"A pickle round trip": [], "Sending a million records": [], "The same after an unrelated cell": []}
    with with_ranks() as notebook:
        for _ in range(5):
            notebook.run(RECORDS)
            trip, first, again = times.values()
            trip.append(seconds(notebook.run, "import pickle\npickle.loads(pickle.dumps(records));"))
            first.append(seconds(notebook.run, "%%ddp\nlen(records)"))
            notebook.run("q = 1")
            again.append(seconds(notebook.run, "%%ddp\nlen(records)"))
            notebook.run("%%ddp\ndel records")
    trip, first, again = (show(*each) for each in times.items())
    check("Sending, against the round trip", first / trip, 3)
    check("Again, against the round trip", again / trip, 0.7)


def names():
    def time_for(count):
        notebook.run(f"%ddp restart\nglobals().update({{f'v{{n}}': [n] for n in range({count})}})")
        return seconds(notebook.run, "%%ddp\nx = " + ", ".join(f"v{n}" for n in range(count)))

    with with_ranks() as notebook:
        few, many = (show(f"Reading {n:,} variables", [time_for(n) for _ in range(3)]) for n in (1000, 10_000))
    ratio("10,000 against 1,000", many / few)


def recovery():
    """From an exception on one rank until the prompt, by when that rank's state has been copied to the other."""

    def time_for(count):
        notebook.run(f"%%ddp\nlayers = {count // 2}\n{MANY_TENSORS}")
        started = time.perf_counter()
        result = notebook.start(ONE_RANK_FAILS).finish()
        took = time.perf_counter() - started
        assert "copied from rank 0" in result.traceback, result.traceback
        return took

    with with_ranks() as notebook:
        few, many = (show(f"A recovery, {n:,} tensors", [time_for(n) for _ in range(3)]) for n in (600, 6000))
    ratio("6,000 against 600", many / few)


if __name__ == "__main__":
    run_parts(records, names, recovery)
