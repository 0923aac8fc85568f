"""The main promises, by the paths that macOS and Windows take. Nothing here needs fork, signals or /proc."""

import pickle
import queue
import socket
import sys
import threading

import psutil
import pytest
import torch
from harness import eventually

import nbddp
from nbddp._data.workers import batch_transfer
from nbddp._process import crashes
from nbddp._protocol import channel

# Linux can do without these, which shows that nothing relies on them.
WITHOUT_POSIX = """
import os, signal, sys
if "nbddp._rank.startup" in " ".join(sys.orig_argv):
    for owner, names in ((os, "getsid sched_getaffinity"), (signal, "SIGURG SIGCHLD pthread_kill")):
        for name in names.split():
            vars(owner).pop(name, None)
"""
CELLS = """
%load_ext nbddp
import nbddp, os, time, torch

class Squares(torch.utils.data.Dataset):
    table = torch.arange(2.0**19) ** 2
    def __len__(self): return 8
    def __getitem__(self, index): return self.table[index : index + 1]

model = torch.nn.Linear(1, 1)
start = model.weight.item()
def train(batches):
    for x in batches:
        optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
"""


@pytest.mark.timeout(400)
def test_spawned_ranks_train_survive_faults_and_end(new_kernel, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WITHOUT_POSIX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=";" if sys.platform == "win32" else ":")
    notebook = new_kernel(NBDDP_START="spawn")
    notebook.run(CELLS)
    notebook.run("""
        %%ddp -n 2 -o model
        model = nbddp.wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = nbddp.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context="spawn")
        train(loader)
    """)
    assert notebook.value("start - model.weight.item()") == pytest.approx(0.7)
    assert notebook.by_rank("hasattr(__import__('signal'), 'SIGURG')") == [False, False]
    assert "MiB" in notebook.run("%ddp status").stdout

    assert "ZeroDivisionError" in notebook.fail("%%ddp\n1 / nbddp.rank()\ntrain(loader)").traceback
    cell = notebook.start("%%ddp\nprint('training')\nwhile True: train(loader)").wait_for("training")
    notebook.interrupt()
    assert "The ranks keep their variables." in cell.finish().traceback
    notebook.run("%%ddp\ntrain(loader)")
    one, other = notebook.by_rank("model.module.weight.item()")
    assert one == other

    ranks = [psutil.Process(pid) for pid in notebook.by_rank("os.getpid()")]
    connections = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections  # Before psutil 6.
    listening = [each for rank in ranks for each in connections(rank) if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in listening} == {channel.LOOPBACK}
    notebook.run("%ddp stop")
    assert eventually(lambda: not any(rank.is_running() for rank in ranks))


def test_where_gloo_cannot_be_released_the_error_says_so_at_once(notebook):
    notebook.run(
        "%%ddp -n 2\nimport nbddp._rank.collectives.process_groups as groups\ngroups.CAN_CLOSE_GLOO, kept = False, 1"
        "\nmine = nbddp.rank()"
    )
    result = notebook.fail("%%ddp\n1 / nbddp.rank()\ntorch.distributed.barrier()")
    assert "nothing can end a wait in gloo, so rank 1 will stay in it." in result.traceback
    assert "Waiting for" not in str(result.messages) and "Nothing could stop" not in result.traceback
    notebook.run("%ddp pull kept --all")
    assert notebook.value("kept") == [1, 1]
    assert notebook.by_rank("(nbddp.reduce(kept), mine)") == [(2, 0), (2, 1)]


def test_a_message_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(channel, "_MOST_AT_ONCE", 1000)
    data, got = bytearray(range(256)) * 1000, queue.SimpleQueue()
    one, other = socket.socketpair()
    with one, other:
        threading.Thread(target=lambda: got.put(channel.Channel(other).receive()), daemon=True).start()
        channel.Channel(one).send(pickle.PickleBuffer(data))
        assert got.get(timeout=30) == data


def test_on_windows_a_batch_is_read_so_that_its_file_can_go(tmp_path, monkeypatch):
    sealed = batch_transfer.pack_batch(torch.arange(2**15), [tmp_path])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        arrived = batch_transfer.receive(sealed)
    assert [type(buffer.obj) for buffer in arrived.buffers] == [bytearray] and not list(tmp_path.iterdir())
    assert torch.equal(arrived.load(), torch.arange(2**15))


def test_a_crash_on_windows_is_named_as_people_search_for_it():
    assert crashes.ending(3221225477) == "crashed with status 0xC0000005"


def test_the_template_is_refused_where_forks_are_unsafe(monkeypatch):
    monkeypatch.setenv("NBDDP_START", "template")
    with monkeypatch.context() as patch, pytest.raises(nbddp.NbddpError, match="needs Linux"):
        launch = nbddp.launch
        patch.setattr(sys, "platform", "darwin")
        launch(print)


def test_a_torch_without_distributed_is_refused(monkeypatch):
    monkeypatch.setenv("NBDDP_START", "spawn")
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    with pytest.raises(nbddp.NbddpError, match=r"built without torch\.distributed"):
        nbddp.launch(print)
