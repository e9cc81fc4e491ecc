"""The report of `eval`, and what it shares with that of `compare`."""

import base64
import html
import io
import json

import numpy as np
import pytest
from PIL import Image
from support import STORED, write_lines
from support.command_line import run

from raytrain_ocr import InputError, Reader, compare
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.evaluation.report import THUMBNAIL
from raytrain_ocr.files.location import Location
from raytrain_ocr.templates import thumbnail
from raytrain_ocr.text.metrics import share_interval

EXPORT = STORED / "v3/svtr.onnx"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What it has learned.
RUN = STORED / "v1/runs/svtr"
SCRIPT = "<script>document.title='run'</script><img src=x>"


def write_report(command, reader, labels):
    """The other side of a comparison reads nothing, so that every line is shown."""
    report = labels.with_name("report.html")
    if command == "eval":
        reader.evaluate(labels, report=report)
        return report
    blind = Reader(EXPORT)
    decode = blind.engine.decoder
    blind.engine.decoder = lambda *arguments: [
        line._replace(text="") for line in decode(*arguments)
    ]
    compare(reader, blind, labels, report=report)
    return report


def as_labelled_by_a_model(labels, count):
    with open_dataset(str(labels), Reader(EXPORT).config) as dataset:
        models = ["<teacher>" if row < count else None for row in range(len(dataset))]
        dataset.whole().save(Location.of(labels.with_name("pack")), {"labelled_by": models})
    return labels.with_name("pack")


@pytest.mark.parametrize("command", ["eval", "compare"])
def test_every_warning_is_on_the_report(tmp_path, caplog, command):
    labels = write_lines(tmp_path, TEXTS * 2)
    (tmp_path / "images/9.png").write_bytes(b"")
    labels = as_labelled_by_a_model(labels, 3)
    (corpus := tmp_path / "corpus.txt").write_text("abc\n\u200b\n")  # It warns as the model opens.
    reader = Reader(EXPORT, [f"data.corpus={corpus}", "model.ngram=3"])
    with open_dataset(str(labels), reader.config) as dataset:
        trained_on = SeenImages(np.sort(dataset.column("fingerprint")[:4]))
    reader.engine.seen = SeenImages.from_text(trained_on.as_text())
    page = write_report(command, reader, labels).read_text()
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    for expected in (
        "trained on 4 of",
        "3 labels were made by <teacher>",
        "1 unreadable",
        "corpus.txt",
    ):
        assert any(expected in warning for warning in warnings)
    assert [warning for warning in warnings if warning not in html.unescape(page)] == []
    assert "<teacher>" not in page
    if command == "compare":
        assert "Both read the same<b>0</b>" in page and "Unreadable images<b>1</b>" in page


@pytest.mark.parametrize("command", ["eval", "compare"])
def test_a_line_reads_like_its_image_on_a_phone(tmp_path, page, command):
    labels = write_lines(tmp_path, TEXTS[:3])
    texts = ["שלום abc עולם", "c\u200b\u202e1", "a line of ordinary length, in English"]
    labels.write_text("".join(f"images/{n}.png\t{text}\n" for n, text in enumerate(texts)))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(write_report(command, Reader(EXPORT), labels).as_uri())
    hebrew, hidden, english = (
        page.locator(".truth", has_text=part).first for part in ("שלום", "U+", "English")
    )
    assert (hebrew.get_attribute("dir"), english.get_attribute("dir")) == ("rtl", "ltr")
    assert hidden.inner_text() == "cU+200BU+202E1"
    assert english.bounding_box()["width"] > 200
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_very_long_line_has_a_thumbnail():
    url = thumbnail(np.zeros((48, 48_000, 3), np.uint8), THUMBNAIL)
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (720, 1)


def labelled(folder, labels):
    """The images of TEXTS, in turn, under other labels."""
    file = write_lines(folder, TEXTS)
    file.write_text("".join(f"images/{n % 5}.png\t{label}\n" for n, label in enumerate(labels)))
    return file


def test_the_report_in_a_browser(tmp_path, page):
    labels = labelled(tmp_path, ["a1c", "c1", "21a", "bb", SCRIPT, "a1c"])
    (tmp_path / "images/3.png").write_bytes(b"")
    report = tmp_path / "report.html"
    scores = json.loads(run("eval", RUN, labels, "--report", report, "--json").stdout)
    assert scores["intervals"]["accuracy"] == pytest.approx(share_interval(2, 6))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())

    def texts(selector):
        return page.locator(selector).all_inner_texts()

    assert (requests, page.locator("script").count()) == ([report.as_uri()], 0)
    assert texts(".card b")[0] == "33.3%"
    assert "is an empty file" in texts(".note")[0]
    assert texts("#worst .truth") == [SCRIPT, "a1c", "a1c"]
    assert texts("#worst .read") == ["a2c1", "abc", "abc"]
    assert (texts("#worst .truth mark")[-1], texts("#worst .read mark")[-1]) == ("1", "b")
    assert "images/0.png, line 6" in " ".join(texts("#confident small"))
    assert ["1", "→", "b", "2"] in [text.split() for text in texts(".confusions > div")]
    assert [row.split() for row in texts("#width tr")[1:]] == [
        ["22", "1", "100.0%"],
        ["30–38", "4", "25.0%"],
    ]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 20)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_report_does_not_grow_with_the_data_or_replace_another_file(tmp_path):
    reader, report = Reader(RUN), tmp_path / "report.html"
    sizes = []
    for count in (60, 1200):
        reader.evaluate(labelled(tmp_path, ["x"] * count), report=report)
        sizes.append(report.stat().st_size)
    assert sizes[1] < 1.3 * sizes[0]
    labels = tmp_path / "labels.txt"
    report.write_text("mine")
    for file, message in [(report, "not an earlier report"), (labels, "whose name ends in")]:
        with pytest.raises(InputError, match=message):
            reader.evaluate(labels, report=file)
    assert report.read_text() == "mine"
