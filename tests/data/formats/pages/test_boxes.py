"""The header of a box file or a table decides. Without one, what does not fit is refused."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.label_files import saved, table
from support.label_rows import CELLS, IMAGE, OUTLINED, SIDES, outlined, with_images
from support.pages import BOXES, PAGE, TEXTS, box_rows, corners, joined, rows, samples

from raytrain_ocr import InputError
from raytrain_ocr.data.formats import Source
from raytrain_ocr.data.formats.detect import holds_pages
from raytrain_ocr.files.location import Location


def test_a_table_with_the_columns_of_alto_is_cut(write):
    folder = write({"t.csv": "image,HPOS,VPOS,WIDTH,HEIGHT,text\np.png,30,20,200,40,ab\n"})
    assert samples(folder)[0].region.outline[::2] == ((30, 20), (230, 60))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,startX,startY,endX,endY,text", "p.png,30,20,230,60,ab"),
        ("image,ulx,uly,lrx,lry,text", "p.png,30,20,230,60,ab"),
        ("text,x0,x1,top,bottom", "ab,30,230,20,60"),
        ("x,y,w,h,angle,text", "30,20,200,40,90,ab"),
        ("bbox,text", '"[30, 20, 230, 60]",ab'),
    ],
)
def test_boxes_of_an_unknown_form_are_named(write, header, row):
    folder = write({"p.csv": f"{header}\n{row}\n{row}\n", "p.png": PAGE})
    with pytest.raises(InputError, match=r"has boxes in .* left,top,right,bottom"):
        samples(folder / "p.csv")


def box_file(header, row, delimiter=","):
    """`row` makes the cells from left, top, right, bottom and text."""
    rows = [row(*box, text) for box, text in zip(SIDES, CELLS, strict=True)]
    return table([header.split(), *rows] if header else rows, delimiter)


def with_corners(left, top, right, bottom, text):
    return left, top, right, top, right, bottom, left, bottom, text


def with_sizes(left, top, right, bottom, text):
    return left, top, right - left, bottom - top, text


CORNERS = "x1 y1 x2 y2 x3 y3 x4 y4"
HEADERS = {
    f"{CORNERS} text status": lambda *row: (*with_corners(*row), "checked"),
    f"id {CORNERS} text": lambda *row: (1, *with_corners(*row)),
    "x y width height text": with_sizes,
    "left top w h transcription": with_sizes,
    "x1 y1 x2 y2": lambda *row: row,
    "Text ymin xmin ymax xmax width height": lambda x, y, r, b, t: (t, y, x, b, r, 520, 420),
}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", HEADERS)
def test_the_header_of_a_box_file_decides(tmp_path, header, delimiter):
    text = box_file(header, HEADERS[header], delimiter)
    saved(with_images(tmp_path, "p.png"), "p.csv", f"Page 7 of 2024\n\n{text}")
    assert outlined(tmp_path) == OUTLINED


@pytest.mark.parametrize("delimiter", ",;\t")
def test_titles_above_boxes_are_skipped_and_named(tmp_path, caplog, delimiter):
    text = "Receipt 12\nScanned 2024-01-05, by Ann\n" + box_file("", with_corners, delimiter)
    assert outlined(saved(with_images(tmp_path, "p.png"), "p.txt", text)) == OUTLINED
    assert "line 1: 'Receipt 12'" in caplog.text


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", lambda *row: (1, *with_corners(*row))),
        ("", lambda *row: (*with_corners(*row), "other")),
        ("", lambda *row: (*with_corners(*row)[:8], 0.98, row[4])),
        ("", lambda *row: (1, *row)),
        ("", with_sizes),
        ("links oben Breite Höhe Text", with_sizes),
    ],
)
def test_boxes_that_do_not_fit_need_a_header(tmp_path, header, row):
    saved(with_images(tmp_path, "p.png"), "p.txt", box_file(header, row))
    for settings in ({}, {"format": "boxes"}):
        with pytest.raises(InputError, match=r"p\.txt, line \d: .*Add a header row"):
            samples(tmp_path, **settings)


def test_a_column_of_unknown_name_is_the_text_only_with_the_setting(tmp_path):
    saved(with_images(tmp_path, "p.png"), "p.csv", box_file("x y w h Wortlaut", with_sizes))
    with pytest.raises(InputError, match=r"data\.columns=\[image, Wortlaut\]"):
        samples(tmp_path)
    assert outlined(tmp_path, columns=["image", "Wortlaut"]) == OUTLINED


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
        ("x y w h text image", lambda *row: (*with_sizes(*row), "p.png")),
    ],
)
def test_the_box_columns_of_a_table_are_cut_out(tmp_path, header, row):
    saved(with_images(tmp_path, "p.png"), "labels.csv", box_file(header, row))
    assert outlined(tmp_path) == OUTLINED
    assert [sample.region for sample in samples(tmp_path, format="table")] == [None] * 3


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


def test_a_last_comma_is_text_unless_a_spreadsheet_has_padded_the_rows(write):
    box = joined(corners(*BOXES[0]), ",")
    for written, expected in [
        (["a,", "b,", "c,", "d", '"e"'], ["a,", "b,", "c,", "d", '"e"']),
        (["a,", "b,", "c,", "d,e"], ["a", "b", "c", "d,e"]),
    ]:
        folder = write({"p.csv": "".join(f"{box},{text}\n" for text in written)})
        assert [sample.label for sample in samples(folder)] == expected


def test_a_single_box_beside_its_image_is_ambiguous(write):
    folder = write({"p.png": PAGE})
    assert not holds_pages(Source(Location.of(folder)))
    write({"p.txt": box_rows().splitlines()[0]})
    with pytest.raises(InputError, match=r"data.format=boxes.*data.format=pairs"):
        samples(folder)
    assert [row["label"] for row in rows(folder, format="boxes")] == TEXTS[:1]
