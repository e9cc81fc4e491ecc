"""Every link in the manual, and every page or path that is named, leads somewhere."""

import re

import pytest
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
SOURCES = ["raytrain_ocr", "experiments", "cluster", "benchmarks", "tests"]
TEXT_SUFFIXES = {".py", ".js", ".html", ".yaml", ".ipynb", ".sh", ".sbatch"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Returns the anchors that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_has_a_target(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if not exists(link, page)] == []


def test_every_page_that_the_source_names_exists():
    files = [f for name in SOURCES for f in (ROOT / name).rglob("*") if f.suffix in TEXT_SUFFIXES]
    missing = [
        (str(file), link)
        for file in [*files, ROOT / "Makefile"]
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
        if not exists(link, ROOT / "README.md")
    ]
    assert missing == []


def test_every_path_that_the_manual_names_exists():
    """The changelog may name what is gone. `NAME` stands for a name of the reader's choice."""
    text = "".join(prose(page) for page in PAGES if page.name != "CHANGELOG.md")
    paths = re.findall(rf"`((?:{'|'.join(SOURCES)}|docs)/[\w./-]*)`", text)
    in_package = re.findall(r"`(\w+/[\w./]*)`", prose(ROOT / "docs/architecture.md"))
    paths += [f"raytrain_ocr/{path}" for path in in_package if path != "raytrain_ocr/"]
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []
