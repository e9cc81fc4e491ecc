"""A line is cut out level and upright, or its fault is named."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.command_line import run
from support.markup import cvat, cvat_box, hocr, hocr_line
from support.pages import (
    LINES,
    PAGE,
    SHAPES,
    SIZE,
    TEXTS,
    annotation,
    assert_both_lines,
    corners,
    crop,
    full_json,
    joined,
    label_txt,
    likeness,
    page_xml,
    printed,
    rows,
    text_line,
    turned_page,
)

from raytrain_ocr.config.schema import DataConfig
from raytrain_ocr.data import layout
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files.location import Location


def test_boxes_in_fractions_of_the_page_are_named(write):
    folder = write({"p.csv": "x,y,w,h,text\n0.1,0.1,0.5,0.1,ab\n", "p.png": PAGE})
    assert "fractions of the page" in run("data", "check", folder, status=2).stdout


def packed(folder):
    return Dataset([pack_into(str(folder), DataConfig(), Location.of(folder.parent / "pack"))])


@pytest.mark.parametrize("degrees", [90, 180, 270, 60, -120])
def test_a_declared_rotation_gives_an_upright_crop(write, degrees):
    page, moved = turned_page(-degrees)
    quad = moved(*corners(0, 0, 240, 50))
    polygon = moved((0, 50), (0, 0), (100, 2), (240, 0), (240, 50))
    (left, top), (right, bottom) = np.round([np.min(quad, axis=0), np.max(quad, axis=0)])
    lines = text_line("a", "a", quad[1:] + quad[:1]) + text_line("b", "a", polygon)
    lines += text_line("c", "a", polygon, moved((240, 38), (0, 38)))
    place = f'HPOS="{left}" VPOS="{top}" WIDTH="{right - left}" HEIGHT="{bottom - top}"'
    files = {
        "region.xml": page_xml(lines).replace("Region>", f'Region orientation="{degrees}">', 1),
        "page.xml": page_xml(lines).replace("<Page ", f'<Page orientation="{degrees}" '),
        "sum.xml": page_xml(lines)
        .replace("<Page ", '<Page orientation="20" ')
        .replace("Region>", f'Region readingOrientation="{degrees - 20}">', 1),
        "alto.xml": f'<alto><Page><TextBlock ROTATION="{degrees}"><TextLine {place}>'
        '<String CONTENT="a"/></TextLine></TextBlock></Page></alto>',
        "p.hocr": hocr(lines=hocr_line("a", (left, top, right, bottom), f"textangle {degrees}")),
        "cvat.xml": cvat(cvat_box("a", (180, 175, 420, 225), f'rotation="{-degrees % 360}"')),
    }
    folder = write(files | {"p.png": page, "alto.png": page})
    for name in files:
        for row in rows(folder / name):
            assert likeness(crop(row), TEXTS[0]) > 0.9 and row["height"] < 100, name


def test_a_slight_skew_leaves_the_pixels_that_reviews_know(write):
    skewed = page_xml().replace("<TextRegion>", '<TextRegion orientation="-1.5">')
    assert_both_lines(rows(write({"p.xml": skewed, "p.png": PAGE})))


@pytest.mark.parametrize(
    ("baseline", "ratio"), [('BASELINE="9 99 69 99"', None), ('BASELINE="99"', None), ("", 1.5)]
)
def test_a_baseline_keeps_a_tall_cell_upright(write, baseline, ratio):
    line = f'<TextLine HPOS="9" VPOS="9" WIDTH="60" HEIGHT="150" {baseline}><String CONTENT="276"/>'
    dataset = packed(write({"p.xml": f"<alto>{line}</TextLine></alto>", "p.png": PAGE}))
    assert layout.find_layout(dataset, [], "characters")["model.image.rotate_tall"] == ratio


def test_boxes_that_begin_at_another_corner_are_found_and_turn_no_other_line(write):
    quad = [(30, 41), (270, 39), (271, 90), (29, 91)]
    boxes = [{"transcription": "Total", "points": quad[n:] + quad[:n]} for n in range(4)]
    dataset = packed(write({"Label.txt": label_txt("p.png", boxes), "p.png": PAGE}))
    assert layout.find_layout(dataset, [], "characters")["model.image.rotate_tall"] is None
    assert layout.turned_by_corners(dataset).tolist() == [1, 2, 3]


def test_a_line_with_only_a_baseline_is_named_as_such(write):
    lines = text_line("l", "a", [], [(30, 80), (270, 80)])
    (row,) = rows(write({"p.xml": page_xml(lines), "p.png": PAGE}))
    assert "has a baseline but no outline" in row["fault"]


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
