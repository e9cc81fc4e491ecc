"""Script, direction and orientation follow from the data."""

import io
import unicodedata

import numpy as np
import pytest
from bidi import algorithm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, features
from support import SMALL_VIT, draw, fitting, packed, small_config, write_lines

from raytrain_ocr import InputError, Reader
from raytrain_ocr.cli.data_inspection import check_data
from raytrain_ocr.data.preview import GAP, WIDTH, contact_sheet
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.synth import fonts
from raytrain_ocr.data.synth.fonts import BUNDLED

ARABIC, HEBREW = "رقم", "מחיר"
NUMBERS = ["2024-01-15", "050-1234567", "50%", "$20", "12.5", "(25)", "1/2", "+972", "١٢٣", "-"]
needs_shaping = pytest.mark.skipif(not features.check("raqm"), reason="Pillow has no FriBiDi")


def vocabulary(folder, labels, **changes):
    return packed(small_config(folder, write_lines(folder, labels), **changes)).vocab


def in_image(vocab, text):
    return "".join(vocab.tokens[index - 1] for index in vocab.encode(text))


@pytest.fixture(scope="module")
def right_to_left(tmp_path_factory):
    labels = [f"{ARABIC} {HEBREW} " * 3 + word for word in [*NUMBERS, "abc[]:"]]
    return vocabulary(tmp_path_factory.mktemp("rtl"), labels, model__direction="rtl")


def test_the_direction_follows_from_the_labels_and_is_stored(tmp_path):
    lines = write_lines(tmp_path, [f"{ARABIC} 25", f"{ARABIC} a", "abc"])
    list(fitting(small_config(tmp_path, lines)))
    reader = Reader(tmp_path / "run")
    assert reader.config.model.direction == "rtl"
    assert in_image(reader.vocab, f"{ARABIC} a") == f"a {ARABIC[::-1]}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"the word {HEBREW} means price.", f"the word {HEBREW[::-1]} means price."),
        (f"{HEBREW} Microsoft {ARABIC}", f"{ARABIC[::-1]} Microsoft {HEBREW[::-1]}"),
        (f"{HEBREW} Microsoft", f"Microsoft {HEBREW[::-1]}"),
        (f"a {HEBREW} b", f"b {HEBREW[::-1]} a"),
    ],
)
def test_a_mainly_latin_line_may_overrule_the_models_direction(tmp_path, text, shown):
    vocab = vocabulary(tmp_path, [text], model__direction="rtl", model__bidi="by_line")
    assert in_image(vocab, text) == shown
    assert vocab.decode(vocab.encode(text)) == text


def caption_ink(*captions):
    """Returns whether each pixel of the last caption of a sheet is dark."""
    wide = np.full((1, WIDTH - 2 * GAP, 1), 255, np.uint8)
    sheet = np.asarray(contact_sheet([(wide, text) for text in captions]).convert("L"))
    return sheet[-32:] < 170


def test_a_caption_is_joined_and_runs_from_the_right():
    ink = caption_ink("سسسسسس ااا")
    columns = np.flatnonzero(ink.any(0))
    strokes = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    assert [len(stroke) > 40 for stroke in strokes] == [False, False, False, True]


def test_a_latin_word_in_a_caption_is_where_the_image_has_it():
    latin = caption_ink("WWW")[:, :50]
    assert (caption_ink(ARABIC * 3, f"{ARABIC} WWW")[:, :50] == latin).all()
    assert (caption_ink(ARABIC * 3, f"WWW {ARABIC}")[:, :50] != latin).any()


def test_a_caption_takes_a_font_of_the_machine_or_says_that_none_fits(monkeypatch, caplog):
    files_in, installed = fonts.files_in, []
    monkeypatch.setattr(fonts, "files_in", lambda p: installed if p == "system" else files_in(p))
    assert (caption_ink("の") == caption_ink(r"\u306e")).all()
    assert "No font on this machine has の" in caplog.text
    installed.append(BUNDLED / "STIXGeneral.ttf")
    assert 5 < caption_ink("の").any(0).sum() < 16


