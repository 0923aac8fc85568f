"""The manual's links lead somewhere, its samples run, and the messages that it quotes exist."""

import re
import sys
from importlib.metadata import packages_distributions, requires

import nbformat
import pytest
from harness import ROOT
from packaging.requirements import Requirement

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What would change a shared kernel for good, or depend on its earlier runs.
_LASTING = re.compile(
    r"%env|environ|%unload|%autoreload|%ddp (runs|show)|set_start|nbddp\.(ignore|enable|disable|checkpoint)"
    r"|(import|from) (transformers|accelerate|lightning|trl|optuna)"
)


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def headings(text):
    return re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings(page.read_text("utf-8"))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_code_samples_run(request, page):
    # As a reader would: a page must not rely on imports that it does not show.
    if any(_LASTING.search(sample) for sample in samples(page)):
        notebook = request.getfixturevalue("new_kernel")()
    else:
        notebook = request.getfixturevalue("notebook")
        notebook.run("%reset -f")
    for sample in samples(page):
        notebook.run(sample)


def test_make_lab_installs_all_that_the_tutorials_import():
    def required(extra):
        own = [each for each in map(Requirement, requires("nbddp")) if not each.marker or each.marker.evaluate(extra)]
        inner = [required({"extra": name}) for each in own if each.name == "nbddp" for name in each.extras]
        return {each.name for each in own}.union(*inner)

    installed, homes = required({"extra": "lab"}) | {"nbddp"}, packages_distributions() | {"nbddp": ["nbddp"]}
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
        imported = set(re.findall(r"^ *(?:import|from) (\w+)", code, re.MULTILINE)) - sys.stdlib_module_names
        assert [name for name in imported if installed.isdisjoint(homes[name])] == [], path.name


def test_the_messages_that_troubleshooting_gives_as_nbddps_are_in_its_source():
    section = (
        (ROOT / "docs/troubleshooting.md").read_text("utf-8").partition("## Messages of nbddp")[2].partition("\n## ")[0]
    )
    source = "".join(path.read_text("utf-8") for path in (ROOT / "nbddp").rglob("*.py"))
    quoted = [part.strip() for heading in headings(section) for part in heading.strip("`").split("…")]
    assert quoted and [part for part in quoted if part not in source] == []
