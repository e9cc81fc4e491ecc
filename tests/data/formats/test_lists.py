"""Every row of a list or a table is a sample or a title, and its label is the one written."""

import logging

import pytest
from support.label_files import saved
from support.label_rows import images_of, usable, with_images, written
from support.pages import rows as rows_of
from support.pages import samples

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.shards import map_shards
from raytrain_ocr.data.storage.packing import cached_pack
from raytrain_ocr.files.location import Location


def test_a_box_in_a_list_does_not_become_the_label(tmp_path):
    file = saved(tmp_path, "a.txt", "0.png 120 90 241 130 KX 4071\n1.png 5 130 276 170 MB 2290\n")
    with pytest.raises(InputError, match=r"If they are a box.* data\.format=space"):
        samples(file)


@pytest.mark.parametrize(
    ("file", "row", "image", "label"),
    [
        ("lines.txt", "z01-000-00 ok 160 12 4 7 15 88 12|barrels", "lines/{}.png", "12 barrels"),
        ("gt.txt", "z01-000-00 err 160 12 4 7 15 88 a|b", "{}.png", "a b"),
        ("ascii/lines.txt", "z01-000u-00 ok 1 2 4 7 15 88 a", "lines/z01/z01-000u/{}.png", "a"),
        ("words.txt", "z01-000-00-01 ok 160 4 7 15 88 CD 1958", "words/z01/z01-000/{}.png", "1958"),
        ("words.txt", "z01-000-00-01 ok 160 1 4 7 15 88 NP M Ps", "words/{}.png", "M Ps"),
        ("s.txt", "z01-000-s00-00 0 ok 160 12 4 7 15 88 a|b", "sentences/{}.png", "a b"),
    ],
)
def test_iam(tmp_path, file, row, image, label):
    image = image.format(row.split()[0])
    (with_images(tmp_path, image) / "ascii").mkdir()
    path = saved(tmp_path, file, "# id result x y w h text\n" * 25 + row)
    assert [(sample.label, sample.line) for sample in samples(path)] == [(label, 26)]
    assert images_of(tmp_path, file) == [image]


@pytest.fixture
def folder(tmp_path):
    return with_images(tmp_path / "data", *(f"img/{number}.png" for number in range(4)))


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
def test_a_title_is_printed_once(folder, caplog, name, text):
    caplog.set_level(logging.INFO, "raytrain_ocr")
    given = SourceConfig(path=str(saved(folder, name, text)))
    pack = cached_pack(given, DataConfig(), Location.of(folder.parent / "packs"))
    assert map_shards(pack.folder)["label"].to_pylist() == ["a"]
    assert caplog.text.count("line 1: skipping") == caplog.text.count("Found 0.png") == 1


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
