"""LabelMe's shapes are lines, and a class is no text."""

import json

import pytest
from support.label_files import saved
from support.label_rows import CELLS, OUTLINED, SIDES, images_of, outlined, with_images
from support.pages import BOXES, PAGE, samples
from support.sources import predicted, refusal

from raytrain_ocr import InputError


def test_a_few_classes_in_labelme_are_no_text(write):
    shape = {"points": [BOXES[0][:2], BOXES[0][2:]], "shape_type": "rectangle"}
    shapes = [shape | {"label": label} for label in ["text", "title"] * 10]
    folder = write({"p.json": json.dumps({"shapes": shapes}), "p.png": PAGE})
    assert "data.columns=[imagePath, label]" in refusal("data", "check", folder)
    assert len(predicted(folder)[0]) == 20
    assert samples(folder, columns=["imagePath", "label"])[1].label == "title"


def labelme(folder, name, shape):
    shapes = [
        {"points": [box[:2], box[2:]], "shape_type": "rectangle"} | shape(text)
        for text, box in zip(CELLS, SIDES, strict=True)
    ]
    page = {"shapes": shapes, "imagePath": f"{name}.png", "imageWidth": 520, "imageHeight": 420}
    return saved(with_images(folder, f"{name}.png"), f"{name}.json", json.dumps(page))


@pytest.mark.parametrize(
    "shape", [lambda t: {"label": t}, lambda t: {"label": "text", "description": t}]
)
def test_labelme(tmp_path, shape):
    assert outlined(labelme(tmp_path, "a", shape)) == OUTLINED
    labelme(tmp_path, "b", shape)
    assert images_of(tmp_path, ".") == ["a.png"] * 3 + ["b.png"] * 3
    assert {sample.region.page_size for sample in samples(tmp_path)} == {(520, 420)}


def test_a_class_in_labelme_is_no_text(tmp_path):
    found = samples(labelme(tmp_path, "a", lambda text: {"label": "line"}))
    assert {sample.left_out for sample in found} == {"untranscribed"}
    labelme(tmp_path, "a", lambda text: {"label": f"class {len(text)}", "description": text})
    with pytest.raises(InputError, match=r"data\.columns=\[imagePath, description\]"):
        samples(tmp_path)
    assert outlined(tmp_path, columns=["imagePath", "description"]) == OUTLINED
