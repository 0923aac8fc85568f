"""The manual's links lead somewhere, its samples run, and the messages that it quotes exist."""

import re

import pytest
from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def headings(text):
    return re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE), re.MULTILINE)


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings(page.read_text("utf-8"))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_code_samples_run(new_kernel, page):
    # As a reader would: a page must not rely on imports that it does not show.
    notebook = new_kernel()
    for sample in samples(page):
        notebook.run(sample)


def test_the_messages_that_troubleshooting_gives_as_nbddps_are_in_its_source():
    section = (
        (ROOT / "docs/troubleshooting.md").read_text("utf-8").partition("## Messages of nbddp")[2].partition("\n## ")[0]
    )
    source = "".join(path.read_text("utf-8") for path in (ROOT / "nbddp").rglob("*.py"))
    quoted = [part.strip() for heading in headings(section) for part in heading.strip("`").split("…")]
    assert quoted and [part for part in quoted if part not in source] == []
