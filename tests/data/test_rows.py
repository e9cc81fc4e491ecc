"""Every row of a source is used, named or printed as a title, and its label is the one written."""

import csv
import io
import json
import logging
import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.label_files import WRITERS, saved, table, write_lmdb
from support.label_rows import IMAGE, MORE_WRITERS, as_csv, predicted, with_images

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.data.images import UnreadableImage, read_image_file
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.shards import map_shards
from raytrain_ocr.data.storage import scan as scanning
from raytrain_ocr.data.storage.packing import cached_pack
from raytrain_ocr.files.location import Location

LATIN_1 = os.fsdecode(b"caf\xe9")


def rows_of(path, **settings):
    source = open_source(SourceConfig(path=str(path)), DataConfig(**settings))
    batches = scanning.scan(read_samples(source), keep_images=False)
    return [row for batch in batches for row in batch.to_pylist()]


def usable(path, **settings):
    """The labels, with None for a sample whose image is named as unreadable."""
    return [None if row["fault"] else row["label"] for row in rows_of(path, **settings)]


@pytest.fixture
def folder(tmp_path):
    return with_images(tmp_path / "data", *(f"img/{number}.png" for number in range(4)))


@pytest.fixture
def said(caplog, monkeypatch):
    """The command line stops the package's logger from passing its records on."""
    monkeypatch.setattr(logging.getLogger("raytrain_ocr"), "propagate", True)
    caplog.set_level(logging.INFO, "raytrain_ocr")
    return caplog


def written(folder, kind, rows):
    """`rows` of a name and a label as a source, where `folder` holds the images that exist."""
    images = [(folder / n).read_bytes() if (folder / n).exists() else b"" for n, _ in rows]
    labels = [label for _, label in rows]
    if kind == "lmdb":
        write_lmdb(folder / "db", zip(images, labels, strict=True), len(rows))
        return folder / "db"
    if kind == "parquet":
        pq.write_table(pa.table({"image": images, "text": labels}), folder / "a.parquet")
        return folder / "a.parquet"
    if kind == "pairs":
        for name, label in rows:
            saved(folder, str(Path(name).with_suffix(".gt.txt")), label + "\n")
        return folder
    return saved(folder, kind, (WRITERS | MORE_WRITERS)[kind](rows))


KINDS = sorted({*WRITERS, *MORE_WRITERS} - {"foreign.txt", "папка 1.txt"})
KINDS += ["lmdb", "parquet", "pairs"]

_name = st.tuples(
    st.sampled_from(["", "img/", "my scans/"]),
    st.sampled_from([".png"] * 6 + [".JPG", ".jfif", ".jp", ".heic", ""]),
    st.sampled_from([True, True, True, False]),
)
_awkward = st.sampled_from(
    [
        *"\"',;|\t\\ =#[{",
        "007",
        "NA",
        "text",
        "image",
        "a.png",
        "0.500",
        "\u2028",
        "\x0c",
        "e\u0301",
    ]
)
_plain = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), max_size=5)
_label = st.lists(_awkward | _plain, max_size=3).map("".join)


def test_samples_used_and_named_are_the_rows_given(tmp_path, said):
    outcomes = Counter()

    @settings(max_examples=250)
    @given(st.sampled_from(KINDS), st.lists(st.tuples(_name, _label), min_size=1, max_size=6))
    def check(kind, drawn):
        folder = with_images(Path(tempfile.mkdtemp(dir=tmp_path)) / "data")
        rows, expected = [], []
        for number, ((parent, suffix, exists), label) in enumerate(drawn):
            if suffix in (".jp", ".heic", ""):  # Only a known suffix shows where a name ends.
                parent = parent.replace(" ", "-") if kind == "space.txt" else parent
                label = label.replace(".png", "")
            if kind == "space.txt":
                label = label.lstrip(" \t")  # With a tab there, this is a tab list.
            name = f"{parent}n{number}{suffix}"
            (folder / parent).mkdir(parents=True, exist_ok=True)
            with_images(folder, *[name] * exists)
            rows.append((name, label))
            expected.append((label, exists))
        if not any(label.strip() or exists for label, exists in expected):
            return  # Nothing here tells a row from a header.
        said.clear()
        try:
            found = rows_of(written(folder, kind, rows))
        except InputError:
            outcomes["refused"] += 1
            return
        outcomes["read"] += 1
        # With neither an image, a suffix nor a label, a first row cannot be told from a title.
        titles = len(re.findall(r"skipping .*n\d' as a title", said.text))
        assert not any(label.strip() or exists for label, exists in expected[:titles])
        expected = expected[titles:]
        order = sorted if kind == "pairs" else list
        assert order((row["label"], not row["fault"]) for row in found) == order(expected)

    check()
    assert outcomes["refused"] < outcomes["read"] / 8


