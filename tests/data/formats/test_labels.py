"""Labels and names are cleaned and checked alike, whatever their format."""

import os

import pytest
from support.label_rows import usable, with_images, written
from support.pages import rows as rows_of

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.images import UnreadableImage, read_image_file
from raytrain_ocr.data.shards import map_shards
from raytrain_ocr.data.storage.packing import cached_pack
from raytrain_ocr.files.location import Location

LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.fixture
def folder(tmp_path):
    return with_images(tmp_path / "data", *(f"img/{number}.png" for number in range(4)))


HOLD_LINE_BREAKS = ["quoted.csv", "doctr.json", "metadata.jsonl", "parquet", "lmdb", "pairs"]


@pytest.mark.parametrize("kind", HOLD_LINE_BREAKS)
def test_every_format_cleans_a_label_alike(folder, kind, caplog):
    labels = ["a \n", "\r\n b\r\n", "\ufeffc\n\x0c", "d\x07e\u0301"]
    rows = [(f"img/{number}.png", label) for number, label in enumerate(labels)]
    assert usable(written(folder, kind, rows)) == ["a ", " b", "c", "d\x07e\u0301"]
    assert caplog.text.count("has U+0007 in its label") == 1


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
