"""What the user reads after a fault, and what is left to go on with."""

import os
import re
import signal

import psutil
import pytest
from harness import eventually, has_ended, shown

from nbddp._compat import torch_distributed

STEP = """
import torch.distributed as dist, os, time
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.rand(3, 2)).square().sum().backward()
    optimizer.step()
def weights(model): return [weight.tolist() for weight in model.parameters()]
"""
WRAP = "model = nbddp.wrap(torch.nn.Linear(2, 2){})\noptimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)\n"


@pytest.fixture
def notebook(notebook):
    notebook.run(STEP)
    return notebook


def in_step(notebook, expression="weights(model)"):
    first, *others = notebook.by_rank(expression)
    return all(other == first for other in others)


def test_the_error_is_short_and_in_the_notebooks_terms(notebook):
    notebook.run("def halve(n):\n    return 1 / n")
    result = notebook.fail("%%ddp -n 3 -o x\nx = 1\nhalve(nbddp.rank() - 1)\ndist.barrier()")
    assert shown(result) == [
        "RankError: rank 1 raised ZeroDivisionError: division by zero",
        "  Cell In[n], line 3",
        "    halve(nbddp.rank() - 1)",
        "  Cell In[n], line 2, in halve",
        "    return 1 / n",
        "This stopped ranks 0 and 2.",
        "The ranks keep their variables.",
        "Nothing was pulled for `x`, so the kernel's copy is old. Use `%ddp pull x`.",
    ]


def test_the_same_error_shows_once_and_a_later_one_gets_a_line(notebook):
    lines = shown(notebook.fail("%%ddp -n 2\nundefined"))
    assert lines[0] == "RankError: ranks 0 and 1 raised NameError: name 'undefined' is not defined" and len(lines) == 4
    assert shown(notebook.fail("%%ddp\nx = = 1", "SyntaxError"))[0:2] == ["  Cell In[n], line 2", "    x = = 1"]
    result = notebook.fail("""
        %%ddp
        if nbddp.rank(): raise KeyError("first")
        try: time.sleep(600)
        except KeyboardInterrupt: pass
        raise ValueError("second")
    """)
    assert shown(result)[0] == "RankError: rank 1 raised KeyError: 'first'"
    assert "Later, rank 0 raised ValueError: second" in shown(result)