@pytest.mark.parametrize("kind", ["tab.txt", "space.txt", "gt.txt", "headerless.csv", "quoted.txt"])
@pytest.mark.parametrize(
    ("first", "exists"),
    [("img/a.jfif", True), ("img/a.jp", False), ("img/a", False), ("a7", False), ("scan", True)],
)
def test_leading_rows_with_odd_names_are_samples(folder, kind, first, exists):
    with_images(folder, *[first] * exists)
    rows = [(first, "north"), (first, "south"), ("img/2.png", "east"), ("img/3.png", "west")]
    leading = ["north", "south"] if exists else [None, None]
    assert usable(written(folder, kind, rows)) == [*leading, "east", "west"]


def test_several_views_of_a_line_are_one_sample(folder):
    text = '["img/0.png", "img/1.png"]\tnorth\n["img/2.png"]\t"south"\nimg/3.png\teast\n'
    rows = rows_of(saved(folder, "a.txt", text))
    assert [(row["name"], row["label"], row["fault"]) for row in rows] == [
        ("img/0.png", "north", None), ("img/2.png", '"south"', None), ("img/3.png", "east", None)
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Bild\tInhalt\n0.png\ta\n"),
        ("a.txt", "Labels of 2024/01\n0.png a\n"),
        ("a.csv", "Labels of 2024\nfile,text\n0.png,a\n"),
        ("a.csv", "0,1\n0.png,a\n"),
        ("a.csv", "Column1;Column2\n0.png;a\n"),
    ],
)
def test_a_title_is_printed_once(folder, said, name, text):
    given = SourceConfig(path=str(saved(folder, name, text)))
    pack = cached_pack(given, DataConfig(), Location.of(folder.parent / "packs"))
    assert map_shards(pack.folder)["label"].to_pylist() == ["a"]
    assert said.text.count("line 1: skipping") == said.text.count("Found 0.png") == 1


def test_files_and_lines_that_make_no_sample_are_named(tmp_path, said):
    with_images(tmp_path / "a", "cat_1.png", "dog_2.jfif", "elk_3.jp", ".com_4.png", "._cat_1.png")
    assert usable(tmp_path / "a", format="names") == ["cat", "dog"]
    assert "2, such as '.com_4.png', 'elk_3.jp'." in said.text
    with_images(tmp_path / "b", "0.png", "2.png")
    assert usable(saved(tmp_path / "b", "math.txt", "x\ny\nz\n")) == ["x", "z"]
    assert "1, such as line 2." in said.text


def test_the_advice_for_ambiguous_names_works(tmp_path):
    with_images(tmp_path, "0_4071.png", "1_18.png")
    with pytest.raises(InputError, match=r"'0', set data.format=names.*'4071', set .*=id_text"):
        usable(tmp_path)
    assert usable(tmp_path, format="names") == ["0", "1"]
    assert usable(tmp_path, format="id_text") == ["4071", "18"]
    with pytest.raises(InputError, match=r"unlike the rest, such as 'logo\.png'"):
        usable(with_images(tmp_path, "logo.png"))


HOLD_LINE_BREAKS = ["quoted.csv", "doctr.json", "metadata.jsonl", "parquet", "lmdb", "pairs"]


@pytest.mark.parametrize("kind", HOLD_LINE_BREAKS)
def test_every_format_cleans_a_label_alike(folder, kind, said):
    labels = ["a \n", "\r\n b\r\n", "\ufeffc\n\x0c", "d\x07e\u0301"]
    rows = [(f"img/{number}.png", label) for number, label in enumerate(labels)]
    assert usable(written(folder, kind, rows)) == ["a ", " b", "c", "d\x07e\u0301"]
    assert said.text.count("has U+0007 in its label") == 1


@pytest.mark.parametrize("kind", HOLD_LINE_BREAKS)
@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("a\0", "NUL|not utf-8"),
        pytest.param("a" * 10_001, "limit of 10,000", id="long"),
    ],
)
def test_every_format_refuses_the_same_labels(folder, kind, label, message):
    with pytest.raises(InputError, match=message):
        usable(written(folder, kind, [("img/0.png", label)]))


@pytest.mark.parametrize("kind", [*HOLD_LINE_BREAKS, "plain.csv"])
@pytest.mark.parametrize("label", ["a\nb", "a\r\nb, c"])
def test_a_label_of_several_lines_costs_only_its_row(folder, kind, label):
    rows = rows_of(written(folder, kind, [("img/0.png", label), ("img/1.png", "d")]))
    assert "several lines" in rows[0]["fault"]
    assert [(row["label"], row["fault"]) for row in rows[1:2]] == [("d", None)]


