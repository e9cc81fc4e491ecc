"""Annotated pages give the lines that were drawn on them, or a message that names page and line."""

import json
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import encoded
from support.command_line import run
from support.pages import (
    BOXES,
    FLAT,
    LAYOUTS,
    LINES,
    PAGE,
    SHAPES,
    SIZE,
    TEXTS,
    alto,
    annotation,
    as_csv,
    assert_both_lines,
    box_rows,
    corners,
    crop,
    full_json,
    joined,
    label_txt,
    likeness,
    page_xml,
    printed,
    rows,
    samples,
    text_line,
    turned_page,
)

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig
from raytrain_ocr.data import cutting
from raytrain_ocr.data.formats import Source
from raytrain_ocr.data.formats.detect import holds_pages
from raytrain_ocr.data.hold_out import hold_out
from raytrain_ocr.data.storage import scan as scanning
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files.location import Location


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


def test_the_root_settles_which_folder_has_the_pages(write):
    folder = write({"gt/gt_p.txt": box_rows(), "train/p.png": PAGE, "test/p.png": PAGE.rotate(9)})
    with pytest.raises(InputError, match=r"test/p.png or .*train/p.png. Set data.root"):
        rows(folder / "gt")
    assert_both_lines(rows(folder / "gt", root=str(folder / "train")))


@pytest.mark.parametrize(
    ("annotations", "other", "own"),
    [("val_gt", "train_images", "val_scans"), ("val/gt", "train/gt", "val/JPEGImages")],
)
def test_a_page_is_not_taken_from_a_folder_of_another_name(write, annotations, other, own):
    folder = write({f"{annotations}/p.xml": page_xml(), f"{other}/p.png": PAGE.rotate(9)})
    with pytest.raises(InputError, match=f"could be .*{other}/p.png. Set data.root"):
        rows(folder / annotations)
    assert_both_lines(rows(write({f"{own}/p.png": PAGE}) / annotations))


def test_a_missing_page_is_not_taken_from_another_document(write):
    folder = write({"a/p.xml": page_xml(), "b/p.xml": page_xml(), "b/p.png": PAGE})
    assert [(row["name"], row["line"], "missing" in str(row["fault"])) for row in rows(folder)] == [
        ("a/p.png#l0", 3, True), ("a/p.png#l1", 4, True),
        ("b/p.png#l0", 3, False), ("b/p.png#l1", 4, False),
    ]  # fmt: skip


def test_two_versions_of_a_page_are_refused(write):
    with pytest.raises(InputError, match="both annotate"):
        samples(write({"v1/p.xml": page_xml(), "v2/p.xml": page_xml(), "p.png": PAGE}))


@pytest.mark.parametrize("degrees", [-30, 7, 90, 180, 270])
def test_a_turned_line_comes_out_level(write, degrees):
    page, moved = turned_page(degrees)
    quad = moved(*corners(0, 0, 240, 50))
    polygon = moved((0, 50), (0, 0), (100, 2), (240, 0), (240, 50))
    shape = {"x": quad[0][0] / 6, "y": quad[0][1] / 4, "rotation": degrees}
    files = {
        "p.xml": page_xml(text_line("l", "a", polygon, moved((0, 38), (120, 38), (240, 38)))),
        "p.txt": f"{joined(quad, ',')},a",
        "e.json": full_json(annotation([SHAPES[0] | shape], ["a"])),
    }
    folder = write(files | {"p.png": page})
    for name in files:
        (row,) = rows(folder / name)
        assert likeness(crop(row), TEXTS[0]) > 0.9, name
        assert row["height"] < 65


def test_the_order_of_points_does_not_turn_an_upright_line(write):
    page, moved = turned_page(12)
    quad = moved(*corners(0, 0, 240, 50))
    outlines = [quad[2:] + quad[:2], quad[::-1], [quad[n] for n in (0, 1, 3, 2)], quad + quad[:1]]
    outlines.append(quad + moved((2, 25)))
    lines = "".join(text_line("l", "a", outline) for outline in outlines)
    lines += text_line("l", "a", quad, moved((240, 38), (0, 38)))
    found = rows(write({"p.xml": page_xml(lines), "p.png": page}))
    assert len({row["name"] for row in found}) == 6
    assert min(likeness(crop(row), TEXTS[0]) for row in found) > 0.9


def test_perspective_is_undone_and_a_vertical_line_stays_tall(write):
    # Pillow maps the page's (x, y) to the line's (x - 100, y - 100) / (1 - x / 1000).
    page = printed(TEXTS[0]).transform(
        SIZE, Image.PERSPECTIVE, (1, 0, -100, 0, 1, -100, -0.001, 0), Image.BICUBIC, fillcolor=255
    )
    xs = [(u + 100) / (1 + u / 1000) for u in (0, 240, 240, 0)]
    quad = [(x, v * (1 - x / 1000) + 100) for x, v in zip(xs, (0, 0, 50, 50), strict=True)]
    text = f"{joined(quad, ',')},a\n{joined(corners(500, 20, 530, 320), ',')},b"
    warped, tall = rows(write({"p.txt": text, "p.png": page}))
    restored = crop(warped).resize((240, 50))
    assert np.corrcoef(np.ravel(restored), np.ravel(printed(TEXTS[0])))[0, 1] > 0.95
    assert crop(tall).size == (30, 300)


