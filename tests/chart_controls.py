"""Reading and using the charts in a browser, as a user would."""

import re

from harness import eventually

# The functions below expect this notebook.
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
    assert re.fullmatch(r"steps [\d,]+ to [\d,]+\nmean 7\.0\d+ \(7 to 7\.02\)\nsmoothed 7\.0\d+", found["title"])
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
