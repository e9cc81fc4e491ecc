"""The parts that PaddleOCR's format adds around a network. They need no tracing."""

import math

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from onnxscript import GraphBuilder, ir
from support import SMALL_SVTR, random_images

from raytrain_ocr import load_config
from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.loading.batch import Images
from raytrain_ocr.data.loading.canvas import assign_buckets, place
from raytrain_ocr.decoding.ctc import CtcDecoder
from raytrain_ocr.decoding.language_model import LanguageModel, Ngrams
from raytrain_ocr.exporting.paddleocr import dictionary, preprocessing
from raytrain_ocr.exporting.paddleocr.graph import paddleocr_graph
from raytrain_ocr.text.unicode import logical_order
from raytrain_ocr.text.vocab import Vocabulary

CONFIG = load_config({"model": SMALL_SVTR}).model


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def as_input(*lines, width=None):
    """Pads RGB lines of height 48, as RapidOCR does."""
    batch = np.zeros((len(lines), 3, 48, width or max(x.shape[1] for x in lines)), np.float32)
    for row, line in zip(batch, lines, strict=True):
        row[..., : line.shape[1]] = (line[..., ::-1].transpose(2, 0, 1) / 255 - 0.5) / 0.5
    return {"x": batch}


def blotches(width):
    coarse = np.random.default_rng(width).integers(0, 256, (6, width // 12 + 1, 3), np.uint8)
    return cv2.resize(coarse, (width, 48))


def read(session, inputs):
    """Returns the text and the frames of its characters, for each line."""
    entries = session.get_modelmeta().custom_metadata_map["character"].splitlines()
    characters, (probabilities,) = ["", *entries, " "], session.run(None, inputs)
    assert probabilities.shape[2] == len(characters)
    assert probabilities.sum(2) == pytest.approx(1, abs=1e-4)
    paths = probabilities.argmax(2)
    starts = [np.flatnonzero(path * (np.diff(path, prepend=0) != 0)) for path in paths]
    return [
        ("".join(characters[n] for n in path[frames]), frames.tolist())
        for path, frames in zip(paths, starts, strict=True)
    ]


def preprocessor(image):
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape([1, 3, 48, "width"]))
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="preprocessing")
    op = GraphBuilder(graph).op
    graph.outputs.extend(preprocessing.place(op, x, op.Shape(x, start=3), image))
    session = session_of(ir.to_proto(ir.Model(graph, ir_version=10)))
    return lambda line: session.run(None, as_input(line))


def constant_network(probabilities):
    """Gives these probabilities, (frames, classes), for every image."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]>
        network (uint8[batch, 16, width, 1] pixels, int64[batch, 2] extents) => (float[] logits) {
            logits = Log(probabilities)
        }"""
    )
    values = np.asarray(probabilities, np.float32)[None] + 1e-12
    model.graph.initializer.append(onnx.numpy_helper.from_array(values, "probabilities"))
    return model


def wrapped(vocab, probabilities, ngrams=None, config=CONFIG):
    model = paddleocr_graph(constant_network(probabilities), config, vocab, ngrams)
    onnx.checker.check_model(model)
    return session_of(model)


@pytest.mark.parametrize(
    "changes",
    [
        {"fit": "stretch", "channels": 1, "widen": 0.75, "rotate_tall": 1.5},
        {"fit": "round", "resample": "bicubic", "widen": 1.5},
        {"fit": "pad", "resample": "linear"},
        {"fit": "keep", "resample": "bilinear", "scale": 0.6, "rotate_tall": 2},
    ],
    ids=lambda changes: changes["fit"],
)
def test_the_graph_makes_the_canvas_of_training(changes):
    image = ImageConfig(sizes=[(16, 32), (32, 96), (64, 64), (32, 320)], **changes)
    run = preprocessor(image)
    for width in (1, 7, 24, 32, 33, 48, 100, 161, 300, 480, 630):
        line = blotches(width)
        source = line if image.channels == 3 else cv2.cvtColor(line, cv2.COLOR_RGB2GRAY)[..., None]
        canvas = image.sizes[assign_buckets([48], [width], image)[0]]
        (pixels,), (extent,) = run(line)
        wanted, wanted_extent = place(source, canvas, image)
        assert (pixels.shape, tuple(extent)) == (wanted.shape, wanted_extent)
        assert np.abs(pixels.astype(int) - wanted).mean() < 1.5


