"""These fail when tqdm changes what is patched for the dashboard, and show what happens when torch's loader does."""

import io
from pathlib import Path

import tqdm.notebook
from harness import run_python

from nbddp._compat import tqdm as tqdm_names
from nbddp._monitor.collect import hooks


def test_tqdm_has_what_is_patched_and_read():
    assert not tqdm_names.BARS.probe() and not tqdm_names.WIDGETS.probe()
    tqdm.std.tqdm(range(3), "fifth", 3, True, file := io.StringIO()).close()
    assert "fifth" in file.getvalue()
    with tqdm.std.tqdm(range(3), "words", position=1, postfix={"a": 1}, file=io.StringIO()) as meter:
        assert (abs(meter.pos), meter.n, meter.total, meter.desc, meter.postfix) == (1, 0, 3, "words", "a=1")
    with tqdm.notebook.tqdm(range(3), display=False) as meter:
        assert meter.displayed is False


def test_what_is_hidden_from_the_compiler_exists():
    package = Path(hooks.__file__).parents[2]
    assert [name for name in hooks.UNCOMPILED if not (package / name).exists()] == []


def test_loops_run_unwatched_when_the_stock_loaders_names_are_gone(tmp_path):
    code = """
        import contextlib, io, inspect
        from torch.utils.data import dataloader
        exec(inspect.getsource(dataloader).replace("_next_index", "_renamed"), vars(dataloader))
        import nbddp
        with contextlib.redirect_stderr(io.StringIO()) as said:
            for loader in (dataloader.DataLoader(range(3)), dataloader.DataLoader(range(3), num_workers=1)):
                print([x.item() for x in nbddp.progress(loader, "mine")])
        print(said.getvalue().count("is not as nbddp expects"), said.getvalue().count("mine, 3"))
    """
    guarded = f"if __name__ == '__main__':{code}"
    assert run_python(tmp_path, guarded).splitlines() == ["[0, 1, 2]", "[0, 1, 2]", "1 2"]
