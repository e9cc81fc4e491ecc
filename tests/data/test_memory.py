"""Rows in memory give the samples that the same data gives as files."""

import os
import weakref

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from support import draw, encoded, write_lines
from torch.utils.data import StackDataset

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data import shards
from raytrain_ocr.data.images import decode
from raytrain_ocr.data.memory import as_place, read_rows
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.inputs import load

LABELS = ["007", "NA", "a b", "é"]
IMAGE = draw("a")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_lines(tmp_path_factory.mktemp("lines"), LABELS).parent
    return [folder / f"images/{number}.png" for number in range(len(LABELS))]


def packed(rows, labelled=True, **keys):
    with as_place(rows, DataConfig(**keys), labelled=labelled) as place:
        return shards.map_shards(Location.of(place)).to_pydict()


def columns(images):
    return {"id": range(len(LABELS)), "image": list(images), "text": LABELS}


def hugging_face(images):
    return datasets.Dataset.from_dict(columns(images)).cast_column("image", datasets.Image())


def pairs(images):
    return list(zip(images, LABELS, strict=True))


def contents(files):
    return [file.read_bytes() for file in files]


FORMS = {
    "paths": pairs,
    "bytes": lambda files: pairs(contents(files)),
    "pillow": lambda files: pairs(map(Image.open, files)),
    "arrays": lambda files: pairs(np.asarray(Image.open(file)) for file in files),
    "generator": lambda files: (row for row in pairs(files)),
    "pytorch": lambda files: StackDataset(files, LABELS),
    "dicts": lambda files: [{"file_name": file, "label": text} for file, text in pairs(files)],
    "pandas": lambda files: pd.DataFrame(columns(map(Image.open, files)), index=[7, 7, 2, 1]),
    "pandas values": lambda files: pd.DataFrame(pairs(map(str, files))).values,
    "arrow": lambda files: pa.table(columns(contents(files))),
    "structs": lambda files: pa.table(columns({"bytes": c, "path": None} for c in contents(files))),
    "dataset of bytes": lambda files: hugging_face(contents(files)),
    "dataset of paths": lambda files: hugging_face(map(str, files)),
    "dataset for torch": lambda files: hugging_face(contents(files)).with_format("torch"),
    "streamed dataset": lambda files: hugging_face(contents(files)).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_pixels_and_labels_of_the_files(tmp_path, files, form):
    labels = str(files[0].parents[1] / "labels.txt")
    expected = shards.map_shards(pack_into(labels, DataConfig(), Location.of(tmp_path)).folder)
    found = packed(FORMS[form](files))
    assert found["label"] == LABELS
    assert found["fingerprint"] == expected["fingerprint"].to_pylist()


def test_a_dataset_gives_its_selected_and_transformed_rows(files):
    dataset = hugging_face(contents(files))
    chosen = dataset.shuffle(seed=1).select([2, 0])
    assert packed(chosen)["label"] == list(chosen["text"]) != LABELS[:2]
    upper = dataset.with_transform(lambda rows: rows | {"text": [t.upper() for t in rows["text"]]})
    assert packed(upper)["label"] == ["007", "NA", "A B", "É"]


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "I;16", "F"])
@pytest.mark.parametrize("channels", [1, 3])
def test_training_sees_the_pixels_that_the_reader_sees(mode, channels):
    noise = np.random.default_rng(0).integers(0, 256, (9, 20, 4), np.uint8)
    image = Image.fromarray(noise if mode.endswith("A") else noise[..., :3])
    image = (image.convert("L") if mode == "I;16" else image).convert(mode)
    (stored,) = packed([(image, "a")])["image"]
    assert np.array_equal(decode(stored, channels), load(image, 0, channels).pixels)


def test_the_config_names_the_columns_and_the_root(files, tmp_path):
    np.save(tmp_path / "a.npy", np.asarray(IMAGE))
    table = pd.DataFrame({0: ["a.npy", str(files[0])], 1: ["a", "b"]})
    with pytest.raises(InputError, match=r"rows: cannot tell .* 'data.columns="):
        packed(table)
    found = packed(table, columns=("0", "1"), root=str(tmp_path), format="icdar")
    assert (found["label"], found["fault"]) == (["a", "b"], [None, None])


