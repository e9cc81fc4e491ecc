"""What a file declares is read. Where it declares nothing, a message names the setting."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.label_files import saved, table
from support.label_rows import IMAGE, MORE_WRITERS, with_images

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.data.sample import rectangle
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_folder import PartFolder

BOXES = [(30, 20, 308, 60), (30, 80, 352, 120), (40, 140, 301, 180)]
TEXTS = ["Salt, 7 barrels", "12,50", '5" nail']
LINES = [(text, rectangle(*box)) for text, box in zip(TEXTS, BOXES, strict=True)]


def samples(path, **settings):
    return list(read_samples(open_source(SourceConfig(path=str(path)), DataConfig(**settings))))


def lines(path, **settings):
    return [(sample.label, sample.region.outline) for sample in samples(path, **settings)]


def images(folder, path, **settings):
    """The images of a source from `folder` on, with None for a missing one."""
    found = (sample.image for sample in samples(folder / path, **settings))
    return [str(i.real.local.relative_to(folder)) if i.exists() else None for i in found]


def listed(folder, name, *names):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return saved(folder, name, "".join(f"{image}\tword\n" for image in names))


@pytest.mark.parametrize(
    ("file", "name", "image"),
    [
        ("val.txt", "0.png", "train/0.png"),
        ("val.txt", "0.png", "images_train/0.png"),
        ("val.txt", "0", "train/0.png"),
        ("val/labels.txt", "0.png", "0.png"),
        ("val/labels.txt", "images/0.png", "images/0.png"),
        ("val/labels.txt", "0.png", "work/0.png"),
    ],
)
def test_images_in_another_folder_need_the_root(tmp_path, monkeypatch, file, name, image):
    listed(with_images(tmp_path, image, "work/other.png"), file, name)
    monkeypatch.chdir(tmp_path / "work")
    root = str(tmp_path / image).removesuffix(".png").removesuffix(name.removesuffix(".png"))
    with pytest.raises(InputError, match=rf"could be in {root.rstrip('/')}, .* Set data\.root"):
        samples(tmp_path / file)
    assert images(tmp_path, file, root=root) == [image]


@pytest.mark.parametrize(
    ("file", "name", "present"),
    [
        ("new/Label.txt", "old/0.png", ["new/0.png"]),
        ("new/Label.txt", "C:\\scans\\old\\img\\0.png", ["new/img/0.png", "new/0.png"]),
        ("val/Label.txt", "val/0.png", ["val/0.png", "0.png"]),
        ("val_gt.txt", "0.png", ["val_images/0.png", "train_images/0.png"]),
        ("labels.txt", "0.png", ["images/0.png"]),
    ],
)
def test_images_beside_the_list_or_named_like_it_are_found(tmp_path, file, name, present):
    listed(with_images(tmp_path, *present), file, name)
    assert images(tmp_path, file) == present[:1]


def test_a_path_is_not_shortened_into_that_of_another_image(tmp_path):
    with_images(tmp_path, "0.png", "train/0.png", "val/other.png")
    listed(tmp_path, "a.txt", "/gone/a/0.png", "/gone/b/0.png")
    assert images(tmp_path, "a.txt") == [None, None]
    listed(tmp_path, "b.txt", "val/0.png")
    assert images(tmp_path, "b.txt", root=str(tmp_path / "train")) == [None]
    with pytest.raises(InputError, match=r"Set data\.root"):
        samples(tmp_path / "b.txt")


def test_the_formulas_of_one_split_label_no_other(tmp_path):
    file = saved(with_images(tmp_path, "images_train/0.png"), "val.formulas.txt", "x ^ 2\n")
    with pytest.raises(InputError, match=r"Set data\.root .* images_train"):
        samples(file)


def box_file(header, row, delimiter=","):
    """`row` makes the cells from left, top, right, bottom and text."""
    rows = [row(*box, text) for box, text in zip(BOXES, TEXTS, strict=True)]
    return table([header.split(), *rows] if header else rows, delimiter)


def corners(left, top, right, bottom, text):
    return left, top, right, top, right, bottom, left, bottom, text


def sizes(left, top, right, bottom, text):
    return left, top, right - left, bottom - top, text


CORNERS = "x1 y1 x2 y2 x3 y3 x4 y4"
HEADERS = {
    f"{CORNERS} text status": lambda *row: (*corners(*row), "checked"),
    f"id {CORNERS} text": lambda *row: (1, *corners(*row)),
    "x y width height text": sizes,
    "left top w h transcription": sizes,
    "x1 y1 x2 y2": lambda *row: row,
    "Text ymin xmin ymax xmax width height": lambda x, y, r, b, t: (t, y, x, b, r, 520, 420),
}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", HEADERS)
def test_the_header_of_a_box_file_decides(tmp_path, header, delimiter):
    text = box_file(header, HEADERS[header], delimiter)
    saved(with_images(tmp_path, "p.png"), "p.csv", f"Page 7 of 2024\n\n{text}")
    assert lines(tmp_path) == LINES


@pytest.mark.parametrize("delimiter", ",;\t")
def test_titles_above_boxes_are_skipped_and_named(tmp_path, caplog, delimiter):
    text = "Receipt 12\nScanned 2024-01-05, by Ann\n" + box_file("", corners, delimiter)
    assert lines(saved(with_images(tmp_path, "p.png"), "p.txt", text)) == LINES
    assert "line 1: 'Receipt 12'" in caplog.text


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", lambda *row: (1, *corners(*row))),
        ("", lambda *row: (*corners(*row), "other")),
        ("", lambda *row: (*corners(*row)[:8], 0.98, row[4])),
        ("", lambda *row: (1, *row)),
        ("", sizes),
        ("links oben Breite Höhe Text", sizes),
    ],
)
def test_boxes_that_do_not_fit_need_a_header(tmp_path, header, row):
    saved(with_images(tmp_path, "p.png"), "p.txt", box_file(header, row))
    for settings in ({}, {"format": "boxes"}):
        with pytest.raises(InputError, match=r"p\.txt, line \d: .*Add a header row"):
            samples(tmp_path, **settings)


def test_a_column_of_unknown_name_is_the_text_only_with_the_setting(tmp_path):
    saved(with_images(tmp_path, "p.png"), "p.csv", box_file("x y w h Wortlaut", sizes))
    with pytest.raises(InputError, match=r"data\.columns=\[image, Wortlaut\]"):
        samples(tmp_path)
    assert lines(tmp_path, columns=["image", "Wortlaut"]) == LINES


@pytest.mark.parametrize(
    "text",
    [
        '30,20,308,60,a\n30,80,"1,301",120,b',
        "30;20;308;60;a\n30;80;1.301;120;b",
        "30;20;308;60;a\n30,5;80;308;120;b",
        "x;y;w;h;text\n30;80;1.301;120;b",
    ],
)
def test_a_mark_inside_a_number_is_not_misread(tmp_path, text):
    with pytest.raises(InputError, match="line 2"):
        samples(saved(tmp_path, "p.csv", text), format="boxes")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename xmin ymin xmax ymax text", lambda *row: ("p.png", *row)),
        ("x y w h text image", lambda *row: (*sizes(*row), "p.png")),
    ],
)
def test_the_box_columns_of_a_table_are_cut_out(tmp_path, header, row):
    saved(with_images(tmp_path, "p.png"), "labels.csv", box_file(header, row))
    assert lines(tmp_path) == LINES
    assert [sample.region for sample in samples(tmp_path, format="table")] == [None] * 3


def test_a_box_in_a_list_does_not_become_the_label(tmp_path):
    file = saved(tmp_path, "a.txt", "0.png 120 90 241 130 KX 4071\n1.png 5 130 276 170 MB 2290\n")
    with pytest.raises(InputError, match=r"If they are a box.* data\.format=space"):
        samples(file)


@pytest.mark.parametrize("kind", ["table", "jsonl", "parquet"])
def test_a_box_of_unknown_form_is_not_ignored(tmp_path, kind):
    record = {"image": "p.png", "text": "a", "bbox": "[1, 2, 30, 40]"}
    with_images(tmp_path, "p.png")
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist([record | {"image": IMAGE}]), tmp_path / "a.parquet")
    else:
        text = table([record, record.values()]) if kind == "table" else json.dumps(record)
        saved(tmp_path, "a.csv" if kind == "table" else "a.jsonl", text)
    with pytest.raises(InputError, match=rf"boxes in 'bbox'.* data\.format={kind}"):
        samples(tmp_path)
    assert [sample.label for sample in samples(tmp_path, format=kind)] == ["a"]


@pytest.mark.parametrize(
    ("file", "row", "image", "label"),
    [
        ("lines.txt", "z01-000-00 ok 160 12 4 7 15 88 12|barrels", "lines/{}.png", "12 barrels"),
        ("gt.txt", "z01-000-00 err 160 12 4 7 15 88 a|b", "{}.png", "a b"),
        ("ascii/lines.txt", "z01-000u-00 ok 1 2 4 7 15 88 a", "lines/z01/z01-000u/{}.png", "a"),
        ("words.txt", "z01-000-00-01 ok 160 4 7 15 88 CD 1958", "words/z01/z01-000/{}.png", "1958"),
        ("words.txt", "z01-000-00-01 ok 160 1 4 7 15 88 NP M Ps", "words/{}.png", "M Ps"),
        ("s.txt", "z01-000-s00-00 0 ok 160 12 4 7 15 88 a|b", "sentences/{}.png", "a b"),
    ],
)
def test_iam(tmp_path, file, row, image, label):
    image = image.format(row.split()[0])
    (with_images(tmp_path, image) / "ascii").mkdir()
    path = saved(tmp_path, file, "# id result x y w h text\n" * 25 + row)
    assert [(sample.label, sample.line) for sample in samples(path)] == [(label, 26)]
    assert images(tmp_path, file) == [image]


def labelme(folder, name, shape):
    shapes = [
        {"points": [box[:2], box[2:]], "shape_type": "rectangle"} | shape(text)
        for text, box in zip(TEXTS, BOXES, strict=True)
    ]
    page = {"shapes": shapes, "imagePath": f"{name}.png", "imageWidth": 520, "imageHeight": 420}
    return saved(with_images(folder, f"{name}.png"), f"{name}.json", json.dumps(page))


@pytest.mark.parametrize(
    "shape", [lambda t: {"label": t}, lambda t: {"label": "text", "description": t}]
)
def test_labelme(tmp_path, shape):
    assert lines(labelme(tmp_path, "a", shape)) == LINES
    labelme(tmp_path, "b", shape)
    assert images(tmp_path, ".") == ["a.png"] * 3 + ["b.png"] * 3
    assert {sample.region.page_size for sample in samples(tmp_path)} == {(520, 420)}


def test_a_class_in_labelme_is_no_text(tmp_path):
    found = samples(labelme(tmp_path, "a", lambda text: {"label": "line"}))
    assert {sample.left_out for sample in found} == {"untranscribed"}
    labelme(tmp_path, "a", lambda text: {"label": f"class {len(text)}", "description": text})
    with pytest.raises(InputError, match=r"data\.columns=\[imagePath, description\]"):
        samples(tmp_path)
    assert lines(tmp_path, columns=["imagePath", "description"]) == LINES


COCO = {"images": [{"id": 1, "file_name": "a_1.png"}], "annotations": [{"bbox": [1, 2, 3, 4]}]}


@pytest.mark.parametrize(
    ("suffix", "text", "name"),
    [
        ("json", json.dumps(COCO), "COCO"),
        ("json", json.dumps({"form": [{"text": "a", "box": [1, 2, 3, 4]}]}), "FUNSD"),
        ("json", json.dumps({"things": [{"text": "a"}]}), r"a \.json file for its images"),
        ("txt", "0 0.5 0.25 0.1 0.125\n", "YOLO"),
        ("box", "S 30 20 44 60 0\n", "Tesseract"),
        ("tsv", "level\tpage_num\tblock_num\tleft\ttop\twidth\theight\n" + "5\t" * 7, "Tesseract"),
        ("xml", "<annotation><object></object></annotation>", "Pascal VOC"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, suffix, text, name):
    for stem in ("cover_1", "sheet_2"):
        saved(with_images(tmp_path, f"{stem}.png"), f"{stem}.{suffix}", text)
    with pytest.raises(InputError, match=rf"{name}.* Convert it") as refusal:
        samples(tmp_path)
    assert "data.format" not in str(refusal.value)


def test_the_placeholders_of_ppocrlabel_are_no_labels(tmp_path):
    texts = ["a", "无法识别", "NULL", "锁定框：待检测"]
    boxes = [{"transcription": text, "points": rectangle(*BOXES[0])} for text in texts]
    crops = "".join(f"crop_img/p_crop_{n}.jpg\t{text}\n" for n, text in enumerate(texts))
    page = "p.png", json.dumps(boxes)
    for name, text in [
        ("a.txt", "\t".join(page)),
        ("b.txt", table([page], "\t")),
        ("c.txt", crops),
    ]:
        found = samples(saved(tmp_path, name, text))
        assert [sample.left_out for sample in found] == [None, *["untranscribed"] * 3]
    assert samples(saved(tmp_path, "a.txt", "0.png\tNULL"))[0].label == "NULL"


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
    assert sorted((s.image.name, s.label) for s in found) == [("a.png", "a"), ("b.png", "b")]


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
    assert images(tmp_path, "export.json") == [None, "b.png"]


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
