"""`predict` gives valid ALTO and PAGE XML that reads back as the model's text."""

import re
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from lxml import etree
from PIL import Image, ImageDraw, ImageFont
from support import STORED, encoded, write_lines
from support.command_line import run
from support.pages import (
    BOXES,
    LAYOUTS,
    LINES,
    PAGE,
    alto,
    box_rows,
    corners,
    joined,
    label_txt,
    page_xml,
    text_line,
    turned_page,
)
from support.published import published

from raytrain_ocr import InputError, Reader
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.decoding.decoded import Decoded, Token
from raytrain_ocr.files.outputs import UNFINISHED
from raytrain_ocr.inference.xml_output import writing
from raytrain_ocr.inference.xml_output.tree import serialize
from raytrain_ocr.text.unicode import visual_order

MODEL = STORED / "v3/svtr.onnx"
FORMATS = ("alto", "page_xml")
each_format = pytest.mark.parametrize("xml_format", FORMATS)

# Line `a` has everything that can go stale. Line `b` is illegible.
FULL_ALTO = """<!-- Checked by Ana. --><alto xmlns="http://www.loc.gov/standards/alto/ns-v4#">
<Description><MeasurementUnit>mm10</MeasurementUnit><Processing ID="raytrain_ocr"/></Description>
<Tags><OtherTag ID="T" LABEL="illegible"/><OtherTag ID="a_w2" LABEL="heading"/></Tags>
<ReadingOrder><OrderedGroup ID="all"><ElementRef ID="e1" REF="block a_w1"/>
<UnorderedGroup ID="names"><ElementRef ID="e2" REF="s"/></UnorderedGroup></OrderedGroup>
</ReadingOrder><Layout><Page ID="p" PHYSICAL_IMG_NR="1" WIDTH="1200" HEIGHT="800" PC="1">
<PrintSpace><TextBlock ID="block"><TextLine ID="a" TAGREFS="a_w2" CS="true"><!-- Faint. -->
<String ID="a_w1" CONTENT="old" HPOS="60" VPOS="80" WIDTH="200" HEIGHT="100"/><SP/>
<String ID="s" CONTENT="wo" HPOS="300" VPOS="80" WIDTH="240" HEIGHT="100"/><HYP CONTENT="-"/>
</TextLine><TextLine ID="b" TAGREFS="T" HPOS="600" VPOS="400" WIDTH="480" HEIGHT="100">
<String ID="k" CONTENT="kept"/></TextLine></TextBlock></PrintSpace></Page></Layout></alto>"""
BOX = '<Coords points="60,80 540,80 540,180 60,180"/>'
OLD = "<TextEquiv><Unicode><!-- Faint. -->old</Unicode></TextEquiv>"
FULL_PAGE = f"""<!-- Checked by Ana. -->
<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"><Metadata>
<Creator>Ana</Creator><Created>2020-01-01T00:00:00</Created>
<LastChange>2020-01-01T00:00:00</LastChange><Comments>Mine.</Comments></Metadata>
<Page imageFilename="p.png" imageWidth="1200" imageHeight="800"><ReadingOrder>
<OrderedGroup id="a_w2"><RegionRefIndexed index="0" regionRef="block"/></OrderedGroup>
</ReadingOrder><Relations><Relation id="r"><SourceRegionRef regionRef="block"/>
<TargetRegionRef regionRef="a_w1"/></Relation></Relations><TextRegion id="block">{BOX}
<TextLine id="a" custom="readingOrder {{index:0;}} person {{offset:0; length:3;}}">{BOX}
<Word id="a_w1">{BOX}{OLD}</Word>{OLD}{OLD}<TextStyle bold="true"/><Labels/></TextLine>
<TextLine id="b" custom="structure {{type:illegible;}}">{BOX}
<TextEquiv><Unicode>kept</Unicode></TextEquiv></TextLine>{OLD}<TextStyle/></TextRegion>
<TextRegion id="note">{BOX}<Labels/>{OLD}<TextStyle/></TextRegion></Page></PcGts>"""
FULL = {"alto": FULL_ALTO, "page_xml": FULL_PAGE}


