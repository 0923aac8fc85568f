"""A recovery can be cut off at any step, and the next cell finishes it."""

import pytest
from cut_recoveries import assert_trains_on, cut_at_each_step, fail_and_cut, set_up
from harness import EXHAUSTIVE


@pytest.mark.parametrize("first", [0, 1] if EXHAUSTIVE else [0])
def test_one_rank_raises_at_each_step(notebook, first):
    cut_at_each_step(notebook, first, stride=1 if EXHAUSTIVE else 3)


def test_stop_is_pressed_while_the_others_wait_for_one_rank(notebook):
    groups = set_up(notebook)
    for step in ("not begun", "before gloo connects", "between subgroups", "copying weights"):
        fail_and_cut(notebook, step, "wait", rank=2)
        assert_trains_on(notebook, groups, step)


def test_a_half_copied_replica_is_not_handed_out(notebook):
    groups = set_up(notebook)
    fail_and_cut(notebook, "writing the copy", "error", rank=0)
    assert "a recovery was cut off" in notebook.fail("%ddp pull model").traceback
    notebook.run("%ddp pull sound --rank 1")
    notebook.run("%%ddp -o model\npass")
    assert notebook.by_rank("state()") == [notebook.value("sound")] * 3
    fail_and_cut(notebook, "writing the copy", "error", rank=2)
    assert_trains_on(notebook, groups, "again")


def test_a_copy_may_outlast_the_time_limit_while_it_advances(notebook):
    notebook.run("from nbddp._controller import recovery_request as limit\nusual, limit._SECONDS = limit._SECONDS, 3")
    notebook.run("""
        %%ddp -n 2
        import time, torch.distributed as dist
        layers = [torch.nn.Conv2d(2, 2, 2), torch.nn.Linear(1100, 1000), torch.nn.Linear(2, 2).bfloat16()]
        model = nbddp.wrap(torch.nn.Sequential(*layers).to(memory_format=torch.channels_last))
        optimizer = torch.optim.AdamW(model.parameters())
        for weight in model.parameters(): weight.grad = torch.rand_like(weight)
        def state():
            tensors = torch.utils._pytree.tree_leaves([model.state_dict(), optimizer.state_dict()["state"]])
            return [(str(each.dtype), each.shape[:], each.stride(), each.double().sum().item()) for each in tensors]
        def slowly(*args, stock=dist.broadcast): time.sleep(0.7); stock(*args)
    """)
    try:
        fault = "%%ddp\ndist.broadcast = slowly\nassert nbddp.rank()\noptimizer.step()"
        assert "copied from rank 1 to rank 0" in notebook.fail(fault).traceback
    finally:
        notebook.run("limit._SECONDS = usual")
    first, second = notebook.by_rank("repr(state())")
    assert first == second and first.count("bfloat16") == 6


def test_a_wrapper_that_can_get_no_reducer_does_not_block_the_ranks(notebook):
    notebook.run("%%ddp -n 2\nmodel = nbddp.wrap(torch.nn.Linear(1, 1))\nmodel.requires_grad_(False);")
    notebook.fail("%%ddp\n1 / 0")
    assert "wrap its `module` again" in notebook.run("%%ddp\npass").stderr


@pytest.mark.parametrize("is_caught", [False, True], ids=["raised", "caught"])
def test_the_cell_after_one_that_used_up_all_descriptors_runs(notebook, is_caught):
    notebook.run("""
        %%ddp -n 3
        import os, resource
        model, pair = nbddp.wrap(torch.nn.Linear(1, 1)), torch.distributed.new_group([0, 1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        files = []
    """)
    leak = "while True: files.append(open(os.devnull))"
    for _ in range(3):
        if is_caught:
            notebook.run(f"%%ddp\ntry:\n    {leak}\nexcept OSError: pass")
        else:
            text = notebook.fail(f"%%ddp\nif nbddp.rank() == 2: torch.distributed.barrier()\n{leak}").traceback
            assert "Too many open files" in text and "The ranks keep their variables." in text
            assert "could not be formed" not in text
    notebook.run("sent = torch.ones(2**20)")
    notebook.run("%%ddp\ndel files\nmodel(sent[:1]).backward()\nopen(os.devnull).close()")
    assert notebook.by_rank("nbddp.reduce(1)") == [3, 3, 3]