def test_a_thin_stroke_survives_shrinking():
    run = preprocessor(ImageConfig(sizes=[(16, 32)], channels=1))
    for row in range(20, 23):
        line = np.zeros((48, 96, 3), np.uint8)
        line[row] = 255
        assert run(line)[0].max() > 50


KINDS = {
    "positions": {"positions": True, "image": {"sizes": [[16, 32], [32, 120]], "fit": "pad"}},
    "rectifier": {"rectifier": {"size": [16, 48]}, "head": "columns", "frames": 5}
    | {"image": {"sizes": [[32, 64]], "channels": 3, "normalize": "symmetric"}},
}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
@pytest.mark.slow
def test_any_model_reads_any_width_whatever_its_neighbours(kind):
    torch.manual_seed(0)
    config = load_config({"model": SMALL_SVTR | KINDS[kind]}).model
    model = config.build(Vocabulary(tuple("abcdef"))).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.numel() < 5000 else 0.005)
    features = model.encode(random_images(4, config.image.sizes[0], config.image.channels))[0]
    model.classifier.bias.copy_(-model.classifier.weight @ features.mean((0, 1)))  # Varied texts.
    session = session_of(paddleocr_graph(model.onnx_graph(), config, model.vocab, None))
    lines, prepare = [blotches(w) for w in (1, 5, 47, 200, 333, 9000)], preprocessor(config.image)
    together = read(session, as_input(*lines))
    assert together == [read(session, as_input(line))[0] for line in lines]
    canvases = (Images(*map(torch.from_numpy, prepare(line))) for line in lines)
    wanted = [model.build_decoder()(model.infer(canvas))[0].text for canvas in canvases]
    assert [text for text, _ in together] == wanted
    assert len(set(wanted)) > 2


def test_characters_lie_where_they_are_in_the_line_and_the_padding_is_blank():
    vocab, path = Vocabulary(tuple("ab")), [1, 0, 0, 0, 2, 2, 0, 2]
    session = wrapped(vocab, np.eye(3)[path])
    inputs = as_input(blotches(128), blotches(640), blotches(32), blotches(3), width=800)
    assert session.run(None, inputs)[0].shape == (4, 100, 4)
    frames = [[1, 9, 15], [5, 45, 75], [0, 1, 3], [0, 1, 3]]
    assert read(session, inputs) == [("abb", each) for each in frames]
    assert read(session, as_input(blotches(3))) == [("abb", [0, 1, 3])]
    # On this canvas the line of 96 pixels fills half of the width, and the rest is padding.
    image = {"sizes": [[16, 64]], "fit": "pad", "widen": 1}
    config = load_config({"model": SMALL_SVTR | {"image": image}}).model
    session = wrapped(vocab, np.eye(3)[[1, 0, 2, 0, 0, 0, 0, 1]], config=config)
    assert read(session, as_input(blotches(96), width=320)) == [("aba", [1, 7, 11])]


@pytest.mark.parametrize(
    ("vocab", "path", "text"),
    [
        (Vocabulary((" ", "a", "b")), [1, 2, 1, 3, 1], "a b"),
        (Vocabulary(("a",)), [1, 1, 0, 1], "aa"),
        (Vocabulary(("a",)), [0, 0], ""),
        (Vocabulary(("a", "\u2028", "\x0c", "\x85", "b")), [1, 2, 5, 4, 1], "a b a"),
        (Vocabulary(("🇩🇪", "ll", "l", "=", "y")), [1, 2, 3, 4, 5], "🇩🇪lll=y"),
        (Vocabulary(("see", "a", "all"), "words"), [1, 2, 3, 0, 3], "see a all all"),
        (Vocabulary((r"\pi", "r", "^"), "latex"), [1, 2, 3, 2], r"\pi r^r"),
    ],
    ids=["space", "repeat", "empty", "line breaks", "long entries", "words", "latex"],
)
def test_every_token_is_spelled(vocab, path, text):
    session = wrapped(vocab, np.eye(vocab.classes)[path])
    assert read(session, as_input(blotches(60), width=320))[0][0] == text
    entries = session.get_modelmeta().custom_metadata_map["character"].splitlines()
    assert vocab.tokenizer == "characters" or {len(entry) for entry in entries} == {1}
    assert yaml.safe_load(dictionary.settings(vocab))["PostProcess"]["character_dict"] == entries


