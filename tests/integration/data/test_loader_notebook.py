"""The loader in a real kernel, and in scripts."""

import sys

import psutil
import pytest
from harness import eventually, our_processes, run_python

DATASET = """
import collections, dataclasses, os
Sample = collections.namedtuple("Sample", "value noise pid")
OFFSET = 0
RNG = np.random.default_rng(0)
CONFIG = {"scale": 1}

def shift(value):
    return value + OFFSET

class Digits(torch.utils.data.Dataset):
    def __init__(self):
        self.config, self.transform = CONFIG, lambda value: value
        self.images = torch.zeros(10**6)
        self.rng = np.random.default_rng(0)
    def __len__(self):
        return 6
    def __getitem__(self, index):
        assert self.config is CONFIG
        value = self.transform(shift(index)) * CONFIG["scale"] + int(self.images[-1])
        return Sample(value, RNG.random() + self.rng.random() + torch.rand(()).item(), os.getpid())

def values(batches):
    batches = list(batches)
    assert all(type(batch) is Sample for batch in batches)
    pids.update(pid for batch in batches for pid in batch.pid.tolist())
    return [value for batch in batches for value in batch.value.tolist()]

data, pids = Digits(), set()
"""


def workers_under(kernel):
    children = psutil.Process(kernel.pid).children()
    return [child for child in children if child.cmdline() == psutil.Process(kernel.pid).cmdline()]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_notebook_code_and_its_edits_reach_workers_that_start_once(notebook, method):
    notebook.run(DATASET)
    notebook.run(f"loader = nbddp.DataLoader(data, 2, seed=0, num_workers=2, multiprocessing_context={method!r})")
    noise = "[batch.noise.tolist() for batch in {}]"
    assert notebook.value(noise.format("loader")) == notebook.value(noise.format("nbddp.DataLoader(data, 2, seed=0)"))
    for edit, expected in [
        ("OFFSET = 10", [10, 11, 12, 13, 14, 15]),
        ("SIGN = -1\ndef shift(value):\n    return SIGN * value", [0, -1, -2, -3, -4, -5]),
        ("CONFIG['scale'] = -2", [0, 2, 4, 6, 8, 10]),
        ("K = 1\nclass Add:\n    def __call__(self, v): return v - K\ndata.transform = Add()", [2, 4, 6, 8, 10, 12]),
        ("K = 0", [0, 2, 4, 6, 8, 10]),
        ("Add.__call__ = lambda self, v: v // 2", [0, 2, 2, 4, 4, 6]),
        ("data.images = torch.ones(10**6)", [1, 3, 3, 5, 5, 7]),
        ("data.images[-1] = 0", [0, 2, 2, 4, 4, 6]),
    ]:
        notebook.run(edit)
        assert notebook.value("values(loader)") == expected, edit
    assert notebook.value("values([loader.fetch([5, 0])])") == [6, 0]
    assert notebook.value("len(pids)") <= 2 and not notebook.value("data.images.is_shared()")

    notebook.run("def shift(value):\n    return 1 // (value - 3)")
    failed = notebook.fail("list(loader)", "ZeroDivisionError")
    assert "while reading index 3." in failed.traceback
    assert "], line 2, in shift\n    return 1 // (value - 3)" in failed.traceback and "Cell In[" in failed.traceback
    notebook.run(
        "import sys\nsys.last_value = sys.last_traceback = sys.last_exc = None\nloader._running.executor.close()"
    )


def test_spawned_workers_start_side_by_side_and_inherit_locks(notebook):
    # Each loads its copy only once the other does. The copy is too large for a pipe.
    notebook.run("""
        import multiprocessing
        Key = __import__("collections").namedtuple("Key", "number")
        class Meets(torch.utils.data.Dataset):
            def __setstate__(self, state):
                state["both"].wait(60)
            def __getitem__(self, key):
                return key.number
        data = Meets()
        data.both, data.names = multiprocessing.get_context("spawn").Barrier(2), list(map(str, range(100_000)))
        loader = nbddp.DataLoader(data, 2, sampler=[Key(4), Key(2)], num_workers=2, multiprocessing_context="spawn")
    """)
    assert notebook.value("[batch.tolist() for batch in loader]") == [[4, 2]]


@pytest.mark.exhaustive
def test_rerunning_a_cell_fifty_times_leaves_one_set_of_workers(notebook):
    for _ in range(50):
        notebook.run("""
            loader = nbddp.DataLoader(range(8), 2, num_workers=2, multiprocessing_context="fork")
            for batch in loader: break
        """)
    assert eventually(lambda: len(workers_under(notebook)) == 2)


