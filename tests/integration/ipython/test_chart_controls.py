"""Hovering and the charts' controls in Chromium: live, saved, untrusted and exported."""

import re
from importlib.metadata import version

import nbconvert
import nbformat
import pytest
from harness import eventually
from jupyterlab_server import lab, shared_lab  # noqa: F401

CELLS = (
    "%env NBDDP_PREWARM=0\n%load_ext nbddp",
    """import itertools, os, time, nbddp
for step in itertools.count():
    nbddp.log(loss=1e6 if step == 500 else 7 + step % 3 / 100)
    if step in (0, 999): nbddp.log(**{"val/accuracy": step})
    if step > 999 and (time.sleep(0.05) or os.path.exists("enough")): break
print("the end")""",
)
# What the pointer is over, and what CSS shows there.
HOVERED = """() => {
    const column = document.querySelector('.values i:hover');
    return column && {title: column.title, shown: getComputedStyle(column, '::after').content};
}"""
# Of a whole output, since the charts in it are replaced all the time.
DRAWN = """output => [...output.querySelectorAll('.nbddp-curve')].filter(each => each.checkVisibility()).map(chart => {
    const visible = selector => [...chart.querySelectorAll(selector)].filter(each => each.checkVisibility());
    return {
        title: chart.firstChild.textContent,
        words: visible('svg').map(each => each.textContent),
        smooth: visible('.smooth').length,
        images: visible('img').map(each => each.naturalWidth > 0),
        box: chart.querySelector('.values')?.getBoundingClientRect().toJSON(),
    };
})"""


def loss(output):
    return output.evaluate(DRAWN)[0]


def hover(page, output):
    """Over the loss, well after its spike."""
    box = loss(output)["box"]
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + box["height"] / 2)
    found = eventually(lambda: page.evaluate(HOVERED))
    assert re.fullmatch(r"steps [\d,]+ to [\d,]+\nmean 7\.0\d+\nfrom 7 to 7\.02\nsmoothed 7\.0\d+", found["title"])
    return found["shown"]


def use_the_controls(output):
    (words,) = loss(output)["words"]
    assert "up to 1,000,000" in words and "log scale" not in words and loss(output)["smooth"]
    for label in ("log", "cut off spikes", "smooth"):
        output.get_by_label(label, exact=True).click()
    assert len(output.evaluate(DRAWN)) == 2
    output.locator("summary:visible").click()
    assert_as_chosen(output)


def assert_as_chosen(output):
    (chart,) = output.evaluate(DRAWN)
    (words,) = chart["words"]
    assert "log scale" in words and "1M" in words and "up to" not in words and not chart["smooth"]


@pytest.mark.skipif(version("ipywidgets").startswith("7."), reason="JupyterLab 4 shows no widget of ipywidgets 7")
@pytest.mark.timeout(400)
def test_hovering_and_the_controls_outlast_redraws_and_the_kernel(lab):  # noqa: F811
    page = lab.page
    lab.open("charts.ipynb", *CELLS)
    lab.run_all()
    output = lab.output(1)
    assert eventually(lambda: [bool(chart["words"]) for chart in output.evaluate(DRAWN)] == [True, True], 90)
    assert eventually(lambda: "up to" in loss(output)["words"][0], 90)
    use_the_controls(output)
    assert "mean 7.0" in hover(page, output)
    before = loss(output)["title"]
    assert eventually(lambda: loss(output)["title"] != before, 90)
    # The pointer has not moved.
    assert "mean 7.0" in eventually(lambda: page.evaluate(HOVERED))["shown"]
    assert_as_chosen(output)
    lab.screenshot("hovering")

    (lab.folder / "enough").touch()
    output.locator(".jupyter-widgets").first.wait_for(state="detached")
    saved = lab.save("charts.ipynb", "the end\\n")
    lab.do_without_kernels()

    # As a colleague gets it: not trusted, and so sanitised.
    saved.metadata["from"] = "elsewhere"
    nbformat.write(saved, lab.folder / "theirs.ipynb")
    lab.open("theirs.ipynb")
    assert eventually(lambda: [chart["images"] for chart in output.evaluate(DRAWN)] == [[True], [True]], 90)
    assert hover(page, output) == "none" and not re.search("scale|up to|{", output.inner_text())

    page.goto("about:blank")
    page.route("**/*", lambda request: request.abort())
    page.set_content(nbconvert.HTMLExporter().from_notebook_node(saved)[0])
    output = page.locator("body")
    assert "mean 7.0" in hover(page, output) and not loss(output)["images"]
    use_the_controls(output)
