"""PP-OCR's files, against ONNX Runtime."""

import random
import string
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import STORED, draw, fitting, folder_of, random_images, small_config, write_lines
from support.published import PUBLISHED, published, total
from support.tiny_pretrained import CHARACTERS, write_ppocr

from raytrain_ocr import InputError, Reader, RunError
from raytrain_ocr.exporting.export import export
from raytrain_ocr.inference import gpus, opening
from raytrain_ocr.inference.torch_engine import TorchEngine
from raytrain_ocr.models.ppocr import nodes as ppocr_nodes
from raytrain_ocr.models.ppocr.definition import OPERATOR_NAMES
from raytrain_ocr.models.ppocr.operators import OPERATORS
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.text.unicode import visual_order
from raytrain_ocr.training.base_model import with_base


def assert_gives_the_runtimes_outputs(place, file):
    """Checks the network in PyTorch, and the graph that is written from it."""
    model = open_model(place).network()
    images = random_images(3, (48, 344), channels=3)
    images.extents[1, 1] = 200
    bgr = images.pixels.numpy()[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    bgr[1, :, :, 200:] = 0
    (expected,) = onnxruntime.InferenceSession(file).run(None, {"x": bgr})
    actual = model.infer(images)[0].softmax(2).detach().numpy()
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    graph = model.onnx_graph()
    onnx.checker.check_model(graph, full_check=True)
    feeds = {"pixels": images.pixels.numpy(), "extents": images.extents.numpy()}
    (logits,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(["logits"], feeds)
    np.testing.assert_allclose(torch.tensor(logits).softmax(2), expected, atol=2e-4)
    assert model.frames(344) == expected.shape[1]
    return Counter(operation.operator for operation in model.encoder.operations)


def test_every_chain_is_fused_and_gives_the_runtimes_outputs(tmp_path):
    operators = assert_gives_the_runtimes_outputs(tmp_path, write_ppocr(tmp_path))
    assert {"Attention", "Gelu", "HardSwish", "LayerNormalization", "Swish"} <= set(operators)
    assert not set(operators) & {"Erf", "Clip", "Pow", "MatMul", "Softmax", "Sigmoid"}


def swap_halves(op, x):
    op.nodes.append(onnx.helper.make_node("Split", [x], ["low", "high"], axis=1, split=[6, 10]))
    return op.Concat("high", "low", axis=1)


def flatten_and_restore(op, x):
    height, width = (op.Unsqueeze(op.Gather(op.Shape(x), n), axes=[0]) for n in (2, 3))
    area = op.Mul(height, width)
    flat = op.Tanh(op.Reshape(x, op.Concat([0, 16], op.Sub(op.Add(area, [1]), [1]), axis=0)))
    return op.Reshape(flat, op.Concat([0, 16], height, op.Div(area, height), axis=0))


def pad_and_pool(op, x):
    padded = op.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], 0.5)
    return op.MaxPool(padded, kernel_shape=[2, 3], ceil_mode=1)


def strided_same(op, x):
    weight = op.random(16, 16, 3, 3, size=0.1)
    small = op.Conv(x, weight, strides=[2, 3], auto_pad="SAME_LOWER")
    return op.Add(x, op.GlobalAveragePool(small))


def add_first_channel(op, x):
    return op.Add(x, op.Unsqueeze(op.Gather(x, 0, axis=1), axes=[1]))


def residual_block(op, x, side=1, **attributes):
    hidden = op.Relu(op.Conv(x, op.random(24, 16, 1, 1, size=0.2)))
    weights = op.random(16, 24, side, side, size=0.1), op.random(16)
    return op.Add(x, op.Conv(hidden, *weights, **attributes))


@pytest.mark.parametrize(("side", "pools"), [(1, 2), (3, 1)])
def test_only_a_pointwise_convolution_moves_behind_the_pooling(tmp_path, side, pools):
    file = write_ppocr(tmp_path, extra=partial(residual_block, side=side, auto_pad="SAME_UPPER"))
    assert assert_gives_the_runtimes_outputs(file, file)["AveragePool"] == pools


