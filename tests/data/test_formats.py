"""Every way of writing the same labels gives the same samples, or a message."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draw, encoded
from support.label_files import WRITERS, saved, write_lmdb

from raytrain_ocr import InputError, load_config
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.files.location import Location

LABELS = [
    "007",
    "1e3",
    "NA",
    "null",
    "=1+1",
    'a, "b"; c',
    '"q"',
    "é e\u0301 漢 हि",
    "x\u2028\x0cy",
    "\\",
]
NAMES = [f"папка 1/{number}.png" for number in range(len(LABELS))]
IMAGES = [encoded(draw(str(number))) for number in range(len(LABELS))]
CLEAN = list(zip(IMAGES, LABELS, strict=True))


def read(path, **settings):
    data = load_config({"data": settings}).data
    samples = read_samples(open_source(SourceConfig(path=str(path)), data))
    return [
        (s.image.read() if isinstance(s.image, Location) else s.image, s.label) for s in samples
    ]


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
        assert read(saved(folder, name, save(text))) == CLEAN, how
    assert read(folder) == CLEAN


any_label = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), min_size=1)


@given(
    st.sampled_from(
        ["tab.txt", "gt.txt", "plain.csv", "header.tsv", "doctr.json", "metadata.jsonl"]
    ),
    st.lists(any_label, min_size=1, max_size=5),
)
def test_any_label_survives(pictures, name, labels):
    file = saved(pictures, name, WRITERS[name](list(zip(NAMES, labels, strict=False))))
    try:
        assert [label for _, label in read(file)] == labels
    finally:
        file.unlink()


def test_numbers_in_json_stay_as_written(folder):
    text = f'{{"{NAMES[0]}": 1.50, "{NAMES[1]}": 1e3, "{NAMES[2]}": NaN}}'
    assert [label for _, label in read(saved(folder, "a.json", text))] == ["1.50", "1e3", "NaN"]


def test_commas_spill_over_from_a_last_column(folder):
    text = f"filename,words\n{NAMES[0]},1,234.50\n"
    assert read(saved(folder, "easyocr.csv", text)) == [(IMAGES[0], "1,234.50")]
    assert read(saved(folder, "end.csv", f"file,text\n{NAMES[0]},a,\n")) == [(IMAGES[0], "a,")]
    typed = f'file, text\n{NAMES[0]}, "a, b"\n'
    assert read(saved(folder, "typed.csv", typed)) == [(IMAGES[0], "a, b")]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_guessed(folder, encoding):
    file = saved(folder, "labels.txt", f"{NAMES[0]}\t漢字\n", encoding)
    with pytest.raises(InputError, match=r"labels\.txt is not utf-8 .* data\.encoding"):
        read(file)
    assert read(file, encoding=encoding) == [(IMAGES[0], "漢字")]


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
        read(saved(tmp_path, name, text))


def test_settings_settle_what_is_ambiguous(folder):
    shutil.copytree(folder / "папка 1", folder / "other")
    file = saved(folder, "a.csv", "file,text,label\n3.png,a,b\n")
    with pytest.raises(InputError, match=r"could be in .* Set data\.root"):
        read(file, columns=["file", "label"])
    assert read(file, columns=["file", "label"], root=str(folder / "other")) == [(IMAGES[3], "b")]
    for name, text in [("b.txt", ""), ("c.txt", "0.png\ta"), ("d.txt", "0.png\ta")]:
        saved(folder, name, text)
    with pytest.raises(InputError, match=r"several label files.* such as .*c\.txt, d\.txt"):
        read(folder)
    with pytest.raises(InputError, match=r"data\.format=names"):
        read(folder / "other")
    assert read(folder / "other", format="names")[3] == (IMAGES[3], "3")


def test_a_missing_image_is_not_replaced_by_a_namesake(folder):
    with pytest.raises(FileNotFoundError):
        read(saved(folder, "a.txt", "gone/0.png\ta\n"))


@pytest.mark.parametrize("wrap", [bytes, lambda image: {"bytes": image, "path": None}])
def test_parquet(tmp_path, wrap):
    pq.write_table(
        pa.table({"text": LABELS, "image": list(map(wrap, IMAGES))}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == read(tmp_path) == CLEAN


def test_lmdbs_in_and_below_a_folder(tmp_path):
    write_lmdb(tmp_path / "a", CLEAN[:4], 4)
    write_lmdb(tmp_path / "b/c", CLEAN[4:], 6)
    assert read(tmp_path) == CLEAN
    assert read(tmp_path / "a") == CLEAN[:4]


@pytest.mark.parametrize(
    ("held", "count", "size", "message"),
    [
        (0, 0, None, "empty"),
        (3, None, None, "half written"),
        (3, 5, None, "counts 5 records, but lacks number 4"),
        (3, 2, None, "more records"),
        (10, 10, 8192, "cut short"),
    ],
)
def test_a_broken_lmdb_is_refused_by_name(tmp_path, held, count, size, message):
    write_lmdb(tmp_path, CLEAN[:held], count)
    file = tmp_path / "data.mdb"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=rf"data\.mdb .*{message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("image", "text"), [("png", "gt.txt"), ("nrm.png", "gt.txt"), ("png", "txt")]
)
def test_pairs(tmp_path, image, text):
    for number, (content, label) in enumerate(CLEAN):
        (tmp_path / f"v1.{number}.{image}").write_bytes(content)
        saved(tmp_path, f"v1.{number}.{text}", f"\ufeff{label}\r\n")
    assert read(tmp_path) == CLEAN


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["11_Lube_454.png", "12_3RD_5.png"], ["Lube", "3RD"]),
        (["a_b c_7.png", "b_2.png", "漢_1.PNG"], ["a_b c", "b", "漢"]),
        (["invoice_0.png", "receipt_1.png"], ["invoice", "receipt"]),
    ],
)
def test_names_are_labels_only_with_the_setting(tmp_path, names, labels):
    for name in names:
        (tmp_path / name).write_bytes(IMAGES[0])
    with pytest.raises(InputError, match=rf"shows '{labels[0]}', set data\.format=names"):
        read(tmp_path)
    assert [label for _, label in read(tmp_path, format="names")] == labels


def test_a_folder_of_several_splits_is_not_merged(tmp_path):
    for split in ("train", "test"):
        write_lmdb(tmp_path / "lmdb" / split, CLEAN, 10)
    with pytest.raises(InputError, match="holds test and train data"):
        read(tmp_path)


def test_blank_lines_keep_their_number_and_an_image_with_no_line_is_named(tmp_path):
    (tmp_path / "train").mkdir()
    for number in (0, 1, 3):
        (tmp_path / f"train/{number:07d}.png").write_bytes(IMAGES[number])
    file = saved(tmp_path, "math.txt", "a , b\r\n\r\nother split\r\nc ^ 2\r\n")
    assert read(file) == [(IMAGES[0], "a , b"), (IMAGES[1], ""), (IMAGES[3], "c ^ 2")]
    (tmp_path / "train/0000004.png").write_bytes(IMAGES[4])
    with pytest.raises(InputError, match=r"0000004\.png has no line"):
        read(file)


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
    samples = read(real_data / "layouts" / layout, format="names" if "name" in layout else None)
    assert len({image for image, _ in samples}) == len(samples) == count
    assert any(text.startswith(label) for _, text in samples)


def test_an_unknown_format_is_refused_with_the_known_ones(lines):
    with pytest.raises(InputError, match=r"data\.format cannot be 'csv'\. Use tab, .*table"):
        open_source(SourceConfig(path=str(lines)), DataConfig(format="csv"))
