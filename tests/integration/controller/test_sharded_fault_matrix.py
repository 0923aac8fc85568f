"""Every kind of fault at every stage of a step, for each way of sharding and for none, on the CPU and on GPUs."""

import itertools
import re

import pytest
from harness import EXHAUSTIVE, eventually
from sharded_training import HELPERS

SIZES = {"fully_shard": 2, "tensor parallel": 2, "ZeRO": 2, "DDP": 2, "FSDP1": 2, "hybrid": 4, "2D": 4}
STAGES = ("forward", "loss", "backward", "gradients", "optimizer", "scheduler")
ERRORS = {
    "raise": "RankError",
    "raise everywhere": "RankError",
    "timeout": "RankTimeout",
    "deadlock": "RankTimeout",
    "interrupt": "KeyboardInterrupt",
}
UNEVEN = "lack all or part of|one step may be off"


def cases():
    """Unless EXHAUSTIVE, only an error on one rank, at half of the stages on the CPU and at the others on GPUs."""
    for (row, kind), on_gpus, fault in itertools.product(enumerate(SIZES), (False, True), ERRORS):
        for size in (2, 3) if EXHAUSTIVE and row < 4 and fault == "raise" else (SIZES[kind],):
            if (row < 4 or fault in ("raise", "deadlock")) if EXHAUSTIVE else (row < 4 and fault == "raise"):
                stages = STAGES if EXHAUSTIVE else STAGES[(row + on_gpus) % 2 :: 2]
                name = f"{kind}-{fault}-{size}{' GPUs' * on_gpus}"
                yield pytest.param(kind, fault, stages, size, marks=[pytest.mark.gpu(size)] * on_gpus, id=name)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("kind", "fault", "stages", "size"), list(cases()))
def test_a_sharded_model_trains_on_and_its_checkpoint_holds_the_training(notebook, kind, fault, stages, size):
    notebook.run(HELPERS)
    notebook.run(f"%%ddp -n {size}\nset_up({kind!r})\ntrain(12)\nstart = saved()")
    for stage in stages:
        limit = "--timeout 2" * (fault == "timeout")
        cell = notebook.start(f"%%ddp {limit}\nplan.update(stage={stage!r}, fault={fault!r})\ntrain(4, armed=1)")
        if fault == "interrupt":
            assert eventually((notebook.folder / "struck").exists)
            (notebook.folder / "struck").unlink()
            notebook.interrupt()
        result = cell.finish()
        assert result.error == ERRORS[fault] and "keep their variables" in result.traceback, (stage, result.traceback)
        assert "Spoiled" not in result.traceback and not result.notes, (stage, result.stderr, result.traceback)
        # Under DDP and in a hybrid there is a replica. In 2D some ranks can end their backward pass alone.
        is_uneven = bool(re.search(UNEVEN, result.traceback))
        is_half_applied = stage == "optimizer" and (kind not in ("hybrid", "DDP") or fault == "raise everywhere")
        assert is_uneven == is_half_applied or (kind, stage) == ("2D", "backward"), (stage, result.traceback)
        # A replica that had no queued step undone is preferred to one that is a step further.
        may_lack_step = fault == "raise everywhere" or (kind == "DDP" and "That was undone" in result.traceback)
        may_be_either = stage == "backward" or (stage == "gradients" and may_lack_step)

        result = notebook.run(f"""
            %%ddp
            recovered, steps = check(start, is_exact={not is_uneven})  # After {stage}.
            assert steps == {1 if stage in ("forward", "loss") else 2} or {may_be_either} and steps in (1, 2)
            train(3)
            start, steps = check(recovered)
            assert steps == 3
        """)
        assert not result.notes, stage
    notebook.run("%ddp pull model start")
    notebook.run(
        "torch.testing.assert_close(dict(model.state_dict()), {n: start[n]['weight'] for n in model.state_dict()})"
    )
