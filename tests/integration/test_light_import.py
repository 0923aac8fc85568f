from harness import run_python


def test_enabling_imports_nothing_heavy(tmp_path):
    code = "import nbddp, sys; nbddp.enable(); print({'torch', 'IPython', 'ipywidgets'} & sys.modules.keys())"
    assert run_python(tmp_path, code) == "set()\n"
