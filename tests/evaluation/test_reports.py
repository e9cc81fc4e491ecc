"""What the reports of `eval` and `compare` share: their warnings, and how they show a line."""

import base64
import html
import io
import logging

import numpy as np
import pytest
from PIL import Image
from support import STORED, write_lines

from raytrain_ocr import Reader, compare
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.evaluation.report import THUMBNAIL
from raytrain_ocr.files.location import Location
from raytrain_ocr.templates import thumbnail

EXPORT = STORED / "v3/svtr.onnx"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What it has learned.


def write_report(command, reader, labels):
    """The other side of a comparison reads nothing, so that every line is shown."""
    report = labels.with_name("report.html")
    if command == "eval":
        reader.evaluate(labels, report=report)
        return report
    blind = Reader(EXPORT)
    decode = blind.decoder
    blind.decoder = lambda *arguments: [line._replace(text="") for line in decode(*arguments)]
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


def test_a_warning_is_still_printed_if_a_program_has_set_up_no_logging(
    tmp_path, capsys, monkeypatch
):
    for logger in (logging.getLogger(), logging.getLogger("raytrain_ocr")):
        monkeypatch.setattr(logger, "handlers", [])
    Reader(EXPORT).evaluate(as_labelled_by_a_model(write_lines(tmp_path, TEXTS), 1))
    assert capsys.readouterr().err.count("made by <teacher>") == 1


def test_a_models_labels_are_counted_and_never_support_a_threshold(tmp_path):
    labels = write_lines(tmp_path, TEXTS * 20)
    assert Reader(EXPORT).evaluate(labels, max_error=0.4)["accepted_share"] == 1
    scores = Reader(EXPORT).evaluate(as_labelled_by_a_model(labels, 98), max_error=0.4)
    assert (scores["model_labelled"], scores["accepted_share"]) == (98, 0)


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


def test_a_few_lines_without_an_error_do_not_promise_that_none_has_one(tmp_path):
    scores = Reader(EXPORT).evaluate(write_lines(tmp_path, TEXTS), intervals=True)
    assert (scores["cer"], scores["intervals"]["cer"]) == (0, pytest.approx((0, 0.43), abs=0.01))