DEADLOCKS = {
    "finished": (
        "if nbddp.rank() == 0: dist.all_reduce(torch.ones(1))",
        "waiting in all_reduce for rank 1",
        "finished",
    ),
    "exit": ("if nbddp.rank(): raise SystemExit\ndist.barrier()", "waiting in barrier", "left by sys.exit()"),
    "uneven steps": ("for _ in range(3 - nbddp.rank()): step(model, optimizer)", ".backward()", "finished"),
    "after loops that advanced": (
        "loader, end = torch.utils.data.DataLoader(range(10**6)), time.monotonic() + 1.5\n"
        "for _ in loader:\n    time.sleep(0.01)\n    if time.monotonic() > end: break\n"
        "dist.barrier(other if nbddp.rank() else None)",
        "barrier for rank 1",
        "barrier for rank 0",
    ),
    "mismatch": (
        "t = torch.ones(1)\ndist.all_reduce(t) if nbddp.rank() else dist.broadcast(t, 1)",
        "waiting in broadcast",
        "waiting in all_reduce",
    ),
    "two groups": ("dist.barrier(other if nbddp.rank() else None)", "barrier for rank 1", "barrier for rank 0"),
    "both receive": ("dist.recv(torch.ones(1), 1 - nbddp.rank())", "recv for rank 1", "recv for rank 0"),
    "never waited for": (
        "if nbddp.rank() == 0: work = dist.all_reduce(torch.ones(1), async_op=True)",
        "unfinished all_reduce" if torch_distributed.records_gloo() else "unfinished collective",
        "finished",
    ),
    "irecv": ("if nbddp.rank() == 0: dist.irecv(torch.ones(1), 1).wait()", "waiting in recv for rank 1", "finished"),
    "monitored": ("if nbddp.rank() == 0: dist.monitored_barrier()", "waiting in monitored_barrier", "finished"),
    "new group": ("if nbddp.rank() == 0: dist.new_group()", "waiting in new_group for rank 1", "finished"),
    "finally": (
        "try:\n    1 / nbddp.rank()\n    dist.barrier(other)\nfinally:\n    dist.barrier()",
        "while handling ZeroDivisionError",
        "waiting in barrier",
    ),
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_ends_the_cell_and_says_where_each_rank_is(notebook, name):
    cell, *places = DEADLOCKS[name]
    notebook.run("%%ddp -n 2\nother = dist.new_group()\n" + WRAP.format(""))
    lines = shown(notebook.fail(f"%%ddp\n{cell}", "RankTimeout"))
    assert "deadlock" in lines[0]
    assert all(lines[1 + rank].startswith(f"  rank {rank}: ") and places[rank] in lines[1 + rank] for rank in (0, 1))
    notebook.run("%%ddp\nstep(model, optimizer)\ndist.barrier(other)")
    assert in_step(notebook)


def test_a_collective_on_some_ranks_only_is_a_deadlock(notebook):
    assert (
        "rank 1: left out by `ranks`" in notebook.fail("%%ddp -n 2 --ranks 0\ndist.barrier()", "RankTimeout").traceback
    )


def test_a_slow_rank_is_never_stopped_and_the_display_says_who_waits(notebook):
    cell = notebook.start("""
        %%ddp -n 3
        pair = dist.new_group([0, 1])
        if nbddp.rank() < 2:
            (dist.send if nbddp.rank() else dist.recv)(torch.ones(1), 1 - nbddp.rank())
            while nbddp.rank() and not os.path.exists("go"): time.sleep(0.01)
            dist.barrier(pair)
    """).wait_for_status("Some ranks wait")
    status = cell.result.displays[0]["text/plain"]
    assert re.search(r"rank 0: waiting in barrier for rank 1 at Cell In\[\d+\], line 6", status)
    assert re.search(r"rank 1: running at Cell In\[\d+\], line 5", status)
    (notebook.folder / "go").touch()
    result = cell.finish()
    assert (result.error, result.displays) == (None, [{}])


@pytest.mark.parametrize(
    "wrap",
    [
        WRAP.format(", static_graph=True"),
        WRAP.format(", find_unused_parameters=True, gradient_as_bucket_view=True"),
        WRAP.format(", process_group=dist.new_group()"),
        WRAP.format("") + "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\n"
        "model.register_comm_hook(dist.group.WORLD, allreduce_hook)",
        WRAP.format("") + "model = torch.compile(model, backend='eager')",
    ],
    ids=["static graph", "bucket views", "subgroup", "comm hook", "compiled"],
)
def test_training_after_a_fault_gives_the_weights_of_a_run_without_it(notebook, wrap):
    runs = []
    for faulty in (False, True):
        notebook.run("torch.manual_seed(0)")
        notebook.run(f"%%ddp -n 2\n{wrap}\nfor _ in range(3): step(model, optimizer)")
        if faulty:
            notebook.fail("%%ddp\nloss = model(torch.ones(3, 2)).sum()\n1 / nbddp.rank()\nloss.backward()")
        notebook.run("%%ddp\nfor _ in range(3): step(model, optimizer)")
        runs += notebook.by_rank("weights(model)")
    assert runs == [runs[0]] * 4


def test_replicas_a_step_apart_are_levelled_with_scheduler_and_scaler(notebook):
    notebook.run(
        "%%ddp -n 3\n" + WRAP.format("") + "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n"
        "scaler = torch.amp.GradScaler('cpu', init_scale=2.0, growth_interval=1)\nprivate = torch.nn.Linear(2, 2)"
    )
    private = notebook.by_rank("weights(private)")
    body = """
scaler.scale(model(torch.rand(3, 2)).sum()).backward()
scaler.unscale_(optimizer)
assert nbddp.rank() == 1 or not FAIL
scaler.step(optimizer); scaler.update(); scheduler.step()
"""
    assert "copied from rank 1 to ranks 0 and 2" in notebook.fail(f"%%ddp\nFAIL = True{body}").traceback
    everything = "(weights(model), str(optimizer.state_dict()), scheduler.last_epoch, scaler.get_scale())"
    assert in_step(notebook, everything) and notebook.by_rank(everything)[0][2:] == (1, 4)
    notebook.run(f"%%ddp\nFAIL = False{body}")
    assert in_step(notebook, everything) and notebook.by_rank("weights(private)") == private


FIT = "for n in range(4):\n    optimizer.zero_grad(); {}.sum().backward()\n    {}\n    optimizer.step()"


@pytest.mark.parametrize(
    "cell",
    [
        "def main():\n    inner = nbddp.wrap(model.module)\n    "
        + FIT.format("inner(torch.rand(2))", "assert nbddp.rank() or n < 3").replace("\n", "\n    ")
        + "\nmain()",
        "step(model, optimizer)\n1 / nbddp.rank()\noptimizer.param_groups[0]['lr'] /= 10",
        "model.module.unused = torch.nn.Parameter(torch.ones(1))\nmodel = nbddp.wrap(model.module)\n"
        + FIT.format("model(torch.rand(2))", "pass"),
    ],
    ids=["local wrapper", "learning rate", "unused parameter"],
)
def test_other_ways_of_ending_up_a_step_apart(notebook, cell):
    notebook.run("%%ddp -n 2\n" + WRAP.format(""))
    assert "a step apart" in notebook.fail(f"%%ddp\n{cell}").traceback
    assert in_step(notebook, "(weights(model), str(optimizer.state_dict()))")
    notebook.run("%%ddp\nmodel = nbddp.wrap(model, find_unused_parameters=True)\nfor _ in 'ab': step(model, optimizer)")
    assert in_step(notebook)


def test_replicas_that_part_in_another_way_are_reported(notebook):
    notebook.run("%%ddp -n 2\n" + WRAP.format(""))
    result = notebook.fail("%%ddp\n1 / nbddp.rank()\ntorch.nn.init.zeros_(model.module.bias)")
    assert "The replicas of `model` now differ" in result.traceback and not in_step(notebook)


@pytest.mark.exhaustive
def test_an_executor_that_waits_for_its_tasks_does_not_keep_a_rank(notebook):
    result = notebook.fail("""
        %%ddp -n 2
        from concurrent.futures import ProcessPoolExecutor
        with ProcessPoolExecutor(1) as pool:
            1 / nbddp.rank()
            list(pool.map(time.sleep, [600, 600]))
    """)
    assert "The ranks keep their variables." in result.traceback


def test_replicas_that_were_meant_to_differ_are_left_alone(notebook):
    notebook.run("%%ddp -n 2\n" + WRAP.format("") + "with model.no_sync(): step(model, optimizer)")
    result = notebook.fail(
        "%%ddp\nkept = weights(model)\n1 / nbddp.rank()\nwith model.no_sync(): step(model, optimizer)"
    )
    assert "copied" not in result.traceback
    assert notebook.by_rank("kept == weights(model)") == [True, False]


def test_a_failed_cells_frames_are_released(notebook):
    notebook.run("""
        import weakref
        def hog():
            global watched
            big = torch.ones(9)
            watched = weakref.ref(big)
            raise MemoryError
    """)
    notebook.fail("%%ddp -n 2\nhog()")
    assert notebook.by_rank("watched()") == [None, None]


def test_an_interrupt_keeps_the_state_and_pulls_the_outputs(notebook):
    cell = notebook.start(
        f"%%ddp -n 2 -o model,never\n{WRAP.format('')}print('go')\nwhile True: step(model, optimizer)"
    )
    cell.wait_for("go")
    notebook.interrupt(), notebook.interrupt()
    result = cell.finish()
    assert result.error == "KeyboardInterrupt" and len(shown(result)) <= 3
    assert result.notes[0] == "Pulled `model` as of the interrupt." and "`never`" in result.notes[1]
    assert notebook.by_rank("weights(model)") == [notebook.value("weights(model)")] * 2


def test_busy_workers_do_not_hold_up_an_interrupt(notebook):
    notebook.run("class Slow(list):\n    def __getitem__(self, index):\n        print('reading'); time.sleep(600)")
    cell = notebook.start("%%ddp -n 1\nlist(torch.utils.data.DataLoader(Slow(range(4)), num_workers=4))")
    cell.wait_until(lambda result: result.stdout.count("reading") == 4)
    notebook.interrupt()
    assert "The ranks keep their variables." in cell.finish().traceback


def test_an_interrupt_lets_a_checkpoint_and_a_handler_finish(notebook):
    notebook.run(
        "class Slow:\n    def __reduce__(self):\n        print('saving'); time.sleep(1)\n        return int, (7,)"
    )
    cell = notebook.start("""
        %%ddp -n 1
        try:
            torch.save(Slow(), "whole.pt")
            time.sleep(600)
        except KeyboardInterrupt:
            print("handled")
    """).wait_for("saving")
    notebook.interrupt()
    assert cell.finish().lines == ["saving", "handled"]
    assert notebook.value("torch.load('whole.pt', weights_only=False)") == 7


@pytest.mark.parametrize("wait", ["!sleep 600", "await __import__('asyncio').sleep(600)", "os.system('sleep 600')"])
def test_an_interrupt_ends_a_command_or_an_await_for_good(notebook, wait):
    cell = notebook.start(f"%%ddp -n 1\nafter = False\nprint('go')\n{wait}\nafter = True").wait_for("go")
    notebook.interrupt()
    assert "keep their variables" in cell.finish().traceback
    assert notebook.by_rank("await __import__('asyncio').sleep(0, after)") == [False]


# Reads a pipe in C, without the GIL, and goes back to reading after any signal.
STUCK = """
import ctypes, signal
def stuck(library):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    open("stuck", "w").close()
    library(None).open(b"pipe", os.O_RDONLY)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.mkfifo("pipe")
"""


def test_a_second_interrupt_ends_only_the_ranks_that_have_not_answered(notebook):
    notebook.run(STUCK)
    cell = notebook.start("%%ddp -n 2\nkept = 5\nif nbddp.rank(): stuck(ctypes.PyDLL)\ndist.barrier()")
    assert eventually((notebook.folder / "stuck").exists)
    notebook.interrupt()
    # Rank 0 still waits in the barrier then.
    assert "Waiting for rank 1 to stop" in cell.wait_for_status("Waiting for").result.displays[0]["text/plain"]
    notebook.interrupt()
    assert "The second interrupt ended rank 1." in cell.finish().traceback
    notebook.run("%ddp pull kept")
    assert notebook.value("kept") == 5


def test_a_rank_that_cannot_be_released_still_hands_out_its_values_and_may_come_back(notebook):
    notebook.run(STUCK)
    result = notebook.fail("%%ddp -n 2\nkept = nbddp.rank()\nstuck(ctypes.CDLL) if kept else 1 / 0")
    assert "Nothing could stop rank 1" in result.traceback and "ZeroDivisionError" in result.traceback
    assert "stuck" in notebook.run("%ddp").lines[-1]
    notebook.run("%ddp pull kept --all")
    assert notebook.value("kept") == [0, 1]
    assert "The next %%ddp cell replaces rank 1" in notebook.fail("%ddp push kept", "NbddpError").traceback
    os.close(os.open(notebook.folder / "pipe", os.O_WRONLY))
    assert eventually(lambda: "stuck" not in notebook.run("%ddp").stdout)
    assert notebook.by_rank("nbddp.reduce(kept)") == [1, 1]


def test_an_interrupt_during_the_start_or_while_packing_leaves_things_consistent(new_kernel):
    notebook = new_kernel(NBDDP_START="spawn")
    notebook.run("%load_ext nbddp\nimport time, torch")
    cell = notebook.start("%%ddp -n 2\npass")
    kernel = psutil.Process(notebook.pid)
    assert eventually(lambda: sum("_rank.startup" in " ".join(child.cmdline()) for child in kernel.children()) == 2)
    notebook.interrupt()
    assert cell.finish().error == "KeyboardInterrupt"
    assert notebook.run("%ddp").lines == ["No ranks are running."]
    notebook.run(
        "class Slow:\n    def __reduce__(self):\n        print('packing'); time.sleep(PAUSE)\n        return int, ()"
    )
    notebook.run("a, b, PAUSE = 1, Slow(), 600")
    cell = notebook.start("%%ddp -n 1\na, b").wait_for("packing")
    notebook.interrupt()
    assert cell.finish().error == "KeyboardInterrupt"
    notebook.run("PAUSE = 0")
    assert notebook.run("%%ddp\nprint(a, b)").lines[-1] == "1 0"


def test_a_send_that_fails_on_one_rank_changes_none(notebook):
    notebook.run("class Bad:\n    def __reduce__(self): return eval, ('1 / __import__(\"nbddp\").rank()',)\nx = 'old'")
    notebook.run("%%ddp -n 2\nx += ' and trained'")
    notebook.run("x, y = 'new', Bad()")
    notebook.fail("%%ddp\nx, y")
    assert notebook.by_rank("globals()['x']") == ["old and trained"] * 2


def test_a_death_is_reported_with_last_words_and_state_is_never_dropped_unasked(notebook):
    result = notebook.fail(
        "%%ddp -n 2\nkept = 1\nif nbddp.rank() == 0:\n    print('out'); os.write(2, b'err'); os._exit(7)", "RankDied"
    )
    assert shown(result)[0] == "RankDied: rank 0 exited with code 7." and "out" in result.stdout
    assert "err" in result.stderr + result.traceback and "It was last seen at Cell In[n], line " in shown(result)[1]
    assert "dead: exited with code 7" in notebook.run("%ddp").stdout
    assert "--rank 1" in notebook.fail("%ddp pull kept", "RankDied").traceback
    notebook.run("%ddp pull kept --rank 1\n%ddp restart")
    assert notebook.by_rank("kept") == [1, 1]


def test_when_all_ranks_have_died_the_next_cell_starts_new_ones(notebook):
    for pid in notebook.by_rank("os.getpid()"):
        os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: notebook.run("%ddp").stdout.count("dead") == 2)
    assert notebook.run("%%ddp\npass").notes == ["All ranks had died, so new ones start."]


