"""Scores, the report, and what `predict` takes and prints."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from support import STORED, draw, write_lines

from raytrain_ocr import InputError, Reader
from raytrain_ocr.cli import prediction_output
from raytrain_ocr.cli.output import Output
from raytrain_ocr.cli.predictions import print_results
from raytrain_ocr.inference.prediction import ImageResult
from raytrain_ocr.text.metrics import Tally, intervals_of, share_interval
from raytrain_ocr.text.vocab import Vocabulary

RUN = STORED / "v1/runs/svtr"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What it has learned.
SCRIPT = "<script>document.title='run'</script><img src=x>"


def labelled(folder, labels):
    """The images of TEXTS, in turn, under other labels."""
    file = write_lines(folder, TEXTS)
    file.write_text("".join(f"images/{n % 5}.png\t{label}\n" for n, label in enumerate(labels)))
    return file


def program(*arguments):
    """Its output. Ray and MLflow cannot be imported, nor the onnx extra."""
    barred = "sys.modules.update(ray=None, mlflow=None, onnx=None, onnxruntime=None)"
    code = f"import sys; {barred}; from raytrain_ocr.cli import main; main()"
    return subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], text=True)


def test_each_protocol_forgives_one_thing_more(tmp_path):
    labels, reader = labelled(tmp_path, ["abc", "c 1", "21A", "b-é-b", "a2c2"]), Reader(RUN)
    protocols = ["strict", "paddleocr", "openocr", "alphanumeric"]
    assert [reader.evaluate(labels, name)["accuracy"] for name in protocols] == [0.2, 0.4, 0.6, 0.8]
    with pytest.raises(InputError, match="one of strict, paddleocr"):
        reader.evaluate(labels, "paddle")


def test_intervals_are_those_of_the_textbook():
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_interval(20, 20) == pytest.approx((0.8389, 1), abs=1e-4)
    # A fifth of 400 lines have all of their characters wrong: CER's standard error is 0.02.
    groups = [Tally() for _ in range(400)]
    for number, group in enumerate(groups):
        group.score("aaaa", "aaaa" if number % 5 else "bbbb", Vocabulary(("a", "b")))
    assert intervals_of(groups)["cer"] == pytest.approx((0.161, 0.239), abs=0.006)


def test_the_report_in_a_browser(tmp_path, page):
    labels = labelled(tmp_path, ["a1c", "c1", "21a", "bb", SCRIPT, "a1c"])
    (tmp_path / "images/3.png").write_bytes(b"")
    report = tmp_path / "report.html"
    scores = json.loads(program("eval", RUN, labels, "--report", report, "--json"))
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


def test_predict_takes_folders_and_arrays_without_ray_or_mlflow(tmp_path):
    write_lines(tmp_path, TEXTS)
    np.save(tmp_path / "line.npy", np.asarray(draw("abc")))
    printed = program("predict", RUN, tmp_path / "images", tmp_path / "line.npy", "--csv")
    assert [row["text"] for row in csv.DictReader(io.StringIO(printed))] == [*TEXTS, "abc"]


def test_a_stack_of_arrays_is_read_with_progress_and_a_pickle_is_not(tmp_path):
    stack, told = np.stack([np.asarray(draw("abc").convert("RGB"))] * 70), []
    read = Reader(RUN).read(stack, lambda *progress: told.append(progress))
    assert ({found.text for found in read}, told) == ({"abc"}, [(64, 70), (70, 70)])
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(InputError, match=r"objects\.npy is not a whole NumPy array"):
        Reader(RUN).read([tmp_path / "objects.npy"])


def test_csv_keeps_text_from_being_run_or_converted():
    guarded = [
        "=1+1",
        " +A1",
        "-x",
        "@SUM(A1)",
        "\tx",
        "007",
        "1e3",
        "1/2",
        "March 5",
        "TRUE",
        "'a",
    ]
    plain = ['a,"b";=1', "x\r=1", "MARKET 5", "RM 3.50", "发票", ""]
    results = [ImageResult(text, 0.5, image="=x.png") for text in guarded + plain]
    print_results(results, Output(False, file := io.StringIO()), "model", True, False)
    printed = file.getvalue()
    header, *cells = csv.reader(io.StringIO(printed.removeprefix("\ufeff"), newline=""))
    assert (printed[0], header) == ("\ufeff", ["image", "text", "confidence"])
    assert cells == [["'=x.png", text, "0.5"] for text in ["'" + t for t in guarded] + plain]


def test_progress_goes_to_standard_error(monkeypatch, capsys):
    monkeypatch.setattr(prediction_output, "LINE_EVERY_SECONDS", -1)
    with prediction_output.progress() as watch:
        watch(64, 2000)
    assert tuple(capsys.readouterr()) == ("", "Read 64 of 2,000 images.\n")
