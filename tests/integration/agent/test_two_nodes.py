"""One group of 2 by 2 ranks, on nodes that share neither a network namespace nor a folder with the kernel."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from harness import eventually, strays
from node_networks import ENDLESS, TRAINING, Network

# gloo can strand a rank whose link returns in the middle of a transfer. test_lost_nodes.py cuts one for good there.
BETWEEN_STEPS = """
%%ddp
model(torch.ones(4, 8)).sum().backward()
torch.distributed.barrier()
print("resting")
time.sleep(600)
"""


def all_idle(cluster):
    return cluster.run("time.sleep(0.2)\n%ddp status").stdout.count("idle") == 4


@pytest.fixture(scope="module", autouse=True)
def no_process_left_behind():
    """In place of the check after each test, since these share their ranks."""
    yield
    assert not strays()


@pytest.fixture(scope="module")
def network(tmp_path_factory, no_process_left_behind):
    with Network(tmp_path_factory.mktemp("net")) as network:
        yield network


@pytest.fixture(scope="module")
def cluster(network):
    notebook = network.kernel()
    notebook.run(TRAINING + "host = 'not for the launcher'\nos.environ['SET_BEFORE'] = 'yes'")
    notebook.started = notebook.run(network.start_line(2))
    yield notebook
    notebook.run("%ddp stop")
    assert [(network.processes(host), network.leftovers(host)) for host in network.hosts] == [([], [])] * 2


def test_two_by_two_ranks_train_to_the_weights_of_four_local_ones(cluster, network):
    one, two = network.hosts
    assert cluster.started.lines == [f"4 ranks on {one} and {two}, 2 each, on the CPU with gloo."]
    cluster.run("%%ddp -n 2 -o model\nimport copy\nmodel = train(copy.deepcopy(untrained), data)")
    cluster.run("local = nbddp.launch(train, (untrained, data), nprocs=4)[0]")
    assert cluster.value("type(model) is Net")
    assert cluster.value("distance(model, local)") < 1e-6 < 1e-2 < cluster.value("distance(model, untrained)")


def test_torchrun_starts_and_ranks_the_processes(cluster, network):
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_ADDR")
    master = network.addresses[network.hosts[0]]
    expected = [[str(rank), str(rank % 2), str(rank // 2), "2", "4", master] for rank in range(4)]
    assert cluster.by_rank(f"[os.environ[name] for name in {names}]") == expected
    for pid in cluster.by_rank("os.getpid()"):
        assert psutil.Process(pid).parent().parent().name() == "pt_elastic"


def test_status_has_each_ranks_host_pid_and_memory(cluster, network):
    rows = [line.split() for line in cluster.run("%ddp status").lines[2:]]
    hosts = [host for host in network.hosts for _ in range(2)]
    assert [(row[1], int(row[2]), row[-1]) for row in rows] == list(
        zip(hosts, cluster.by_rank("os.getpid()"), ["idle"] * 4, strict=True)
    )
    assert all(float(row[4]) > 0 for row in rows)


def test_no_port_stays_open_in_the_kernel_and_none_on_a_node_is_on_every_interface(cluster, network):
    def ports(process):
        return f"/proc/{process.pid}/net/tcp", f"/proc/{process.pid}/net/tcp6"

    def listening(process):
        rows = [line.split() for path in ports(process) for line in open(path).read().splitlines()[1:]]  # noqa: SIM115
        return [row[1].partition(":")[0] for row in rows if row[3] == "0A"]

    assert listening(psutil.Process(cluster.pid)) == []
    for host in network.hosts:
        addresses = listening(network.processes(host)[0])
        assert addresses and all(int(address, 16) for address in addresses)


def test_ranks_follow_the_notebooks_variables_but_not_those_of_its_machine(cluster, network):
    cluster.run(f"os.environ.update(SET_AFTER='too', HOME={str(cluster.folder)!r})")
    names = ("SET_BEFORE", "SET_AFTER", "ONLY_IN_THE_KERNEL", "HOME", "TMPDIR")
    assert cluster.by_rank(f"[os.environ.get(name) for name in {names}]")[::2] == [
        ["yes", "too", None, os.environ.get("HOME"), str(network.folder / host / "tmp")] for host in network.hosts
    ]


def test_ranks_work_in_the_kernels_folder_only_where_there_is_one(cluster, network):
    own = [str(network.folder / host / "work") for host in network.hosts]
    assert cluster.by_rank("os.getcwd()")[::2] == own
    cluster.run(f"os.chdir({own[0]!r})")
    assert cluster.by_rank("os.getcwd()") == [own[0]] * 4
    cluster.run(f"os.chdir({str(cluster.folder)!r})")
    (note,) = cluster.run("%%ddp\npass").notes
    assert f"no folder {cluster.folder} on {' and '.join(network.hosts)}" in note and own[0] in note


def test_large_data_crosses_once_for_each_machine_and_goes_with_its_variable(cluster, network):
    def copies(host):
        return [path.stat().st_size for path in (network.folder / host / "shm").glob("nbddp-*/*")]

    size = 2**25
    cluster.run(f"big = np.random.default_rng(0).integers(0, 255, {size}, dtype=np.uint8)")
    before = [network.received(host) for host in network.hosts]
    assert cluster.by_rank("int(big.sum())") == [cluster.value("int(big.sum())")] * 4
    cluster.run("again = {'data': big.copy()}")
    assert cluster.by_rank("int(again['data'][-1])") == [cluster.value("int(big[-1])")] * 4
    for host, start in zip(network.hosts, before, strict=True):
        assert size < network.received(host) - start < 1.2 * size
        assert copies(host) == [size]
    cluster.run("del big, again")
    cluster.run("%%ddp\npass")
    assert eventually(lambda: not any(map(copies, network.hosts)))


def test_mapped_files_and_shared_tensors_arrive_as_copies_unless_the_file_is_shared(cluster, network):
    cluster.run(
        f"""
        private = np.memmap('private.bin', np.int64, 'w+', shape=4)
        mounted = np.memmap({str(network.folder / "mounted.bin")!r}, np.int64, 'w+', shape=4)
        shared = torch.arange(4).share_memory_()
        private[:] = 7
        """
    )
    result = cluster.run("%%ddp\nmounted[nbddp.rank()] = private[0] + shared[nbddp.rank()]")
    assert cluster.value("mounted.tolist()") == [7, 8, 9, 10]
    notes = " ".join(result.notes)
    assert "private.bin is not shared with" in notes and "Shared memory" in notes and "mounted.bin" not in notes
    cluster.run("private[0] = 1")
    assert cluster.by_rank("int(private[0])") == [1] * 4
    cluster.run("%%ddp --ranks 3 -o theirs\ntheirs = np.memmap(f'{os.environ[\"TMPDIR\"]}/m', int, 'w+', shape=2)")
    assert cluster.value("(type(theirs).__name__, theirs.tolist())") == ("ndarray", [0, 0])


def test_own_modules_reach_ranks_and_their_spawned_workers(cluster):
    for name, text in {
        "shapes.py": "class Square:\n    word = 'old'\n",
        "kit/__init__.py": "from .sizes import SIZE\n",
        "kit/sizes.py": "import pathlib\nSIZE = int(pathlib.Path(__file__).with_name('n.json').read_text())",
        "kit/n.json": "8",
        "loose/deep/late.py": "FACTOR = 10\n",
    }.items():
        (cluster.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (cluster.folder / name).write_text(text)
    cluster.run(
        """
        import importlib, shapes
        class Scaled(torch.utils.data.Dataset):
            def __init__(self):
                self.shape, self.table = shapes.Square(), np.arange(2**18)
            def __len__(self):
                return 2
            def __getitem__(self, index):
                from loose.deep.late import FACTOR
                return f"{self.shape.word} {self.table[index] * FACTOR}"
        scaled = Scaled()
        """
    )
    read = "list(torch.utils.data.DataLoader(scaled, None, num_workers=1, multiprocessing_context='spawn'))"
    assert cluster.run(f"%%ddp --ranks 3\nimport kit\nprint(kit.SIZE, {read})").lines == [
        "[rank 3] 8 ['old 0', 'old 10']"
    ]
    (cluster.folder / "shapes.py").write_text("class Square:\n    word = 'newer'\n")
    cluster.run("importlib.reload(shapes)")
    assert cluster.by_rank("shapes.Square.word") == ["newer"] * 4


def test_modules_that_the_path_does_not_lead_to_reach_the_nodes_with_their_settings(cluster):
    (cluster.folder / "below").mkdir()
    for name in ("beside.py", "below/file.py"):
        (cluster.folder / name).write_text("SCALE = 1\ndef f():\n    return SCALE\n")
    cluster.run(
        """
        import importlib.util, sys, beside
        spec = importlib.util.spec_from_file_location("by_hand", "below/file.py")
        by_hand = sys.modules["by_hand"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(by_hand)
        beside.SCALE, by_hand.SCALE = 2, 3
        os.chdir("below")
        """
    )
    seen = cluster.by_rank("(beside.f(), by_hand.f(), hash('cat'))")
    cluster.run("os.chdir('..')")
    cluster.run("%%ddp\npass")
    assert seen == [(2, 3, seen[0][2])] * 4


def test_the_dashboard_groups_by_host_and_the_doctor_sees_all_nodes(cluster, network):
    result = cluster.run(
        """
        %%ddp
        model = nbddp.wrap(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in torch.utils.data.DataLoader(data, batch_size=64):
            model(x).sum().backward()
            optimizer.step()
        """
    )
    (html,) = [each["text/html"] for each in result.displays if "text/html" in each]
    places = [html.index(text) for text in (network.hosts[0], "rank 1", network.hosts[1], "rank 2")]
    assert places == sorted(places)
    assert ("unsharded", [0, 1, 2, 3]) in cluster.value("[(each.code, list(each.ranks)) for each in nbddp.findings()]")


def test_an_error_names_its_host_and_training_goes_on(cluster, network):
    cluster.run("%%ddp\nmodel = nbddp.wrap(Net())")
    failed = cluster.fail("%%ddp\n1 / (nbddp.rank() - 2)\nmodel(torch.ones(4, 8)).sum().backward()")
    assert f"rank 2 on {network.hosts[1]} raised ZeroDivisionError" in failed.traceback
    assert "keep their variables" in failed.traceback
    cluster.run("%%ddp\nmodel(torch.ones(4, 8)).sum().backward()")
    assert "deadlock" in cluster.fail("%%ddp --ranks 0,3\ntorch.distributed.barrier()", "RankTimeout").traceback
    assert cluster.by_rank("nbddp.reduce(1)") == [4] * 4


def test_an_interrupt_keeps_the_ranks_and_their_model(cluster):
    cluster.run("%%ddp\nmodel = nbddp.wrap(Net())")
    running = cluster.start(ENDLESS).wait_for("training")
    cluster.interrupt()
    assert running.finish().error == "KeyboardInterrupt"
    assert len(set(cluster.by_rank("train(model, data, 1).module.layers[0].weight.sum().item()"))) == 1


def test_debug_opens_on_the_node_that_failed(cluster):
    cluster.fail("%%ddp\ndef divide(by): return 1 / by\ndivide(nbddp.rank() - 3)")
    cell = cluster.start("%debug", keyboard=True)
    assert cell.type("p 'by', by", "q") == ["[rank 3] ipdb> "] * 2 and "('by', 0)" in cell.finish().stdout
    assert cluster.complete("%%ddp\ndivi") == ["divide"]


def test_a_background_run_is_steered_on_all_nodes(cluster):
    cluster.run("""
        %%ddp --background
        optimizer, step, changed_at = torch.optim.SGD(model.parameters(), 0), 0, None
        while True:
            model(torch.ones(4, 8)).sum().backward(); optimizer.step(); step += 1
    """)
    cluster.run("offset = 7")
    cluster.run("%%ddp --now\nchanged_at = step + offset")
    cluster.run("%ddp pull changed_at --all\n%ddp interrupt")
    assert cluster.value("(len(changed_at), len(set(changed_at)))") == (4, 1)
    cluster.run("del changed_at, offset")


def test_a_network_that_goes_silent_ends_the_cell_and_one_that_comes_back_costs_nothing(cluster, network):
    cluster.run("from nbddp._controller.launch import node\nnode.SILENT_SECONDS, node.QUIET_SECONDS = 3, 2")
    cluster.run("%%ddp\nmodel = nbddp.wrap(Net())\nmine = nbddp.rank()")
    running = cluster.start(BETWEEN_STEPS).wait_for("resting")
    network.cut(host := network.hosts[1])
    try:
        result = running.finish()
        assert result.error == "RankTimeout" and f"ranks 2 and 3 on {host} stopped answering" in result.traceback
        assert "pulled from ranks 0 and 1" in result.traceback
        cluster.run("model = None\n%ddp pull model")
        assert cluster.value("type(model) is Net")
        assert "no answer for" in cluster.run("%ddp status").lines[-1]
        for cell in ("%ddp pull mine --rank 3", "%%ddp\npass"):
            assert f"heard from {host}" in cluster.fail(cell, "RankTimeout").traceback
    finally:
        network.mend(host)
        assert eventually(lambda: all_idle(cluster), 90)
        cluster.run("node.SILENT_SECONDS, node.QUIET_SECONDS = 30, 5")
    assert cluster.by_rank("(mine, nbddp.reduce(1))") == [(rank, 4) for rank in range(4)]
    assert len(set(cluster.by_rank("train(model, data, 1).module.layers[0].weight.sum().item()"))) == 1


def test_a_network_that_fails_only_between_the_nodes_ends_the_cell_too(cluster, network):
    cluster.run("from nbddp._controller.launch import node\nnode.SILENT_SECONDS = 3")
    cluster.run("%%ddp\nmodel = nbddp.wrap(Net())\nmine = nbddp.rank()")
    running = cluster.start(BETWEEN_STEPS).wait_for("resting")
    network.isolate()
    try:
        result = running.finish()
        assert result.error == "RankTimeout" and "{1} could not reach {0}".format(*network.hosts) in result.traceback
        cluster.run("%ddp pull mine --all")
        assert cluster.value("mine") == [0, 1, 2, 3]
        assert "cut off from" in cluster.run("%ddp status").lines[-1]
    finally:
        network.isolate("off")
        assert eventually(lambda: all_idle(cluster), 90)
        cluster.run("node.SILENT_SECONDS = 30")
    assert len(set(cluster.by_rank("train(model, data, 1).module.layers[0].weight.sum().item()"))) == 1


def test_options_that_contradict_the_group_are_refused(cluster, network):
    cluster.run(network.start_line(2))
    for options in ("-n 4", "--hosts other", "--nnodes 3", "--launcher 'ssh {host}'"):
        assert "%ddp restart" in cluster.usage_error(f"%ddp start {options}")
    assert "not the name of a host" in cluster.usage_error("%ddp restart --hosts=-oProxyCommand=x")


def test_a_rank_that_dies_leaves_its_neighbour_alive_and_is_replaced(cluster, network):
    """Left to itself, torchrun would kill rank 2."""
    Path(cluster.folder, "only_in_kernel.py").write_text("SCALE = 3")
    cluster.run("import only_in_kernel\nlarge = np.arange(2**18)\nos.environ['SET_SINCE'] = 'yes'")
    cluster.run("%%ddp\nmine, kept = nbddp.rank(), train(Net(), data, 1)\nlarge, only_in_kernel")
    cell = f"%%ddp\nif mine == 3:\n    os.kill(os.getpid(), {int(signal.SIGSEGV)})\ntorch.distributed.barrier()"
    text = cluster.fail(cell, "RankDied").traceback
    assert f"rank 3 on {network.hosts[1]} was killed by SIGSEGV" in text and "line 3: os.kill" in text
    cluster.run("%ddp pull mine --rank 2")
    assert cluster.value("mine") == 2
    result = cluster.run("%%ddp\nkept = train(kept, data, 1)")
    assert "Replaced rank 3, with the training state of rank 0." in result.notes and "`mine`" in result.notes[-1]
    state = "kept.module.layers[0].bias.tolist(), int(large[-1]), only_in_kernel.SCALE, os.environ['SET_SINCE']"
    first, *others = cluster.by_rank(f"({state})")
    assert others == [first] * 3
