"""The synthetic source."""

import io
import random
import shutil

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from PIL import Image
from support import packed, small_config, write_lines

from raytrain_ocr import InputError, load_config
from raytrain_ocr.data.synth import fonts
from raytrain_ocr.data.synth.rendering import render_lines
from raytrain_ocr.data.synth.typesetting import typeset
from raytrain_ocr.data.synth.writing import synth_data
from raytrain_ocr.files.location import Location
from raytrain_ocr.training.plan import make_plan

MONO = fonts.BUNDLED / "DejaVuSansMono.ttf"


@pytest.mark.slow
def test_lines_are_the_same_in_any_number_of_processes(monkeypatch):
    texts = ["TOTAL 12.50", "CASH 20.00"]
    alone = rendered(45, texts=texts)
    monkeypatch.setattr("raytrain_ocr.data.synth.rendering.CHUNK", 2)
    assert rendered(45, texts=texts) == alone


def rendered(count, dictionary=None, texts=(), **settings):
    values = {f"synthetic_{key}": value for key, value in ({"fonts": "bundled"} | settings).items()}
    config = load_config({"data": values})
    return list(render_lines(count, 0, config.data, dictionary, texts, config.model.vocabulary()))


@pytest.mark.parametrize(("style", "mode"), [("plain", "L"), ("document", "L"), ("scene", "RGB")])
def test_lines_repeat_and_hold_ink(style, mode):
    texts = ["TOTAL 12.50", ".", "שלום 12", "é"]
    lines = rendered(100, None, texts, style=style)
    assert lines == rendered(100, None, texts, style=style)
    images = [Image.open(io.BytesIO(line.image)) for line in lines]
    assert {image.mode for image in images} == {mode}
    assert min(np.ptp(np.asarray(image.convert("L"))) for image in images) > 0
    assert len({line.label for line in lines}) > 30
    assert {c for line in lines for c in line.label} <= set("".join(texts))


def test_no_text_is_rendered_in_a_font_that_lacks_it(tmp_path):
    hollow = TTFont(MONO)
    hollow["glyf"]["b"] = hollow["glyf"]["space"]
    hollow.save(tmp_path / "hollow.ttf")
    shutil.copy(fonts.BUNDLED / "cmex10.ttf", tmp_path)  # Brackets and sums, where letters belong.
    (tmp_path / "damaged.otf").write_text("no font")
    lines = rendered(30, ["a", "b", "ж", "c", "漢"], fonts=str(tmp_path))
    assert {c for line in lines for c in line.label} == set("aжc")
    assert [font.file.name for font in fonts.find([str(tmp_path)])] == ["hollow.ttf"]
    with pytest.raises(InputError, match=r"No font can draw 2 .* 漢 字.*data\.synthetic_fonts"):
        rendered(1, ["a", "漢", "字"])
    with pytest.raises(InputError, match="absent holds no text font"):
        rendered(1, fonts=["bundled", str(tmp_path / "absent")])


@pytest.mark.slow
def test_a_share_of_each_epoch_is_added_and_never_shows_a_held_out_label(tmp_path):
    labels = [f"{a}{b}{c}{a}{b}{c}" for a in "abcdef" for b in "ghijk" for c in "lmnop"]
    settings = {"val": None, "synthetic_share": 0.75, "synthetic_samples": 900}
    config = small_config(tmp_path, write_lines(tmp_path / "real", labels), data=settings)
    train, val = packed(config).open()
    held_out = {val.dataset.value("label", row) for row in val.rows}
    assert held_out and val.rows.max() < len(labels)
    imitated = set(list(train.dataset.labels())[len(labels) :])
    assert len(imitated & set(labels)) > 100
    assert not imitated & held_out

    sampler = make_plan(config, packed(config)).sampler
    epoch = np.concatenate([sampler.batch(step)[1] for step in range(sampler.steps_per_epoch)])
    assert (epoch >= len(labels)).mean() == pytest.approx(0.75, abs=0.03)

    listed = Location.of(synth_data(tmp_path / "out", config, 20)).read().decode()
    written = [row.split("\t")[1] for row in listed.splitlines()]
    assert written == list(train.dataset.labels())[len(labels) :][:20]


def test_a_corpus_gives_the_text(tmp_path):
    (tmp_path / "corpus.txt").write_bytes("\ufeffαβγ δ\r\n\r\nδδ\r\n".encode())
    data = {"corpus": str(tmp_path / "corpus.txt"), "synthetic_samples": 40}
    assert packed(load_config({"storage": str(tmp_path), "data": data})).vocab.tokens == (*" αβγδ",)


def test_spaces_are_kept_though_the_dictionary_leaves_them_out():
    labels = [line.label for line in rendered(30, list("abc7"), ["ab 7 c"])]
    assert all(label.count(" ") == 2 for label in labels)


@pytest.mark.parametrize("style", ["plain", "document"])
def test_added_lines_are_never_validated_on_nor_hide_unreadable_images(tmp_path, style):
    lines = write_lines(tmp_path / "real", 40)
    added = {"synthetic_share": 0.5, "synthetic_samples": 100, "synthetic_style": style}
    config = small_config(tmp_path, lines, data=added | {"val": None})
    assert packed(config).open()[1].rows.max() < 40
    for number in range(5):
        (lines.parent / f"images/{number}.png").write_text("no image")
    with pytest.raises(InputError, match=r"Over 5% of the 3\d training samples would be left out"):
        make_plan(config, packed(config))


def test_a_right_to_left_line_starts_at_the_right_though_it_starts_in_latin():
    (font,) = fonts.find([str(fonts.BUNDLED / "DejaVuSans.ttf")])
    ink = typeset("WWW י", font, "rtl", random.Random(0)).sum(0)
    inked = np.trim_zeros(ink)
    assert inked[:15].sum() < inked[-15:].sum() / 2


def test_no_folder_is_made_for_no_lines(tmp_path):
    with pytest.raises(InputError, match="count must be at least 1"):
        synth_data(tmp_path / "out", count=0)
    assert not (tmp_path / "out").exists()
