"""What `predict` wrote reads back as labels, which stay marked as a model's."""

import csv
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.command_line import run
from support.label_files import saved, table
from support.label_rows import MORE_WRITERS, as_csv, predicted, usable, with_images
from support.pages import samples
from support.sources import CROP, MODEL

from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import PartFolder


def test_the_folder_of_a_job_has_no_unread_files(write, tmp_path):
    run("predict", MODEL, write({"a.png": CROP}) / "a.png", "--out", tmp_path / "job")
    assert "not read" not in run("data", "check", tmp_path / "job").stderr


@pytest.mark.parametrize("kind", ["predict.txt", "predict.csv", "predict.json"])
@pytest.mark.parametrize("checked", [0, 1, 25])
def test_a_prediction_is_marked_until_its_confidence_is_deleted(tmp_path, kind, checked):
    text = MORE_WRITERS[kind]([(f"{n}.png", "word") for n in range(30)])
    text = re.sub(r"0\.98\d+", "null" * (kind == "predict.json"), text, count=checked or -1)
    model = "a" if kind == "predict.json" else "a model"
    expected = [None] * checked + [f"{model} with `predict`"] * (30 - checked)
    found = samples(saved(tmp_path, kind, text))
    assert [sample.labelled_by for sample in found] == expected
    assert {sample.label.strip() for sample in found} == {"word"}


def test_the_labels_in_the_results_of_eval_are_a_persons(tmp_path):
    file = saved(tmp_path, "a.csv", "image,label,prediction,confidence,edits\n0.png,a,b,0.5,1\n")
    assert samples(file)[0].labelled_by is None
    assert samples(file, columns=["image", "prediction"])[0].labelled_by


def test_the_parquet_of_predict_is_marked(tmp_path):
    file, out = str(with_images(tmp_path, "a.png") / "a.png"), Location.of(tmp_path / "out")
    PartFolder(out, out).claim("runs/demo", {})
    rows = [
        {"image": name, "location": file, "text": "word", "confidence": 0.5}
        for name in ("a.png", "a.png#line_1")
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "out/part-0.parquet")
    whole, of_page = samples(out)
    assert (whole.image.uri, whole.label, whole.fault) == (file, "word", None)
    assert whole.labelled_by == "runs/demo with `predict`"
    assert "no file of its own" in of_page.fault


@pytest.fixture
def folder(tmp_path):
    return with_images(tmp_path / "data", *(f"img/{number}.png" for number in range(4)))


PREDICTED = ["007", "=1+1", "'tis", "", "1/2", 'a, "b"', "TRUE", "漢 12", "-", "''", "0.500", " 5"]


@pytest.mark.parametrize("kind", ["predict.csv", "predict.txt", "predict.json"])
@pytest.mark.parametrize("count", [1, 2, len(PREDICTED)])
def test_predictions_read_back(tmp_path, monkeypatch, kind, count):
    names = [str(tmp_path / "absolute.png"), *(f"-in/{n}.png" for n in range(1, count))]
    monkeypatch.chdir(with_images(tmp_path / "work", *names, "-in/0.png"))
    (tmp_path / "out/a").mkdir(parents=True)
    text = MORE_WRITERS[kind](list(zip(names, PREDICTED, strict=False)))
    assert usable(saved(tmp_path / "out/a", kind, text)) == PREDICTED[:count]


def test_predictions_read_back_from_a_spreadsheet_and_other_tables_keep_apostrophes(folder):
    rows = [("img/0.png", text) for text in PREDICTED]
    cells = list(csv.reader(io.StringIO(as_csv(predicted(rows)).removeprefix("\ufeff"))))
    again = table([(note, *row) for note, row in zip("N" + " " * 99, cells, strict=False)], ";")
    assert usable(saved(folder, "again.csv", again)) == PREDICTED
    for own in "'tis", "'90s music":
        assert usable(saved(folder, "a.csv", f"image,text,confidence\nimg/0.png,{own},1")) == [own]
    assert usable(saved(folder, "b.csv", "image,text\nimg/0.png,'90\n")) == ["'90"]


def test_a_prediction_that_failed_is_named(folder):
    failed = {"image": "img/9.png", "text": None, "confidence": None, "error": "is missing"}
    doubted = predicted([("img/0.png", "a")])[0] | {"warning": "is wide"}
    text = json.dumps({"checkpoint": "runs/a", "predictions": [failed, doubted]}, indent=1)
    assert usable(saved(folder, "out.txt", text)) == [None, "a"]
