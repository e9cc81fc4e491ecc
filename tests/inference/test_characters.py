"""Characters and words: their texts, their confidences and their boxes."""

import csv
import io
import itertools
import json
import math
import random
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from bidi import get_display
from PIL import Image, ImageDraw, ImageFont
from support import SMALL_SVTR, STORED, draw, write_lines
from support.command_line import run
from support.published import published

from raytrain_ocr import Reader, load_config
from raytrain_ocr.data.sample import rectangle
from raytrain_ocr.decoding.alignment import Lattice
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.inference.characters import Geometry, locate
from raytrain_ocr.text.unicode import visual_indices
from raytrain_ocr.text.vocab import Vocabulary

CONFIG = load_config({"model": SMALL_SVTR}).model


def located(frames, geometry=None, **rules):
    """A frame is 10 pixels wide, and is a token or a dict of probabilities. `_` is the blank."""
    frames = [frame if isinstance(frame, dict) else {frame: 1} for frame in frames]
    tokens = sorted({token for frame in frames for token in frame} - {"_"})
    vocab = Vocabulary(tuple(tokens), **{"bidi": True, "normalize": True} | rules)
    rows = np.array([[[frame.get(t, 0) for t in ("_", *tokens)] for frame in frames]], np.float32)
    (line,) = CtcDecoder(CONFIG, vocab, LanguageModel()).decode(rows, with_tokens=True)
    geometry = geometry or Geometry((20, 10 * len(frames)), False, 1.0, None)
    return line, *locate(line, line.probability, vocab, geometry)


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_a_texts_probability_is_that_of_pytorchs_ctc_loss(kind):
    logits = torch.randn(4, 9, 4, generator=torch.Generator().manual_seed(0))
    texts = [[1, 1, 2], [], [3, 2, 3, 1], [1] * 6]
    losses = torch.nn.functional.ctc_loss(
        logits.log_softmax(2).transpose(0, 1),
        torch.tensor([*itertools.chain(*texts)]),
        [9] * 4,
        list(map(len, texts)),
        reduction="none",
    )
    found = Lattice(kind(logits.softmax(2)), texts, [0, 1, 2, 3]).probabilities()
    assert found == pytest.approx(losses.neg().exp().tolist(), rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_is_the_likeliest_of_all_paths(seed):
    probabilities, text = np.random.default_rng(seed).dirichlet([1] * 3, 6), [1, 1, 2]
    paths = [
        path
        for path in itertools.product(range(3), repeat=6)
        if [token for token, _ in itertools.groupby(path) if token] == text
    ]
    best = max(paths, key=lambda path: probabilities[range(6), path].prod())
    states = Lattice(probabilities[None], [text, [2]], [0, 0])._best_paths()[:, 0]
    assert tuple(text[state // 2] if state % 2 else 0 for state in states) == best


@pytest.mark.parametrize(
    ("frames", "confidences"),
    [
        (["a", {"b": 0.6, "c": 0.4}, "a"], [1, 0.6, 1]),
        (["a", "_", {"b": 0.7, "_": 0.3}, "_"], [1, 0.7]),
        (["a", "_", {"_": 0.6, ".": 0.4}, "_", "b"], [1, 0.6]),
        ([{"a": 0.6, "_": 0.4}, "a", {"_": 0.6, "a": 0.4}, {"b": 0.6, "_": 0.4}, "b"], [1, 1]),
        (["1", {"_": 0.8, "1": 0.2}, "1"], [1, 0.8]),
        (["1", "_", "_", {"_": 0.7, "1": 0.3}], [0.7]),
    ],
    ids=["other", "absent", "missing", "shifted", "merged", "doubled"],
)
def test_the_doubt_falls_on_the_right_character(frames, confidences):
    _, characters, _ = located(frames)
    assert [c.confidence for c in characters] == pytest.approx(confidences, abs=1e-4)


def test_words_join_their_characters_and_leave_out_a_wide_gap():
    _, characters, words = located([" ", "a", {"b": 0.6, "a": 0.1, "c": 0.3}, " ", *"_" * 6, *"cd"])
    assert "".join(c.text for c in characters) == "ab cd"
    assert [(w.text, w.box) for w in words] == [("ab", (10, 0, 30, 20)), ("cd", (97, 0, 120, 20))]
    assert words[0].confidence == pytest.approx(0.7, abs=0.11)


@pytest.mark.parametrize(
    ("shown", "text", "places"),
    [
        ("גבא", "אבג", [2, 1, 0]),
        ("1001 בא", "אב 1001", [6, 5, 4, 0, 1, 2, 3]),
        ("(ב) א", "א (ב)", [4, 3, 2, 1, 0]),
        ("ab(c) בא", "אב ab(c)", [7, 6, 5, 0, 1, 2, 3, 4]),
        ("ab 12 בא", "אב ab 12", [7, 6, 5, 0, 1, 2, 3, 4]),
        ("ها\u200cب", "ب\u200cاه", [3, 2, 1, 0]),
    ],
)
def test_right_to_left_characters_come_in_reading_order(shown, text, places):
    line, characters, _ = located(
        [*itertools.chain(*zip(shown, itertools.repeat("_")))], direction="rtl"
    )
    assert line.text == "".join(c.text for c in characters) == text
    assert [round((c.box[0] + c.box[2] - 10) / 40) for c in characters] == places


@pytest.mark.parametrize("direction", ["ltr", "rtl"])
def test_the_order_of_the_indices_is_that_of_the_bidi_algorithm(direction):
    rng, unmirrored = random.Random(0), str.maketrans(")]", "([")
    for _ in range(500):
        text = "".join(rng.choices("אבجدab12٣ ,-%()[]!", k=rng.randint(1, 20)))
        shown = get_display(text, base_dir=direction[0].upper())
        ours = "".join(text[index] for index in visual_indices(text, direction))
        assert ours.translate(unmirrored) == shown.translate(unmirrored), text


def test_a_joined_accent_and_a_long_token_keep_their_places():
    _, characters, _ = located(["e", {"\u0301": 0.6, "_": 0.4}, "ff", "x"])
    assert [(c.text, *c.box[::2]) for c in characters] == [
        *(("é", 0, 20), ("f", 20, 25), ("f", 25, 30), ("x", 30, 40))
    ]
    assert characters[0].confidence == pytest.approx(0.6, abs=1e-4)


@pytest.mark.parametrize(
    ("geometry", "box"),
    [
        (Geometry((20, 100), False, 0.5, None), (50, 0, 100, 20)),
        (Geometry((100, 20), True, 0.5, None), (0, 50, 20, 100)),
        (Geometry((20, 100), False, 0.5, rectangle(7, 300, 207, 340)), (107, 300, 207, 340)),
        (Geometry((20, 100), False, 0.5, rectangle(207, 340, 7, 300)), (7, 300, 107, 340)),
    ],
    ids=["padded", "vertical", "on a page", "upside down"],
)
def test_boxes_are_in_the_users_image(geometry, box):
    assert located("ab__", geometry)[1][1].box == box


def test_boxes_lie_on_the_letters_that_a_font_has_drawn():
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 28)
    text, image = "Total 42.50 William", Image.new("L", (330, 40), 255)
    ImageDraw.Draw(image).text((25, 4), text, font=font)
    (found,) = Reader(published("v6")).read_each([image], characters=True)
    assert "".join(character.text for character in found.characters) == text
    for index, character in enumerate(found.characters):
        middle = 25 + (font.getlength(text[:index]) + font.getlength(text[: index + 1])) / 2
        # The model has one frame for every 7 pixels of this image, and an `i` is 8 wide.
        assert character.box[0] - 3 <= middle <= character.box[2] + 3 or character.text == " "


@pytest.mark.parametrize("model", ["v1/runs/svtr", "v3/svtr.onnx", "v1/runs/vit"])
def test_the_command_prints_them_in_every_format(model, tmp_path):
    draw("a2c1").save(file := tmp_path / "line.png")
    command = "predict", STORED / model, file, "--characters"
    (line,) = json.loads(run(*command, "--json").stdout)["predictions"]
    assert [c["text"] for c in line["characters"]] == list("a2c1")
    assert math.prod(c["confidence"] for c in line["characters"]) == pytest.approx(
        line["confidence"]
    )
    assert (line["box"], line["words"][0]["text"]) == ([0, 0, 38, 14], "a2c1")
    assert (line["words"][0]["box"] is None) == ("vit" in model)
    rows = list(csv.DictReader(io.StringIO(run(*command, "--csv").stdout)))
    assert [row["level"] for row in rows] == ["line", "word", *["character"] * 4]
    cells = run(*command).stdout.splitlines()[-1].split("\t")
    assert (cells[1], cells[4:]) == ("1", list(map(str, line["characters"][3]["box"] or [""] * 4)))


@pytest.mark.parametrize("model", ["v3/svtr.onnx", "v1/runs/vit"])
@pytest.mark.parametrize(
    ("name", "options"), [("p.txt", []), ("p.csv", ["--csv"]), ("p.json", ["--json"])]
)
def test_given_back_as_labels_only_the_lines_count(tmp_path, model, name, options):
    images = write_lines(tmp_path / "lines", ["abc", "c1", "21a"]).parent / "images"
    printed = run("predict", STORED / model, images, "--characters", *options).stdout
    (tmp_path / name).write_text(printed)
    scores = Reader(STORED / model).evaluate(tmp_path / name)
    assert (scores["samples"], scores["accuracy"]) == (3, 1)