def test_an_edited_module_of_the_users_reaches_the_workers(new_kernel):
    kernel = new_kernel()
    source = "LEVEL = 1\ndef read(index):\n    return {} * LEVEL\n"
    (kernel.folder / "mine.py").write_text(source.format("index"))
    kernel.run("""
        import importlib, mine, nbddp
        class Data:
            def __len__(self): return 3
            def __getitem__(self, index): return mine.read(index)
        loader = nbddp.DataLoader(Data(), None, num_workers=1)
    """)
    assert kernel.value("list(loader)") == [0, 1, 2]
    kernel.run("mine.LEVEL = 2")
    assert kernel.value("list(loader)") == [0, 2, 4]
    (kernel.folder / "mine.py").write_text(source.format("-100 * index"))
    kernel.run("importlib.reload(mine);")
    assert kernel.value("list(loader)") == [0, -100, -200]

    # The extension is not loaded here.
    kernel.run("loader.multiprocessing_context = 'spawn'")
    assert kernel.value("list(loader)") == [0, -100, -200]


HANGS = """
import os, threading
class Hangs(torch.utils.data.Dataset):
    at = 2
    def __len__(self):
        return 6
    def __getitem__(self, index):
        if index == self.at:
            open("hanging", "w").close()
            threading.Event().wait()
        return index
data = Hangs()
loader = nbddp.DataLoader(data, None, num_workers=1)
"""


def test_after_interrupting_a_hang_the_loader_works_again(notebook):
    notebook.run(HANGS)
    running = notebook.start("for index in loader: print('got', index, flush=True)").wait_for("got 1")
    assert eventually((notebook.folder / "hanging").exists)
    notebook.interrupt()
    assert running.finish().error == "KeyboardInterrupt"
    notebook.run("data.at = None")
    assert notebook.value("list(loader)") == list(range(6))
    notebook.run("loader._running.executor.close()")


def test_an_interrupt_leaves_the_workers_warm_and_the_pass_whole(notebook):
    notebook.run(DATASET)
    running = notebook.start("""
        batches = iter(nbddp.DataLoader(data, num_workers=1))
        values([next(batches)])
        print("training", flush=True)
        while True:  # One long sleep would miss a signal that came just before it.
            __import__("time").sleep(0.01)
    """).wait_for("training")
    notebook.interrupt()
    running.finish()
    assert notebook.value("(values(batches), len(pids))") == ([1, 2, 3, 4, 5], 1)


def test_a_crash_shows_the_cells_line(notebook):
    notebook.run("class Crashes:\n    def __getitem__(self, index):\n        __import__('ctypes').string_at(0)")
    notebook.run("loader = nbddp.DataLoader(Crashes(), sampler=[7], num_workers=1)")
    text = notebook.fail("list(loader)", "RuntimeError").traceback
    assert "killed by SIGSEGV while reading indices [7]" in text
    assert "Its last line was Cell In[" in text and "line 3: __import__('ctypes').string_at(0)" in text


def test_busy_workers_end_with_a_process_that_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import multiprocessing, nbddp, torch\nmultiprocessing.set_start_method('fork')\n{HANGS}\n"
        "other = iter(nbddp.DataLoader(range(9), num_workers=2))\nfor index in loader: pass"
    )
    script = psutil.Popen([sys.executable, "script.py"], cwd=tmp_path)
    assert eventually((tmp_path / "hanging").exists, 100)
    started = {child.pid for child in script.children()}
    script.kill()
    script.wait(60)
    assert len(started) >= 3 and eventually(lambda: not started & {process.pid for process in our_processes()})


def test_a_torchrun_script_needs_no_ipython_and_no_common_seed(tmp_path):
    script = """
        import sys
        sys.modules["IPython"] = sys.modules["ipywidgets"] = None
        import nbddp, torch, torch.distributed as dist

        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 21
            def __getitem__(self, index): return index

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            torch.manual_seed(nbddp.rank())
            context = "spawn" if nbddp.rank() else "fork"
            loader = nbddp.DataLoader(Numbers(), 5, shuffle=True, num_workers=1, multiprocessing_context=context)
            if nbddp.rank() == 0:
                next(iter(loader))
            for epoch in range(2):
                counts = sum(nbddp.reduce(batch.bincount(minlength=21)) for batch in loader)
                assert counts.tolist() == [1] * 21
            sys.stdout.write(f"\\nbatches {len(loader)}")
            dist.barrier()  # Or torch 2.6 can deadlock on the GIL, with a thread that still frees a tensor.
            dist.destroy_process_group()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    assert run_python(tmp_path, script, prefix=torchrun, env={"GLOO_SOCKET_IFNAME": "lo"}).endswith("\nbatches 3" * 2)
