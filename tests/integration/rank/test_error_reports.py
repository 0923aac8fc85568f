"""Whatever an exception holds or does, the rank reports it alone, and the ranks train on."""

import sys

import pytest

SETUP = """
%%ddp -n 2
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
sharded = distribute_tensor(torch.ones(4), init_device_mesh(nbddp.device().type, (2,)), [Shard(0)])
model = nbddp.wrap(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    optimizer.zero_grad()
    model(torch.full((1, 1), 1.0 + nbddp.rank(), device=nbddp.device())).sum().backward()
    optimizer.step()
    return model.module.weight.item(), sharded.full_tensor().sum().item()

def linked(error, **links):
    for name, value in links.items():
        setattr(error, f"__{name}__", value)
    return error
class Gathers(Exception):
    def __str__(self): return f"{self.args[0].full_tensor()}"
class Waits(Exception):
    def __str__(self): return f"{dist.barrier()}"
class Reduces(Exception):
    def __reduce__(self): return ValueError, (dist.all_reduce(torch.ones(1, device=nbddp.device())),)
"""
MISSING = "making it needs a collective"
COMMUNICATING = {
    "ValueError('bad', sharded)": "ValueError: ('bad', DTensor(",
    "ValueError({'bad': [sharded]})": "ValueError: {'bad': [DTensor(",
    "KeyError(sharded)": "KeyError: DTensor(",
    "Gathers(sharded)": MISSING,
    "Waits()": MISSING,
    "Reduces('bad')": "Reduces: bad",
    "linked(ValueError('bad'), cause=Gathers(sharded))": "was caused by Gathers",
    "linked(ValueError('bad'), context=Gathers(sharded))": "came while handling Gathers",
    "linked(ValueError('bad'), notes=[sharded, Gathers(sharded)])": "ValueError: bad",
}
if sys.version_info >= (3, 11):
    COMMUNICATING["ExceptionGroup('bad', [Gathers(sharded), ValueError(sharded)])"] = "ExceptionGroup: bad"


def assert_the_ranks_train(notebook):
    one, other = notebook.by_rank("step()")
    assert one == other and one[1] == 4


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpus", marks=pytest.mark.gpu(2))])
def test_an_error_on_one_rank_starts_no_collective(notebook, where):
    notebook.run(SETUP)
    for error, words in COMMUNICATING.items():
        shown = notebook.fail(f"%%ddp\nif nbddp.rank(): raise {error}").traceback
        assert "rank 1 raised" in shown and words in shown, shown
        assert (MISSING in shown) <= ("Gathers" in error or "Waits" in error)
        assert_the_ranks_train(notebook)


@pytest.mark.gpu(2)
@pytest.mark.parametrize("wrap", ["fully_shard", "FullyShardedDataParallel"])
def test_a_sharded_model_in_an_error_trains_on(notebook, wrap):
    notebook.run(f"""
        %%ddp -n 2
        from torch.distributed import fsdp
        model = fsdp.{wrap}(torch.nn.Linear(4, 4).to(nbddp.device()))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def step():
            optimizer.zero_grad()
            (loss := model(torch.ones(1, 4, device=nbddp.device())).sum()).backward()
            optimizer.step()
            return loss.item()
    """)
    before = notebook.by_rank("step()")
    assert "rank 1 raised ValueError" in notebook.fail("%%ddp\nif nbddp.rank(): raise ValueError(model)").traceback
    one, other = notebook.by_rank("step()")
    assert one == other < before[0]


def test_an_ordinary_tensor_reaches_the_kernel_in_the_errors_cause(notebook):
    notebook.run("""
        try:
            get_ipython().run_cell_magic("ddp", "-n 1", "raise ValueError(torch.nn.Parameter(torch.ones(2)))")
        except nbddp.RankError as error:
            cause = error.__cause__
    """)
    assert notebook.value("(type(cause).__name__, cause.args[0].tolist())") == ("ValueError", [1, 1])


def test_an_error_that_raises_when_it_is_looked_at_is_reported(notebook):
    notebook.run(SETUP)
    notebook.run("%%ddp\ndef refuse(*_): raise KeyError('no')\ndef leave(*_): raise SystemExit")
    for body in (
        *(f"{name} = refuse" for name in ("__str__", "__reduce__", "__getattr__", "__bool__")),
        *(f"{name} = property(refuse)" for name in ("args", "__class__", "__cause__", "__notes__")),
        "__reduce__ = leave",
        "__len__ = lambda self: 0",
    ):
        shown = notebook.fail(f"%%ddp\nclass Odd(Exception): {body}\nif nbddp.rank(): raise Odd('bad')").traceback
        assert "rank 1 raised Odd" in shown and "line 3" in shown, (body, shown)
        assert "Odd: bad" in shown or "__str__" in body
    cell = "%%ddp\nclass Odd(Exception): __class__ = property(refuse)\nraise ValueError('outer') from Odd('bad')"
    assert "was caused by Odd: bad" in notebook.fail(cell).traceback
    assert "raised ValueError" in notebook.fail("%%ddp\nraise ValueError(10**5000)").traceback
    assert_the_ranks_train(notebook)


def test_an_error_is_caught_by_its_own_class(notebook):
    notebook.run("""
        import threading
        class Diverged(ArithmeticError):
            def __init__(self, step, holds=None):
                super().__init__(f"at step {step}")
                self.step, self.holds = step, holds
        def caught(kind, line):
            try:
                get_ipython().run_cell_magic("ddp", "-n 2 -o result", f"if nbddp.rank(): {line}")
            except kind as error:
                assert error.rank == 1 and isinstance(error.__cause__, kind)
                assert str(error).startswith("rank 1 raised") and "Nothing was pulled" in str(error).splitlines()[-1]
                return error
    """)
    assert notebook.value("caught(Diverged, 'raise Diverged(3, [4])').holds") == [4]
    assert notebook.value("(kept := caught(Diverged, 'raise Diverged(3, threading.Lock())')).step") == 3
    assert notebook.value("caught(AttributeError, 'torch.missing').name") == "missing"
    notebook.run("""
        import traceback, urllib.error
        line = "raise __import__('urllib.error').error.HTTPError('url', 404, 'gone', {}, threading.Lock())"
        try:
            get_ipython().run_cell_magic("ddp", "", line)
        except urllib.error.HTTPError as error:
            assert error.code == 404 and "HTTP Error 404" in "".join(traceback.format_exception(error))
        else:
            assert False
    """)
    assert notebook.by_rank("(type(kept).__name__, kept.step)") == [("RankError", 3)] * 2
    # IPython has ways of its own to show these, and a magic takes an OptionError to be about its own line.
    for error in ("SyntaxError", "__import__('bdb').BdbQuit", "nbddp.errors.OptionError", "KeyError"):
        shown = notebook.fail(f"%%ddp\nif nbddp.rank(): raise {error}('bad')").traceback
        assert shown.startswith("RankError: rank 1 raised") and "line 2" in shown
