"""The dashboard as a user has it: in real JupyterLab, in Chromium."""

import re
from importlib.metadata import version

import nbformat
import pytest
from harness import eventually
from jupyterlab_server import jupyterlab

LOOP = """%%ddp -n 2
import os, time, torch, nbddp
loader = torch.utils.data.DataLoader(range(40), num_workers=2)
for index, _ in enumerate(nbddp.progress(loader, "<img src=x> $x^2$")):
    nbddp.log(loss=1 / (1 + index))
    while index in (2, 9, 19) and not os.path.exists(f"go{index}"): time.sleep(0.01)
"""


@pytest.mark.skipif(version("ipywidgets").startswith("7."), reason="JupyterLab 4 shows no widget of ipywidgets 7")
@pytest.mark.timeout(400)
def test_bars_advance_the_stop_button_works_and_the_summary_is_saved(tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext nbddp", LOOP)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    path = tmp_path / "bars.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
    with jupyterlab(tmp_path) as lab:
        page = lab.page
        lab.open(path.name)
        lab.run_all()
        widget = page.locator(".jupyter-widgets .nbddp")
        for gate, done, by_worker in ((2, 3, [2, 1]), (9, 10, [5, 5]), (19, 20, [10, 10])):
            widget.locator(".nbddp-rank", has_text=f"{done}/40 batches").nth(1).wait_for()
            # From the widget itself, whose insides are replaced all the time.
            words = page.locator(".jupyter-widgets").inner_text()
            assert list(map(int, re.findall(r"worker \d\s+(\d+) batch", words))) == by_worker * 2
            if gate != 19:
                (tmp_path / f"go{gate}").touch()
        assert widget.locator("svg polyline").count() == 1
        assert page.locator(".nbddp:visible").count() == 1

        page.locator("[data-command='notebook:interrupt-kernel']").click()
        page.get_by_text("KeyboardInterrupt").wait_for()
        page.locator(".jupyter-widgets").wait_for(state="detached")
        lab.menu("File", "Save Notebook")
        assert eventually(lambda: "KeyboardInterrupt" in path.read_text())
        lab.do_without_kernels()

        # As a colleague gets it: not trusted, and so sanitised.
        saved = nbformat.read(path, as_version=4)
        saved.metadata["from"] = "elsewhere"
        nbformat.write(saved, tmp_path / "copy.ipynb")
        for name in (path.name, "copy.ipynb"):
            lab.open(name)
            summary = page.locator(".nbddp:visible")
            summary.locator(".nbddp-rank", has_text="20/40 batches").nth(1).wait_for()
            assert "<img src=x> $x^2$" in summary.inner_text() and "stopped" in summary.inner_text()
            track, fill = (
                summary.locator(f".nbddp-rank > div{inner}").first.bounding_box() for inner in ("", " > div")
            )
            assert fill["height"] > 0 and fill["width"] == pytest.approx(track["width"] / 2, abs=1)
            assert summary.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == [200]
        assert lab.sessions() == []
