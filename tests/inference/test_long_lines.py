"""Lines that are too long for the widest canvas."""

import random

import numpy as np
import pytest
from PIL import Image
from support import SMALL_SVTR
from support.tiny_pretrained import write_ppocr

from raytrain_ocr import Reader, load_config
from raytrain_ocr.config import with_values
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.torch_engine import TorchEngine
from raytrain_ocr.networks.opening import open_model

TOKENS = "ab1 אב"


class BarEngine(Engine):
    """A stand-in for a CTC network. Each frame of four pixels reads the shade in its middle."""

    def __init__(self, sure=9.0, **image):
        model = SMALL_SVTR | {"image": {"sizes": [[16, 32], [16, 128]]} | image, "direction": "rtl"}
        config = load_config({"model": model})
        super().__init__("bars", config, config.model.vocabulary(TOKENS))
        self.sure, self.frames = sure, []

    def batch_size(self, canvas):
        return 3

    def infer(self, pixels, extents, alone=False):
        shades = pixels[:, 0, 2::4, 0]
        self.frames.append(shades.size)
        is_class = shades[..., None] == 40 * np.arange(len(TOKENS) + 1)
        is_class[..., 0] |= ~is_class.any(2)
        return (np.float32(self.sure) * is_class,)

    def build_decoder(self, language):
        return CtcDecoder(self.config.model, self.vocab, language)


def bars(engine, text):
    """Each character is 8 pixels of its shade, and then 8 of none."""
    row = np.array([[40 * index, 0] for index in engine.vocab.encode(text)], np.uint8).repeat(8)
    return np.tile(row, (16, 1))


def random_text(length, tokens="ab1 "):
    return "a" + "".join(random.Random(length).choices(tokens, k=length - 2)) + "b"


@pytest.mark.parametrize("image", [{"fit": "pad"}, {"fit": "stretch"}, {"fit": "keep"}])
def test_a_line_of_any_length_is_read_with_work_in_proportion(image):
    engine = BarEngine(**image)
    texts = [*map(random_text, range(21, 60)), "1" * 100, random_text(3000), "אבב אא " * 20 + "ab"]
    for text in texts:
        engine.frames.clear()
        (found,) = Reader(engine).read_each([bars(engine, text)])
        assert (found.text, found.warning) == (text, None)
        assert max(engine.frames) <= 3 * 32 and sum(engine.frames) < 11 * len(text)


def test_the_characters_of_a_long_line_have_their_boxes():
    engine, text = BarEngine(fit="pad", rotate_tall=2), random_text(90)
    line = bars(engine, text)
    level, tall = Reader(engine).read_each([line, np.rot90(line, -1)], characters=True)
    for found, axis in (level, 0), (tall, 1):
        middles = [(c.box[axis] + c.box[axis + 2]) / 2 for c in found.characters]
        assert middles == pytest.approx(4 + 16 * np.arange(len(text)), abs=4)


@pytest.mark.parametrize(("sure", "passes"), [(20, 1), (5, 2)])
def test_a_squeezed_line_that_is_read_well_keeps_its_reading(sure, passes):
    engine = BarEngine(sure, fit="pad")
    (found,) = Reader(engine).read_each([bars(engine, "ab1ab1ab1a")])
    assert (found.text, len(engine.frames)) == ("ab1ab1ab1a", passes)
    assert found.probability == pytest.approx((1 + 6 * np.exp(-sure)) ** -32, rel=0.25)


def test_a_line_past_the_limit_is_refused_unread():
    engine = BarEngine()
    (found,) = Reader(engine).read_each([np.zeros((2, 8002), np.uint8)])
    assert "over 4,000 times as long as high" in found.error
    assert not engine.frames


def test_a_checkpoint_is_scored_on_the_texts_that_it_predicts(tmp_path):
    model = write_ppocr(tmp_path / "base")
    reader = Reader(TorchEngine(open_model(str(model))))
    colours = np.random.default_rng(0).integers(0, 2, (1, 1200, 3), np.uint8) * 255
    Image.fromarray(colours.repeat(48, 0).repeat(16, 1)).save(tmp_path / "line.png")
    (found,) = reader.read([tmp_path / "line.png"])
    assert len(found.text) > 400  # The widest canvas has no more frames.
    (tmp_path / "labels.txt").write_text(f"line.png\t{found.text}\n", "utf-8")
    assert reader.evaluate(tmp_path / "labels.txt")["accuracy"] == 1


def test_a_lexicon_holds_for_every_word_of_a_long_line(tmp_path):
    words = random.Random(0).choices(["abba1", "1ab", "bab1ab1ab1"], k=40)
    (lexicon := tmp_path / "words.txt").write_text(" ".join(words))
    engine, text = BarEngine(fit="pad"), " ".join(words)
    engine.config = with_values(engine.config, {"data.lexicon": str(lexicon)})
    reader = Reader(engine)
    assert reader.read([bars(engine, text.replace("1ab1", "1aa1"))])[0].text == text
    wordless = "ab1" * 30  # No word fits it, so the best path stays.
    assert reader.read([bars(engine, wordless)])[0].text == wordless
