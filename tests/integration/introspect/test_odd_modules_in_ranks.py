SPOIL = """
import os, sys, types, weakref, first, second, third, fourth
class Lazy(types.ModuleType):
    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else ImportError)(name)
del first.__file__
second.__file__, second.held = None, weakref.proxy(set())
sys.modules["third"] = None
fourth.__file__ = 4
sys.modules.update(lazy=Lazy("lazy"), number=3)
del Lazy
"""


def test_ranks_and_the_kernel_survive_odd_modules(new_kernel):
    notebook = new_kernel()
    for name in ("first", "second", "third", "fourth", "deleted"):
        (notebook.folder / f"{name}.py").write_text("def f():\n    return 1\n")
    imports = "import first, second, third, fourth, deleted"
    notebook.run(f"%load_ext nbddp\n{imports}")
    notebook.run(f"%%ddp -n 2\n{imports}\nkept = 7")
    (notebook.folder / "deleted.py").unlink()
    assert not notebook.run(f"%%ddp{SPOIL}").notes
    notebook.run(SPOIL)
    result = notebook.run("%%ddp\nprint(kept + first.f() + deleted.f())")
    assert (result.lines, result.notes) == (["9", "[rank 1] 9"], [])
