"""Whatever people define in cells works in a fresh process, and comes back as the kernel's own type."""

import pytest
from kinds import KINDS


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_in_a_rank(notebook, kind):
    notebook.run(kind.cell)
    notebook.run(f"%%ddp -n 1 -o value\nvalue = {kind.make}")
    assert notebook.value(kind.check) is True


@pytest.mark.timeout(400)
def test_in_a_spawned_worker(notebook):
    notebook.run("""
        import concurrent.futures, multiprocessing
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    """)
    wrong = {}
    for name, kind in KINDS.items():
        notebook.run(kind.cell)
        result = notebook.start(f"value = pool.submit(lambda: {kind.make}).result()\nprint({kind.check})").finish()
        if result.stdout != "True\n":
            wrong[name] = result.traceback[-1500:] or result.stdout
    notebook.run("pool.shutdown()")
    assert not wrong, "\n".join(f"{name}: {text}" for name, text in wrong.items())
