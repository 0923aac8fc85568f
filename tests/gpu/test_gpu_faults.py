"""Faults and waits under NCCL, where a call returns long before its work is done."""

import re

import pytest
from gpu_training import SET_UP, TRAINING, agreed
from harness import shown

from nbddp._rank.collectives.group_creation import nccl_defaults

pytestmark = pytest.mark.gpu(2)


@pytest.fixture
def notebook(notebook):
    notebook.run(TRAINING)
    return notebook


def fit(megabytes, batch):
    """A cell with a model of 32 MiB, in which the ranks may use so much of their GPUs."""
    return f"""
        %%ddp
        torch.cuda.set_per_process_memory_fraction({megabytes} * 2**20 / torch.cuda.mem_get_info()[1])
        x = torch.ones({batch}, 1024, device="cuda")
        for _ in range(3):
            optimizer.zero_grad(); model(x[:8]).mean().backward(); optimizer.step()
    """


@pytest.mark.parametrize("batch", ["20_000", "(20_000 if nbddp.rank() else 8)"], ids=["both ranks", "one rank"])
def test_after_running_out_of_memory_in_the_first_step_a_smaller_batch_just_works(notebook, batch):
    notebook.run("""
        %%ddp
        model = nbddp.wrap(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(8))))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        model(torch.ones(8, 1024, device="cuda")).mean().backward()
    """)
    # The weights, buckets and gradients are there. That leaves room for the batch or for Adam's state, but not both.
    limit = notebook.by_rank("torch.cuda.memory_reserved() >> 20")[0] + 104
    result = notebook.fail(fit(limit, batch))
    assert "OutOfMemoryError" in result.traceback and "optimizer.step()" in result.traceback
    assert "The ranks keep their variables." in result.traceback
    notebook.run(fit(limit, 8))
    agreed(notebook, "([weight.sum().item() for weight in model.parameters()], steps(optimizer))")


@pytest.mark.parametrize(
    "report",
    ["step().item()", "try: step().item()\nexcept RuntimeError: raise RuntimeError('CUBLAS_STATUS_EXECUTION_FAILED')"],
    ids=["as an assert", "in other words"],
)
def test_a_fatal_error_with_a_collective_in_flight_kills_no_rank(notebook, report):
    notebook.run(f"%%ddp{SET_UP}for _ in range(12): step()\nsound = state()")
    result = notebook.fail(f"""%%ddp
index = torch.tensor([9 * (1 - nbddp.rank())], device="cuda")
slow(0.5)
torch.ones(1, device="cuda")[index]
{report}""")
    assert "the values that rank 0 had on the GPU are lost" in result.traceback and "--rank 1" in result.traceback
    assert "Pull it from another rank" in notebook.fail("%ddp pull model", "SendError").traceback
    notebook.run("%ddp pull sound\n%ddp pull model optimizer --rank 1")
    assert notebook.value("state() == sound")


def test_an_error_that_only_mentions_cuda_costs_nothing(notebook):
    result = notebook.fail("%%ddp\nraise RuntimeError('CUDA error: device-side assert triggered')")
    assert "The ranks keep their variables." in result.traceback


