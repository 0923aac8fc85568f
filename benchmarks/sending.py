"""What many small things cost on 2 ranks. Name parts to run only those: records, instances, names, recovery."""

import contextlib
import time

from common import check, kernel, ratio, run_parts, seconds, show

RECORDS = "records = [{'id': n, 'text': f'sample {n}', 'label': n % 10, 'score': n / 7} for n in range(10**6)]"
INSTANCES = """
import dataclasses
@dataclasses.dataclass
class Record: id: int; text: str; label: int; score: float
records = [Record(n, f"sample {n}", n % 10, n / 7) for n in range(300_000)]
"""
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


def against_round_trip(label, make, rounds):
    """The ratios of the first send, of the same after an unrelated cell, and of the same after an edit."""
    times = {"a pickle round trip": [], "sending": [], "again after an unrelated cell": [], "after an edit": []}
    with with_ranks() as notebook:
        for _ in range(rounds):
            notebook.run(make)
            trip, *sends = times.values()
            trip.append(seconds(notebook.run, "import pickle\npickle.loads(pickle.dumps(records));"))
            for found, before in zip(sends, ("pass", "q = 1", "records.pop();"), strict=True):
                notebook.run(before)
                found.append(seconds(notebook.run, "%%ddp\nlen(records)"))
            notebook.run("%%ddp\ndel records")
    trip, *sends = (show(f"{label}: {name}", values) for name, values in times.items())
    return [each / trip for each in sends]


def records():
    first, again, edited = against_round_trip("A million dicts", RECORDS, 5)
    check("Sending, against the round trip", first, 3)
    check("Again, against the round trip", again, 0.7)
    ratio("After an edit, against the round trip", edited)


def instances():
    ratios = against_round_trip("300,000 instances", INSTANCES, 3)
    for name, value in zip(("Sending", "Again", "After an edit"), ratios, strict=True):
        ratio(f"{name}, against the round trip", value)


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
    run_parts(records, instances, names, recovery)
