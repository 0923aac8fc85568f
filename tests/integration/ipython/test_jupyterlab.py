"""The dashboard as a user has it: in real JupyterLab, in Chromium."""

import re
from importlib.metadata import version

import chart_controls as charts
import nbconvert
import nbformat
import pytest
from harness import eventually
from jupyterlab_server import lab, shared_lab  # noqa: F401

pytestmark = [
    pytest.mark.skipif(version("ipywidgets").startswith("7."), reason="JupyterLab 4 shows no widget of ipywidgets 7"),
    pytest.mark.timeout(400),
]
LOOP = """%%ddp -n 2
import os, time, torch, nbddp
loader = torch.utils.data.DataLoader(range(40), num_workers=2)
for index, _ in enumerate(nbddp.progress(loader, "<img src=x> $x^2$")):
    nbddp.log(loss=1 / (1 + index))
    while index in (2, 9, 19) and not os.path.exists(f"go{index}"): time.sleep(0.01)
"""
SETUP = """%load_ext nbddp
import os, time, nbddp
def train(rate, until):
    for step in nbddp.progress(range(10**6), "training"):
        nbddp.log(loss=1 / (1 + rate * step))
        if step == 0: print("early")
        if step >= 50 and os.path.exists(until): break
        time.sleep(0.05 * (step >= 50))
    print("late")"""


def sees(output, words):
    """Wait until the user can read this in a cell's output."""
    assert eventually(lambda: words in output.inner_text(), 90), output.inner_text()


def advances(output):
    def step():
        return re.search(r"([\d,]+)/1,000,000", output.inner_text())[1]

    sees(output, "/1,000,000")
    first = step()
    assert eventually(lambda: step() != first, 90)
    assert eventually(lambda: "Not live" not in output.inner_text())


def test_bars_advance_the_stop_button_works_and_the_summary_is_saved(lab):  # noqa: F811
    page = lab.page
    lab.open("bars.ipynb", "%load_ext nbddp", LOOP)
    lab.run_all()
    widget = page.locator(".jupyter-widgets.widget-vbox")
    for gate, done, by_worker in ((2, 3, [2, 1]), (9, 10, [5, 5]), (19, 20, [10, 10])):
        widget.locator(".nbddp-rank", has_text=f"{done}/40 batches").nth(1).wait_for()
        # From the widget itself, whose insides are replaced all the time.
        assert list(map(int, re.findall(r"worker \d\s+(\d+) batch", widget.inner_text()))) == by_worker * 2
        if gate != 19:
            (lab.folder / f"go{gate}").touch()
    assert widget.locator(".nbddp-curve").count() == 1
    assert lab.output(1).inner_text().count("20/40 batches") == 2

    page.locator("[data-command='notebook:interrupt-kernel']").click()
    sees(lab.output(1), "KeyboardInterrupt")
    widget.wait_for(state="detached")
    saved = lab.save("bars.ipynb", "KeyboardInterrupt")
    lab.do_without_kernels()

    # As a colleague gets it: not trusted, and so sanitised.
    saved.metadata["from"] = "elsewhere"
    nbformat.write(saved, lab.folder / "copy.ipynb")
    for name in ("bars.ipynb", "copy.ipynb"):
        lab.open(name)
        summary = page.locator(".nbddp:visible")
        summary.locator(".nbddp-rank", has_text="20/40 batches").nth(1).wait_for()
        assert "<img src=x> $x^2$" in summary.inner_text() and "stopped" in summary.inner_text()
        track, fill = (summary.locator(f".nbddp-rank > div{inner}").first.bounding_box() for inner in ("", " > div"))
        assert fill["height"] > 0 and fill["width"] == pytest.approx(track["width"] / 2, abs=1)
        assert summary.locator(".nbddp-curve img").first.evaluate("each => each.naturalWidth") > 0
    assert lab.sessions() == []


def test_background_runs_are_stopped_compared_and_found_again_after_a_reload(lab):  # noqa: F811
    cells = (
        SETUP,
        "%%ddp -n 2 --background --name slow\ntrain(0.1, 'never')",
        "print('beside')\nwhile not os.path.exists('free'): time.sleep(0.01)",
        "%%ddp --background --name fast\ntrain(1, 'end')\n1 / 0",
        "%ddp show",
        "%ddp show slow fast",
    )
    lab.open("background.ipynb", *cells)
    lab.run(0)
    slow = lab.run(1)
    advances(slow)
    sees(lab.run(2), "beside")
    sees(slow, "a click waits")
    advances(slow)
    lab.screenshot("background")
    (lab.folder / "free").touch()
    assert eventually(lambda: "a click" not in slow.inner_text())
    slow.get_by_role("button", name="Stop").click()
    sees(slow, "Run 1 (slow): stopped")
    sees(slow, "KeyboardInterrupt")
    assert slow.inner_text().count("early") == 4 and not slow.get_by_role("button", name="Stop").count()
    assert lab.output(2).inner_text() == "beside\n"
    lab.screenshot("background-stopped")

    fast = lab.run(3)
    fast.locator(".jupyter-widgets svg .earlier").first.wait_for(state="attached")
    lab.save("background.ipynb", "run 2 (fast) as it was")
    lab.page.reload()
    fast.get_by_role("button", name="Stop").wait_for()
    advances(fast)
    again = lab.run(4)
    again.get_by_role("button", name="Stop").wait_for()
    advances(again)
    lab.screenshot("background-reloaded")
    (lab.folder / "end").touch()
    for output in (fast, again):
        for words in ("Run 2 (fast): failed", "late", "ZeroDivisionError"):
            sees(output, words)
        assert output.inner_text().count("Run 2") == 1 and "Not live" not in output.inner_text()
    lab.screenshot("background-reloaded-end")

    both = lab.run(5)
    for label in ("run 1 (slow)", "run 2 (fast)"):
        sees(both.locator(".nbddp-legend"), label)
    assert both.locator(".nbddp-curve").count() == 1
    both.scroll_into_view_if_needed()
    lab.screenshot("compared")
    stored = [str(cell.outputs) for cell in lab.save("background.ipynb", "loss\\n").cells]
    assert "KeyboardInterrupt" in stored[1] and "ZeroDivisionError" in stored[4] and "early" not in stored[2]


