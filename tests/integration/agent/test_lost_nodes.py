"""Nodes that die, networks that stay down, and kernels that vanish."""

import os
import signal

import psutil
import pytest
from harness import eventually
from node_networks import ENDLESS, TRAINING, Network, kill


@pytest.fixture
def network(tmp_path, no_process_left_behind):
    with Network(tmp_path) as network:
        yield network


def training(network, notebook, ranks):
    notebook.run(TRAINING)
    notebook.run(network.start_line(ranks))
    notebook.run("%%ddp -o model\nmodel = train(Net(), data, 1)")
    notebook.run("trained, model = model, None")
    notebook.run("%%ddp\nmodel = nbddp.wrap(trained)")
    return notebook.start(ENDLESS).wait_for("training")


def test_killing_the_first_node_names_it_and_the_rest_go_with_the_kernel(network):
    """It has rank 0 and torchrun's store."""
    first, second = network.hosts
    notebook = network.kernel()
    running = training(network, notebook, 2)
    kill(network.processes(first))
    result = running.finish()
    assert result.error == "RankDied" and f"the node {first} was lost, and ranks 0 and 1 with it." in result.traceback
    assert "Its launcher was killed by SIGKILL" in result.traceback and "--rank 2" in result.traceback
    notebook.run("%ddp pull model --rank 2")
    assert notebook.value("distance(model, trained)") == 0
    assert f"rank 0 on {first} was lost with its node" in notebook.fail("%%ddp\npass", "RankDied").traceback
    notebook.run(f"%ddp restart --keep --hosts {second} -n 1")
    assert notebook.by_rank("distance(model, trained)") == [0]

    os.kill(notebook.pid, signal.SIGKILL)
    assert eventually(lambda: not network.processes(second) and not network.leftovers(second))


@pytest.mark.exhaustive
def test_ranks_outlast_a_suspended_kernel_but_not_a_link_that_stays_cut(network):
    first, second = network.hosts
    notebook = network.kernel()
    notebook.run("from nbddp._controller.launch import node\nnode.LOST_SECONDS = 6")
    running = training(network, notebook, 1)

    ranks = network.processes(second)
    psutil.Process(notebook.pid).suspend()
    try:
        assert not eventually(lambda: not all(process.is_running() for process in ranks), 8)
    finally:
        psutil.Process(notebook.pid).resume()

    network.cut(second)
    result = running.finish()
    assert result.error == "RankDied" and f"the node {second} was lost, and rank 1 with it." in result.traceback
    assert "Nothing was heard from it for 6 s" in result.traceback
    assert eventually(lambda: not network.processes(second) and not network.leftovers(second))
    notebook.run("%ddp pull model")
    assert notebook.value("distance(model, trained)") == 0
    notebook.run("%ddp stop")
    assert not network.processes(first) and not network.leftovers(first)


def test_a_node_that_cannot_reach_the_kernel_or_another_node_is_named(network):
    first, second = network.hosts
    start = f"%ddp start -n 1 --hosts {first},{second} --launcher 'ip netns exec {{host}}'"
    notebook = network.kernel()
    text = notebook.fail(f"{start} --listen 127.0.0.1", "NbddpError").traceback
    assert "The kernel cannot be reached" in text and "127.0.0.1: Connection refused" in text and "--listen" in text
    network.isolate()
    text = notebook.fail(start, "NbddpError").traceback
    assert f"{second} reaches the kernel, but not {first}" in text and network.addresses[first] in text
    assert not network.processes(first) and not network.processes(second)