def test_a_formula_may_have_several_lines_but_no_label_half_a_character(folder):
    rows = [("img/1.png", "a +\nb"), ("img/0.png", "\\frac{a}\n{b}")]
    assert usable(written(folder, "doctr.json", rows)) == [label for _, label in rows]
    with pytest.raises(InputError, match="not valid Unicode"):
        usable(written(folder, "doctr.json", [("img/0.png", "\ud83d")]))


PREDICTED = ["007", "=1+1", "'tis", "", "1/2", 'a, "b"', "TRUE", "漢 12", "-", "''", "0.500", " 5"]


@pytest.mark.parametrize("kind", ["predict.csv", "predict.txt", "predict.json"])
@pytest.mark.parametrize("count", [1, 2, len(PREDICTED)])
def test_predictions_read_back(tmp_path, monkeypatch, kind, count):
    names = [str(tmp_path / "absolute.png"), *(f"-in/{n}.png" for n in range(1, count))]
    monkeypatch.chdir(with_images(tmp_path / "work", *names, "-in/0.png"))
    (tmp_path / "out/a").mkdir(parents=True)
    text = MORE_WRITERS[kind](list(zip(names, PREDICTED, strict=False)))
    assert usable(saved(tmp_path / "out/a", kind, text)) == PREDICTED[:count]


def test_predictions_read_back_from_a_spreadsheet_and_other_tables_keep_apostrophes(folder):
    rows = [("img/0.png", text) for text in PREDICTED]
    cells = list(csv.reader(io.StringIO(as_csv(predicted(rows)).removeprefix("\ufeff"))))
    again = table([(note, *row) for note, row in zip("N" + " " * 99, cells, strict=False)], ";")
    assert usable(saved(folder, "again.csv", again)) == PREDICTED
    for own in "'tis", "'90s music":
        assert usable(saved(folder, "a.csv", f"image,text,confidence\nimg/0.png,{own},1")) == [own]
    assert usable(saved(folder, "b.csv", "image,text\nimg/0.png,'90\n")) == ["'90"]


def test_a_prediction_that_failed_is_named(folder):
    failed = {"image": "img/9.png", "text": None, "confidence": None, "error": "is missing"}
    doubted = predicted([("img/0.png", "a")])[0] | {"warning": "is wide"}
    text = json.dumps({"checkpoint": "runs/a", "predictions": [failed, doubted]}, indent=1)
    assert usable(saved(folder, "out.txt", text)) == [None, "a"]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("img/0 t o <space> b e\nimg/9 a\nimg/1 < 3\n", ["to be", None, "<3"]),
        ("img/0.png t o <space> b e\nimg/1.png a\n", ["to be", "a"]),
        ("0 t o <space> b e\n1 o r\n", ["to be", "or"]),
        ("img/0 t o\nimg/1 b e\n", ["to", "be"]),
        ("img/0\tA B C\nimg/1\tx y\n", ["A B C", "x y"]),
        ("img/0 to be\nimg/1 or not\n", ["to be", "or not"]),
        ("img/0.png a + b\nimg/1.png x\n", ["a + b", "x"]),
        ("img/0.png press <space> now\n", ["press <space> now"]),
        ("img/0.png\ta\rimg/1.png\tb\r", ["a", "b"]),
        ("img/0.png a\rimg/1.png b\n\ufeffimg/2.png c\r\n", ["a", "b", "c"]),
    ],
)
def test_lists_of_pylaia_and_with_cr_alone(folder, text, labels):
    assert usable(saved(folder, "a.txt", text)) == labels


def test_a_number_that_may_begin_a_formula_gets_a_message(folder):
    file = saved(folder, "a.txt", "0 to be\n1 or not\n")
    with pytest.raises(InputError, match=r"data\.format=space.*data\.format=numbered"):
        usable(file)
    assert usable(file, format="space") == ["to be", "or not"]


@pytest.mark.parametrize("rest", ['"a\tb"', '"a\tb"\t0.913', '"a\nb"\t0.913'])
def test_a_cell_that_a_spreadsheet_has_quoted_is_not_taken_for_text(folder, rest):
    end = rest.rpartition('"')[2]
    with pytest.raises(InputError, match="line 2: cannot tell what the quotes"):
        usable(saved(folder, "a.txt", f"img/0.png\tc{end}\nimg/1.png\t{rest}\nimg/2.png\td{end}\n"))
    speech = saved(folder, "b.txt", 'img/0.png\t"To be\nimg/1.png\tor not"\n')
    assert usable(speech) == ['"To be', 'or not"']


def easyocr(folder, labels, header="filename,words"):
    rows = (f"img/{number}.png,{label}\n" for number, label in enumerate(labels))
    return saved(folder, "labels.csv", f"{header}\n{''.join(rows)}")


