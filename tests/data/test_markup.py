"""What ALTO, PAGE XML, hOCR and CVAT declare is read, and what they leave open is not guessed."""

import numpy as np
import pytest
from PIL import Image
from support import encoded
from support.markup import HOCR_LINES, alto_of, hocr, hocr_line
from support.pages import (
    BOXES,
    PAGE,
    TEXTS,
    alto,
    assert_both_lines,
    corners,
    crop,
    joined,
    label_txt,
    likeness,
    page_xml,
    rows,
    samples,
    text_line,
    turned_page,
)

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig
from raytrain_ocr.data import layout
from raytrain_ocr.data.formats.pages import model_note
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files.location import Location

OTHER_PAGE = PAGE.rotate(180)
TWO_FRAMES = encoded(OTHER_PAGE, "TIFF", save_all=True, append_images=[PAGE])


def cvat_box(text, box, more="", name="text"):
    place = 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*box)
    return f'<box {place} {more}><attribute name="{name}">{text}</attribute></box>'


CVAT_BOXES = "".join(map(cvat_box, TEXTS, BOXES))


def cvat(shapes=CVAT_BOXES, name="p.png", meta=""):
    return (
        f"<annotations><version>1.1</version><meta>{meta}</meta>"
        f'<image name="{name}" width="600" height="400">{shapes}</image></annotations>'
    )


def packed(folder):
    return Dataset([pack_into(str(folder), DataConfig(), Location.of(folder.parent / "pack"))])


