import importlib
import importlib.util
import sys
import types
import weakref

import pytest

from nbddp import _log
from nbddp._introspect import bytecode, notebook, user_modules


class Lazy(types.ModuleType):
    def __getattr__(self, name):
        raise ImportError(name)


def plain(**contents):
    module = types.ModuleType("odd")
    vars(module).update(contents)
    return module


ODD = {
    "None": lambda: None,
    "a number": lambda: 3,
    "a dead proxy": lambda: weakref.proxy(set()),
    "a lazy module": lambda: Lazy("odd"),
    "a module with __getattr__": lambda: plain(__getattr__=lambda name: 1 / 0),
    "no file": lambda: plain(__file__=None),
    "a number as its file": lambda: plain(__file__=3),
    "an impossible file": lambda: plain(__file__="a\0b"),
    "a dead proxy inside": lambda: plain(__file__="odd.py", held=weakref.proxy(set())),
}


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "own_module.py").write_text("def f():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_log, "_warned", set())
    user_modules._own_names.cache_clear()
    yield importlib.import_module("own_module")
    del sys.modules["own_module"]


@pytest.mark.parametrize("odd", ODD.values(), ids=ODD)
@pytest.mark.parametrize("name", ["own_module", "another", 5])
def test_sys_modules_may_hold_anything(module, odd, name, monkeypatch, tmp_path, capsys):
    watcher = user_modules.Watcher()
    monkeypatch.setitem(sys.modules, name, odd())
    watcher.look()
    assert ("own_module" in user_modules.imported_files()) or name == "own_module"
    user_modules.relocate(str(tmp_path))
    assert not bytecode.submodules(["own_module", "another"], ["f"])
    assert notebook.found_by_name(module.f) == (name != "own_module")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("lost", [("__file__",), ("__spec__",), ("__file__", "__spec__")])
def test_a_module_that_loses_its_file_is_not_taken_for_reloaded_until_it_is(module, lost):
    watcher = user_modules.Watcher()
    for name in lost:
        delattr(module, name)
    assert watcher.look() == []
    importlib.reload(module)
    assert watcher.look() == ["own_module"]


def test_a_deleted_file_costs_one_line_at_a_reload(module, tmp_path, capsys, monkeypatch):
    watcher = user_modules.Watcher()
    (tmp_path / "own_module.py").unlink()
    monkeypatch.setitem(sys.modules, "blocked", None)
    assert watcher.look() == []
    user_modules.reload(user_modules.Reloads(("own_module", "blocked", "never_imported"), upgrade=False))
    assert module.f() == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "`own_module`, whose file is gone" in line
