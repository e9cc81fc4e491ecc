"""Pages to label, and what `label` writes of them."""

import json
from pathlib import Path

import pytest

from support import ROOT
from support.pages import TEXTS, flat_page, page_xml

STORED = ROOT / "tests/stored/v3"
RUN = STORED / "runs/svtr"
KNOWN = ["abc", "c1", "21a", "bb", "a2c1"]  # What RUN has learned.


def records_in(file):
    return [json.loads(row) for row in Path(file).read_text(encoding="utf-8").splitlines()]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "pages").mkdir()
    flat_page().save(tmp_path / "pages/p.png")
    (tmp_path / "pages/p.xml").write_text(page_xml().replace(TEXTS[1], ""))
    return tmp_path / "pages"
