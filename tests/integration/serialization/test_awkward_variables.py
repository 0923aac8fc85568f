"""A variable that no cell reads does no harm, whatever it does when it is looked at."""

import pytest

HELPERS = """
import importlib.util, sys, threading, types, unittest.mock, weakref

def trap(*_):
    open("looked_at", "a").close()
    raise RuntimeError("looked at")

def with_trap(method, base=object, wrap=lambda function: function):
    return type("Awkward", (base,), {method: wrap(trap)})

def class_with_trap(method):
    return with_trap(method, type)("Awkward", (), {})

class Target:
    pass
"""
METHODS = ("__getattr__", "__getattribute__", "__eq__", "__hash__", "__bool__", "__len__", "__repr__", "__iter__")
# Each leaves `awkward` behind.
AWKWARD = {
    "dead proxy": "m = torch.nn.Linear(1, 1); awkward = weakref.proxy(m); del m",
    "live proxy": "m = with_trap('__getattribute__')(); awkward = weakref.proxy(m)",
    "__class__": "awkward = with_trap('__class__', wrap=property)()",
    "__dict__": "awkward = with_trap('__dict__', wrap=property)()",
    **{method: f"awkward = with_trap({method!r})()" for method in METHODS},
    **{f"metaclass {method}": f"Awkward = awkward = class_with_trap({method!r})" for method in METHODS},
    **{f"its metaclass {method}": f"awkward = class_with_trap({method!r})()" for method in METHODS},
    "dict": "awkward = with_trap('__getattribute__', dict)(a=[])",
    "model": "awkward = with_trap('parameters', torch.nn.Module)()",
    "half-built model": "awkward = object.__new__(torch.nn.Linear)",
    "mock": "awkward = unittest.mock.MagicMock(spec=torch.nn.Linear)",
    "lazy module": "awkward = with_trap('__getattribute__', types.ModuleType)('lazy')",
    "inside a list": "awkward = [weakref.proxy(Target()), with_trap('__getattribute__')()]",
    "keys that are no names": "awkward = globals()[1] = globals()[None] = globals()[with_trap('__repr__')()] = 1",
}
# Each under a name of its own, so that one cell has them all.
ALL = "\n".join(code.replace("awkward", f"awkward{n}") for n, code in enumerate(AWKWARD.values()))
SET_UP = "model = torch.nn.Linear(1, 1)\noptimizer = torch.optim.SGD(model.parameters(), 0.1)"
TRAIN = "%%ddp\nwrapped = nbddp.wrap(model)\nwrapped(torch.ones(1)).sum().backward()\noptimizer.step()"


@pytest.fixture
def notebook(new_kernel):
    """IPython's own %reset cannot clear all of these."""
    notebook = new_kernel()
    notebook.run(f"%load_ext nbddp\nimport nbddp, torch\n{HELPERS}")
    return notebook


@pytest.mark.parametrize("where", ["ranks", "kernel"])
def test_unread_variables_are_left_alone(notebook, where):
    def quietly(code):
        result = notebook.run(code)
        assert not result.stderr and not (notebook.folder / "looked_at").exists(), f"{code}\n{result.stderr}"

    names = ", ".join(f"awkward{n}" for n in range(len(AWKWARD)))
    # The kernel follows only the names that the ranks have.
    quietly(f"%%ddp -n 2\n{names}, Awkward = range({len(AWKWARD) + 1})")
    quietly(f"%%ddp\n{ALL}" if where == "ranks" else ALL)
    quietly(SET_UP)
    quietly(TRAIN)
    quietly("%%ddp -o answer\nanswer = 42")
    assert "ValueError: fault" in notebook.fail("%%ddp\nif nbddp.rank(): raise ValueError('fault')").traceback
    quietly(TRAIN)
    if where == "kernel":
        quietly(f"%%ddp\n{names} = range({len(AWKWARD)})")
    notebook.run("lock = threading.Lock()")
    assert "`lock` is a _thread.lock" in notebook.fail("%%ddp\nlock", "SendError").traceback
    notebook.run("def locked(): return lock.locked()\nimport multiprocessing")
    notebook.fail("multiprocessing.get_context('spawn').Process(target=locked).start()", "SendError")
    quietly(f"%%ddp\ndel {names}" if where == "ranks" else f"del {names}")
    assert notebook.by_rank("answer") == [42, 42]


def test_reading_one_copies_it_or_is_a_send_error(notebook):
    refused = set()
    for kind, code in AWKWARD.items():
        code = f"pass\n{code}"  # IPython itself looks at the first name of a cell that has one line.
        notebook.run(code)
        sent = notebook.start("%%ddp -n 1\ncopy = [awkward]").finish()
        notebook.run(f"%%ddp\n{code}")
        pulled = notebook.start("%ddp pull awkward").finish()
        for result in (sent, pulled):
            assert result.error in (None, "SendError"), f"{kind}: {result.traceback}"
            assert result.error is None or "`awkward" in result.traceback, f"{kind}: {result.traceback}"
        refused |= {kind} if sent.error and pulled.error else set()
    assert refused >= {"dead proxy", "live proxy", "__getattribute__", "inside a list"}
    assert not refused & {"__eq__", "__hash__", "__bool__", "__len__", "__repr__"}