DEADLOCKS = {
    "finished": ("if nbddp.rank() == 0: dist.all_reduce(t); t.sum().item()", "in all_reduce for rank 1", "finished"),
    "uneven steps": ("for _ in range(5 - nbddp.rank()): step()", "for rank 1", "finished"),
    "barrier": ("if nbddp.rank() == 0: dist.barrier()", "waiting in barrier for rank 1", "finished"),
    "recv": ("if nbddp.rank() == 0: dist.recv(t, 1); t.cpu()", "waiting in recv for rank 1", "finished"),
    "irecv": ("if nbddp.rank() == 0: work = dist.irecv(t, 1)", "waiting in recv for rank 1", "finished"),
    "both receive": ("dist.recv(t, 1 - nbddp.rank()); t.cpu()", "recv for rank 1", "recv for rank 0"),
    "batch": (
        "if nbddp.rank() == 0: dist.batch_isend_irecv([dist.P2POp(op, t, 1) for op in (dist.isend, dist.irecv)])",
        "recv or send for rank 1",
        "finished",
    ),
    "sizes": ("dist.all_reduce(t[: 1 + nbddp.rank()]); t.cpu()", "all_reduce of 1 Float", "all_reduce of 2 Float"),
    "mismatch": ("dist.all_reduce(t) if nbddp.rank() else dist.broadcast(t, 1)", "in broadcast", "in all_reduce"),
    "two groups": (
        "for group in [None, other][:: 1 - 2 * nbddp.rank()]: dist.all_reduce(t, group=group)",
        "all_reduce for rank 1",
        "all_reduce for rank 0",
    ),
    "two backends": ("dist.all_reduce(t if nbddp.rank() else torch.ones(1))", "for rank 1", "for rank 0"),
    "mesh": ("if nbddp.rank() == 0: dist.init_device_mesh('cuda', (2, 1))", "in new_group for rank 1", "finished"),
    "new group": ("if nbddp.rank() == 0: dist.new_group()", "waiting in new_group for rank 1", "finished"),
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_on_the_gpu_is_named(notebook, name):
    cell, *places = DEADLOCKS[name]
    if name in ("sizes", "mismatch") and not notebook.value("'SIMULATED_GPU_MAIL' in os.environ"):
        pytest.skip("on hardware NCCL may also end these, with garbage")
    notebook.run(f"%%ddp{SET_UP}other, t = dist.new_group(), torch.ones(2, device='cuda')")
    lines = shown(notebook.fail(f"%%ddp\n{cell}", "RankTimeout"))
    assert "deadlock" in lines[0]
    assert all(lines[1 + rank].startswith(f"  rank {rank}: ") and places[rank] in lines[1 + rank] for rank in (0, 1))
    notebook.run("%%ddp\nstep()\ndist.barrier(other)")
    agreed(notebook)


def test_late_sends_and_slow_kernels_are_no_deadlock(notebook):
    notebook.run("""
        %%ddp
        t, peer = torch.full((2,), 1.0 + nbddp.rank(), device="cuda"), 1 - nbddp.rank()
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, t, peer), dist.P2POp(dist.irecv, t + 0, peer)]):
            work.wait()
        slow(2.5 * nbddp.rank())
        (dist.send if nbddp.rank() else dist.recv)(t, peer)
        dist.all_reduce(t)
    """)
    assert agreed(notebook, "t.tolist()") == [4, 4]


def test_the_display_says_who_waits_for_whom_and_who_straggles(notebook):
    notebook.run(f"%%ddp{SET_UP}")
    cell = notebook.start("""
        %%ddp
        for _ in nbddp.progress(range(9)):
            while nbddp.rank() and not os.path.exists("go"): time.sleep(0.01)
            step().item()
    """).wait_for_status("Some ranks wait")
    status = cell.result.displays[0]["text/plain"]
    assert re.search(r"rank 0: waiting in \w+ for rank 1 at Cell", status) and "rank 1: running at" in status
    rows = cell.result.widget_values[-1].split("rank 1<")
    assert "waits for ranks" in rows[0] and "straggler" in rows[1]
    (notebook.folder / "go").touch()
    assert cell.finish().error is None


@pytest.mark.exhaustive
def test_a_wait_for_the_gpu_that_holds_the_gil_is_named_and_costs_no_replica(notebook):
    notebook.run(f"%%ddp{SET_UP}t = torch.zeros(1, dtype=torch.long, device='cuda')")
    result = notebook.fail("%%ddp\n1 / nbddp.rank()\ndist.all_reduce(t)\nt[t[0]]")
    assert "rank 1: busy in code that does not let Python run" in result.traceback and "--rank 0" in result.traceback
    notebook.run("%ddp pull model")
    assert notebook.value("all(weight.isfinite().all() for weight in model.parameters())")


def test_the_groups_take_tensors_on_the_cpu_and_are_still_called_nccl(notebook):
    result = notebook.run("""
        %%ddp
        dist.init_process_group("cpu:gloo,cuda:nccl")
        groups, totals = [None, dist.new_group()], [torch.ones(1), torch.ones(1)]
        for group, total in zip(groups, totals): dist.all_reduce(total, group=group)
        first = dist.new_group([0], backend="gloo")
        dist.monitored_barrier() if torch.__version__ >= "2.14" else None
    """)
    assert not result.stderr
    for _ in range(2):
        assert agreed(notebook, "[dist.get_backend(group) == 'nccl' for group in groups]") == [True, True]
        assert agreed(notebook, "[total.item() for total in totals]") == [2, 2]
        notebook.fail("%%ddp\n1 / nbddp.rank()\ndist.all_reduce(torch.ones(1), group=groups[1])")


@pytest.mark.parametrize(
    ("set_up", "late"),
    [
        ("group = None; dist.init_process_group(timeout=timedelta(seconds=2))", 600),
        ("group = dist.new_group(timeout=timedelta(seconds=2))", 600),
        ("group = None; dist.init_process_group(timeout=timedelta(seconds=0.2))", 0.6),
    ],
    ids=["default group", "subgroup", "the peer comes after all"],
)
def test_a_groups_own_timeout_ends_the_cell_and_not_the_next(notebook, set_up, late):
    notebook.run(f"%%ddp{SET_UP}")
    cell = f"%%ddp\n{set_up}\ntime.sleep({late} * nbddp.rank())\ndist.all_reduce(torch.ones(1).cuda(), group=group)"
    result = notebook.fail(cell, "RankTimeout")
    assert "within its process group's timeout of" in result.traceback and "keep their variables" in result.traceback
    notebook.run("%%ddp --timeout 30\ntime.sleep(0.5 * nbddp.rank())\nstep()")
    agreed(notebook)


@pytest.mark.gpu(4)
@pytest.mark.exhaustive
def test_subgroups_come_back_with_their_names_and_options(notebook):
    notebook.run("""
        %%ddp
        mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timedelta(seconds=77)
        mine = dist.new_group(timeout=options._timeout, pg_options=options, group_desc="mine")
        def look(group):
            own, total = group._get_backend(nbddp.device()).options, torch.tensor(nbddp.rank(), device="cuda")
            dist.all_reduce(total, group=group)
            return group.group_name, group.group_desc, own._timeout.seconds, own.is_high_priority_stream, int(total)
    """)
    everything = "[look(group) for group in (mesh.get_group('tp'), mesh['dp'].get_group(), mine)]"
    before = notebook.by_rank(everything)
    assert before[3][0][-1] == 5 and before[3][2][1:] == ("mine", 77, True, 6)
    for _ in range(2):
        notebook.fail("%%ddp\n1 / nbddp.rank()\nlook(mesh.get_group('tp'))")
        assert notebook.by_rank(everything) == before
    assert agreed(notebook, "look(dist.new_group())")[-1] == 6


@pytest.mark.gpu(2, simulated=True)
def test_communicators_are_nonblocking(notebook):
    notebook.run("%%ddp\nfrom simulated_gpu_backend import count\ndist.barrier(dist.new_group())")
    assert agreed(notebook, "count('blocking_communicators')") == 0
    modes = [nccl_defaults(version)["TORCH_NCCL_USE_COMM_NONBLOCKING"] for version in ((2, 26, 2), (2, 27, 3))]
    assert modes == ["0", "1"]


@pytest.mark.gpu(2, simulated=True)
@pytest.mark.exhaustive
def test_a_hang_while_the_group_forms_gets_advice_that_works(new_kernel):
    notebook = new_kernel(SIMULATED_GPU_BROKEN_P2P="1")
    notebook.run("%load_ext nbddp\nimport nbddp, torch")
    cell = notebook.start("%ddp start").wait_for_status("Connecting the ranks").wait_for_status("NCCL_P2P_DISABLE")
    (advice,) = re.findall("`(%env NCCL_P2P.*?)`", cell.result.displays[0]["text/plain"])
    notebook.interrupt()
    assert cell.finish().error == "KeyboardInterrupt"
    notebook.run(advice)
    assert notebook.by_rank("nbddp.reduce(torch.ones(1)).item()") == [2, 2]