def test_a_neighbour_outside_the_polygon_becomes_paper(write):
    page = Image.new("L", SIZE, 200)
    ImageDraw.Draw(page).rectangle((200, 100, 290, 112), 0)
    ImageDraw.Draw(page).rectangle((110, 130, 119, 139), 50)
    outline = [(100, 100), (180, 100), (180, 125), (300, 125), (300, 160), (100, 160)]
    lines = text_line("l", "a", outline, [(100, 150), (300, 150)])
    (row,) = rows(write({"p.xml": page_xml(lines), "p.png": page}))
    colours = {colour: count for count, colour in crop(row).getcolors()}
    assert colours.keys() == {50, 200} and colours[50] == 100


def test_a_scaled_page_is_fitted_and_another_shape_is_named(write):
    found = rows(write({"p.xml": page_xml(), "p.png": PAGE.resize((1200, 800))}))
    assert crop(found[1]).size == (480, 100) and likeness(crop(found[1]), TEXTS[1]) > 0.9
    assert "600 x 400" in rows(write({"p.png": PAGE.resize((600, 600))}))[0]["fault"]


def test_exif_rotation_applies_unless_the_declared_size_ignores_it(write):
    exif = Image.Exif()
    exif[274] = 6
    sideways = encoded(PAGE.transpose(Image.ROTATE_90), exif=exif)
    folder = write({"p.png": sideways, "p.xml": page_xml(), "p.txt": box_rows()})
    assert_both_lines(rows(folder / "p.xml"))
    assert_both_lines(rows(folder / "p.txt"))
    assert_both_lines(rows(write({"p.png": encoded(PAGE, exif=exif)}) / "p.xml"))


@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "CMYK", "I;16"])
def test_a_page_of_any_mode_gives_the_same_lines(write, mode):
    page = Image.fromarray(np.uint16(PAGE) * 257) if mode == "I;16" else PAGE.convert(mode)
    assert likeness(crop(rows(write({"p.xml": page_xml(), "p.tif": page}))[0]), TEXTS[0]) > 0.9


def test_page_xml_text_comes_from_the_main_version_or_from_words(write):
    def equiv(text, index=0):
        return f'<TextEquiv index="{index}"><Unicode>{text}</Unicode></TextEquiv>'

    points = "".join(f'<Point x="{x}" y="{y}"/>' for x, y in corners(*BOXES[0]))
    coords = f"<Coords>{points}</Coords>"
    lines = f"""<TextLine>{coords}{equiv("second", 10)}{equiv("é<!-- -->a", 2)}</TextLine>
        <TableRegion><TableCell><TextLine>{coords}<Word>{equiv("b")}</Word><Word>{equiv("c")}</Word>
        </TextLine>{equiv("no")}</TableCell></TableRegion>
        <TextRegion>{coords}{equiv("d")}</TextRegion>{equiv("no")}"""
    document = '<?xml version="1.0" encoding="ISO-8859-1"?>' + page_xml(lines)
    found = rows(write({"p.xml": document.encode("latin-1"), "p.png": PAGE}))
    assert [(row["label"], row["width"]) for row in found] == [
        ("éa", 240),
        ("b c", 240),
        ("d", 240),
    ]


def test_a_last_comma_is_text_unless_a_spreadsheet_has_padded_the_rows(write):
    box = joined(corners(*BOXES[0]), ",")
    for written, expected in [
        (["a,", "b,", "c,", "d", '"e"'], ["a,", "b,", "c,", "d", '"e"']),
        (["a,", "b,", "c,", "d,e"], ["a", "b", "c", "d,e"]),
    ]:
        folder = write({"p.csv": "".join(f"{box},{text}\n" for text in written)})
        assert [sample.label for sample in samples(folder)] == expected


def test_alto_spaces_and_hyphens_are_kept(write):
    words = '<String CONTENT="a"/><String CONTENT=","/><SP/><String CONTENT="b"/><HYP CONTENT="-"/>'
    assert samples(write({"p.xml": alto(words=words)}))[0].label == "a, b-"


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


@pytest.mark.parametrize(
    ("outline", "fault"),
    [
        (corners(700, 10, 800, 40), "outside its page"),
        (corners(-9e6, -9e6, 9e6, 9e6), "outside its page"),
        (corners(10, 10, 200, 10), "without an area"),
        ([], "without an area"),
        (corners(10, 10, "nan", 40), "no number"),
        (corners(10, 10, 1e300, 40), "no number"),
    ],
)
def test_an_impossible_outline_costs_only_its_line(write, outline, fault):
    lines = text_line("bad", "a", outline) + LINES
    bad, *good = rows(write({"p.xml": page_xml(lines), "p.png": PAGE}))
    assert bad["name"] == "p.png#bad" and fault in bad["fault"]
    assert_both_lines(good)


