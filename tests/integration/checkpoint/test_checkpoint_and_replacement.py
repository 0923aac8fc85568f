"""A checkpoint brings a dead rank's shards back, and new ranks go on saving."""

import re

import pytest
from harness import EXHAUSTIVE
from sharded_training import HELPERS

SIZES = {"fully_shard": 2, "tensor parallel": 2, "ZeRO": 2, "hybrid": 4, "2D": 4}
REGISTER = "nbddp.checkpoint('run', model=model, optimizer=optimizer, scheduler=scheduler, own=own, note={'a': 1})"
LOST = "a rank that held some of its shards was lost"


def cases():
    by_default = {("fully_shard", True), ("tensor parallel", False), ("ZeRO", False)}
    for kind, size in SIZES.items():
        for on_gpus in (False, True):
            if EXHAUSTIVE or (kind, on_gpus) in by_default:
                yield pytest.param(kind, marks=[pytest.mark.gpu(size)] * on_gpus, id=f"{kind}{' GPUs' * on_gpus}")


def newest(notebook):
    return max(path.name for path in (notebook.folder / "run").glob("checkpoint-*")).rpartition("-")[2]


@pytest.mark.parametrize("kind", list(cases()))
def test_lost_shards_come_from_the_checkpoint_and_saving_goes_on(notebook, kind):
    notebook.run(HELPERS)
    size, check = SIZES[kind], "%%ddp\nassert check(start)[1] == {}"
    # The first model stays, and with it a second set of groups of the same ranks.
    notebook.run(f"%%ddp -n {size}\nset_up({kind!r})\ntrain(1)\nunsaved, its_optimizer = model, optimizer")
    notebook.run(f"%%ddp\nset_up({kind!r})\nown = [nbddp.rank()]\n{REGISTER}\ntrain(3)\nstart = saved()")
    # A share of the data differs by rank, so a new one goes without it.
    again = "share = (nbddp.rank() * share_of[1] // nbddp.world_size(), share_of[1])"
    notebook.run("%%ddp\nshare_of = (0, share[1])")
    for steps, victims in (0, [size - 1]), (2, range(size // 2)):
        dying = f"train(1); dist.barrier()\nif nbddp.rank() in {victims}: os._exit(1)\ndist.barrier()"
        notebook.fail(f"%%ddp\n{dying}", "RankDied")
        result = notebook.run(f"%%ddp\n{again}\ntrain(2)")
        assert f"from step {3 + steps}" in result.stderr and newest(notebook) == str(5 + steps)
        (lost,) = [set(re.findall(r"`(\w+)`", line)) for line in result.notes if LOST in line]
        assert lost == {"its_optimizer"} | (set() if kind == "ZeRO" else {"unsaved"})
        notebook.run(check.format(steps + 2))
    assert notebook.by_rank("own") == [[rank] for rank in range(size)]
    assert LOST in notebook.fail("%%ddp\nits_optimizer.step()").traceback
    assert kind == "ZeRO" or LOST in notebook.fail("%%ddp\nloss_of(unsaved, nbddp.device())").traceback

    notebook.run("%%ddp\ndel unsaved, its_optimizer")
    notebook.run(f"%ddp restart --keep -n {4 if size == 4 else 1}")
    parts = "1" if kind == "tensor parallel" else "2" if kind == "2D" else "nbddp.world_size()"
    notebook.run(f"%%ddp\nshare_of = (0, {parts})\n{again}\ntrain(2)")
    notebook.run(check.format(6))
    assert newest(notebook) == "9"


@pytest.mark.exhaustive
def test_a_damaged_folder_leaves_the_shards_lost_and_the_ranks_at_work(notebook):
    notebook.run(HELPERS)
    notebook.run(f"%%ddp -n 2\nset_up('tensor parallel')\nown = []\n{REGISTER}\ntrain(1)")
    next(notebook.folder.glob("run/*/.metadata")).unlink()
    notebook.fail("%%ddp --ranks 1\nos._exit(1)", "RankDied")
    assert "has no whole checkpoint" in notebook.run("%%ddp\npass").stderr
    assert LOST in notebook.fail("%%ddp\ntrain(1)").traceback


def test_what_all_ranks_had_saved_alike_is_copied_and_the_cell_can_be_edited_and_run_again(notebook):
    set_up = """
        %%ddp -n 2
        model = nbddp.wrap(torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1)))
        optimizer, counts = torch.optim.SGD(model.parameters(), RATE), dict(steps=0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        average = torch.optim.swa_utils.AveragedModel(model.module)
        def train():
            for _ in range(3):
                model(torch.rand(2, 1)).sum().backward(); optimizer.step(); scheduler.step()
                average.update_parameters(model.module); counts["steps"] += 1
        nbddp.checkpoint("run", model=model, optimizer=optimizer, scheduler=scheduler, counts=counts, average=average)
        train()
    """
    notebook.run(set_up.replace("RATE", "1.0"))
    die = "torch.distributed.barrier(); nbddp.rank() and __import__('os')._exit(1); torch.distributed.barrier()"
    notebook.fail(f"%%ddp\ntrain(); {die}", "RankDied")
    assert notebook.run("%%ddp\ntrain()").notes == ["Replaced rank 1, with the training state of rank 0."]
    first, second = notebook.by_rank("(counts, average.module[1].bias.item())")
    assert first == second and first[0] == {"steps": 9} and newest(notebook) == "9"
    notebook.run(set_up.replace("RATE", "4.0"))
    assert notebook.by_rank("(scheduler.last_epoch, optimizer.param_groups[0]['lr'])") == [(12, 4 * 0.5**12)] * 2
    notebook.fail(f"%%ddp\ncounts['rank'] = nbddp.rank(); train(); {die}", "RankDied")
    assert "Absent on rank 1: `counts`" in notebook.run("%%ddp\npass").stderr


def test_saving_stops_with_a_line_if_a_new_rank_lacks_an_object(notebook):
    notebook.run("""
        %%ddp -n 2
        model, mine = nbddp.wrap(torch.nn.Linear(1, 1)), {"rank": nbddp.rank()}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def train(): model(torch.ones(1)).backward(); optimizer.step()
        nbddp.checkpoint("run", model=model, mine=mine); train()
    """)
    notebook.fail("%%ddp --ranks 1\n__import__('os')._exit(1)", "RankDied")
    assert "since a new rank lacks `mine`" in notebook.run("%%ddp\ntrain()").stderr
    assert "Step 3 was not saved" in notebook.run("%%ddp\ntrain()").stderr and newest(notebook) == "1"
    trained = notebook.by_rank("model.module.bias.item()")
    notebook.run("%%ddp\nmine = {'rank': -1}\nnbddp.checkpoint('run', model=model, mine=mine)")
    assert notebook.by_rank("model.module.bias.item()") == trained
    notebook.run("%%ddp\ntrain()")
    assert notebook.by_rank("mine") == [{"rank": 0}, {"rank": 1}] and newest(notebook) == "4"
