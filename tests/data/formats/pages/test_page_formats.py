"""Annotated pages give the lines that were drawn on them, or a message with the file and line."""

import json
import tarfile
from pathlib import Path

import pytest
from support.command_line import run
from support.label_files import saved, table
from support.label_rows import SIDES
from support.markup import OTHER_PAGE, TWO_FRAMES, alto_of, cvat, hocr
from support.pages import (
    BOXES,
    LAYOUTS,
    PAGE,
    SHAPES,
    alto,
    annotation,
    as_csv,
    assert_both_lines,
    box_rows,
    corners,
    full_json,
    joined,
    label_txt,
    page_xml,
    rows,
    samples,
    text_line,
)
from support.sources import predicted

from raytrain_ocr import InputError
from raytrain_ocr.data.formats import Source
from raytrain_ocr.data.formats.detect import holds_pages
from raytrain_ocr.data.sample import rectangle
from raytrain_ocr.files.location import Location


def test_pages_in_another_encoding_are_not_read_as_lines(write):
    shape = {"transcription": "é", "points": [[30, 20], [300, 20], [300, 60], [30, 60]]}
    text = f"p.png\t{json.dumps([shape], ensure_ascii=False)}\n"
    folder = write({"Label.txt": text.encode("cp1252"), "p.png": PAGE})
    assert [line["image"] for line in predicted(folder, "data.encoding=cp1252")[0]] == ["p.png#1"]


def test_the_placeholders_of_ppocrlabel_are_no_labels(tmp_path):
    texts = ["a", "无法识别", "NULL", "锁定框：待检测"]
    boxes = [{"transcription": text, "points": rectangle(*SIDES[0])} for text in texts]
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


MARKUP_LAYOUTS = {
    "hOCR": {"p.hocr": hocr(), "p.png": PAGE},
    "hOCR as HTML": {"ocr/a.html": hocr('image "/a;b/p.png"; bbox 0 0 600 400'), "p.png": PAGE},
    "hOCR of a frame": {"a.xhtml": hocr('image "b.tif"; ppageno 1'), "b.tif": TWO_FRAMES},
    "CVAT": {"annotations.xml": cvat(name="a/p.png"), "images/a/p.png": PAGE},
    "CVAT's project": {
        "annotations.xml": cvat().replace("<image ", '<image subset="Test" '),
        "images/Test/p.png": PAGE,
        "images/Train/p.png": OTHER_PAGE,
    },
    "JPEG 2000": {"a.xml": alto_of("p.jp2", 7), "p.jp2": PAGE},
    "a frame": {"a.xml": alto_of("b.tif", 2), "b.tif": TWO_FRAMES},
    "Tesseract's frame": {"a.xml": alto_of("b.tif", 1, "tesseract 5"), "b.tif": TWO_FRAMES},
    "ALTO beside PAGE": {
        "PAGE/1_PAGE.xml": page_xml(image="IMG/I_1.png"),
        "ALTO/1_ALTO.xml": alto(),
        "IMG/I_1.png": PAGE,
    },
    "hOCR beside PAGE": {"p.xml": page_xml(), "p.hocr": hocr(lines=""), "p.png": PAGE},
}


@pytest.mark.parametrize("name", MARKUP_LAYOUTS)
def test_each_layout_gives_its_lines_once(write, name):
    folder = write(MARKUP_LAYOUTS[name])
    assert_both_lines(rows(folder))
    assert_both_lines(rows(folder / next(iter(MARKUP_LAYOUTS[name]))))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_pixels_that_were_drawn(write, layout):
    folder = write(LAYOUTS[layout])
    assert holds_pages(Source(Location.of(folder)))
    assert_both_lines(rows(folder))
    assert_both_lines(rows(folder / next(iter(LAYOUTS[layout]))))


@pytest.mark.parametrize("layout", ["Transkribus", "OCR-D", "ICDAR 2015", "PPOCRLabel", "JSON"])
def test_pages_are_read_from_s3(write, s3, layout):
    folder = write(LAYOUTS[layout])
    for name in LAYOUTS[layout]:
        s3.objects[f"doc/{name}"] = (folder / name).read_bytes()
    assert_both_lines(rows("s3://bucket/doc"))


