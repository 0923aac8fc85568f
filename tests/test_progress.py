"""The live display of loaders, down to real JupyterLab in Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys

import nbformat
import pytest
from harness import eventually, need

from nbddp._notebook.render import html
from nbddp._watch.snapshots import LoaderSnapshot, WorkerSnapshot

LOOP = """%%ddp -n 2
import os, time, torch
loader = torch.utils.data.DataLoader(range(8), num_workers=2)
for index, _ in enumerate(loader):
    while index == 2 and not os.path.exists("go"): time.sleep(0.01)
"""
FINAL = [f"rank {rank}: loader, epoch 1, 8/8 batches (by worker: 4, 4)" for rank in (0, 1)]


def test_a_widget_moves_while_the_cell_runs_and_a_static_copy_stays(notebook):
    cell = notebook.start(LOOP).wait_until(lambda result: "".join(result.widget_values[-1:]).count("3/8") == 2)
    assert "application/vnd.jupyter.widget-view+json" in cell.result.displays[-1]
    assert re.findall(r">(\d) batch", cell.result.widget_values[-1]) == ["2", "1"] * 2
    (notebook.folder / "go").touch()
    (final,) = cell.finish().displays
    assert final.keys() == {"text/plain", "text/html"} and final["text/plain"].splitlines() == FINAL
    assert notebook.run("%%ddp\npass").displays == []


def test_a_slow_pull_does_not_show_the_bars_again(notebook):
    notebook.run("import time\nclass Slow:\n    def __reduce__(self): time.sleep(0.5); return int, ()")
    result = notebook.run("%%ddp -n 1 -o slow\nslow = Slow()\nlist(torch.utils.data.DataLoader(range(2)));")
    assert len([each for each in result.displays if each]) == 1


def test_text_and_off_modes(notebook):
    (notebook.folder / "go").touch()
    notebook.run("%env NBDDP_PROGRESS=text")
    result = notebook.run(LOOP)
    assert (result.displays, result.widget_values) == ([{"text/plain": "\n".join(FINAL)}], [])
    notebook.run("%env NBDDP_PROGRESS=off")
    assert notebook.run(LOOP).displays == []
    notebook.run("del __import__('os').environ['NBDDP_PROGRESS']")


def test_epochs_and_endless_loaders_are_counted(notebook):
    result = notebook.run("""
        %%ddp -n 1
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(int, 1)
        stream = iter(torch.utils.data.DataLoader(Endless()))
        valid = torch.utils.data.DataLoader(range(5), 2)
        for _ in range(3):
            next(stream), list(valid)
    """)
    assert result.displays[0]["text/plain"].splitlines() == [
        "rank 0: Endless, epoch 1, 3 batches",
        "rank 0: valid, epoch 3, 3/3 batches",
    ]


def test_text_stays_text_and_many_workers_are_left_out():
    loader = LoaderSnapshot("<script>", 1, 0, 0, 0, False, (WorkerSnapshot(0, "starting"),) * 8)
    assert "<script>" not in html({0: (loader,)}, "<script>")
    assert html({0: (loader,)}, "").count("nbddp-worker") == 8
    assert html(dict.fromkeys(range(64), (loader,)), "").count("nbddp-worker") == 0


@contextlib.contextmanager
def jupyterlab(folder):
    """A page on a JupyterLab that serves `folder`, and a function that opens a notebook in it."""
    from playwright.sync_api import sync_playwright

    need(chromium := shutil.which("chromium"), "Chromium")
    token, state = secrets.token_hex(), folder / ".jupyter"
    places = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR")
    env = {**os.environ, **dict.fromkeys(places, str(state)), "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly", "--ServerApp.port_retries=0"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            (info,) = eventually(lambda: [path for path in state.glob("jpserver-*.json") if path.stat().st_size], 90)
            port = json.loads(info.read_text())["port"]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=flags)
                page = browser.new_page(viewport={"width": 1200, "height": 900})
                page.set_default_timeout(90_000)

                def run_all(name):
                    page.goto(f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}")
                    page.get_by_text("| Idle").wait_for()
                    page.get_by_role("menuitem", name="Run", exact=True).click()
                    page.get_by_text("Run All Cells", exact=True).click()

                yield page, run_all
        finally:
            server.terminate()


@pytest.mark.timeout(300)
def test_the_bars_move_in_jupyterlab(tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext nbddp", LOOP)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "bars.ipynb")
    with jupyterlab(tmp_path) as (page, run_all):
        run_all("bars.ipynb")
        page.locator(".jupyter-widgets .nbddp-rank", has_text="3/8 batches").nth(1).wait_for()
        assert page.locator(".jupyter-widgets .nbddp-worker").count() == 4
        (tmp_path / "go").touch()
        page.locator(".jupyter-widgets").wait_for(state="detached")
        page.get_by_text("8/8 batches").nth(1).wait_for()
        assert page.get_by_text("4 batches").count() == 4
