"""Every way of writing the same labels gives the same samples, or a message."""

import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.label_files import WRITERS, saved
from support.label_rows import (
    CLEAN,
    IMAGES,
    LABELS,
    MORE_WRITERS,
    read_back,
    with_images,
    written,
)
from support.pages import rows as rows_of
from support.pages import samples
from support.sources import CROP, MODEL, refusal

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source


def test_label_files_in_subfolders_are_named_in_place_of_the_images_names(write):
    files = {"labels.txt": "0.png\tab\n", "0.png": CROP}
    folder = write({f"{split}/{n}": files[n] for split in ("train", "val") for n in files})
    said = refusal("data", "check", folder)
    assert "Give one, such as train/labels.txt, val/labels.txt." in said
    assert "data.format=names" not in said


def test_a_list_without_labels_says_so(write):
    folder = write({"list.txt": "my scan.png\nb.png\n", "my scan.png": CROP, "b.png": CROP})
    assert "lists images, but no labels" in refusal("eval", MODEL, folder / "list.txt")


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


NAMES = [f"папка 1/{number}.png" for number in range(len(LABELS))]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats") / "my data"
    (folder / "папка 1").mkdir(parents=True)
    for name, image in zip(NAMES, IMAGES, strict=True):
        (folder / name).write_bytes(image)
    return folder


@pytest.fixture
def folder(tmp_path, pictures):
    return shutil.copytree(pictures, tmp_path / "my data")


SAVERS = {
    "clean": str,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "unfinished": lambda text: text.removesuffix("\n"),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n\n"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_however_saved_gives_the_same_samples(folder, name):
    text = WRITERS[name](list(zip(NAMES, LABELS, strict=True)))
    for how, save in SAVERS.items():
        assert read_back(saved(folder, name, save(text))) == CLEAN, how
    assert read_back(folder) == CLEAN


any_label = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), min_size=1)


@pytest.mark.slow
@given(
    st.sampled_from(
        ["tab.txt", "gt.txt", "plain.csv", "header.tsv", "doctr.json", "metadata.jsonl"]
    ),
    st.lists(any_label, min_size=1, max_size=5),
)
def test_any_label_survives(pictures, name, labels):
    file = saved(pictures, name, WRITERS[name](list(zip(NAMES, labels, strict=False))))
    try:
        assert [label for _, label in read_back(file)] == labels
    finally:
        file.unlink()


def test_numbers_in_json_stay_as_written(folder):
    text = f'{{"{NAMES[0]}": 1.50, "{NAMES[1]}": 1e3, "{NAMES[2]}": NaN}}'
    assert [label for _, label in read_back(saved(folder, "a.json", text))] == [
        "1.50",
        "1e3",
        "NaN",
    ]