def test_illegible_and_untranscribed_lines_are_marked_and_keep_their_place(write):
    box = corners(*BOXES[0])
    marked = [
        ("a", 'custom="unclear {offset:0;}"'),
        ("", ""),
        ("a", 'custom="comment {comment:unclear;}"'),
    ]
    boxes = [{"transcription": "a", "difficult": True}, {"transcription": "TEMPORARY"}]
    boxes += [{"transcription": text} for text in ("a", "*", "###")]
    expected = ["illegible", "untranscribed", None]
    shapes = [SHAPES[0] | {"labels": ["Illegible"]}, *SHAPES]
    for name, content, marks in [
        ("p.xml", page_xml("".join(text_line("l", t, box, (), a) for t, a in marked)), expected),
        ("q.xml", alto().replace("<TextLine", '<TextLine TAGREFS="T"', 1), ["illegible", None]),
        ("p.txt", "".join(f"{joined(box, ',')},{t}\n" for t in ("###", "", "*")), expected),
        (
            "L.txt",
            label_txt(boxes=[b | {"points": box} for b in boxes]),
            expected + expected[:1] * 2,
        ),
        ("e.json", full_json(annotation(shapes, ["a", "", "b"])), expected),
    ]:
        found = samples(write({name: content}) / name)
        assert [sample.left_out for sample in found] == marks, name
        assert all(len(sample.region.outline) == 4 for sample in found)


MALFORMED = {
    "a.xml": (page_xml().replace("</TextLine>", "", 1), r"line 5: not valid XML"),
    "b.xml": (page_xml().replace("300,200", "300,x"), r"line 4: expected pairs of numbers"),
    "c.xml": (page_xml("<a>" * 5000 + "</a>" * 5000), r"line 3: not valid XML"),
    "d.xml": (page_xml(text_line("l", "a", [(1, 2)] * 10_001)), r"line 3: .* 10,000 points"),
    "a.txt": (box_rows() + "1,2,3,4,5,6,7,a\n", r"line 3: expected eight"),
    "b.txt": (box_rows("{corners},1,2,3,4,5,6,{text}\n"), r"line 1: .* more than four corners"),
    "c.txt": (label_txt() + label_txt()[:-9], r"line 2: expected an image path"),
    "d.txt": (label_txt() + 'q.png\t[{"points": [1]}]', r"line 2: expected a list of points"),
    "a.csv": (as_csv({"image": "p.png", "text": [{"points": []}]}), r"line 2: .* boxes on a page"),
    "a.json": (full_json(annotation([SHAPES[0] | {"x": None}])), r"record 1: expected pairs"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_annotations_are_refused_by_file_and_line(write, name):
    content, message = MALFORMED[name]
    with pytest.raises(InputError, match=rf"{name}, {message}"):
        samples(write({name: content}) / name)


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": PAGE, "a.txt": "12,345,678,901,234"},
        {"a.png": PAGE, "a.txt": "3,17,22,9,41,8,5,33,12"},
        {"a.png": PAGE, "a.gt.txt": box_rows().splitlines()[0]},
        {"a.png": PAGE, "list.json": '[{"image": "a.png", "text": "b", "original_width": 1}]'},
        {"crop_img/a.png": PAGE, "rec_gt.txt": "crop_img/a.png\tb", "Cache.cach": label_txt()},
        {"a.png": PAGE, "list.txt": "a.png\tb", "pages/p.xml": page_xml(), "pages/p.png": PAGE},
    ],
)
def test_crops_are_not_taken_for_pages(write, files):
    folder = write(files)
    assert not holds_pages(Source(Location.of(folder)))
    assert [(Path(s.name).name, s.region) for s in samples(folder)] == [("a.png", None)]


@pytest.mark.slow
def test_real_pages_and_exports_give_all_their_lines(real_data, tmp_path):
    for name in ("pages", "cases"):
        with tarfile.open(real_data / f"{name}.tar.gz") as archive:
            wanted = [m for m in archive if name == "pages" or "label-studio" in m.name]
            archive.extractall(tmp_path, wanted, filter="data")
    counts = {"pages/alto": 58, "pages/page-xml": 66, "pages/sroie": 143}
    counts |= {f"cases/label-studio-boxes/pages.{suffix}": 6 for suffix in ("csv", "json")}
    for name in ("crops.csv", "crops.json", "full.json", "local.csv"):
        counts[f"cases/label-studio-paths/{name}"] = 3
    for name, count in counts.items():
        assert [row["fault"] for row in rows(tmp_path / name)] == [None] * count
    assert (
        json.loads(run("data", "check", tmp_path / "pages/alto", "--json").stdout)["samples"] == 58
    )