LAYOUTS = {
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


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_its_lines_once(write, name):
    folder = write(LAYOUTS[name])
    assert_both_lines(rows(folder))
    assert_both_lines(rows(folder / next(iter(LAYOUTS[name]))))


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


@pytest.mark.parametrize(
    ("creator", "lines", "labels"),
    [
        ("LAREX", [{1: "engine"}], [""]),
        ("", [{1: "engine", 0: "a"}, {1: "engine"}, {0: "", 1: "engine"}], ["a", "", ""]),
        ("OCR-D", [{2: "other", 1: "a"}, {1: "b"}], ["a", "b"]),
    ],
)
def test_an_engines_reading_in_larex_is_no_label(write, creator, lines, labels):
    word = "<Word><TextEquiv><Unicode>engine</Unicode></TextEquiv></Word>"
    version = '<TextEquiv index="{}"><Unicode>{}</Unicode></TextEquiv>'.format
    texts = ("".join(map(version, line, line.values())) for line in lines)
    document = page_xml("".join(f"<TextLine>{word}{text}</TextLine>" for text in texts))
    document = document.replace(
        "<Page ", f"<Metadata><Creator>{creator}</Creator></Metadata><Page "
    )
    assert [(sample.label, sample.left_out) for sample in samples(write({"p.xml": document}))] == [
        (label, None if label else "untranscribed") for label in labels
    ]


@pytest.mark.parametrize(
    ("words", "label"),
    [
        ('<String CONTENT="a"/><HYP CONTENT="&#173;"/>', "a-"),
        ('<String CONTENT="a"/><HYP CONTENT=""/>', "a-"),
        ('<String CONTENT="a"/><SP/><HYP CONTENT="173"/>', "a-"),
        ('<String CONTENT="a-"/><HYP CONTENT="-"/>', "a-"),
        ('<String CONTENT="a&#173;"/>', "a-"),
        ('<String CONTENT="a" SUBS_TYPE="HypPart1" SUBS_CONTENT="ab"/>', "a-"),
        ('<String CONTENT="a⸗"/><HYP CONTENT="-"/>', "a⸗"),
        ('<String CONTENT="a"/><HYP CONTENT="⸗"/>', "a⸗"),
    ],
)
def test_a_divided_word_ends_in_one_visible_hyphen(write, words, label):
    assert samples(write({"p.xml": alto(words=words)}))[0].label == label


@pytest.mark.parametrize("order", [1, -1], ids=["ltr", "rtl"])
@pytest.mark.parametrize(
    "text", ["Salt|, rope (|two coils|)|.", "Prix : £|14|.|50", "« oui » - non", "中|文 字"]
)
def test_without_marked_spaces_the_boxes_say_where_they_are(write, text, order):
    places, x = [], 0
    for word in text.split():
        for piece in word.split("|"):
            places.append((piece, 300 + min(order * x, order * (x + 20))))
            x += 21
        x += 9
    place = '<String CONTENT="{}" HPOS="{}" VPOS="0" WIDTH="20" HEIGHT="30"/>'
    strings = "".join(place.format(*word) for word in places)
    spans = "".join(hocr_line(w, (x, 0, x + 20, 30), kind="ocrx_word") for w, x in places)
    folder = write({"p.xml": alto(words=strings), "p.hocr": hocr(lines=hocr_line(spans, BOXES[0]))})
    assert {samples(folder / name)[0].label for name in ("p.xml", "p.hocr")} == {
        text.replace("|", "")
    }


@pytest.mark.parametrize("box", ["", 'HPOS="{}" VPOS="0" WIDTH="20" HEIGHT="30"'])
def test_boxes_that_leave_no_gaps_do_not_join_words(write, box):
    words = enumerate(["a", "b", ",", "c", "(", "d", ")"])
    strings = "".join(f'<String CONTENT="{word}" {box.format(20 * n)}/>' for n, word in words)
    assert samples(write({"p.xml": alto(words=strings)}))[0].label == "a b, c (d)"


def test_each_frame_is_a_page_of_its_own(write):
    files = {f"alto/{n}.xml": alto_of("b.tif", n) for n in (1, 2)}
    folder = write(files | {"b.tif": TWO_FRAMES, "b.hocr": hocr("", "")})
    for found in (rows(folder / "alto"), rows(folder / "b.hocr")):
        assert crop(found[0]).tobytes() == OTHER_PAGE.crop(BOXES[0]).tobytes()
        assert_both_lines(found[2:])
        assert len({row["name"] for row in found}) == 4
        assert found[0]["page"] != found[2]["page"]
    write({"b.tif": PAGE})
    for source in ("alto", "b.hocr"):
        with pytest.raises(InputError, match=r"annotate .*b.tif"):
            samples(folder / source)


@pytest.mark.parametrize(
    ("document", "fault"),
    [(page_xml(image="b.tif"), "do not say which"), (alto_of("b.tif", 3), "name page 3")],
    ids=["none", "absent"],
)
def test_a_frame_is_not_guessed(write, document, fault):
    found = rows(write({"a.xml": document, "b.tif": TWO_FRAMES}))
    assert f"has 2 frames, and the annotations {fault}" in found[0]["fault"]


def test_a_dark_page_is_scaled_as_a_whole(write):
    dark = Image.fromarray(np.uint16(PAGE) * 16)
    lines = text_line("blank", "a", corners(0, 300, 99, 330))
    folder = write({"p.xml": page_xml(), "q.xml": page_xml(lines), "p.png": dark})
    assert_both_lines(rows(folder / "p.xml"))
    assert crop(rows(folder / "q.xml")[0]).getextrema() == (255, 255)


def test_hocr_text_is_what_the_line_shows(write):
    def word(content):
        return f"<span class='ocrx_word'>{content}</span>"

    letters = "\n <span class='ocrx_cinfo'>a</span>\n <span id='choice_1'>o</span>\n <b>b</b>\n"
    texts = [word(letters) + word("é&amp;"), f"c\n  {word('d')}", "<ins>e</ins><del>c</del>f&shy;"]
    lines = "".join(hocr_line(text, BOXES[0]) for text in texts)
    lines += hocr_line(hocr_line("g", BOXES[0]), BOXES[0], kind="ocr_header")
    lines += hocr_line("h", BOXES[0], kind="ocr_caption") + hocr_line(
        "i", BOXES[0], "", "ocrx_word"
    )
    found = samples(write({"p.hocr": hocr(lines=lines)}))
    assert [sample.label for sample in found] == ["ab é&", "c d", "ef-", "g", "h", "i"]


def test_cvat_accounts_for_every_shape(write):
    text = '<attribute name="text">a</attribute>'
    shapes = f'<polygon points="{joined(corners(*BOXES[0]), ";")}">{text}</polygon>'
    shapes += cvat_box("b", BOXES[0], 'source="auto"') + cvat_box("", BOXES[0])
    shapes += cvat_box("true", BOXES[0], name="illegible") + f"<ellipse>{text}</ellipse><tag/>"
    folder = write({"annotations.xml": cvat(shapes, "a/p.png"), "images/p.png": PAGE})
    assert [(s.label, s.left_out, bool(s.labelled_by), bool(s.fault)) for s in samples(folder)] == [
        ("a", None, False, False),
        ("b", None, True, False),
        ("", "untranscribed", False, False),
        ("", "illegible", False, False),
        ("a", None, False, True),
    ]
    assert "missing" in rows(folder)[0]["fault"]


def test_cvats_text_attribute_is_declared_or_chosen(write):
    shapes = cvat_box("a", BOXES[0], name="plate") + cvat_box("red", BOXES[0], name="colour")
    with pytest.raises(InputError, match=r"\['colour', 'plate'\].*data.columns"):
        samples(folder := write({"a.xml": cvat(shapes)}))
    assert [s.label for s in samples(folder, columns=("image", "plate"))] == ["a", ""]
    entry = "<attribute><name>{}</name><input_type>{}</input_type></attribute>".format
    meta = f"<attributes>{entry('plate', 'text')}{entry('colour', 'select')}</attributes>"
    assert [s.label for s in samples(write({"a.xml": cvat(shapes, meta=meta)}))] == ["a", ""]


REFUSED = {
    "abbyy.xml": ('<document xmlns="http://www.abbyy.com/x"><page/></document>', "ABBYY.*ALTO"),
    "voc.xml": ("<annotation><filename>p.png</filename></annotation>", "Pascal VOC"),
    "other.xml": ("<!-- <alto> --><lines/>", "not ALTO, PAGE XML, hOCR or CVAT"),
    "video.xml": ("<annotations><track/></annotations>", "CVAT for images"),
    "cut.hocr": (hocr()[:-40], "incomplete"),
    "deep.hocr": (hocr(lines="<b>" * 5000 + HOCR_LINES), "not valid HTML"),
    "box.hocr": (hocr(lines=hocr_line("a", (1, 2, 3))), "line 1: expected four numbers"),
    "angle.xml": (page_xml().replace("Region>", 'Region orientation="up">', 1), "line 3: .*'up'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_named(write, name):
    folder = write({name: REFUSED[name][0], "p.png": PAGE, "sheet_1.png": PAGE})
    for source in (folder, folder / name):
        with pytest.raises(InputError, match=f"{name}.*{REFUSED[name][1]}") as refusal:
            samples(source)
        assert "data.format=names" not in str(refusal.value)


def test_the_models_note_leads_to_the_image_and_can_release_a_line(write):
    lines = list(zip(("l0", "l1"), TEXTS, strict=True))
    note = model_note.model_note("m", lines, "../my scans/p.png")
    metadata = (
        f"<Metadata><Comments>{model_note.without_lines(note, lines[:1])}</Comments></Metadata>"
    )
    document = page_xml().replace("<Page ", f"{metadata}<Page ")
    found = rows(
        write({"out/p.xml": document, "my scans/p.png": PAGE, "p.png": OTHER_PAGE}) / "out"
    )
    assert_both_lines(found)
    assert [row["labelled_by"] for row in found] == [None, "m"]


def test_a_line_of_hocr_that_has_an_engines_doubt_is_a_models_label(write):
    lines = "".join(
        f'<span class="ocr_line" title="bbox 30 40 270 90"><span class="ocrx_word" '
        f'title="bbox 30 40 270 90{confidence}">word</span></span>'
        for confidence in ("; x_wconf 91", "; x_wconf 100", "")
    )
    head = '<head><meta name="ocr-system" content="tesseract 5"/></head>'
    folder = write(
        {"p.png": PAGE, "p.hocr": f'<html>{head}<div class="ocr_page">{lines}</div></html>'}
    )
    assert [sample.labelled_by for sample in samples(folder)] == ["tesseract 5", None, None]
