"""Whatever people define in cells works in any other process, and comes back as the kernel's own type."""

import pytest
from kinds import KINDS

# Each row has a value from the kernel. A sample is the verdict on that, and a value from the process that reads it.
TABLE = """
import traceback
def verdict(work):
    try:
        return work() is True or "wrong"
    except Exception:
        return traceback.format_exc()[-1000:]

class Table(torch.utils.data.Dataset):
    def __init__(self, rows): self.rows = [(make(), make, check) for make, check in rows.values()]
    def __len__(self): return len(self.rows)
    def __getitem__(self, index):
        value, make, check = self.rows[index]
        return verdict(lambda: check(value)), make()

def failures(samples, rows):
    found = {}
    for (there, value), (name, (_, check)) in zip(samples, rows.items(), strict=True):
        found |= {f"{name}, there": there, f"{name}, back": verdict(lambda: check(value))}
    return {name: text for name, text in found.items() if text is not True}
"""
# A stock worker that is a fork pickles these as it does without nbddp, which fails.
NOT_FROM_STOCK_FORKS = [
    "class made in the other process",
    "exception with its own arguments",
    "wrapper that forwards attributes",
]


@pytest.fixture
def notebook(notebook):
    notebook.run("\n".join(kind.cell for kind in KINDS.values()))
    rows = (f"{name!r}: (lambda: {kind.make}, lambda value: {kind.check})" for name, kind in KINDS.items())
    notebook.run(f"{TABLE}\nrows = {{{', '.join(rows)}}}")
    yield notebook
    notebook.run("for kind in (Guarded, struct.Struct): del copyreg.dispatch_table[kind]")


def test_to_a_rank_and_back(notebook):
    notebook.run("table = Table(rows)")
    notebook.run("%%ddp -n 1 -o samples\nsamples = [table[index] for index in range(len(table))]")
    assert notebook.value("failures(samples, rows)") == {}


def test_defined_in_a_rank(notebook):
    for name in ("annotations", "objects that reduce to a name"):
        kind = KINDS[name]
        notebook.run(f"%%ddp -n 1\n{kind.cell}\nvalue = {kind.make}\nassert {kind.check}")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("loader", ["nbddp.DataLoader", "torch.utils.data.DataLoader"])
def test_to_a_loaders_worker_and_back(notebook, loader, method):
    if (loader, method) == ("torch.utils.data.DataLoader", "fork"):
        notebook.run(f"for name in {NOT_FROM_STOCK_FORKS}: rows[name] = (lambda: None, lambda value: True)")
    notebook.run(f"""
        samples = list({loader}(
            Table(rows), None, collate_fn=lambda sample: sample,
            num_workers=1, multiprocessing_context="{method}", timeout=60,
        ))
    """)
    assert notebook.value("failures(samples, rows)") == {}


def test_in_a_loader_without_workers(notebook):
    assert notebook.value("failures(nbddp.DataLoader(Table(rows), None, collate_fn=tuple), rows)") == {}


def test_each_by_itself_to_a_running_process_and_back(notebook):
    notebook.run("""
        import concurrent.futures, multiprocessing
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            samples = [pool.submit(Table({name: row}).__getitem__, 0).result() for name, row in rows.items()]
    """)
    assert notebook.value("failures(samples, rows)") == {}
