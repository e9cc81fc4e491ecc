"""`eval`: its protocols, its intervals, its results, and the images that a model has seen."""

import csv
import json

import numpy as np
import pytest
from support import (
    SMALL_SVTR,
    STORED,
    draw,
    fitting,
    folder_of,
    small_config,
    write_lines,
)
from support.command_line import run
from support.labelling import records_in

from raytrain_ocr import InputError, Reader
from raytrain_ocr.data import trained_on
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.evaluation.evaluate import Scores
from raytrain_ocr.files.location import Location
from raytrain_ocr.text.metrics import Tally, intervals_of, share_interval
from raytrain_ocr.text.vocab import Vocabulary

RUN = STORED / "v1/runs/svtr"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What it has learned.
EXPORT = STORED / "v3/svtr.onnx"


def labelled(folder, labels):
    """The images of TEXTS, in turn, under other labels."""
    file = write_lines(folder, TEXTS)
    file.write_text("".join(f"images/{n % 5}.png\t{label}\n" for n, label in enumerate(labels)))
    return file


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


def as_labelled_by_a_model(labels, count):
    with open_dataset(str(labels), Reader(EXPORT).config) as dataset:
        models = ["<teacher>" if row < count else None for row in range(len(dataset))]
        dataset.whole().save(Location.of(labels.with_name("pack")), {"labelled_by": models})
    return labels.with_name("pack")


def test_a_models_labels_are_counted_and_never_support_a_threshold(tmp_path):
    labels = write_lines(tmp_path, TEXTS * 20)
    assert Reader(EXPORT).evaluate(labels, max_error=0.4)["accepted_share"] == 1
    scores = Reader(EXPORT).evaluate(as_labelled_by_a_model(labels, 98), max_error=0.4)
    assert (scores["model_labelled"], scores["accepted_share"]) == (98, 0)


def test_a_few_lines_without_an_error_do_not_promise_that_none_has_one(tmp_path):
    scores = Reader(EXPORT).evaluate(write_lines(tmp_path, TEXTS), intervals=True)
    assert (scores["cer"], scores["intervals"]["cer"]) == (0, pytest.approx((0, 0.43), abs=0.01))


def test_eval_says_when_it_scores_training_data(tmp_path, lines):
    first = small_config(tmp_path, lines, name="first")
    other = write_lines(tmp_path / "other", ["cab12c", "2b1cab", "ccc111"])
    second = small_config(tmp_path, other, SMALL_SVTR, train__init_from=folder_of(first).uri)
    list(fitting(first))
    list(fitting(second, validate_base=False))
    scored = run("eval", folder_of(first), lines, "--json")
    assert json.loads(scored.stdout)["trained_on"] == 40
    assert "has trained on 40 of these 40 images" in scored.stderr
    assert "trained_on" not in Reader(folder_of(first).uri).evaluate(other)
    reader = Reader(folder_of(second).uri)
    assert [reader.evaluate(data)["trained_on"] for data in (lines, other)] == [40, 3]


def test_a_large_training_set_is_recognised_from_a_sample(monkeypatch):
    monkeypatch.setattr(trained_on, "MOST_RECORDED", 5000)
    seen, new = np.random.default_rng(0).integers(0, 2**64, (2, 50_000), np.uint64)
    record = trained_on.SeenImages(seen).joined(trained_on.SeenImages())
    assert len(record.trained_on) == 5000 and record.count_trained_on(new) == 0
    mixed = np.concatenate([seen[:3000], new[:9000]])
    assert record.count_trained_on(mixed) == pytest.approx(3000, rel=0.15)


def test_eval_writes_every_result_and_keeps_labels_as_text(tmp_path):
    lines = write_lines(tmp_path, TEXTS[:3])
    lines.write_text("images/0.png\tabc\nimages/1.png\t=1+1\nmissing.png\t007\n")
    for name in ("all.csv", "all.csv", "all.jsonl"):
        run("eval", RUN, lines, "--results", tmp_path / name)
    rows = records_in(tmp_path / "all.jsonl")
    assert [
        [r[key] for key in ("line", "label", "prediction", "correct", "edits")] for r in rows
    ] == [
        [1, "abc", "abc", True, 0],
        [2, "=1+1", "c1", False, 3],
        [3, "007", None, False, None],
    ]
    assert "is missing" in rows[2]["error"]
    with (tmp_path / "all.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["abc", "'=1+1", "'007"]
    with open_dataset(str(tmp_path / "all.csv"), small_config(tmp_path, lines)) as again:
        assert list(again.labels()) == ["abc", "=1+1", "007"]
    run("eval", RUN, tmp_path / "all.jsonl", "--results", tmp_path / "all.jsonl", status=2)
    (tmp_path / "mine.csv").write_text("image,label\n")
    run("eval", RUN, lines, "--results", tmp_path / "mine.csv", status=2)


@pytest.mark.parametrize("model", [EXPORT, RUN], ids=["onnx", "torch"])
def test_rows_in_memory_score_as_their_files_do_and_every_key_is_typed(tmp_path, model):
    labels, told = ["abc", "c1", "21A", "bb", "a2c2"], []
    rows = [
        (draw(text, n), label) for n, (text, label) in enumerate(zip(TEXTS, labels, strict=True))
    ]
    reader = Reader(model)
    scores = reader.evaluate(rows, intervals=True, watch=lambda *n: told.append(n))
    assert scores == reader.evaluate(labelled(tmp_path, labels), intervals=True)
    assert (scores["accuracy"], told) == (0.6, [(done, 5) for done in range(1, 6)])
    assert Scores.__required_keys__ <= scores.keys() <= Scores.__annotations__.keys()
