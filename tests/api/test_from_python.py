"""The commands as functions, on rows in memory."""

import csv
import json

import pandas
import pytest
from PIL import Image
from support import fitting, small_config
from support.tracking import without_ray  # noqa: F401

import raytrain_ocr as ocr


@pytest.fixture(scope="module")
def rows(lines):
    pairs = (line.split("\t") for line in lines.read_text().splitlines())
    return [(Image.open(lines.parent / name).copy(), text) for name, text in pairs]


@pytest.fixture(scope="module")
def model(tmp_path_factory, lines):
    storage = tmp_path_factory.mktemp("model")
    list(fitting(small_config(storage, lines)))
    return storage / "run"


@pytest.fixture(scope="module")
def confidences(model, rows):
    read = ocr.Reader(model).read([image for image, _ in rows])
    return pytest.approx([confidence for _, confidence in read], rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
def test_rows_train_as_their_files_do_and_only_the_same_rows_resume(tmp_path, lines, rows):
    from_files = ocr.train(small_config(tmp_path / "files", lines))
    config, steps = small_config(tmp_path, "absent.txt"), []
    from_rows = ocr.train(config, train_data=rows, val_data=rows)
    weights = (f"{run.last_checkpoint}/model.safetensors" for run in (from_files, from_rows))
    assert len({open(file, "rb").read() for file in weights}) == 1  # noqa: SIM115

    longer = small_config(tmp_path, "absent.txt", train__steps=12)
    table = pandas.DataFrame(rows, columns=["image", "text"])
    ocr.train(longer, lambda _, report: steps.append(report.step), train_data=table, val_data=rows)
    assert (min(steps), max(steps)) == (8, 12)
    with pytest.raises(ocr.InputError, match=r"data\.train"):
        ocr.train(longer, train_data=rows[1:], val_data=rows)


def test_check_and_pack_count_rows(tmp_path, rows):
    mixed = [*rows[:3], (b"no image", "a"), (rows[3][0], "")]
    found = ocr.check_data(mixed)
    assert (found.usable, found.problems) == (3, {"unreadable_image": 1, "empty_label": 1})
    assert str(found).startswith("5 samples; 3 are usable") and "row 3" in str(found)
    assert ocr.pack_data(mixed, tmp_path / "pack") == (5, 1)
    assert ocr.check_data(tmp_path / "pack").problems == found.problems


def test_evaluate_scores_rows_as_their_files(model, lines, rows):
    from_files, from_rows = (ocr.evaluate(model, data, record=False) for data in (lines, rows))
    assert (from_rows["samples"], from_rows["cer"]) == (40, from_files["cer"])


def test_predict_keeps_the_order_and_goes_on_after_an_unreadable_image(model, rows, confidences):
    result = ocr.predict(model, [b"no image", *(image for image, _ in rows)])
    unreadable, *read = result.predictions
    assert (result.images, result.unreadable, result.errors) == (41, 1, unreadable.error)
    assert [line.confidence for line in read] == confidences
    assert len(list(csv.reader(result.as_csv().splitlines()))) == 1 + 40


def test_predict_resumes_parquet_from_a_table(tmp_path, model, rows, confidences):
    table = pandas.DataFrame(rows, columns=["image", "text"])
    assert ocr.predict(model, table[:10], out=tmp_path / "out").resumed == 0
    assert ocr.predict(model, table, out=tmp_path / "out").resumed == 10
    by_name = pandas.read_parquet(tmp_path / "out").set_index("image").confidence
    assert [by_name[f"row {number}"] for number in range(40)] == confidences


def test_label_keeps_the_images_of_rows(tmp_path, model, rows):
    done = ocr.label(model, [image for image, _ in rows[:5]], tmp_path / "out")
    records = map(json.loads, (tmp_path / "out/labels.jsonl").read_text().splitlines())
    sizes = [Image.open(tmp_path / "out" / record["image"]).size for record in records]
    assert (done.labelled, sizes) == (5, [image.size for image, _ in rows[:5]])
