from harness import run_python


def test_enabling_imports_nothing_heavy(tmp_path):
    code = "import nbddp, sys; nbddp.enable(); print({'torch', 'IPython', 'ipywidgets'} & sys.modules.keys())"
    assert run_python(tmp_path, code) == "set()\n"


def test_the_extension_leaves_what_only_a_group_needs_until_there_is_one(tmp_path):
    later = {"torch", "ipywidgets", "nbddp._protocol.messages", "nbddp._controller.controller"}
    code = f"import gc, nbddp, sys; nbddp.load_ipython_extension; print({later} & sys.modules.keys(), gc.isenabled())"
    assert run_python(tmp_path, code) == "set() True\n"
