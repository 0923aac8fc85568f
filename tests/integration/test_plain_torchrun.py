"""A notebook's code, with its magics stripped, under plain torchrun."""

import sys

import pytest
from harness import EXHAUSTIVE, run_python

import nbddp

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
SCRIPT = """
    import atexit, multiprocessing, os, warnings
    atexit.register(lambda: os.write(1, f"group at exit: {dist.is_initialized()}\\n".encode()))
    import nbddp, torch, torch.distributed as dist

    def acts_alone(_=None):
        return nbddp.reduce(1) == 1 and nbddp.gather([1]) == [1] and not dist.is_initialized()

    # Children have the rank's variables too, and no other rank would come to meet them.
    assert next(iter(nbddp.DataLoader([0, 0], num_workers=1, collate_fn=acts_alone, multiprocessing_context="fork")))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(acts_alone)

    torch.manual_seed(nbddp.rank())
    model = nbddp.wrap(torch.nn.Linear(1, 1))
    assert dist.get_backend() == ("nccl" if torch.cuda.device_count() else "gloo")
    assert not torch.cuda.device_count() or torch.cuda.current_device() == nbddp.rank() == nbddp.device().index
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader, seen = nbddp.DataLoader(torch.arange(9.0)[:, None], 2, shuffle=True), []
    for x in loader:
        seen.append(x.to(nbddp.device()))
        model(seen[-1]).square().mean().backward()
        optimizer.step()
    assert nbddp.gather(seen, loader).flatten().tolist() == list(range(9))
    one, other = nbddp.gather(model.module.weight.item())
    assert one == other

    dist.init_process_group()
    with warnings.catch_warnings(record=True) as caught:
        dist.init_process_group("mpi")
    assert "before the first wrap()" in str(caught[0].message)
    dist.destroy_process_group()
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == nbddp.reduce(1) == 2
"""


@pytest.mark.parametrize("where", ["cpu"] * EXHAUSTIVE + [pytest.param("gpus", marks=pytest.mark.gpu(2))])
def test_the_ranks_form_their_group_stay_in_step_and_end_it(tmp_path, gpu_environment, where):
    env = gpu_environment | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    assert run_python(tmp_path, SCRIPT, prefix=TORCHRUN, env=env).count("group at exit: False") == 2


def test_a_kernel_with_stale_variables_forms_no_group(notebook):
    stale = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    result = notebook.run(f"""
        import os
        from unittest import mock
        with mock.patch.dict(os.environ, {stale}):
            print(type(nbddp.wrap(torch.nn.Linear(1, 1))).__name__, nbddp.reduce(1), nbddp.gather([1]))
    """)
    assert (result.lines, result.notes) == (["Linear 1 [1]"], [])


def test_ranks_that_cannot_meet_are_told_so(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "7")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert nbddp.reduce(1) == 1
    assert "one of 7 ranks, but without MASTER_ADDR" in capsys.readouterr().err