@pytest.mark.parametrize(
    "labels", [["a, b", '"Quoted"', '5" nail'], ["a", '"Stop" he said'], ['"a', "b,", "c"]]
)
def test_easyocr_has_no_quoting(folder, labels):
    assert usable(easyocr(folder, labels)) == labels


@pytest.mark.parametrize(
    ("header", "labels", "as_table"),
    [
        ("filename,words", ["a", '"b"'], ["a", "b"]),
        ("filename,words", ['5" nail', '"a, b"'], ['5" nail', "a, b"]),
        ("file,text", ["a, b", '"c"'], ["a, b", "c"]),
    ],
)
def test_quotes_that_may_mean_two_things_get_a_message(folder, header, labels, as_table):
    file = easyocr(folder, labels, header)
    with pytest.raises(InputError, match=r"line 3: .*data\.format=unquoted.*data\.format=table"):
        usable(file)
    assert usable(file, format="unquoted") == labels
    assert usable(file, format="table") == as_table


def test_a_tab_list_that_a_spreadsheet_has_quoted_gets_a_message(folder):
    file = saved(folder, "a.txt", 'img/0.png\ta\nimg/1.png\t"5"" nail"\n')
    with pytest.raises(InputError, match=r"line 2: .*data\.format=tab\..*data\.format=table"):
        usable(file)
    assert usable(file, format="tab") == ["a", '"5"" nail"']
    assert usable(file, format="table") == ["a", '5" nail']
    text = 'img/0.png\t"5"" nail"\t0,988\nimg/1.png\tb\t1\n'
    with pytest.raises(InputError, match="add a header row"):
        usable(saved(folder, "b.txt", text))
    assert usable(saved(folder, "b.txt", "image\ttext\tconfidence\n" + text)) == ['5" nail', "b"]


def test_a_label_with_a_box_is_not_taken_for_the_whole_image(folder):
    boxes = [{"x": 1, "y": 1, "width": 5, "height": 5}]
    record = {"annotation_id": 1, "image": "img/0.png", "bbox": boxes, "transcription": "a"}
    cells = [record, (record | {"bbox": json.dumps(boxes)}).values()]
    for name, text in [("a.json", json.dumps([record])), ("a.csv", table(cells))]:
        source = open_source(SourceConfig(path=str(saved(folder, name, text))), DataConfig())
        assert [(s.name, s.label) for s in read_samples(source)] == [("img/0.png#1", "a")]


def test_an_image_whose_name_is_not_utf_8_is_unreadable(tmp_path):
    with pytest.raises(UnreadableImage, match=r"name that is not valid UTF-8\. Rename"):
        read_image_file(Location.of(with_images(tmp_path, f"{LATIN_1}.png") / f"{LATIN_1}.png"))


@pytest.mark.parametrize("kind", ["names", "pairs", "doctr.json"])
def test_a_name_that_is_not_utf_8_costs_only_its_own_sample(tmp_path, kind):
    rows = [("a_1.png", "a"), ("b_2.png", "b"), (f"{LATIN_1}_3.png", "c")]
    folder = with_images(tmp_path / "data", *(name for name, _ in rows))
    given = SourceConfig(path=str(folder), format=kind)
    if kind != "names":
        given = SourceConfig(path=str(written(folder, kind, rows)))
    packed = map_shards(cached_pack(given, DataConfig(), Location.of(tmp_path / "packs")).folder)
    assert packed["name"].to_pylist() == ["a_1.png", "b_2.png", "caf\\xe9_3.png"]
    assert ["not valid UTF-8" in str(fault) for fault in packed["fault"]] == [False, False, True]


@pytest.mark.parametrize("loose", [True, False])
def test_a_chunk_is_bounded_in_bytes_though_images_grow(tmp_path, monkeypatch, loose):
    large = IMAGE + bytes(50_000)
    (with_images(tmp_path, "small.png") / "large.png").write_bytes(large)
    monkeypatch.setattr(scanning, "CHUNK", 20)
    monkeypatch.setattr(scanning, "CHUNK_BYTES", 100_000, raising=False)
    monkeypatch.setattr(scanning, "in_parallel", map)
    files = [tmp_path / name for name in ["small.png"] * 40 + ["large.png"] * 50]
    samples = (
        Sample(file.name, str(n), image=Location.of(file) if loose else file.read_bytes())
        for n, file in enumerate(files)
    )
    batches = list(scanning.scan(samples, keep_images=True))
    assert [len(batch) for batch in batches[:2]] == [20, 20]
    assert max(batch.nbytes for batch in batches) < 200_000 + len(large)
    assert pa.Table.from_batches(batches)["label"].to_pylist() == list(map(str, range(90)))