def test_a_line_in_the_other_script_has_its_own_direction(tmp_path, right_to_left):
    vocab = vocabulary(tmp_path, ["abc abc abc", f"abc abc {HEBREW}:"])
    assert vocab.direction == "ltr"
    assert in_image(vocab, f"{HEBREW}:") == f":{HEBREW[::-1]}"
    assert in_image(vocab, f"abc {HEBREW}:") == f"abc {HEBREW[::-1]}:"
    assert [in_image(right_to_left, text) for text in ("abc:", "12 25")] == ["abc:", "12 25"]


@given(st.lists(st.sampled_from([ARABIC, HEBREW, *NUMBERS]), max_size=4), st.data())
def test_numbers_among_right_to_left_words_are_in_the_images_order(right_to_left, words, data):
    text = " ".join(
        data.draw(st.permutations([*words, data.draw(st.sampled_from([ARABIC, HEBREW]))]))
    )
    # The package's older algorithm, in Python, shares no code with the one that we use.
    assert in_image(right_to_left, text) == algorithm.get_display(text, base_dir="R")
    assert right_to_left.decode(right_to_left.encode(text)) == text


@pytest.mark.parametrize(
    ("latin", "shown"), [("a(b)", "a(b)"), ("(abc)", "(abc)"), ("abc)", "(abc")]
)
def test_brackets_beside_latin_are_as_the_image_shows_them(right_to_left, latin, shown):
    text = f"{HEBREW} {latin}"
    assert in_image(right_to_left, text) == f"{shown} {HEBREW[::-1]}"
    assert right_to_left.decode(right_to_left.encode(text)) == text


@needs_shaping
def test_plain_arabic_is_drawn_joined(tmp_path):
    word = "سسسسسس"
    (tmp_path / "corpus.txt").write_text(word, "utf-8")
    data = {"train": "synthetic", "synthetic_style": "plain", "synthetic_samples": 12}
    config = small_config(
        tmp_path, "synthetic", data=data | {"corpus": str(tmp_path / "corpus.txt")}
    )
    dataset = Dataset(packed(config).train)
    rows = [row for row, label in enumerate(dataset.labels()) if label == word]
    assert rows
    for row in rows:
        pixels = np.asarray(Image.open(io.BytesIO(dataset.value("image", row))), float)
        inked = np.flatnonzero(pixels.min(0) < (pixels.min() + np.median(pixels)) / 2)
        assert len(inked) == inked[-1] - inked[0] + 1  # No gap between its letters.


def test_accents_and_spaces_have_one_form_in_training_and_scoring(tmp_path):
    forms = ["é a", unicodedata.normalize("NFD", "é a"), "é\u00a0a", "é\u202fa"]
    lines = write_lines(tmp_path, forms)
    for number in range(4):
        draw("e a").save(tmp_path / f"images/{number}.png")
    list(fitting(small_config(tmp_path, lines, train__steps=60, optim__lr=0.02)))
    reader = Reader(tmp_path / "run")
    assert reader.vocab.tokens == (" ", "a", "é")
    assert reader.evaluate(lines)["accuracy"] == 1


@pytest.mark.parametrize(
    ("entries", "label", "tokens"),
    [
        (["a", "ก", "กิ", "🇩🇪", "b", "c"], "กิกa🇩🇪", ["กิ", "ก", "a", "🇩🇪"]),
        (["e", "\u0301", "a"], "aé", ["a", "e", "\u0301"]),  # It lists the accent by itself.
        (["\u0958", "a", "b"], "a\u0958", ["a", "\u0915\u093c"]),  # NFC takes this letter apart.
        (["א", "ב", "🇩🇪"], "אבא🇩🇪", ["🇩🇪", "א", "ב", "א"]),
    ],
)
def test_dictionary_entries_of_several_code_points(tmp_path, entries, label, tokens):
    (tmp_path / "entries.txt").write_text("\n".join(entries), "utf-8")
    vocab = vocabulary(tmp_path, [label], data__dictionary=str(tmp_path / "entries.txt"))
    assert [vocab.tokens[index - 1] for index in vocab.encode(label)] == tokens
    assert vocab.decode(vocab.encode(label)) == unicodedata.normalize("NFC", label)