def test_a_page_that_is_reloaded_during_a_cell_says_so_and_catches_up(lab):  # noqa: F811
    lab.open("reload.ipynb", SETUP, "%%ddp -n 2\ntrain(1, 'over')\n1 / 0", "%ddp show")
    lab.run(0)
    output = lab.run(1)
    advances(output)
    lab.save("reload.ipynb", "run 1 as it was")

    lab.page.reload()
    sees(output, "Not live: this is run 1")
    assert not re.search("running|widget", output.inner_text())
    lab.screenshot("reloaded")
    (lab.folder / "over").touch()
    for each in (output, lab.run(2)):
        for words in ("Run 1: failed", "late", "ZeroDivisionError"):
            sees(each, words)
    assert "Not live" not in output.inner_text()
    lab.screenshot("reloaded-end")

    lab.restart_kernel()
    lab.page.reload()
    output.get_by_text("model not found").wait_for(state="attached")
    assert "widget" not in output.inner_text() and output.get_by_text("Not live: this is run 1").count() == 1


def test_hovering_and_the_controls_outlast_redraws_and_the_kernel(lab):  # noqa: F811
    page = lab.page
    lab.open("charts.ipynb", *charts.CELLS)
    lab.run_all()
    output = lab.output(1)
    assert eventually(lambda: [bool(chart["words"]) for chart in output.evaluate(charts.DRAWN)] == [True, True], 90)
    assert eventually(lambda: "up to" in charts.loss(output)["words"][0], 90)
    charts.use_the_controls(output)
    assert "mean 7.0" in charts.hover(page, output)
    before = charts.loss(output)["title"]
    assert eventually(lambda: charts.loss(output)["title"] != before, 90)
    # The pointer has not moved.
    assert "mean 7.0" in eventually(lambda: page.evaluate(charts.HOVERED))["shown"]
    charts.assert_as_chosen(output)
    lab.screenshot("hovering")

    (lab.folder / "enough").touch()
    output.locator(".jupyter-widgets").first.wait_for(state="detached")
    saved = lab.save("charts.ipynb", "the end\\n")
    lab.do_without_kernels()

    # As a colleague gets it: not trusted, and so sanitised.
    saved.metadata["from"] = "elsewhere"
    nbformat.write(saved, lab.folder / "theirs.ipynb")
    lab.open("theirs.ipynb")
    assert eventually(lambda: [chart["images"] for chart in output.evaluate(charts.DRAWN)] == [[True], [True]], 90)
    assert charts.hover(page, output) == "none" and not re.search("scale|up to|{", output.inner_text())

    page.goto("about:blank")
    page.route("**/*", lambda request: request.abort())
    page.set_content(nbconvert.HTMLExporter().from_notebook_node(saved)[0])
    output = page.locator("body")
    assert "mean 7.0" in charts.hover(page, output) and not charts.loss(output)["images"]
    charts.use_the_controls(output)


def test_the_debugger_takes_typed_lines_and_tab_offers_the_ranks_names(lab):  # noqa: F811
    page = lab.page
    failing = "%%ddp -n 2\nimport nbddp\ndef reciprocal_of(number): return 1 / number\nreciprocal_of(nbddp.rank() - 1)"
    lab.open("debug.ipynb", "%load_ext nbddp", failing, "%debug", "%%ddp\nreciprocal")
    lab.run(0)
    sees(lab.run(1), "rank 1 raised ZeroDivisionError")
    output = lab.run(2)
    for rank, line in ((1, "p 'it was', number"), (1, "rank 0"), (0, "q")):
        field = output.locator(".jp-Stdin-prompt", has_text=f"[rank {rank}] ipdb>").locator("input:visible").last
        field.fill(line)
        lab.screenshot("debugger")
        field.press("Enter")
        sees(output, f"ipdb>  {line}")
    sees(output, "('it was', 0)")

    page.get_by_text("| Idle").wait_for()
    editor = page.locator(".jp-Notebook .cm-content").nth(3)
    editor.locator(".cm-line").last.click()
    page.keyboard.press("End")

    def completes():
        # JupyterLab gives up after a second, and a kernel's first answer has to load jedi.
        page.keyboard.press("Tab")
        return eventually(lambda: "reciprocal_of" in editor.inner_text(), 3)

    assert eventually(completes, 60)