def test_a_worker_that_dies_between_cells_harms_nothing(notebook):
    notebook.run("%%ddp -n 1\nbatches = [iter(torch.utils.data.DataLoader(range(9), num_workers=1)) for _ in 'ab']")
    # Not the rank's own children, where a fork server starts them.
    (pids,) = notebook.by_rank("[child.pid for child in __import__('multiprocessing').active_children()]")
    workers = [psutil.Process(pid) for pid in pids]
    for worker in workers:
        worker.kill()
    assert len(workers) == 2 and eventually(lambda: all(map(has_ended, workers)))
    # torch looks for dead workers whenever any child ends.
    assert notebook.by_rank("__import__('subprocess').call('true')") == [0]
    assert "exited unexpectedly" in notebook.fail("%%ddp\nlist(batches[0])", "RankError").traceback


def test_an_error_that_a_signal_follows_is_raised_once(notebook):
    result = notebook.fail("""
        %%ddp -n 1
        events = get_ipython().events
        def trigger(*_):
            del events.trigger
            raise RuntimeError("as from a signal handler")
        events.trigger = trigger
        raise ValueError("first")
    """)
    assert "ValueError: first" in shown(result)[0] and notebook.by_rank("1") == [1]


def test_a_persistent_workers_bus_error_is_explained_and_the_loader_works_again(notebook):
    notebook.run("""
        import signal
        class Fragile(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index):
                if not os.path.exists("mended"): signal.raise_signal(signal.SIGBUS)
                return index
    """)
    notebook.run("%%ddp -n 1\nloader = torch.utils.data.DataLoader(Fragile(), num_workers=1, persistent_workers=True)")
    text = notebook.fail("%%ddp\nlist(loader)").traceback
    assert "Worker 0 of `loader` was killed by SIGBUS" in text and "raise_signal" in text and "--shm-size" in text
    (notebook.folder / "mended").touch()
    assert notebook.by_rank("len(list(loader))") == [2]


def test_a_worker_is_named_whose_connection_breaks_before_its_exit_is_known(notebook):
    notebook.run("""
        import multiprocessing, signal
        def receive_from_dying(pid):
            reader, writer = multiprocessing.Pipe(False)
            writer.close()
            os.kill(pid, signal.SIGALRM)
            return reader.recv()
        class Batch:
            def __reduce__(self): return receive_from_dying, (os.getpid(),)
        def collate(_):
            signal.signal(signal.SIGALRM, lambda *_: (time.sleep(0.2), signal.raise_signal(signal.SIGKILL)))
            return Batch()
    """)
    cell = "%%ddp -n 1\nloader = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=collate)\nlist(loader)"
    assert "Worker 0 of `loader` was killed by SIGKILL" in notebook.fail(cell).traceback