@pytest.mark.parametrize(
    "extra", [swap_halves, flatten_and_restore, pad_and_pool, strided_same, add_first_channel]
)
def test_rarer_operators_give_the_runtimes_outputs(tmp_path, extra):
    file = write_ppocr(tmp_path, extra=extra)
    assert "Conv" in assert_gives_the_runtimes_outputs(file, file)


def test_a_stored_checkpoint_gives_the_runtimes_outputs(tmp_path):
    stored = STORED / "v3/ppocr"
    assert "Attention" in assert_gives_the_runtimes_outputs(stored, write_ppocr(tmp_path))


@pytest.mark.parametrize("form", ["opset 13", "opset 18", "opset 20", "external", "unsorted"])
def test_the_same_graph_opens_in_other_forms(tmp_path, form):
    original = write_ppocr(tmp_path / "original")
    model, file = onnx.load(original), write_ppocr(tmp_path / "other")
    if form.startswith("opset"):
        model = onnx.version_converter.convert_version(model, int(form.split()[1]))
    elif form == "unsorted":
        model.graph.node.reverse()
    external = {"save_as_external_data": form == "external", "convert_attribute": True}
    onnx.save(model, file, **external, location="weights.bin", size_threshold=256)
    operators = assert_gives_the_runtimes_outputs(file, original)
    assert {"Attention", "LayerNormalization"} <= set(operators)


@pytest.mark.slow
def test_an_unfolded_file_of_opset_7_opens_fine_tunes_and_exports(tmp_path):
    file, later = write_ppocr(tmp_path / "base", opset=7), write_ppocr(tmp_path / "later")
    assert onnx.load(file).ir_version == 3
    operators = assert_gives_the_runtimes_outputs(file, file)
    assert operators + Counter(["Gelu"]) == assert_gives_the_runtimes_outputs(later, later)

    model = {"image": {"sizes": [[48, 128]]}, "freeze_encoder": 0, "rehearsal": 0}
    changes = {
        "train__steps": 80,
        "train__batch_size": 2,
        "optim__lr": 0.05,
        "data__augment": "none",
    }
    lines = write_lines(tmp_path / "lines", ["ab"] * 2)
    config = with_base(small_config(tmp_path, lines, model, train__init_from=file, **changes))
    list(fitting(config))
    export(folder_of(config).uri, tmp_path / "tuned.onnx")
    before, after = (
        Reader(place).read([draw("ab")])[0].text for place in (file, tmp_path / "tuned.onnx")
    )
    assert before != after == "ab"


def test_no_changed_graph_gives_a_traceback(tmp_path):
    file, rng, refused = write_ppocr(tmp_path, opset=7), random.Random(0), 0
    original = file.read_bytes()
    changes = [
        lambda graph, node: graph.input[0].type.tensor_type.ClearField("shape"),
        lambda graph, node: graph.output.insert(0, onnx.ValueInfoProto(name=node.output[0])),
        lambda graph, node: node.ClearField("attribute"),
        lambda graph, node: node.input.reverse(),
        lambda graph, node: setattr(node, "op_type", rng.choice(graph.node).op_type),
        lambda graph, node: node.input.__setitem__(slice(1), rng.choice(graph.node).output),
    ]
    for change in changes * 10:
        model = onnx.load_from_string(original)
        change(model.graph, rng.choice([node for node in model.graph.node if node.input]))
        onnx.save(model, file)
        try:
            Reader(file, ["cluster.device=cpu"]).read([draw("abc")])
        except InputError as error:
            assert str(file) in str(error)
            refused += 1
    assert 20 < refused < 60


def test_a_file_that_fails_only_on_wide_lines_is_named(tmp_path):
    file = write_ppocr(tmp_path, extra=lambda op, x: op.Add(x, op.Slice(x, [0], [40], [3])))
    reader = Reader(file, ["cluster.device=cpu"])
    with pytest.raises(RunError, match=r"inference\.onnx fails on images of \d+ by 48 pixels"):
        reader.read([draw("abc" * 9)])


LATIN_AND_GREEK = [*string.ascii_letters, *"äéñαβγδεζηθικλμνξοπρστυφχψω"]


ARABIC = "ابتثجحخدذرزسشصضطظعغفقكلمنهوي"


