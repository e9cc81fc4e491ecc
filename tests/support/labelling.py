"""Pages to label, and what `label` writes of them."""

import json
from pathlib import Path

import pytest

from support import ROOT
from support.pages import TEXTS, flat_page, page_xml

STORED = ROOT / "tests/stored/v3"
RUN, EXPORT = STORED / "runs/svtr", STORED / "svtr.onnx"
KNOWN = ["abc", "c1", "21a", "bb", "a2c1"]  # What they have learned.


def records_in(file):
    return [json.loads(row) for row in Path(file).read_text(encoding="utf-8").splitlines()]


def labels_of(split):
    return {split.dataset.value("name", r): split.dataset.value("label", r) for r in split.rows}


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return file


def shown_on(folder):
    page = (folder / "review.html").read_text(encoding="utf-8")
    content, _ = json.JSONDecoder().raw_decode(page, page.rindex("{", 0, page.index('"direction"')))
    return [(line["record"], line["doubts"], line["crop"]) for line in content["lines"]]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "pages").mkdir()
    flat_page().save(tmp_path / "pages/p.png")
    (tmp_path / "pages/p.xml").write_text(page_xml().replace(TEXTS[1], ""))
    return tmp_path / "pages"
