"""The extension and its two magics."""

import psutil
import pytest
from harness import eventually, run_python

PID = "__import__('os').getpid()"


def test_loading_is_silent_and_unloading_undoes_everything(new_kernel):
    notebook = new_kernel()
    names = "{name for name in globals() if name[0] != '_'}"
    before = notebook.value(names)
    result = notebook.run("%load_ext nbddp")
    assert (result.stdout, result.stderr, result.displays) == ("", "", [])
    slow = {
        "torch",
        "numpy",
        "ipywidgets",
        "nbddp._controller.controller",
        "nbddp._protocol.node_messages",
        "nbddp._check",
    }
    assert notebook.value(f"{slow} & __import__('sys').modules.keys()") == set()
    notebook.run("%%ddp -n 1\npass")
    assert notebook.value(names) == before
    assert notebook.by_rank(f"{names} - {before}") == [set()]
    folders = notebook.value("list(map(str, __import__('nbddp')._process.temp_folders.current().folders))")

    notebook.run("%unload_ext nbddp")
    assert psutil.Process(notebook.pid).children(recursive=True) == []
    assert notebook.value(f"[f for f in {folders} if __import__('os').path.exists(f)]") == []
    assert "not found" in notebook.usage_error("%ddp")
    notebook.run("from multiprocessing.reduction import ForkingPickler")
    assert notebook.value("hasattr(ForkingPickler, 'reducer_override')") is False

    notebook.run("%env NBDDP_PREWARM=0\n%load_ext nbddp")
    assert psutil.Process(notebook.pid).children() == []
    notebook.run("%env NBDDP_START=spawn")
    assert notebook.by_rank("__import__('os').getppid()") == [notebook.pid] * 2
    notebook.fail("%%ddp\nx = 1\n1 / __import__('nbddp').rank()")
    assert notebook.by_rank("x") == [1, 1]
    notebook.run("%env NBDDP_START=fork\n%ddp stop")
    assert "must be one of: template, spawn" in notebook.fail("%ddp start", "NbddpError").traceback


def test_ranks_last_until_they_are_restarted_or_stopped(notebook):
    assert notebook.run("%ddp").lines == ["No ranks are running."]
    assert notebook.run("%ddp start -n 3 --devices cpu").lines == ["3 ranks on the CPU with gloo."]
    pids = notebook.by_rank(PID)
    assert notebook.pid not in {psutil.Process(pid).ppid() for pid in pids}
    rows = [line.split() for line in notebook.run("%ddp status").lines[2:]]
    assert [(int(r[0]), int(r[2]), r[3], r[5], r[6]) for r in rows] == [
        (rank, pid, "cpu", "MiB", "idle") for rank, pid in enumerate(pids)
    ]
    notebook.run("%ddp start -n 3")
    assert notebook.by_rank(PID) == pids
    for contradiction in ("%%ddp -n 2\npass", "%ddp start --backend nccl", "%%ddp --devices 0\npass"):
        assert "`%ddp restart`" in notebook.usage_error(contradiction)
    notebook.usage_error("%ddp restart -n 0")
    assert notebook.by_rank(PID) == pids

    notebook.run("%ddp restart")
    assert len(set(notebook.by_rank(PID)) - set(pids)) == 3
    notebook.run("%ddp restart -n 1")
    pids += notebook.by_rank(PID)
    notebook.run("%ddp stop")
    assert len(pids) == 4 and eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_push_and_pull(notebook):
    notebook.run("%%ddp -n 2\na, b = nbddp.rank(), 'b'\nif nbddp.rank(): only = 1")
    notebook.run("%ddp pull a, b")
    assert notebook.value("(a, b)") == (0, "b")
    notebook.run("%ddp pull --rank 1 a")
    assert notebook.value("a") == 1
    notebook.run("%ddp pull a --all")
    assert (notebook.value("a"), notebook.by_rank("a")) == ([0, 1], [0, 1])
    notebook.run("%ddp push a")
    assert notebook.by_rank("a") == [[0, 1]] * 2
    assert "rank 0 has no variable `only`. Rank 1 has" in notebook.fail("%ddp pull only", "NbddpError").traceback
    assert notebook.run("%%ddp --ranks 1 -o only  # a comment\nprint(only)").lines == ["[rank 1] 1"]
    assert notebook.value("only") == 1
    assert "`typo`" in notebook.fail("%%ddp -o typo,b\nb = 'new'", "NbddpError").traceback
    assert notebook.value("b") == "new"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%ddp --nope\npass", "unrecognized arguments: --nope"),
        ("%%ddp -n two\npass", "invalid int value"),
        ("%%ddp -n 0\npass", "from 1 to 256"),
        ("%%ddp -n 5000\npass", "from 1 to 256"),
        ("%%ddp --devices 0\npass", "no GPU 0"),
        ("%%ddp --output all\npass", "invalid choice"),
        ("%%ddp --ranks 2\npass", "ranks are 0 to 1"),
        ("%%ddp --timeout 0\npass", "above 0"),
        ("%%ddp -i nothing\npass", "no variable `nothing`"),
        ("%%ddp -o a.b\npass", "not the name of a variable"),
        ("%%ddp -o 'a\npass", "closing quotation"),
        ("%ddp strat", "none of start, status"),
        ("%ddp -n 2", "write %%ddp"),
        ("%ddp pull", "required"),
        ("%ddp pull a --all --rank 1", "not allowed with"),
        ("%ddp pull a", "No ranks are running"),
        ("%ddp check -n 0", "from 1 to 256"),
        ("%ddp check --devices gpu", "`cpu` or GPU numbers"),
        ("%ddp check --hosts a", "unrecognized arguments: --hosts"),
    ],
)
def test_a_wrong_option_gets_one_line(notebook, cell, words):
    assert words in notebook.usage_error(cell)


def test_the_help_names_every_option(notebook):
    def help_for(magic):
        return notebook.value(f"get_ipython().object_inspect_text({magic!r})")

    options = ("-n N", "-i a,b", "-o a,b", "--ranks", "--timeout", "--output", "--devices", "--backend")
    assert all(option in help_for("%%ddp") for option in options)
    commands = ("start", "status", "push", "pull", "restart", "stop", "check")
    assert all(f"%ddp {word}" in help_for("%ddp") for word in commands)


def test_terminal_ipython_gets_text(tmp_path):
    output = run_python(
        tmp_path,
        """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in ("%load_ext nbddp", "x = 2", "%%ddp -n 2\\nx * 2"):
            shell.run_cell(cell).raise_error()
        """,
    )
    assert output == "4\n[rank 1] 4\n"