@pytest.mark.parametrize(
    ("letters", "text", "direction"),
    [
        (ARABIC, "كتاب abc جديد", "rtl"),
        (ARABIC, "the word كتاب is short", "ltr"),
        ("אבגדהוזחטיכלמנסעפצקרשת", "ספר abc חדש", "rtl"),
        ("абвгдежзийклмнاب", "اب де", "ltr"),
    ],
    ids=["arabic", "english", "hebrew", "cyrillic"],
)
def test_the_direction_follows_from_the_dictionary(tmp_path, letters, text, direction):
    vocab = Reader(write_ppocr(tmp_path, characters=[*LATIN_AND_GREEK, *letters])).vocab
    assert vocab.decode(vocab.ids[c] for c in visual_order(text, direction)) == text


def test_pytorch_has_every_operator_that_a_file_may_use():
    assert OPERATORS.keys() == OPERATOR_NAMES


@pytest.mark.parametrize("open_model", [open_model, Reader])
def test_a_quantised_or_fixed_graph_is_refused_with_the_cause(tmp_path, open_model):
    from onnxruntime.quantization import quantize_dynamic

    file = write_ppocr(tmp_path)
    quantize_dynamic(file, tmp_path / "int8.onnx", extra_options={"MatMulConstBOnly": False})
    with pytest.raises(InputError, match=r"not supported: .*DynamicQuantizeLinear"):
        open_model(tmp_path / "int8.onnx")
    model = onnx.load(file)
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = 320
    onnx.save(model, file)
    with pytest.raises(InputError, match="has a fixed batch size or width"):
        open_model(file)


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_generation_gives_the_runtimes_outputs_and_reads(name):
    place = published(name)
    file = place / "rec.onnx" if place.is_dir() else place
    operators, reader = assert_gives_the_runtimes_outputs(place, file), Reader(place)
    assert not set(operators) & {"Erf", "Clip", "Pow", "MatMul"}
    assert reader.read([total()])[0].text == "Total 42"
    assert (reader.config.model.image.sizes[0] < (48, 320)) == name.startswith("v6")


@pytest.mark.parametrize("where", ["metadata", "yml", "named text", "only text", "windows"])
def test_the_dictionary_is_found_inside_or_beside_the_file(tmp_path, where):
    file = write_ppocr(tmp_path, "rec.onnx", dictionary=where)
    (tmp_path / "notes.txt").write_text("a longer line\n" * len(CHARACTERS))
    if where == "windows":
        (tmp_path / "REC.TXT").write_text(" \r\n".join(CHARACTERS) + "\r\n", encoding="utf-8-sig")
    elif where.endswith("text"):
        name = "rec.txt" if where == "named text" else "keys.txt"
        (tmp_path / name).write_text("\n".join(CHARACTERS), encoding="utf-8")
    assert open_model(file).vocab.tokens == (*CHARACTERS, " ")


def test_a_missing_or_doubtful_dictionary_is_refused(tmp_path):
    file = write_ppocr(tmp_path, "rec.onnx", dictionary=None)
    for name, entries in [("one.txt", CHARACTERS), ("other.txt", CHARACTERS[::-1])]:
        (tmp_path / name).write_text("\n".join(entries), encoding="utf-8")
    with pytest.raises(InputError, match=r"needs a dictionary of 10 characters\. Put .* rec\.txt"):
        open_model(file)
    (tmp_path / "rec.txt").write_text("a\nb")
    with pytest.raises(InputError, match=r"rec\.txt has 2\."):
        open_model(file)


def test_an_unsupported_operator_is_named(tmp_path):
    with pytest.raises(InputError, match="operators that are not supported: Softsign"):
        open_model(write_ppocr(tmp_path, extra=lambda op, x: op.Softsign(x)))


def test_a_conversion_that_differs_from_the_runtime_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Gelu", torch.relu)
    with pytest.raises(InputError, match="its outputs differ from ONNX Runtime's"):
        open_model(write_ppocr(tmp_path))


def test_a_written_graph_that_differs_from_the_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(ppocr_nodes._FUSED, "Gelu", lambda op, x: op.Relu(x))
    with pytest.raises(InputError, match="its outputs differ from ONNX Runtime's"):
        Reader(write_ppocr(tmp_path), ["cluster.device=cpu"])