def test_commas_spill_over_from_a_last_column(folder):
    text = f"filename,words\n{NAMES[0]},1,234.50\n"
    assert read_back(saved(folder, "easyocr.csv", text)) == [(IMAGES[0], "1,234.50")]
    assert read_back(saved(folder, "end.csv", f"file,text\n{NAMES[0]},a,\n")) == [(IMAGES[0], "a,")]
    typed = f'file, text\n{NAMES[0]}, "a, b"\n'
    assert read_back(saved(folder, "typed.csv", typed)) == [(IMAGES[0], "a, b")]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_guessed(folder, encoding):
    file = saved(folder, "labels.txt", f"{NAMES[0]}\t漢字\n", encoding)
    with pytest.raises(InputError, match=r"labels\.txt is not utf-8 .* data\.encoding"):
        read_back(file)
    assert read_back(file, encoding=encoding) == [(IMAGES[0], "漢字")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0.png\tone\n\n1.png two\n", "line 3: expected an image path, a tab"),
        ("a.txt", "0.png\tone\tchecked\n" * 3, "three columns"),
        ("a.txt", "Title\n0.png\tone\tchecked\n" + "1.png\ttwo\t\n" * 2, "three columns"),
        ("a.txt", "\n\n", "holds no samples"),
        ("a.csv", "file,text,label\n0.png,a,b\n", "both 'text' and 'label'"),
        ("a.csv", "0.png,Latin,a\n", r"data\.columns"),
        ("a.csv", 'file,text\n0.png,"a\n1.png,b\n', "line 2: its quotes do not pair up"),
        ("a.csv", 'file,text\n0.png,"a\n1.png,b"\n', "line 2: its label runs over several rows"),
        ("a.csv", "file,text,page\n0.png,a,b,1\n", "line 2: it has more cells"),
        ("a.jsonl", '{"file": "0.png", "text": "a"}\n{"file": ', "line 2: not valid JSON"),
        ("a.json", '{"0.png": "a", "0.png": "b"}', "two values"),
        ("a.json", '{"0.png": true}', "expected text"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
    ],
)
def test_a_faulty_file_gets_a_message(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_back(saved(tmp_path, name, text))


def test_settings_settle_what_is_ambiguous(folder):
    shutil.copytree(folder / "папка 1", folder / "other")
    file = saved(folder, "a.csv", "file,text,label\n3.png,a,b\n")
    with pytest.raises(InputError, match=r"could be in .* Set data\.root"):
        read_back(file, columns=["file", "label"])
    assert read_back(file, columns=["file", "label"], root=str(folder / "other")) == [
        (IMAGES[3], "b")
    ]
    for name, text in [("b.txt", ""), ("c.txt", "0.png\ta"), ("d.txt", "0.png\ta")]:
        saved(folder, name, text)
    with pytest.raises(InputError, match=r"several label files.* such as .*c\.txt, d\.txt"):
        read_back(folder)
    with pytest.raises(InputError, match=r"data\.format=names"):
        read_back(folder / "other")
    assert read_back(folder / "other", format="names")[3] == (IMAGES[3], "3")


def test_a_missing_image_is_not_replaced_by_a_namesake(folder):
    with pytest.raises(FileNotFoundError):
        read_back(saved(folder, "a.txt", "gone/0.png\ta\n"))


@pytest.mark.parametrize(
    ("layout", "count", "label"),
    [
        ("csv-header", 7, 'Highland " Weaver Overpowered  '),
        ("first-space", 8, "03/09/2009"),
        ("formulas-by-number", 8, r"\int _ { - \epsilon } ^ { \infty } d l"),
        ("gt-txt-pairs", 5, "natum indicat.Quatuor"),
        ("icdar-gt", 7, '"SCAN"'),
        ("jsonl", 8, "Virgin"),
        ("label-in-name", 7, "看著清水，鼻著芳味"),
        ("mmocr-json", 8, "PACIFIC"),
        ("paddleocr-absolute-paths", 6, "X2:20:2"),
        ("paddleocr-tab", 8, "XE1:32:1"),
    ],
)
def test_real_layouts(real_data, layout, count, label):
    samples = read_back(
        real_data / "layouts" / layout, format="names" if "name" in layout else None
    )
    assert len({image for image, _ in samples}) == len(samples) == count
    assert any(text.startswith(label) for _, text in samples)


def test_an_unknown_format_is_refused_with_the_known_ones(lines):
    with pytest.raises(InputError, match=r"data\.format cannot be 'csv'\. Use tab, .*table"):
        open_source(SourceConfig(path=str(lines)), DataConfig(format="csv"))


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


@pytest.mark.slow
def test_samples_used_and_named_are_the_rows_given(tmp_path, caplog):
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
        caplog.clear()
        try:
            found = rows_of(written(folder, kind, rows))
        except InputError:
            outcomes["refused"] += 1
            return
        outcomes["read"] += 1
        # With neither an image, a suffix nor a label, a first row cannot be told from a title.
        titles = len(re.findall(r"skipping .*n\d' as a title", caplog.text))
        assert not any(label.strip() or exists for label, exists in expected[:titles])
        expected = expected[titles:]
        order = sorted if kind == "pairs" else list
        assert order((row["label"], not row["fault"]) for row in found) == order(expected)

    check()
    assert outcomes["refused"] < outcomes["read"] / 8