def test_a_damaged_or_excessive_page_makes_its_lines_unreadable(write, monkeypatch):
    folder = write({"p.xml": page_xml(), "p.png": encoded(PAGE)[:500]})
    assert ["damaged" in row["fault"] for row in rows(folder)] == [True, True]
    monkeypatch.setattr(cutting, "_SMALL_PAGE_PIXELS", 0)
    write({"p.xml": page_xml(text_line("l", "a", corners(0, 0, *SIZE)) * 9), "p.png": PAGE})
    assert sum("cover its page" in str(row["fault"]) for row in rows(folder)) == 4
    monkeypatch.setattr(cutting, "MAX_PAGE_PIXELS", 1000)
    assert "limit of 1,000 pixels" in rows(folder)[0]["fault"]


def test_a_scan_of_70_megapixels_is_read(write):
    page = Image.new("1", (7016, 9921), 1)
    assert crop(rows(write({"p.txt": box_rows(), "p.png": page}))[0]).size == (240, 50)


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-7"])
def test_xml_expands_no_entity_and_opens_no_connection(write, encoding):
    secret = write({"secret": "hidden"}) / "secret"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/p.png"
        for doctype in (
            '[<!ENTITY e "hidden">]',
            f'[<!ENTITY e SYSTEM "{secret.as_uri()}">]',
            f'[<!ENTITY % d SYSTEM "{url}"> %d;]',
            f'SYSTEM "{url}"',
        ):
            document = f'<?xml version="1.0" encoding="{encoding}"?><!DOCTYPE PcGts {doctype}>'
            data = (document + page_xml().replace("Gate", "&e;")).encode(encoding)
            if encoding == "utf-7":
                data = data.replace(b"<!", b"<+ACE-")
            with pytest.raises(InputError, match=r"p.xml, line \d") as refusal:
                samples(write({"p.xml": data}))
            assert "hidden" not in str(refusal.value)
        assert "missing" in rows(write({"p.xml": page_xml(image=url)}))[0]["fault"]
        assert (
            "missing"
            in rows(write({"e.json": full_json(annotation(), url=url)}) / "e.json")[0]["fault"]
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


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


def test_a_single_box_beside_its_image_is_ambiguous(write):
    folder = write({"p.png": PAGE})
    assert not holds_pages(Source(Location.of(folder)))
    write({"p.txt": box_rows().splitlines()[0]})
    with pytest.raises(InputError, match=r"data.format=boxes.*data.format=pairs"):
        samples(folder)
    assert [row["label"] for row in rows(folder, format="boxes")] == TEXTS[:1]


def test_a_page_is_decoded_once_however_many_lines_it_has(write, monkeypatch):
    many = [{"transcription": "a", "points": corners(0, 0, 9, 9)}] * (2 * scanning.CHUNK)
    listed = label_txt("p.png", many) + label_txt("q.png") + label_txt("p.png")
    folder = write({"Label.txt": listed, "p.png": PAGE, "q.png": PAGE})
    sizes, real_open = [], Image.open

    def counting_open(*arguments, **options):
        sizes.append((image := real_open(*arguments, **options)).size)
        return image

    monkeypatch.setattr(Image, "open", counting_open)
    assert len({row["name"] for row in rows(folder)}) == len(many) + 4
    assert sizes.count(SIZE) == 2


def test_whole_pages_are_held_out(write, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 260, 550), np.uint8)
    folder = write({f"{n}.bmp": Image.fromarray(pixels) for n, pixels in enumerate(noise)})
    write({f"{n}.txt": box_rows() for n in range(40)})
    dataset = Dataset([pack_into(str(folder), DataConfig(), Location.of(tmp_path / "pack"))])
    pages = np.array([name.split("#")[0] for name in dataset.texts("name").to_pylist()])
    held_out = hold_out(dataset)
    assert held_out.any() and not set(pages[held_out]) & set(pages[~held_out])


@pytest.mark.parametrize("long_page", [0, 1])  # One of the two has the lower hash.
def test_the_page_with_most_of_the_lines_is_trained_on(write, tmp_path, long_page):
    noise = np.random.default_rng(0).integers(0, 256, (2, 260, 550), np.uint8)
    folder = write({f"{n}.bmp": Image.fromarray(pixels) for n, pixels in enumerate(noise)})
    write({f"{long_page}.txt": box_rows(), f"{1 - long_page}.txt": box_rows().splitlines()[0]})
    dataset = Dataset([pack_into(str(folder), DataConfig(), Location.of(tmp_path / "pack"))])
    held_out = dataset.texts("name").filter(hold_out(dataset))
    assert held_out.to_pylist() == [f"{1 - long_page}.bmp#1"]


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
