from harness import run_python
from IPython.core.inputtransformer2 import TransformerManager

from nbddp._compat import ipython_syntax


def test_a_shell_command_can_be_assigned():
    ipython_syntax.accept_shell_assignments(manager := TransformerManager())
    assert manager.transform_cell("files = !ls") == "files = get_ipython().getoutput('ls')\n"
    assert ipython_syntax.SHELL_ASSIGNMENTS.is_on


def test_the_mode_of_autoreload_is_seen_and_objects_get_new_code(tmp_path):
    code = """
        import importlib, pathlib, sys
        from IPython import InteractiveShell
        from nbddp._compat import ipython_autoreload as autoreload
        sys.modules["imp"], sys.dont_write_bytecode = importlib, True
        shell = InteractiveShell.instance()
        seen = [autoreload.is_loaded(shell), autoreload.reloads_all(shell)]
        for magic, line in (("load_ext", "autoreload"), ("autoreload", "2"), ("autoreload", "0")):
            shell.run_line_magic(magic, line)
            seen.append(autoreload.is_loaded(shell) and autoreload.reloads_all(shell))
        pathlib.Path("edited.py").write_text("def f(): return 1")
        importlib.invalidate_caches()
        from edited import f
        pathlib.Path("edited.py").write_text("def f(): return 2")
        autoreload.superreload(sys.modules["edited"])
        print(seen, f(), autoreload.AUTORELOAD.is_on)
    """
    assert run_python(tmp_path, code) == "[False, False, False, True, False] 2 True\n"
