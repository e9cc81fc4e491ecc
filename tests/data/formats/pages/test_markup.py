"""What ALTO, PAGE XML, hOCR and CVAT declare is read, and what they leave open is not guessed."""

import socket

import pytest
from support.command_line import run
from support.markup import HOCR_LINES, OTHER_PAGE, alto_of, cvat, cvat_box, hocr, hocr_line
from support.pages import (
    BOXES,
    PAGE,
    TEXTS,
    alto,
    annotation,
    assert_both_lines,
    corners,
    full_json,
    joined,
    page_xml,
    rows,
    samples,
)
from support.sources import MODEL, predicted

from raytrain_ocr import InputError
from raytrain_ocr.data.formats.pages import model_note


@pytest.mark.parametrize(
    ("software", "confidence", "model"),
    [("tesseract 5", "0.96", "tesseract 5"), ("tesseract 5", "1.0", None), ("editor", "0.9", None)],
)
def test_what_tesseract_wrote_as_alto_is_a_models_label(write, software, confidence, model):
    page = alto_of("p.png", 0, software).replace("<String ", f'<String WC="{confidence}" ')
    assert {s.labelled_by for s in samples(write({"p.xml": page, "p.png": PAGE}))} == {model}


def test_a_corrected_line_is_a_persons_though_tesseract_found_it(write, tmp_path):
    folder = write({"p.xml": alto_of("p.png", 0, "tesseract 5"), "p.png": PAGE})
    run("predict", MODEL, folder, "--alto", tmp_path / "out")
    written = tmp_path / "out/p.xml"
    written.write_text(written.read_text().replace('CONTENT="', 'CONTENT="x'))
    assert {sample.labelled_by for sample in samples(written)} == {None}


def test_hocr_beside_alto_is_named(write):
    folder = write({"p.xml": alto_of("p.png", 1), "p.png": PAGE, "q.hocr": hocr(), "q.png": PAGE})
    assert "q.hocr" in predicted(folder)[1]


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


def test_alto_spaces_and_hyphens_are_kept(write):
    words = '<String CONTENT="a"/><String CONTENT=","/><SP/><String CONTENT="b"/><HYP CONTENT="-"/>'
    assert samples(write({"p.xml": alto(words=words)}))[0].label == "a, b-"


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