@pytest.mark.parametrize("added", [(), ("ſ",)], ids=["base", "fine-tuned"])
def test_the_classes_keep_the_numbers_of_the_bases_dictionary(added):
    stock = ["a", "\u2126", "\u03a9", "🇩🇪", "a", "\u2003", "b"]  # NFC merges the two omegas.
    vocab = Vocabulary((*stock, " ", *added), normalize=True)
    model = paddleocr_graph(
        constant_network(np.eye(vocab.classes)[[7, 3, 8, 4]]), CONFIG, vocab, None
    )
    (probabilities,) = session_of(model).run(None, as_input(blotches(320)))
    assert [n for n in probabilities[0].argmax(1) if n] == [7, 3, 8, 4]
    assert probabilities.shape[2] == len(stock) + 2 + 2 * len(added)
    assert model.metadata_props[0].value.split("\n") == stock + [" ", *added] * len(added)
    assert model.ir_version == 8


@pytest.mark.parametrize("tokenizer", ["characters", "words"])
def test_right_to_left_text_comes_in_the_order_of_the_image(tokenizer):
    text = "שלום 12 עולם"
    empty = Vocabulary((), tokenizer, "rtl", bidi=tokenizer == "characters")
    vocab = Vocabulary(tuple(empty.tokens_in([text])), tokenizer, "rtl", empty.bidi)
    session = wrapped(vocab, np.eye(vocab.classes)[vocab.encode(text)])
    ((shown, _),) = read(session, as_input(blotches(320)))
    assert (shown[-1], logical_order(shown, "rtl")) == ("ש", text)


WORDS = ["total", "tax", "cash", "card", "date", "table", "cost", "seat"]
LETTERS = Vocabulary((" ", *sorted(set("".join(WORDS))), "0", "1"))
NGRAMS = Ngrams.count([f"{one} {other} 10" for one in WORDS for other in WORDS], 6, LETTERS)


def frames_of(text, doubts):
    """Each character is followed by a blank. `doubts` maps a frame to a rival and its share."""
    path = [n for token in LETTERS.encode(text) for n in (token, 0)]
    probabilities = np.eye(LETTERS.classes)[path]
    for frame, (rival, share) in doubts.items():
        probabilities[frame] *= 1 - share
        probabilities[frame, rival] += share
    return probabilities


@pytest.mark.slow
def test_the_ngrams_choose_what_the_beam_search_chooses():
    rng, changed = np.random.default_rng(0), 0
    searching, greedy = (CtcDecoder(CONFIG, LETTERS, LanguageModel(n)) for n in (NGRAMS, None))
    for _ in range(10):
        text = " ".join(rng.choice(WORDS, 2)) + " 10"
        frames = rng.choice(2 * len(text), 4, replace=False)
        doubts = {n: (rng.integers(LETTERS.classes), rng.uniform(0.35, 0.7)) for n in frames}
        probabilities = frames_of(text, doubts)
        (wanted,), (plain,) = (d.decode(probabilities[None]) for d in (searching, greedy))
        session = wrapped(LETTERS, probabilities, NGRAMS)
        assert read(session, as_input(blotches(320)))[0][0] == wanted.text
        changed += wanted.text != plain.text
    assert changed > 5


@pytest.mark.parametrize(("share", "text"), [(0.85, "total"), (0.91, "totxl")])
def test_the_ngrams_never_overrule_a_confident_character(share, text):
    probabilities = frames_of("total", {6: (LETTERS.ids["x"], share)})
    session = wrapped(LETTERS, probabilities, NGRAMS, CONFIG.model_copy(update={"ngram_weight": 5}))
    ((found, frames),) = read(session, inputs := as_input(blotches(320)))
    confidence = session.run(None, inputs)[0][0, frames[3]].max()
    assert found == text
    assert math.isclose(confidence, share if "x" in text else 1 - share, abs_tol=1e-4)


@pytest.mark.parametrize("texts", [["a"], ["a" * n for n in range(1, 9)]], ids=["none", "some"])
def test_ngrams_work_with_a_dictionary_of_one_character(texts):
    vocab = Vocabulary(("a",))
    session = wrapped(vocab, [[0.4, 0.6]], Ngrams.count(texts, 3, vocab))
    assert read(session, as_input(blotches(9)))[0][0] == "a"
