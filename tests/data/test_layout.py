"""Direction and orientation follow from the data."""

import io

import numpy as np
import pytest
from bidi import algorithm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, features
from support import SMALL_VIT, draw, fitting, packed, small_config, write_lines
from support.labels import vertical, vocabulary

from raytrain_ocr import Reader, check_data
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.synth.fonts import BUNDLED
from raytrain_ocr.text.vocab import Vocabulary

ARABIC, HEBREW = "رقم", "מחיר"
NUMBERS = ["2024-01-15", "050-1234567", "50%", "$20", "12.5", "(25)", "1/2", "+972", "١٢٣", "-"]
needs_shaping = pytest.mark.skipif(not features.check("raqm"), reason="Pillow has no FriBiDi")


def test_right_to_left_text_is_learned_in_the_order_it_is_seen():
    vocab = Vocabulary(tuple("אבג 12.5xy"), direction="rtl")
    ids = vocab.encode("אב 12.5 ג xy")
    assert "".join(vocab.tokens[index - 1] for index in ids) == "xy ג 12.5 בא"


@given(st.text("אبa1٢.- (\u0301").map(str.strip))
def test_right_to_left_text_survives_the_round_trip(text):
    vocab = Vocabulary(tuple(set(text)), direction="rtl")
    assert vocab.decode(vocab.encode(text)) == text


def test_direction_and_rotation_are_stored_with_the_model(tmp_path, lines):
    settings = {"model__direction": "rtl", "model__image__rotate_tall": 1.5}
    list(fitting(small_config(tmp_path, lines, **settings)))
    reader, image = Reader(tmp_path / "run"), draw("abc12")
    assert reader.vocab.direction == "rtl"
    assert reader.read([image.rotate(-90, expand=True)]) == reader.read([image])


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


def test_vertical_lines_are_turned_and_the_rule_is_stored(tmp_path):
    list(fitting(small_config(tmp_path, vertical(tmp_path, ["abc", "abc12", "21cba1"]))))
    reader, image = Reader(tmp_path / "run"), draw("abc12")
    assert reader.config.model.image.rotate_tall == 1.5
    assert reader.read([image.rotate(-90, expand=True)]) == reader.read([image])


def test_narrow_characters_and_tall_formulas_stay_upright(tmp_path):
    lines = write_lines(tmp_path, ["1", "11", "abc", "abc12"])
    for number, width in enumerate([5, 16]):
        Image.new("L", (width, 28), number).save(tmp_path / f"images/{number}.png")
    assert check_data(str(lines), small_config(tmp_path, lines)).rotate_tall is None
    lines = vertical(tmp_path, [r"\frac{a}{b}"])
    formulas = small_config(tmp_path, lines, SMALL_VIT | {"tokenizer": "latex"})
    assert check_data(str(lines), formulas).rotate_tall is None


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
