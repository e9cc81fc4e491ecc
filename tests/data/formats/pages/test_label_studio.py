"""Each text of Label Studio's exports stays with its own box and image."""

import json

import pytest
from support.label_files import saved, table
from support.label_rows import images_of, with_images
from support.pages import FLAT, PAGE, annotation, as_csv, full_json, rows, samples

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples


def studio(folder, data, *places):
    box = {"x": 1, "y": 1, "width": 40, "height": 10}
    results = [
        {"id": t, "value": box | {"text": [t]}} | at for t, at in zip("ab", places, strict=True)
    ]
    task = {"data": data, "annotations": [{"result": results}]}
    return saved(with_images(folder, "a.png", "b.png"), "export.json", json.dumps([task]))


URLS = ["/data/local-files/?d=a.png", "/data/local-files/?d=b.png"]
TWO_FIELDS = dict(zip(["image", "back"], URLS, strict=True))


@pytest.mark.parametrize(
    ("data", "key", "values"),
    [({"pages": URLS}, "item_index", [0, 1]), (TWO_FIELDS, "to_name", ["image", "back"])],
)
def test_each_result_of_label_studio_is_on_its_own_image(tmp_path, data, key, values):
    found = samples(studio(tmp_path, data, *({key: value} for value in values)))
    assert [(s.image.name, s.label) for s in found] == [("a.png", "a"), ("b.png", "b")]


@pytest.mark.parametrize(
    ("data", "places", "message"),
    [
        ({"pages": URLS}, [{"item_index": 0}, {}], "on none of its images"),
        (TWO_FIELDS, [{"to_name": "left"}, {"to_name": "right"}], "does not say which"),
    ],
)
def test_a_result_on_an_unknown_image_is_refused(tmp_path, data, places, message):
    with pytest.raises(InputError, match=message):
        samples(studio(tmp_path, data, *places))


def test_two_uploads_of_one_name_do_not_share_a_file(tmp_path):
    urls = [f"/data/upload/1/{name}.png" for name in ("0a1b2c3d-a", "4e5f6a7b-a", "4e5f6a7c-b")]
    studio(tmp_path, {"pages": urls}, {"item_index": 1}, {"item_index": 2})
    assert images_of(tmp_path, "export.json") == [None, "b.png"]


def test_label_studio_takes_the_latest_annotation_that_was_not_cancelled(write):
    old, new = (annotation(texts=[t, t], updated_at=t) for t in ("2024", "2025"))
    cancelled = annotation(updated_at="2026", was_cancelled=True)
    flat = [FLAT | {"transcription": [t, t], "updated_at": t} for t in ("2025", "2024")]
    for name, content, label in [
        ("a.json", full_json(new, old, cancelled), "2025"),
        ("b.json", full_json(new, old | {"ground_truth": True}), "2024"),
        ("c.csv", as_csv(*flat), "2025"),
    ]:
        assert [s.label for s in samples(write({name: content}) / name)] == [label, label]


def test_texts_are_not_shifted_onto_other_boxes(write):
    found = rows(write({"e.json": json.dumps([FLAT | {"transcription": ["b"]}]), "p.png": PAGE}))
    assert ["Export as JSON" in row["fault"] for row in found] == [True, True]


@pytest.fixture
def folder(tmp_path):
    return with_images(tmp_path / "data", *(f"img/{number}.png" for number in range(4)))


def test_a_label_with_a_box_is_not_taken_for_the_whole_image(folder):
    boxes = [{"x": 1, "y": 1, "width": 5, "height": 5}]
    record = {"annotation_id": 1, "image": "img/0.png", "bbox": boxes, "transcription": "a"}
    cells = [record, (record | {"bbox": json.dumps(boxes)}).values()]
    for name, text in [("a.json", json.dumps([record])), ("a.csv", table(cells))]:
        source = open_source(SourceConfig(path=str(saved(folder, name, text))), DataConfig())
        assert [(s.name, s.label) for s in read_samples(source)] == [("img/0.png#1", "a")]