def test_unlabelled_rows_need_no_text(files):
    dataset = hugging_face(contents(files))
    stacked = np.zeros((4, 8, 8, 3), np.uint8)
    series = pd.Series(list(map(str, files)))
    column = pa.table(columns(contents(files)))["image"]
    for rows in (files, stacked, series, column, dataset["image"], dataset.remove_columns("text")):
        found = packed(rows, labelled=False)
        assert (found["label"], found["fault"]) == ([""] * 4, [None] * 4)
    assert packed(dataset, labelled=False)["label"] == LABELS


def test_an_empty_cell_or_a_bad_image_is_kept_for_the_checks_to_name():
    for missing in (None, float("nan"), pd.NA):
        with pytest.raises(InputError, match=r"row 1: its text is .* Drop such rows"):
            packed([(IMAGE, "a"), (IMAGE, missing)])
    bad = [None, np.nan, "gone.png", np.zeros((4, 4)), b"junk", 5, Image.new("L", (0, 3))]
    found = packed([(image, "a") for image in bad])
    assert found["name"] == ["row 0", "row 1", "gone.png", "row 3", "row 4", "row 5", "row 6"]
    causes = ["missing", "missing", os.getcwd(), "uint8", "not one of", "type int", "damaged"]
    assert all(cause in fault for cause, fault in zip(causes, found["fault"], strict=True))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(IMAGE, "a"), (IMAGE, 7)], "row 1: its text is of the type int"),
        ([("a", IMAGE)], "row 0: .* The image comes first"),
        ([IMAGE], "row 0: .* is no pair"),
        ((IMAGE, "a"), "row 0: .* is no pair"),
        ([(IMAGE, "a\0")], "'row 0' has a label with a NUL"),
        ({"a.png": "a"}, "is a dict with the keys"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({})), r"\['train'\]. If they are"),
        (pd.DataFrame([[IMAGE, "a", "b"]], columns=["image", "text", "text"]), "two columns of"),
        (IMAGE, "one Image object"),
        (np.asarray(IMAGE), "one ndarray object"),
        ([], "rows holds no samples"),
        ([{"image": IMAGE, "text": "a", "bbox": [0, 0, 4, 4]}], "has boxes in 'bbox'"),
    ],
)
def test_what_cannot_be_rows_is_refused_and_leaves_nothing(tmp_path, rows, message):
    refused = pytest.raises(InputError, match=message)
    with refused, as_place(rows, DataConfig(), folder=Location.of(tmp_path)):
        pass
    assert not any(tmp_path.iterdir())


def test_messages_name_the_rows_and_not_their_folder(tmp_path):
    with as_place([(IMAGE, "a")], DataConfig(), "val_data") as place:
        assert pack_into(place, DataConfig(), Location.of(tmp_path)).source == "val_data"


def test_a_models_text_stays_marked():
    table = pd.DataFrame({"image": [encoded(IMAGE)] * 2, "text": "a", "confidence": [0.9, None]})
    assert packed(table)["labelled_by"] == ["a model with `predict`", None]


def test_only_the_same_rows_get_the_same_place(tmp_path):
    def place(*rows):
        with as_place(rows, DataConfig(), folder=Location.of(tmp_path)) as path:
            return path

    assert place((IMAGE, "a")) == place((draw("a"), "a"))
    assert len({place((IMAGE, "a")), place((IMAGE, "b")), place((draw("b"), "a"))}) == 3
    assert shards.map_shards(Location.of(place((IMAGE, "b"))))["label"].to_pylist() == ["b"]
    with as_place([(IMAGE, "a")], DataConfig()) as temporary:
        assert os.path.exists(temporary)
    assert not os.path.exists(temporary)
    with as_place(tmp_path, DataConfig()) as path:
        assert path == str(tmp_path)


def test_images_are_not_kept_once_they_are_read():
    alive = weakref.WeakValueDictionary()
    rows = ((alive.setdefault(number, draw("a")), "a") for number in range(50))
    assert max(len(alive) for _ in read_rows(rows, DataConfig())) <= 2
