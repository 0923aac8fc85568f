"""What it costs to send many small objects, and many names, to 2 ranks."""

from common import check, kernel, ratio, seconds, show

RECORDS = "records = [{'id': n, 'text': f'sample {n}', 'label': n % 10, 'score': n / 7} for n in range(10**6)]"


def records(notebook):
    times = {"A pickle round trip": [], "Sending a million records": [], "The same after an unrelated cell": []}
    for _ in range(3):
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
    notebook.run("del records")


def names(notebook):
    def time_for(count):
        notebook.run(f"%ddp restart\nglobals().update({{f'v{{n}}': [n] for n in range({count})}})")
        return seconds(notebook.run, "%%ddp\nx = " + ", ".join(f"v{n}" for n in range(count)))

    few, many = (show(f"Reading {count:,} variables", [time_for(count) for _ in range(3)]) for count in (1000, 10_000))
    ratio("10,000 against 1,000", many / few)


if __name__ == "__main__":
    with kernel() as shared:
        shared.run("%ddp start -n 2 --devices cpu")
        records(shared)
        names(shared)