@pytest.mark.skipif(gpus._has_nvidia_driver(), reason="PyTorch is used on a GPU")
def test_a_file_is_read_without_pytorch(tmp_path):
    total().save(tmp_path / "line.png")
    command = ["predict", write_ppocr(tmp_path), tmp_path / "line.png"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raytrain_ocr", *command],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported and "torch" not in imported


@pytest.mark.parametrize("override", ["model.beam=1", "model.beam=4", "lexicon", "corpus"])
def test_both_engines_give_the_same_results(tmp_path, monkeypatch, override):
    file, words = published("v6-tiny"), tmp_path / "words.txt"
    words.write_text("Total 43\nSum\n")
    overrides = {
        "lexicon": [f"data.lexicon={words}"],
        "corpus": [f"data.corpus={words}", "model.ngram=3"],
    }.get(override, [override])
    overrides.append("cluster.device=cpu")
    line = total()
    images = [line, line.resize((line.width * 3, line.height)), line.resize((40, 9))]
    light = Reader(file, iter(overrides))
    monkeypatch.setattr(opening, "wants_gpu", lambda setting: True)
    heavy = Reader(file, iter(overrides))
    assert isinstance(heavy.engine, TorchEngine) and not isinstance(light.engine, TorchEngine)

    results = light.read_each(images, characters=True)
    assert (results[0].text == "Total 42") == (override != "lexicon")
    for found, expected in zip(results, heavy.read_each(images, characters=True), strict=True):
        assert found.text == expected.text
        assert found.confidence == pytest.approx(expected.confidence, abs=1e-3)
        boxes = ([piece.box for piece in result.characters] for result in (found, expected))
        np.testing.assert_allclose(*boxes, atol=1)
    for image, found in zip(images, results, strict=True):
        assert light.read([image]) == [(found.text, pytest.approx(found.confidence, abs=1e-5))]


@pytest.mark.parametrize(
    ("setting", "has_driver", "is_usable", "expected"),
    [
        ("auto", True, True, True),
        ("auto", True, False, False),
        ("auto", False, True, False),
        ("cpu", True, True, False),
        ("gpu", False, False, True),
    ],
)
def test_a_usable_gpu_is_preferred(monkeypatch, setting, has_driver, is_usable, expected):
    monkeypatch.setattr(gpus, "_has_nvidia_driver", lambda: has_driver)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_usable)
    assert gpus.wants_gpu(setting) == expected


@pytest.mark.parametrize("open_model", [open_model, Reader])
def test_other_files_and_folders_get_a_message(tmp_path, open_model):
    model = onnx.load(write_ppocr(tmp_path / "two", "a.onnx"))
    model.graph.node[-1].CopyFrom(
        onnx.helper.make_node("Sigmoid", model.graph.node[-1].input, model.graph.node[-1].output)
    )
    onnx.save(model, tmp_path / "two/det.onnx")
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle/inference.pdiparams").touch()
    (tmp_path / "cut.onnx").write_bytes(model.SerializeToString()[:999])
    for place, message in {
        tmp_path / "two": "holds several ONNX files",
        tmp_path / "two/det.onnx": "nor a PP-OCR text recogniser",
        tmp_path / "paddle": r"Convert it with paddle2onnx \(in a separate virtual environment",
        tmp_path / "cut.onnx": "is damaged, or is not an ONNX file",
        tmp_path / "absent.onnx": "There is no file",
        "ppocrv6-huge": "not one of ppocrv6-tiny, ppocrv6-small, ppocrv6-medium",
        "hf://only-a-name": "is not hf://ORG/NAME",
    }.items():
        with pytest.raises(InputError, match=message):
            open_model(place)


def test_an_export_cannot_be_trained():
    with pytest.raises(InputError, match="is an export"):
        open_model(STORED / "v3/svtr.onnx")


@pytest.mark.parametrize(("size", "limit"), [(500, "20 levels"), (2_000_000, "1 MiB")])
def test_a_dictionary_past_a_limit_is_refused(tmp_path, size, limit):
    model = write_ppocr(tmp_path)
    (tmp_path / "inference.yml").write_text("[" * size)
    with pytest.raises(InputError, match=f"limit of {limit}"):
        Reader(model)
