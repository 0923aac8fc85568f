"""A rank's output keeps flowing when space or descriptors run out, and whatever a cell does to its streams."""

import pytest
from harness import run_python, small_mounts

FULL = "The temp folder is full"
ONE_RANK = """
    import os, sys
    os.dup2(1, 2)
    import nbddp
    with nbddp.Group(1) as group:
        group.execute('''if True:
            import os, subprocess, tempfile, time
            def wait_until_freed():
                while os.fstat(1).st_blocks * 512 > 2**16: time.sleep(0.01)
        ''')
"""


def on_a_small_folder(tmp_path, *cells):
    code = ONE_RANK + "".join(f"        group.execute({cell!r})\n" for cell in cells)
    output = run_python(tmp_path, code, prefix=small_mounts(tmp_path, temp="1m"))
    return output.removeprefix("nbddp: Starting the ranks, which are still importing torch\n")


@pytest.mark.exhaustive
def test_output_that_was_sent_is_freed_and_none_is_lost(tmp_path):
    # Carriage returns keep it within the limit on what a cell shows.
    bars = "for n in range(10): os.write(1, b'\\rbar' * 100_000 + b'%d\\n' % n); wait_until_freed()"
    numbers = "subprocess.run('for n in $(seq 50000); do echo $n; done', shell=True);"
    output = on_a_small_folder(tmp_path, bars, *[numbers] * 5)
    assert [line for line in output.split("\n") if line] == [f"bar{n}" for n in range(10)] + [
        str(n + 1) for n in range(50_000)
    ] * 5


def test_print_never_fails_for_lack_of_space(tmp_path):
    output = on_a_small_folder(
        tmp_path,
        "print('first\\n' + 'é\\n' * 2_000_000 + 'last')",
        "filler = tempfile.TemporaryFile(buffering=0)\nfiller.write(bytes(2**21));",
        "for n in range(20_000): print('line', n)",
        "if not (pid := os.fork()): print('x' * 2**16); os._exit(0)\nprint('\\nfork', os.waitpid(pid, 0)[1])",
        "filler.close()\nos.system('echo child');",
    )
    lines = output.splitlines()
    assert output.count(FULL) == 1 and "\ufffd" not in output and "\0" not in output
    assert {"first", "last", "fork 0", "child"} <= set(lines)
    assert [line for line in lines if line.startswith("line")] == [f"line {n}" for n in range(20_000)]


def test_a_crash_shows_only_the_output_that_was_not_sent(notebook):
    notebook.run("%%ddp -n 1\nimport ctypes, os\nprint('early' * 20_000)")
    cell = "%%ddp\nlibc = ctypes.PyDLL(None)\nlibc.write(1, b'late\\n', 5), libc._exit(3)"
    result = notebook.fail(cell, "RankDied")
    shown = result.stdout + result.traceback
    assert "late\n" in shown and "early" not in shown and "\0" not in shown


def test_output_and_errors_need_no_free_descriptor(notebook):
    notebook.run("""
        %%ddp -n 1
        import contextlib, os, resource
        from nbddp._rank.output import silenced_stdout
        nbddp.progress  # An import needs a descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        files = []
        with contextlib.suppress(OSError):
            while True: files.append(open(os.devnull))
    """)
    result = notebook.run("%%ddp\nwith silenced_stdout(): os.write(1, b'hidden')\nprint('shown')\n1 + 1")
    assert (result.lines, result.displays) == (["shown"], [{"text/plain": "2"}])
    assert notebook.run("%%ddp\nfor n in nbddp.progress(range(2)): print(n)").lines == ["0", "1"]
    assert "raised ZeroDivisionError" in notebook.fail("%%ddp\n1 / 0").traceback
    assert notebook.run("%%ddp\ndel files\nprint('cured')").lines == ["cured"]


def test_output_flows_while_watching_fails(notebook):
    cell = notebook.start("""
        %%ddp -n 1
        import os, threading, time
        from nbddp._monitor.collect.observation import Observation
        from nbddp._rank import main_thread
        failed = threading.Semaphore(0)
        def fail(*_, **__): failed.release(); raise ValueError("a bug")
        main_thread.users_line = Observation.report = Observation.end = fail
        for _ in nbddp.progress(range(10)): failed.acquire()
        print("still here")
        while not os.path.exists("go"): time.sleep(0.01)
    """).wait_for("still here")
    (notebook.folder / "go").touch()
    result = cell.finish()
    assert result.error is None and len(result.notes) == 1 and "ValueError: a bug" in result.notes[0]


def test_output_outlives_what_a_cell_does_to_its_streams(notebook):
    notebook.run("%%ddp -n 1\nimport io, os, sys\nprint('a first line that is longer than the next')")
    for cell in (
        "os.system('echo emptied > /dev/stdout')",
        "sys.stdout.close(); sys.stderr.close()",
        "os.close(1); os.close(2)",
        "sys.stdout = sys.__stdout__",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, write_through=True)",
    ):
        assert notebook.run(f"%%ddp\n{cell}\nprint('same cell')").lines[-1] == "same cell", cell
        result = notebook.run("%%ddp\nprint('next'); os.write(1, b'from C'); os.write(2, b'error');")
        assert (result.lines, result.stderr) == (["next", "from C"], "error"), cell
    notebook.run("%%ddp\nsys.stdout = sys.stderr = None")
    notebook.start("%%ddp\ndel sys.stdout, sys.stderr").finish()
    assert notebook.run("%%ddp\nprint(1)").lines == ["1"]


def test_a_compiled_function_prints_without_a_warning(notebook):
    result = notebook.run("""
        %%ddp -n 1
        @torch.compile(backend="eager")
        def double(x):
            print("inside", x.sum().item())
            return x * 2
        double(torch.ones(2));
    """)
    assert result.lines == ["inside 2.0"] and "output.py" not in result.stderr and "Warning" not in result.stderr