@pytest.mark.parametrize("text", ["a 1\nb 2\nc", "one\ntwo\na"])
def test_a_table_or_a_list_of_words_is_no_dictionary(tmp_path, text):
    (tmp_path / "entries.txt").write_text(text)
    with pytest.raises(InputError, match="more than one character"):
        vocabulary(tmp_path, ["a"], data__dictionary=str(tmp_path / "entries.txt"))


def vertical(folder, labels):
    lines = write_lines(folder, labels)
    for number, label in enumerate(labels):
        draw(label).rotate(-90, expand=True).save(folder / f"images/{number}.png")
    return lines


def test_vertical_lines_are_turned_and_the_rule_is_stored(tmp_path):
    list(fitting(small_config(tmp_path, vertical(tmp_path, ["abc", "abc12", "21cba1"]))))
    reader, image = Reader(tmp_path / "run"), draw("abc12")
    assert reader.config.model.image.rotate_tall == 1.5
    assert reader.read([image.rotate(-90, expand=True)]) == reader.read([image])


def test_vertical_lines_that_are_not_turned_are_named_with_the_setting(tmp_path):
    lines = vertical(tmp_path, ["abc", "abc12abc12"])
    found, words = check_data(
        str(lines), small_config(tmp_path, lines, model__image__rotate_tall=None)
    )
    assert words.count("set model.image.rotate_tall=1.5") == 2
    assert "widen" not in words
    assert (found["problems"]["label_too_long"], found["doubts"]) == (1, {"vertical_line": 1})


def test_narrow_characters_and_tall_formulas_stay_upright(tmp_path):
    lines = write_lines(tmp_path, ["1", "11", "abc", "abc12"])
    for number, width in enumerate([5, 16]):
        Image.new("L", (width, 28), number).save(tmp_path / f"images/{number}.png")
    assert check_data(str(lines), small_config(tmp_path, lines))[0]["rotate_tall"] is None
    lines = vertical(tmp_path, [r"\frac{a}{b}"])
    formulas = small_config(tmp_path, lines, SMALL_VIT | {"tokenizer": "latex"})
    assert check_data(str(lines), formulas)[0]["rotate_tall"] is None


def test_pages_and_far_wider_lines_get_a_warning_that_names_them(tmp_path, lines, caplog):
    list(fitting(small_config(tmp_path, lines)))
    font, page = ImageFont.truetype(BUNDLED / "DejaVuSans.ttf", 20), Image.new("L", (400, 300), 255)
    rows = [("Some words on a page, in rows. " * 2)[3 * n :][:31] for n in range(8)]
    ImageDraw.Draw(page).text((10, 10), "\n".join(rows), 0, font, spacing=12)
    images = {"page": page, "wide": draw("abc12" * 9), "large": draw("abc12").resize((920, 280))}
    faint = page.point(lambda shade: 190 + shade // 4)
    faint.paste(0, (0, 270, 400, 300))
    images |= {"faint": faint, "sideways": page.rotate(90, expand=True)}
    for name, image in images.items():
        image.save(tmp_path / f"{name}.png")
    assert len(Reader(tmp_path / "run").read([tmp_path / f"{name}.png" for name in images])) == 5
    for name in "page", "faint", "sideways":
        assert f"{name}.png seems to hold 8 lines" in caplog.text
    assert "large.png" not in caplog.text
    assert "wide.png" not in caplog.text  # CTC reads it in pieces.
    list(fitting(small_config(tmp_path, lines, SMALL_VIT, name="vit", train__steps=1)))
    Reader(tmp_path / "vit").read([tmp_path / "wide.png"])
    assert "wide.png is 366×14 pixels, far larger" in caplog.text
