"""`launch`, `Group` and the helpers for training code."""

import os
import socket
import textwrap
import threading
import time
import traceback

import psutil
import pytest
import torch
from harness import ROOT, eventually, run_python

import nbddp


@pytest.fixture
def group():
    with nbddp.Group(2) as group:
        yield group


def test_launch_returns_each_ranks_result():
    def describe(a, *, b):
        return nbddp.rank(), nbddp.local_rank(), nbddp.world_size(), str(nbddp.device()), a + b

    assert nbddp.launch(describe, (1,), {"b": 2}, nprocs=3) == [(rank, rank, 3, "cpu", 3) for rank in range(3)]


class LoadsBy:
    """In a rank, it is what that call returns."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_loading_a_launchs_values_is_shown_and_has_a_time_limit_of_its_own(capsys):
    def work(_):
        time.sleep(2.5)
        return nbddp.rank()

    assert nbddp.launch(work, (LoadsBy(time.sleep, 2.5),), timeout=4.5) == [0, 1]
    assert capsys.readouterr().err == "nbddp: Loading values in the ranks\n"
    assert nbddp.launch(time.sleep, (1.5,)) == [None, None]
    assert capsys.readouterr().err == ""
    with pytest.raises(nbddp.RankTimeout, match=r"within 0\.5 s"):
        nbddp.launch(work, (LoadsBy(time.sleep, 600),), timeout=0.5)


def test_no_rank_begins_a_launch_unless_all_have_loaded_its_values(tmp_path):
    def fail_on_one():
        time.sleep(nbddp.rank() / 2)
        return 1 / (nbddp.rank() - 1)

    with pytest.raises(nbddp.RankError, match="rank 1 raised ZeroDivisionError"):
        nbddp.launch(lambda _: (tmp_path / "begun").touch(), (LoadsBy(fail_on_one),))
    assert not (tmp_path / "begun").exists()


def test_a_ranks_exception_is_the_cause_with_its_frames():
    class Custom(Exception):
        pass

    def fail_on_one():
        if nbddp.rank() == 1:
            raise Custom("why")
        torch.distributed.barrier()

    with pytest.raises(nbddp.RankError, match=r"rank 1 raised .*Custom: why") as caught:
        nbddp.launch(fail_on_one)
    assert caught.value.rank == 1 and type(caught.value.__cause__) is Custom
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].line == 'raise Custom("why")'
    assert nbddp.launch(nbddp.rank) == [0, 1]


def test_a_group_keeps_its_variables(group, capsys):
    values = [1]
    group.push(values=values, self=2)
    values.append("later")
    group.execute("import nbddp\nvalues.append(self + nbddp.rank())\nprint(values)")
    assert capsys.readouterr().out == "[1, 2]\n[rank 1] [1, 3]\n"
    assert (group.pull("values"), group.pull("values", 1)) == ([1, 2], [1, 3])
    assert group.pull("values", None) == [[1, 2], [1, 3]]
    assert group.run(os.getpid) == group.pids
    assert group.run(nbddp.rank, ranks=[1]) == [1]


def test_an_optimizer_pushed_after_its_model_updates_it(group):
    model = torch.nn.Linear(1, 1)
    group.push(model=model)
    group.push(optimizer=torch.optim.SGD(model.parameters(), 1))
    group.execute("model.bias.sum().backward(); optimizer.step()")
    assert group.pull("model").bias.item() == pytest.approx(model.bias.item() - 1)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda g: g.run(None), TypeError),
        (lambda g: g.run(print, "abc"), TypeError),
        (lambda g: g.run(print, ranks=[]), ValueError),
        (lambda g: g.run(print, timeout=-1), ValueError),
        (lambda g: g.execute(print), TypeError),
        (lambda g: g.pull("a", 2), ValueError),
        (lambda g: g.pull("nothing"), nbddp.NbddpError),
        (lambda g: g.push(**{"not a name": 1}), ValueError),
        (lambda g: g.run(lambda: nbddp.launch(print)), nbddp.RankError),
    ],
)
def test_bad_input_leaves_the_group_working(group, call, error):
    with pytest.raises(error):
        call(group)
    assert group.run(nbddp.rank) == [0, 1]


def test_closing_flushes_open_files_and_refuses_further_calls(group, tmp_path):
    group.execute(f"log = open({str(tmp_path / 'log')!r}, 'w'); log.write('kept')", ranks=[0])
    group.close()
    assert (tmp_path / "log").read_text() == "kept"
    with pytest.raises(nbddp.NbddpError, match="closed"):
        group.run(print)


def test_a_group_that_is_dropped_ends():
    pids = nbddp.Group(1).pids
    assert eventually(lambda: not psutil.pid_exists(pids[0]))


def test_groups_launched_at_once_both_run_whatever_port_is_taken(monkeypatch):
    results = []
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        threads = [
            threading.Thread(target=lambda: results.append(nbddp.launch(nbddp.reduce, (1,))), daemon=True) for _ in "ab"
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(120)
    assert results == [[2, 2]] * 2


def test_reduce(group):
    def reduce_all():
        mine = nbddp.rank() + 1
        tensor = torch.tensor([mine, -mine])
        nested = {"n": mine, "inner": {"t": tensor}} if mine == 1 else {"inner": {"t": tensor}, "n": mine}
        results = {op: nbddp.reduce(nested, op) for op in ("sum", "mean", "min", "max")}
        assert tensor.tolist() == [mine, -mine]
        mixed = nbddp.reduce(0 if mine == 1 else torch.tensor(0.5, requires_grad=True)).item()
        hits = nbddp.reduce(torch.tensor([True])).tolist()
        return {op: (r["n"], r["inner"]["t"].tolist()) for op, r in results.items()}, mixed, hits, nbddp.reduce(2**70)

    by_op = {"sum": (3, [3, -3]), "mean": (1.5, [1.5, -1.5]), "min": (1, [1, -2]), "max": (2, [2, -1])}
    assert group.run(reduce_all) == [(by_op, 0.5, [2], 2**71)] * 2
    with pytest.raises(nbddp.RankError, match="same keys and shapes"):
        group.run(lambda: nbddp.reduce(torch.zeros(nbddp.rank() + 1)))


def test_wrap_passes_options_and_may_be_repeated(group):
    def wrap_twice():
        model = nbddp.wrap(torch.nn.Linear(1, 1), find_unused_parameters=True)
        return type(model).__name__, model.find_unused_parameters, nbddp.wrap(model) is model

    assert group.run(wrap_twice) == [("DistributedDataParallel", True, True)] * 2


def test_without_a_group_the_helpers_act_for_one_process():
    model, value = torch.nn.Linear(1, 1), {"a": 1}
    assert (nbddp.rank(), nbddp.local_rank(), nbddp.world_size(), str(nbddp.device())) == (0, 0, 1, "cpu")
    assert nbddp.wrap(model) is model and nbddp.reduce(value, "mean") is value
    for call in (lambda: nbddp.wrap(torch.nn.Linear), lambda: nbddp.reduce("text"), lambda: nbddp.reduce(1, "avg")):
        with pytest.raises((TypeError, ValueError)):
            call()


def test_the_helpers_work_under_torchrun(tmp_path):
    code = """
        import os, nbddp, torch
        before = nbddp.rank(), nbddp.local_rank(), nbddp.world_size()
        torch.distributed.init_process_group("gloo")
        model, total = nbddp.wrap(torch.nn.Linear(1, 1)), nbddp.reduce(1)
        if nbddp.rank() == 1:
            print(before, type(model).__name__, total)
        torch.distributed.barrier()
        os._exit(0)  # gloo can hang while the interpreter shuts down.
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(code))
    starter = """
        from torch.distributed.run import main
        main("--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 job.py".split())
    """
    output = run_python(tmp_path, starter, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert output.endswith("(1, 1, 2) DistributedDataParallel 2\n")


def test_groups_work_where_ipython_and_ipywidgets_do_not_import(tmp_path):
    for name in ("IPython", "ipywidgets"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    code = """
        import nbddp, torch
        factor = 10
        with nbddp.Group(2) as group:
            group.execute("x = sum(torch.utils.data.DataLoader([1, 2])).item() * factor % 100")
            print(group.pull("x", None), group.run(lambda: x + nbddp.rank()))
    """
    assert run_python(tmp_path, code) == "[30, 30] [30, 31]\n"


PLAIN_RANKS = """
    import os, sys
    os.dup2(1, 2)
    import nbddp
    with nbddp.Group(2) as group:
        group.execute("x = 100 % 7")
        group.execute("x += nbddp.rank()")
        print(group.pull("x", None))
"""


@pytest.mark.parametrize("error", ["ModuleNotFoundError", "AttributeError"])
def test_an_ipython_that_ranks_cannot_use_is_said_once(tmp_path, error):
    (tmp_path / "IPython.py").write_text(f"raise {error}('a part is missing')")
    said, values = run_python(tmp_path, PLAIN_RANKS).splitlines()
    assert said.startswith(f"nbddp: The ranks cannot use IPython ({error}: a part is missing)")
    assert values == "[2, 3]"


def test_ranks_do_without_an_absent_ipython_in_silence(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['IPython'] = None")
    code = f"{PLAIN_RANKS}        print(group.run(lambda: sys.modules['IPython']))"
    assert run_python(tmp_path, code, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}) == "[2, 3]\n[None, None]\n"