@pytest.fixture(scope="module")
def real_pages(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with tarfile.open(real_data / "pages.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "pages"


@pytest.fixture(scope="module")
def validate(real_pages):
    files = {"alto": "alto-4-3.xsd", "PcGts": "pagecontent.xsd"}
    schemas = {root: etree.XMLSchema(file=real_pages / "schemas" / f) for root, f in files.items()}

    def validate(file):
        root = etree.parse(file).getroot()
        schemas[etree.QName(root).localname].assertValid(root)
        # libxml2 does not check references.
        references = " ".join(root.xpath("//@REF | //@TAGREFS | //@regionRef")).split()
        assert set(references) <= set(root.xpath("//@ID | //@id"))
        return root

    return validate


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def saying(text, located=True, **vocab):
    """Returns a Reader that finds this text in every line, with its characters evenly spread."""
    reader = Reader(MODEL)
    reader.vocab = reader.engine.vocab = replace(reader.vocab, **vocab)
    shown = visual_order(text, "ltr") if reader.vocab.tokenizer == "characters" else None
    parts = list(shown or reader.vocab.split(text))
    places = [(n + 0.5) / len(parts) if located else None for n in range(len(parts))]
    line = Decoded(text, 0.5, tokens=list(map(Token, parts, [0.9] * len(parts), places)))
    reader.engine.decoder = lambda outputs, with_tokens=False: [line] * len(outputs[0])
    return reader


def predicted(reader, source, out, xml_format, characters=True):
    sources = source if isinstance(source, list) else [source]
    return list(reader.predict(*sources, characters=characters, **{xml_format: out}))


def read_back(folder):
    return list(read_samples(open_source(SourceConfig(path=str(folder)), DataConfig())))


def pieces(file, level="word"):
    """Returns the text and the box of each word or glyph."""
    found = []
    for element in etree.parse(file).iter(
        *{"word": ("{*}String", "{*}Word")}.get(level, ["{*}Glyph"])
    ):
        if "CONTENT" in element.attrib:
            x, y, w, h = (int(element.get(key, 0)) for key in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
            found.append((element.get("CONTENT"), (x, y, x + w, y + h)))
        else:
            points = np.reshape(re.findall(r"\d+", element[0].get("points")), (-1, 2)).astype(int)
            found.append((element.findtext("{*}TextEquiv/*"), (*points.min(0), *points.max(0))))
    return found


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("source", ["alto", "page-xml", "sroie"])
def test_real_pages_validate_and_read_back(real_pages, validate, out, source, xml_format):
    reader = saying("one two")
    results = predicted(reader, real_pages / source, out, xml_format)
    before, after = read_back(real_pages / source), read_back(out)
    assert len(list(map(validate, out.rglob("*.xml")))) == len({line.image for line in before})
    assert len(results) == len(before)
    for old, new in zip(before, after, strict=True):
        assert (new.image, new.label, new.labelled_by) == (old.image, "one two", MODEL.name)
        assert (new.region.outline, new.region.baseline) == (
            old.region.outline,
            old.region.baseline,
        )


@each_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_written_and_then_evaluated(write, out, layout, xml_format):
    reader, folder = saying("ab 12"), write(LAYOUTS[layout])
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    results = predicted(reader, folder, out, xml_format, characters=False)
    assert [(result.text, result.words) for result in results] == [("ab 12", None)] * 2
    assert files == {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    scores = reader.evaluate(out)
    assert (scores["accuracy"], scores["unreadable"]) == (1, 0)
    (file,) = out.rglob("*.xml")
    assert [text for text, _ in pieces(file)] == ["ab", "12"] * 2 and not pieces(file, "glyph")


@each_format
def test_a_real_model_puts_each_word_on_its_ink(write, out, xml_format):
    page, font = Image.new("L", (600, 400), 255), ImageFont.load_default(34)
    words = {"Total": (42, 44), "9.90": (170, 44), "Gate": (310, 204), "left": (440, 204)}
    for word, place in words.items():
        ImageDraw.Draw(page).text(place, word, 0, font)
    folder = write({"p.png": page, "p.xml": alto("mm10", scale=3)})
    predicted(Reader(published("v6")), folder, out, xml_format)
    found, scale = dict(pieces(out / "p.xml")), 3 if xml_format == "alto" else 1
    assert list(found) == list(words)
    for word, place in words.items():
        ink = ImageDraw.Draw(page).textbbox(place, word, font)
        assert np.abs(np.divide(found[word], scale) - ink).max() < 20


@each_format
def test_a_word_ends_at_the_outline_of_its_line(write, out, xml_format):
    step = [(30, 40), (270, 40), (270, 90), (150, 90), (150, 60), (30, 60)]
    folder = write({"p.png": PAGE, "p.xml": page_xml(text_line("l", "", step))})
    predicted(saying("ab cd"), folder, out, xml_format)
    assert [box[1::2] for _, box in pieces(out / "p.xml")] == [(40, 60), (40, 90)]


@each_format
def test_the_document_is_kept_without_what_is_stale(write, validate, out, xml_format):
    folder = write({"p.png": PAGE, "p.xml": FULL[xml_format]})
    old = validate(folder / "p.xml")
    first, *_ = predicted(saying("ab 1"), folder, out, xml_format)
    new, text = validate(out / "p.xml"), (out / "p.xml").read_text()
    assert pieces(out / "p.xml")[:2] == [("ab", (60, 80, 300, 180)), ("1", (420, 80, 540, 180))]
    assert [glyph for glyph, _ in pieces(out / "p.xml", "glyph")] == ["a", "b", "1"]
    assert "Checked by Ana" in text and not re.search(
        r"old|HYP|CS=|PC=|offset|Relation", text.replace("bold", "")
    )
    a, b, *note = read_back(out)
    assert a.region == read_back(folder)[0].region
    assert (a.label, b.label, b.left_out, b.labelled_by) == ("ab 1", "kept", "illegible", None)
    if xml_format == "alto":
        assert new.xpath("//@REF") == ["block"] and new.findtext(".//{*}MeasurementUnit") == "mm10"
        assert new.xpath("//@WC") == [f"{word.confidence:.4f}" for word in first.words]
    else:
        regions = new.iterfind(".//{*}TextRegion/{*}TextEquiv/{*}Unicode")
        assert [region.text for region in regions] == ["ab 1\nkept", note[0].label]
        assert new.find(".//{*}TextLine").get("custom") == "readingOrder {index:0;}"
        assert new.find(".//{*}TextLine/{*}TextEquiv").get("conf") == "0.5000"
        assert new.findtext(".//{*}Comments") == old.findtext(".//{*}Comments")


@pytest.mark.parametrize(
    ("document", "has", "lacks"),
    [
        (alto(), "ocrProcessingStep", "<Glyph|<Processing"),
        (alto().replace('v2#"', 'v4#" SCHEMAVERSION="4.0"'), "<Glyph", "<Processing"),
        (page_xml(), "<Comments>Predicted", "MetadataItem"),
        (page_xml().replace("2013-07-15", "2010-03-19"), "<Point ", "conf="),
    ],
    ids=["ALTO 2", "ALTO 4.0", "PAGE 2013", "PAGE 2010"],
)
def test_an_old_version_gets_only_what_it_has(write, out, document, has, lacks):
    folder = write({"p.png": PAGE, "p.xml": document})
    predicted(saying("a b"), folder, out, "alto" if "<alto" in document else "page_xml")
    text = (out / "p.xml").read_text()
    assert has in text and not re.search(lacks, text)
    assert etree.parse(out / "p.xml").getroot().tag == etree.fromstring(document).tag
    assert [(line.label, bool(line.labelled_by)) for line in read_back(out)] == [("a b", True)] * 2


@pytest.mark.parametrize(("confidence", "written"), [(0.0, "0.0001"), (1.0, "0.9999")])
def test_a_confidence_is_inside_the_range_of_page_2013(write, out, confidence, written):
    reader = saying("a")
    reader.engine.calibration = lambda lines: [confidence] * len(lines)
    predicted(reader, write({"p.png": PAGE, "p.xml": page_xml()}), out, "page_xml")
    assert set(etree.parse(out / "p.xml").xpath("//@conf")) == {written}


@each_format
@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ('<a> & "b" ]]>', {}, 4),
        ("a  b\u3000c\td", {}, 2),
        ("a\x01\x0c \ufffe𠀀", {}, 2),
        ("", {}, 0),
        ("a b", {"located": False}, 0),
        ("ab cd", {"tokenizer": "words"}, 2),
        (r"\alpha x^{2}", {"tokenizer": "latex"}, 0),
    ],
)
def test_text_stays_text(write, validate, out, xml_format, text, options, words):
    predicted(saying(text, **options), write({"p.png": PAGE, "p.txt": box_rows()}), out, xml_format)
    validate(out / "p.xml")
    assert [line.label for line in read_back(out)] == [
        re.sub("[\x01\x0c\ufffe]", "\ufffd", text)
    ] * 2
    assert len(pieces(out / "p.xml")) == 2 * (words or xml_format == "alto")


@each_format
def test_right_to_left_words_are_in_reading_order(write, out, xml_format):
    reader = saying("אב גד 12", bidi=True)
    predicted(reader, write({"p.png": PAGE, "p.txt": box_rows()}), out, xml_format)
    words = [(text, box[::2]) for text, box in pieces(out / "p.xml")[:3]]
    assert words == [("אב", (210, 270)), ("גד", (120, 180)), ("12", (30, 90))]


@each_format
@pytest.mark.parametrize("degrees", [20, 90, 180, 270])
def test_turned_text_keeps_its_direction(write, tmp_path, out, xml_format, degrees):
    page, moved = turned_page(degrees)
    row = joined(moved(*corners(0, 0, 240, 50)), ",") + ",text\n"
    predicted(saying("ab cd"), write({"p.png": page, "p.txt": row * 2}), out, xml_format)
    predicted(saying("ab cd"), out, tmp_path / "again", xml_format)
    for folder in (out, tmp_path / "again"):
        middles = [np.reshape(box, (2, 2)).mean(0) for _, box in pieces(folder / "p.xml")]
        assert np.abs(np.subtract(middles, moved((48, 25), (192, 25)) * 2)).max() < 6


@each_format
@pytest.mark.parametrize("is_applied", [True, False])
def test_boxes_follow_the_annotations_of_a_turned_photo(write, out, xml_format, is_applied):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = PAGE.rotate(90, expand=True) if is_applied else PAGE
    folder = write({"p.jpg": encoded(stored, "JPEG", exif=exif), "p.xml": page_xml()})
    predicted(saying("ab"), folder, out, xml_format)
    assert [box for _, box in pieces(out / "p.xml")] == BOXES
    assert read_back(out)[0].region.page_size == PAGE.size


@each_format
def test_lines_and_pages_that_are_not_read(write, validate, out, xml_format):
    boxes = [
        {"transcription": text, "points": corners(*box)}
        for text, box in [("x", (-9, 40, 270, 90)), ("###", BOXES[1]), ("y", (5, 5, 5, 5))]
    ]
    rows = label_txt("p.png", boxes) + label_txt("missing.png") + label_txt("q.png", boxes[1:2])
    folder = write({"p.png": PAGE, "q.png": PAGE, "Label.txt": rows})
    results = predicted(saying("ab"), folder, out, xml_format)
    assert [result.text for result in results] == ["ab", None, None, None]
    assert sorted(file.name for file in out.iterdir() if len(validate(file))) == ["p.xml", "q.xml"]
    lines = [(line.label, line.left_out) for line in read_back(out)]
    assert lines == [("ab", None), ("", "illegible"), ("", "illegible")]


def test_an_unreadable_line_keeps_its_text_and_a_blank_page_its_file(write, out):
    lines = LINES + text_line("far", "by hand", corners(900, 0, 990, 50))
    files = {"p.xml": page_xml(lines), "a.xml": page_xml("", "a.png"), "a.png": PAGE, "p.png": PAGE}
    predicted(saying("ab"), write(files), out, "page_xml")
    assert [(s.label, bool(s.labelled_by)) for s in read_back(out)][1:] == [
        ("ab", True),
        ("by hand", False),
    ]
    assert (out / "a.xml").exists()


@each_format
def test_a_corrected_line_is_no_longer_the_models(write, out, xml_format):
    predicted(saying("abc"), write({"p.png": PAGE, "p.xml": page_xml()}), out, xml_format, False)
    text = (out / "p.xml").read_text()
    (out / "p.xml").write_text(
        re.sub(r'(?<=[">])abc', "fixed", text, count=2 - (xml_format == "alto"))
    )
    assert [(s.label, s.labelled_by) for s in read_back(out)] == [
        ("fixed", None),
        ("abc", MODEL.name),
    ]


@each_format
def test_a_page_in_both_formats_keeps_the_wanted_one(write, out, xml_format):
    files = {f"{name}/p.xml": document for name, document in FULL.items()}
    predicted(saying("ab"), write(files | {"p.png": PAGE}), out, xml_format)
    (file,) = out.rglob("*.xml")
    assert file == out / xml_format / "p.xml" and "Checked by Ana" in file.read_text()


def test_every_page_gets_a_file_of_its_own(write, tmp_path):
    names = ["a/p.png", "a/p.bmp", "a/P.png", "a/sub/p.png", "b/p.png", "p.png"]
    rows = "".join(map(label_txt, ["p.png", "p.bmp", "P.png", "sub/p.png", "../p.png"]))
    folder = write(dict.fromkeys(names, PAGE) | {"a/Label.txt": rows, "b/p.xml": page_xml()})
    (tmp_path / "deep/down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/down")
    out = tmp_path / "link/out"
    predicted(saying("ab"), [folder / "a/Label.txt", folder / "b"], out, "alto")
    assert sorted(str(file.relative_to(out)) for file in out.rglob("*.xml")) == [
        "a/P_3.xml", "a/p.xml", "a/p_2.xml", "a/p_4.xml", "a/sub/p.xml", "b/p.xml",
    ]  # fmt: skip
    assert {line.image.local for line in read_back(out)} == {folder / name for name in names}


def test_pages_are_written_to_s3(write, s3):
    s3.objects |= {"doc/p.png": encoded(PAGE), "doc/p.xml": page_xml().encode()}
    predicted(saying("ab"), "s3://bucket/doc", "s3://bucket/out", "alto")
    lines = [(line.image.uri, line.label) for line in read_back("s3://bucket/out")]
    assert lines == [("s3://bucket/doc/p.png", "ab")] * 2


def test_pages_are_written_while_results_stream(write, out, monkeypatch):
    monkeypatch.setattr("raytrain_ocr.inference.pipeline.usable_cores", lambda: 2)
    files = {f"{n}.png": encoded(PAGE) for n in range(40)}
    files |= {f"{n}.txt": box_rows() for n in range(40)}
    results = saying("a").predict(write(files), alto=out)
    counts = [len(list(out.glob("*.xml"))) for _ in results]
    assert counts == [n // 2 + 1 for n in range(80)]


def test_what_cannot_work_is_refused_before_any_work(write, tmp_path, out):
    folder, reader = write({"p.png": PAGE, "p.xml": page_xml()}), saying("a")
    reader.engine.decoder = None
    labels = write_lines(tmp_path / "lines", 3)
    (tmp_path / "two.xml").write_text(alto().replace("</Layout>", "<Page/></Layout>"))
    (tmp_path / "blank.xml").write_text(page_xml(""))
    (tmp_path / "link").symlink_to(folder)
    for source, place, message in [
        (labels, out, "has no annotated pages"),
        (labels.parent / "images", out, "has no annotated pages"),
        (folder / "p.png", out, "has no annotated pages"),
        (tmp_path / "two.xml", out, "a second page begins"),
        (tmp_path / "blank.xml", out, "has no line to read"),
        (folder, folder, "is inside"),
        (folder, tmp_path / "link/new", "is inside"),
        (folder, labels.parent, "exists already"),
    ]:
        with pytest.raises(InputError, match=message):
            predicted(reader, [folder, source], place, "alto")
    assert not out.exists() and len(list(folder.iterdir())) == 2 and labels.exists()


@pytest.mark.parametrize(("option", "root"), [("--alto", "alto"), ("--page-xml", "PcGts")])
def test_the_command_prints_the_lines_and_writes_the_pages(write, tmp_path, out, option, root):
    pages = write({"p.png": PAGE, "Label.txt": label_txt("p.png")})
    printed = run("predict", MODEL, pages, option, out).stdout.splitlines()
    assert [row.split("\t")[1] for row in printed] == [line.label for line in read_back(out)] != []
    assert etree.QName(etree.parse(out / "p.xml").getroot()).localname == root
    assert "exists already" in run("predict", MODEL, pages, option, out, status=2).stderr
    refusal = run("predict", MODEL, pages, option, out, "--out", tmp_path / "table", status=2)
    assert f"Give --out or {option}, not both" in refusal.stderr


def test_no_page_of_an_interrupted_command_is_ever_deleted(write, out, caplog):
    pages = write(
        {f"{n}{end}": c for n in "abc" for end, c in [(".png", PAGE), (".txt", box_rows())]}
    )
    results = Reader(MODEL).predict(pages, alto=out)
    while not (out / "a.xml").exists():
        next(results)
    results.close()
    assert "is unfinished. It has only 1 of the pages" in caplog.text
    with pytest.raises(InputError, match="exists already, and is unfinished"):
        predicted(Reader(MODEL), pages, out, "alto")
    assert [file.name for file in out.glob("*.xml")] == ["a.xml"]


def test_a_source_that_fails_midway_never_leaves_a_finished_folder(write, out, monkeypatch):
    def failing(*arguments):
        yield from real(*arguments)
        raise OSError("The disk is gone.")

    real = writing.pages_to_write
    monkeypatch.setattr(writing, "pages_to_write", failing)
    files = {f"{n}{end}": c for n in range(12) for end, c in [(".png", PAGE), (".txt", box_rows())]}
    with pytest.raises(OSError, match="The disk is gone"):
        predicted(saying("a"), write(files), out, "alto")
    assert (out / UNFINISHED).exists()


def test_a_comment_inside_a_text_adds_no_spaces_to_it():
    root = etree.fromstring("<a><b>pixel<!-- x --></b><c><?p?>1</c></a>")
    assert ["".join(e.xpath("text()")) for e in etree.fromstring(serialize(root))] == ["pixel", "1"]
