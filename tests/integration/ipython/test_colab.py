"""What Colab's old packages would break. These hold on every version, and `make colab` runs them on Colab's."""

import re
from importlib.metadata import version

import nbclient
import nbformat
import pytest
from harness import PATIENCE, ROOT, run_python
from packaging.requirements import Requirement

PINS = {"ipython": "7.34.0", "ipywidgets": "7.7.1", "ipykernel": "6.17.1", "traitlets": "5.7.1", "psutil": "5.9.5"}
# From pip-freeze.txt in googlecolab/backend-info, August 2026. It has no tblib.
ALSO_THERE = {
    "cloudpickle": "3.1.2",
    "numpy": "2.1.3",
    "threadpoolctl": "3.6.0",
    "torch": "2.11.0",
    "wrapt": "2.3.0",
    "xxhash": "4.0.1",
}


def test_installing_nbddp_upgrades_nothing_that_colab_has():
    declared = re.search(r"^dependencies = \[\n(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    needs = {each.name: each.specifier for each in map(Requirement, re.findall(r'"(.+)"', declared))}
    there = PINS | ALSO_THERE
    assert needs.keys() - there.keys() == {"tblib"}
    assert [name for name in needs.keys() & there.keys() if there[name] not in needs[name]] == []


@pytest.mark.parametrize("file", ["Makefile", ".github/workflows/tests.yml"])
def test_the_pins_that_are_tested_are_colabs(file):
    assert " ".join(f"{name}=={pin}" for name, pin in PINS.items()) in (ROOT / file).read_text()


def test_the_kernel_and_the_ranks_run_on_the_versions_under_test(notebook):
    notebook.run("import IPython, ipykernel, ipywidgets, psutil, traitlets")
    versions = "[each.__version__ for each in (IPython, ipywidgets, ipykernel, traitlets, psutil)]"
    assert [notebook.value(versions), *notebook.by_rank(versions)] == [list(map(version, PINS))] * 3


def test_a_rank_has_a_shell(notebook):
    result = notebook.run("%%ddp -n 1\n!echo said\n1 + 1")
    assert (result.lines, result.displays, result.stderr) == (["said"], [{"text/plain": "2"}], "")
    notebook.run("word = 'kept'")
    assert notebook.run("%%ddp\nlines = !echo {word}\nlines").displays == [{"text/plain": "['kept']"}]


def test_only_a_semicolon_at_the_very_end_hides_the_result(notebook):
    cells = {"1;": False, "1;  # why\n\n": False, "1  # why;": True, "';'": True, "0; 1": True}
    # No tokens of Python's.
    cells |= {"!true it\\'s (\n1;": False, "!true it\\'s (\n1": True}
    assert {cell: bool(notebook.run(f"%%ddp -n 1\n{cell}").displays) for cell in cells} == cells


def test_cells_that_await_share_a_loop(notebook):
    notebook.run(
        "%%ddp -n 1\nimport asyncio\ntask = asyncio.create_task(asyncio.sleep(0.01, 5))\nawait asyncio.sleep(0)"
    )
    assert notebook.run("%%ddp\nawait task").displays == [{"text/plain": "5"}]


def test_a_cell_from_before_the_extension_keeps_its_number_and_text(new_kernel):
    notebook = new_kernel()
    notebook.run("import inspect, torch")
    notebook.run("def stack():\n    return torch.nn.Linear(1, 1)(None)")
    notebook.run("%load_ext nbddp\ninspect.getsource(stack);")
    assert notebook.fail("%%ddp -n 1\nstack()").traceback.splitlines()[1:5] == [
        *("  Cell In[4], line 2", "    stack()"),
        *("  Cell In[2], line 2, in stack", "    return torch.nn.Linear(1, 1)(None)"),
    ]


def test_packages_that_an_environment_borrows_are_not_the_users_own(tmp_path):
    borrowed = tmp_path / "elsewhere" / "site-packages"
    code = f"""
        import sys
        sys.path.append({str(borrowed)!r})
        from nbddp._introspect.user_modules import is_own_file
        print(is_own_file({str(borrowed / "torch.py")!r}), is_own_file(__file__))
    """
    assert run_python(tmp_path, code) == "False True\n"


def test_a_magics_options_see_the_variables_of_its_caller(notebook):
    notebook.run("def start(count):\n    %ddp start -n {count}\nstart(1)\nkw = cell = 1")
    assert notebook.run("%%ddp -n {kw} --timeout {cell}00\nprint('ran')").lines == ["ran"]


def test_a_bar_without_words_goes_by_its_line(notebook):
    (shown,) = filter(None, notebook.run("for _ in nbddp.progress(range(3)): pass").displays)
    assert shown["text/plain"] == "line 1, 3/3"


def test_all_that_a_background_run_shows_is_stored_under_its_cell(tmp_path):
    run = """%%ddp -n 1 --background
from IPython.display import Image, Markdown, clear_output
while not os.path.exists("go"): time.sleep(0.01)
print("cleared")
clear_output()
for n in nbddp.progress(range(100_000)): print("line", n)
display(Image(b"picture", format="png"), Markdown("# heading"))
display("old", display_id=True).update("new")
1 / 0"""
    # It ends during a cell that has put another publisher in place, and nobody waits.
    last = "%%capture seen\nopen('go', 'w').close()\nwhile not store.find(1).is_over: time.sleep(0.01)"
    setup = "%load_ext nbddp\nimport nbddp\nfrom nbddp._monitor.aggregate.kept_runs import store\nimport os, time"
    cells = (setup, run, last, "%ddp interrupt", "seen.outputs, seen.stdout")
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(book, cwd=str(tmp_path), timeout=PATIENCE)
    summary, output, markdown = (each.data for each in book.cells[1].outputs if each.get("data"))
    assert "100,000/100,000" in summary["text/plain"] and "failed" in summary["text/html"]
    assert "Not live" not in summary["text/html"] and markdown["text/markdown"] == "# heading"
    ending = r"line 99999\nRankError: rank 0 raised ZeroDivisionError.*1 / 0"
    assert re.match(r"line 0\n.*Image object>\n'new'\n.*characters cut here", output["text/plain"], re.S)
    assert re.search(ending, output["text/plain"][-400:], re.S)
    assert "base64,cGljdHVyZQ==" in output["text/html"] and len(output["text/plain"]) < 600_000
    assert book.cells[-1].outputs[0].data["text/plain"] == "([], '')"
