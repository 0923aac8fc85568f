"""Tab, Shift+Tab, syntax errors and a NameError for what only the ranks have."""

import re

import pytest
from steered_loops import start

IN_RANKS = """
%%ddp -n 2
net = nbddp.wrap(net)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
batch = {"image": torch.ones(2, 3), "label": 1}
class Sly:
    '''Communicates.'''
    def __getattr__(self, name): nbddp.reduce(1)
    def __dir__(self): nbddp.reduce(1)
    def __repr__(self): nbddp.reduce(1)
    @property
    def total(self): return nbddp.reduce(1)
sly = Sly()
"""


def test_tab_and_shift_tab_know_the_ranks_variables_and_the_kernels(notebook):
    notebook.run("net, option = torch.nn.Sequential(torch.nn.Linear(2, 2)), 1")
    assert notebook.complete("%%ddp\nopti") == ["option"] and "No ranks" in notebook.run("%ddp").stdout
    notebook.run(IN_RANKS)
    for code, expected in {
        "opti": ["optimizer", "option"],
        "x = 1\nprint(optimizer.zero_": ["zero_grad"],
        "net.module[0].wei": ["weight"],
        "net.module[0].weight.sha": ["shape", "share_memory_"],
        "optimizer.param_groups[0]['l": ["lr"],
        "batch['": ["image", "label"],
        "torch.nn.Conv2": ["Conv2d"],
        "sly.": ["total"],
        "sly.total.": [],
        "sly.other.": [],
    }.items():
        assert notebook.complete(f"%%ddp -n 2\n{code}") == expected, code
    assert notebook.complete("opti") == ["option"]

    assert "zero_grad(set_to_none: bool = True)" in notebook.inspect("%%ddp\noptimizer.zero_grad(")
    assert "Type: DistributedDataParallel" in notebook.inspect("%%ddp\nnet")
    assert "shape (2, 3), torch.float32, on cpu" in notebook.inspect("%%ddp\nbatch['image']")
    assert "Communicates." in notebook.inspect("%%ddp\nsly") and "def step" in notebook.inspect(
        "%%ddp\noptimizer.step", 1
    )
    assert "Sequential" in notebook.inspect("net") and "int" in notebook.inspect("%%ddp\noption")
    assert notebook.by_rank("nbddp.reduce(2)") == [4, 4]

    notebook.run("net = 'the next one'")
    assert notebook.complete("%%ddp\nnet.upp") == ["upper"]


def test_the_magics_commands_and_options_complete(notebook):
    notebook.run("weights = 1")
    notebook.run("%%ddp -n 1 --name first\nresult = 2\nnbddp.log(a=1)")
    for code, expected in {
        "%ddp st": ["start", "status", "stop"],
        "x = 1\n%ddp restart --k": ["--keep"],
        "%ddp pull --": ["--rank", "--all"],
        "%ddp pull resu": ["result"],
        "%ddp push weig": ["weights"],
        "%ddp show fir": ["first"],
        "%%ddp --back": ["--backend", "--background"],
        "%%ddp --now --t": ["--timeout"],
        "%%ddp --output ": ["grouped", "live", "rank0"],
        "%%ddp -o a,resu": ["result"],
    }.items():
        assert notebook.complete(code) == expected, code


def test_a_busy_rank_is_not_waited_for(notebook):
    start(notebook, "early = 1\ntrain()\nopen('held', 'w').close()\n__import__('ctypes').PyDLL(None).sleep(600)")
    assert notebook.complete("%%ddp --now\noptimizer.zero_") == ["zero_grad"]
    assert "`%ddp pull early` brings it here" in notebook.fail("early", "NameError").traceback
    pids = re.findall(r"(?m)^\d +\S+ +(\d+)", notebook.run("%ddp status").stdout)
    notebook.run("end(); wait_for('held')")
    assert notebook.complete("%%ddp\nearl") == ["early"]
    notebook.run(f"for pid in {pids}: os.kill(int(pid), 9)")
    notebook.fail("%ddp wait", "RankDied")


@pytest.mark.parametrize("code", ["x = (1,\ny = 2", "print(1", "if x:\npass", "x = 1\nreturn x", "!ls\nx = 1 2", "'''"])
def test_a_syntax_error_reads_as_in_a_plain_cell_and_nothing_is_sent(notebook, code):
    plain, ours = (notebook.start(f"{first}\n{code}").finish() for first in ("# %%ddp", "%%ddp"))
    assert ours.error == plain.error and "^" in ours.traceback
    assert len({re.sub(r"In ?\[\d+\]|\S*\d{3,}\S*", "", each.traceback) for each in (ours, plain)}) == 1
    assert "No ranks" in notebook.run("%ddp").stdout


def test_a_syntax_error_under_another_magic_has_its_line(notebook):
    assert "line 3\n    x = 1 2" in notebook.fail("%%ddp\n%%time\nx = 1 2", "SyntaxError").traceback


def test_a_name_error_names_the_pull(notebook):
    notebook.run("%%ddp -n 2\nboth = gone = 1\nif nbddp.rank(): second = 2\ndel gone")
    text = notebook.fail("def f(): return both\nf()", "NameError").traceback
    assert "return both" in text and text.endswith("`both` exists only in the ranks. `%ddp pull both` brings it here.")
    assert notebook.complete("%%ddp\nseco") == ["second"] and not notebook.complete("%%ddp\ngon")
    advice = re.search(r"`(%ddp pull .*)`", notebook.fail("second", "NameError").traceback)[1]
    assert notebook.run(f"{advice}\nprint(second)").lines == ["2"]
    assert all("ranks" not in notebook.fail(name, "NameError").traceback for name in ("gone", "never"))
