from harness import run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from nbddp._compat import ipython_syntax


def test_a_shell_command_can_be_assigned():
    ipython_syntax.accept_shell_assignments(manager := TransformerManager())
    assert manager.transform_cell("files = !ls") == "files = get_ipython().getoutput('ls')\n"
    assert ipython_syntax.SHELL_ASSIGNMENTS.is_on


PIECES = ["x", "1", " ", "\n", "\\\n", "if x:\n ", "#", '"', "(", ")", "!=", *"=%!?,;/"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
def test_skipping_plain_cells_changes_no_cell(cell):
    stock, ours = TransformerManager(), TransformerManager()
    ipython_syntax.skip_plain_cells(ours)
    try:
        expected = stock.transform_cell(cell)
    except SyntaxError:  # Then the compiler raises it.
        return
    assert ours.transform_cell(cell) == expected and ipython_syntax.PLAIN_CELLS.is_on


def test_a_plain_cell_is_tokenized_only_for_an_extensions_own_syntax(monkeypatch):
    ipython_syntax.skip_plain_cells(manager := TransformerManager())
    tokenized = []
    monkeypatch.setattr(manager, "do_one_token_transform", lambda lines: (tokenized.append(lines), lines))
    assert manager.transform_cell("a = b % 2 != 1") == "a = b % 2 != 1\n" and not tokenized
    manager.token_transformers.append(object())
    assert manager.transform_cell("a") == "a\n" and tokenized == [["a\n"]]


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
