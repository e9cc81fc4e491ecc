"""`export` with --format paddleocr, --int8 and --data."""

import json
import re
import subprocess
import sys
from ast import literal_eval
from pathlib import Path

import onnx
import pytest
import yaml
from PIL import Image, ImageDraw, ImageFont
from support import ROOT, draw, fitting, folder_of, packed, small_config, write_lines
from support.command_line import run
from support.tiny_pretrained import write_ppocr, write_trocr

from raytrain_ocr import InputError, Reader, RunError
from raytrain_ocr.exporting import export as exporting
from raytrain_ocr.exporting import int8
from raytrain_ocr.exporting.paddleocr import dictionary
from raytrain_ocr.exporting.validation_lines import own_lines
from raytrain_ocr.models.svtr.model import Svtr
from raytrain_ocr.networks.opening import open_model
from raytrain_ocr.runs.checkpoint import Checkpoint

RUNS = ROOT / "tests/stored/v1/runs"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What the stored runs have learned.

pytestmark = pytest.mark.slow  # They trace a network.


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A calibrated run. Its validation list needs `data.root`, and has a wrong label in four."""
    folder = tmp_path_factory.mktemp("trained")
    labels = write_lines(folder / "lines", TEXTS * 32)
    rows = labels.read_text().splitlines()
    val = folder / "val.txt"
    val.write_text("".join(row + "2" * (n % 4 == 0) + "\n" for n, row in enumerate(rows)))
    data = {"data__val": str(val), "data__root": str(labels.parent), "data__augment": "none"}
    config = small_config(folder, labels, train__steps=200, optim__lr=0.02, **data)
    list(fitting(config))
    return folder_of(config).uri


@pytest.fixture(scope="module")
def traced(trained):
    return Reader(trained).engine.model.onnx_graph().SerializeToString()


@pytest.fixture
def model(trained, traced, monkeypatch):
    """The trained run, which is traced only once."""
    monkeypatch.setattr(Svtr, "onnx_graph", lambda _: onnx.load_from_string(traced))
    return trained


def export(*arguments):
    return json.loads(run("export", *arguments, "--json").stdout)


def operators(file):
    def inside(graph):
        for node in graph.node:
            yield node.op_type
            for attribute in node.attribute:
                yield from inside(attribute.g)

    return set(inside(onnx.load(file).graph))


def test_rows_in_memory_are_scored_as_their_files(model, tmp_path):
    texts = ["abc", "c1", "21a", "zz"]
    rows = [(draw(text, shade), text) for shade, text in enumerate(texts)]
    scores = [
        exporting.export(model, tmp_path / f"{n}.onnx", data=data)["validation"]
        for n, data in enumerate([rows, write_lines(tmp_path, texts)])
    ]
    assert scores[0]["samples"] == 4
    assert scores[0]["cer"] == scores[1]["cer"] > 0


def test_rapidocr_reads_with_a_trained_model(model, tmp_path):
    pytest.importorskip("rapidocr")
    export(model, tmp_path / "model.onnx", "--format", "paddleocr")
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Rec.model_path": str(tmp_path / "model.onnx")})
    lines = [draw(text).convert("RGB").resize((28 * len(text) + 20, 48)) for text in TEXTS]
    found = [engine(line, use_det=False, use_cls=False).txts[0] for line in lines]
    assert found == [prediction.text for prediction in Reader(model).read(lines)]
    assert len(set(found) & set(TEXTS)) > 2


def test_the_manuals_page_is_read_with_rapidocr(tmp_path):
    rapidocr = pytest.importorskip("rapidocr")
    published = Path(rapidocr.__file__).parent / "models/PP-OCRv6_rec_small.onnx"
    export(published, tmp_path / "model.onnx", "--format", "paddleocr")
    page, places = Image.new("RGB", (900, 400), "white"), {"Invoice 2041": 60, "Total 37.50": 220}
    for text, top in places.items():
        ImageDraw.Draw(page).text((80, top), text, fill="black", font_size=48)
    page.save(tmp_path / "page.jpg")
    section = (ROOT / "docs/export.md").read_text().partition("## RapidOCR and PaddleOCR")[2]
    block = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    barred = "import sys; sys.modules.update(raytrain_ocr=None, torch=None)\n"
    words = "print([(w, b[0][0], b[1][0]) for line in page.word_results for w, _, b in line])"
    command = [sys.executable, "-c", barred + block + words]
    *lines, boxes = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert [line.partition(" ")[2] for line in lines] == list(places)
    font, wanted = ImageFont.load_default(48), []
    for text in places:
        first, second = text.split()
        edges = [80 + font.getlength(part) for part in ("", first, first + " ", text)]
        wanted += [(first, *edges[:2]), (second, *edges[2:])]
    assert literal_eval(boxes) == [pytest.approx(word, abs=20) for word in wanted]


def test_paddleocr_gets_its_settings_and_no_users_file_is_lost(model, tmp_path):
    out, settings = tmp_path / "rec/inference.onnx", tmp_path / "rec/inference.yml"
    assert export(model, out, "--format", "paddleocr")["settings"] == str(settings)
    assert yaml.safe_load(settings.read_text())["PostProcess"]["character_dict"] == list("12abc")
    export(model, out, "--format", "paddleocr", "--replace")
    for place in (out, out.parent):
        for opening in (Reader, open_model):
            with pytest.raises(InputError, match="Give the checkpoint that it came from"):
                opening(place)
    out.unlink()
    settings.write_text("Global: {}\n")
    refusal = run("export", model, out, "--format", "paddleocr", "--replace", status=2)
    assert "is not an earlier" in refusal.stderr
    assert (settings.read_text(), out.exists()) == ("Global: {}\n", False)


def test_the_dictionary_goes_beside_the_file_and_replaces_only_an_exports(model, tmp_path):
    out, keys, options = tmp_path / "rec.onnx", tmp_path / "rec.txt", ("--format", "paddleocr")
    keys.write_text("1\n2")
    refusal = run("export", model, out, *options, "--replace", status=2)
    assert ("is not an earlier" in refusal.stderr, keys.read_text()) == (True, "1\n2")
    keys.unlink()
    assert export(model, out, *options)["dictionary"] == str(keys)
    assert keys.read_text() == "1\n2\na\nb\nc"

    earlier = onnx.load(out)
    earlier.metadata_props[0].value = "x\ny"
    onnx.save(earlier, out)
    keys.write_text("x\ny")
    export(model, out, *options, "--replace")
    assert keys.read_text() == "1\n2\na\nb\nc"


def test_an_export_knows_its_training_images_unless_told_not_to(model, tmp_path, caplog):
    out, lines = tmp_path / "model.onnx", write_lines(tmp_path, [*TEXTS, "cab", "b2"])
    export(model, out, "--int8")
    assert Reader(out).evaluate(lines)["trained_on"] == len(TEXTS)
    assert "has trained on 5 of these 7 images" in caplog.text
    export(model, out, "--no-fingerprints", "--replace")
    assert Reader(out).evaluate(lines).get("trained_on", 0) == 0


def test_a_models_labels_neither_score_nor_calibrate_an_export(model, tmp_path):
    write_lines(tmp_path, TEXTS)
    marks = {"review": "unchecked", "labelled_by": "a model", "fingerprint": "0" * 16}
    rows = [{"image": f"images/{n}.png", "text": text} for n, text in enumerate(TEXTS)]
    rows = [json.dumps(row | marks if n < 2 else row) for n, row in enumerate(rows)]
    (tmp_path / "mixed.jsonl").write_text("\n".join(rows))
    written = export(model, tmp_path / "model.onnx", "--data", tmp_path / "mixed.jsonl")
    assert written["validation"]["samples"] == 3


def test_a_wrong_dictionary_in_paddleocrs_format_is_not_written(tmp_path, monkeypatch):
    published = Path(pytest.importorskip("rapidocr").__file__).parent
    monkeypatch.setattr(dictionary, "_spell", lambda token, _: "x")
    with pytest.raises(RunError, match="In PaddleOCR's format, the model differs"):
        exporting.export(
            published / "models/PP-OCRv6_rec_small.onnx", tmp_path / "x.onnx", format="paddleocr"
        )
    assert not list(tmp_path.iterdir())


def test_only_ctc_models_have_paddleocrs_format(tmp_path):
    write_trocr(tmp_path / "trocr")
    for place, message in {RUNS / "vit": "a vit", tmp_path / "trocr": "a trocr"}.items():
        with pytest.raises(InputError, match=message):
            exporting.export(place, tmp_path / "model.onnx", format="paddleocr")


@pytest.mark.parametrize("format", ["raytrain", "paddleocr"])
def test_int8_reports_its_cost_on_the_runs_own_data(model, format, tmp_path):
    out = tmp_path / "model.onnx"
    trial = export(model, out, "--int8", "--format", format)["int8"]
    before, after = trial["before"], trial["after"]
    assert (trial["method"], after["samples"]) == ("static", 120)  # 40 lines gave the ranges.
    assert before["accuracy"] == after["accuracy"] == pytest.approx(0.75, abs=0.06)
    assert after["bytes"] == pytest.approx(out.stat().st_size, abs=200)
    assert "QuantizeLinear" in operators(out)
    if format == "raytrain":
        assert [found.text for found in Reader(out).read(map(draw, TEXTS))] == TEXTS
        # Larger weights would overflow on a CPU without VNNI.
        arrays = map(onnx.numpy_helper.to_array, onnx.load(out).graph.initializer)
        assert max(abs(a.astype(int)).max() for a in arrays if a.dtype == "int8") == 64


def test_int8_quantises_the_decoder_of_a_vit(tmp_path):
    out, labels = tmp_path / "model.onnx", write_lines(tmp_path, TEXTS)
    result = run("export", RUNS / "vit", out, "--int8", "--data", labels)
    assert re.search(r"float32 +100.00% +0.00%.*\n *dynamic int8 +100.00%", result.stdout)
    assert "only roughly" in result.stderr
    (loop,) = (node for node in onnx.load(out).graph.node if node.op_type == "Loop")
    assert "MatMulInteger" in {node.op_type for node in loop.attribute[0].g.node}
    assert Reader(out).evaluate(labels)["accuracy"] == 1


def test_int8_falls_back_and_then_refuses_if_it_loses_too_much(model, tmp_path, monkeypatch):
    def broken(network, *_):
        graph = onnx.load_from_string(network)
        largest = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        for tensor in graph.graph.initializer:
            if len(tensor.raw_data) > len(largest.raw_data) // 4:
                tensor.raw_data = bytes(len(tensor.raw_data))
        return graph.SerializeToString()

    monkeypatch.setattr(int8, "_static", broken)
    trial = export(model, tmp_path / "one.onnx", "--int8")["int8"]
    assert (trial["method"], trial["rejected"][0]["method"]) == ("dynamic", "static")
    monkeypatch.setattr(int8, "_dynamic", broken)
    refusal = run("export", model, tmp_path / "two.onnx", "--int8", status=1)
    assert ("--max-loss" in refusal.stderr, (tmp_path / "two.onnx").exists()) == (True, False)
    monkeypatch.setattr(int8, "LEAST_SPEEDUP", float("inf"))
    allowed = run("export", model, tmp_path / "two.onnx", "--int8", "--max-loss", 1)
    assert "not clearly faster" in allowed.stderr


def test_the_held_out_lines_are_those_of_the_run(tmp_path):
    labels = write_lines(tmp_path / "lines", 150)
    config = small_config(tmp_path, labels, data__val=None, train__steps=2)
    list(fitting(config))
    dataset, rows = packed(config).open()[1]
    saved = Checkpoint.find(folder_of(config).uri)
    wanted = [(dataset.value("image", row), dataset.value("label", row)) for row in rows]
    assert len(wanted) == 30
    assert sorted(own_lines(saved, [])) == sorted(wanted)
    labels.unlink()
    with pytest.raises(InputError, match=r"labels\.txt.*Give labelled lines with --data"):
        own_lines(saved, [])


def test_a_pretrained_model_needs_data_for_int8(tmp_path):
    write_ppocr(tmp_path / "ppocr")
    refusal = run("export", tmp_path / "ppocr", tmp_path / "model.onnx", "--int8", status=2)
    assert "has no validation data. Give labelled lines with --data" in refusal.stderr


def test_the_calibration_is_kept_or_fitted_anew_and_a_doubtful_one_is_named(model, tmp_path):
    def confidence(*arguments):
        result = run("export", model, tmp_path / "model.onnx", *arguments, "--replace", "--json")
        state = json.loads(result.stdout)["calibration"]
        assert ("--data" in result.stderr) == (state == "outdated")
        return state, Reader(tmp_path / "model.onnx").read([draw("abc")])[0].confidence

    stored = pytest.approx(Reader(model).read([draw("abc")])[0].confidence, abs=1e-3)
    assert confidence() == ("kept", stored)
    (words := tmp_path / "words.txt").write_text("\n".join(TEXTS))
    assert confidence(f"data.lexicon={words}") == ("outdated", stored)
    rows = (labels := write_lines(tmp_path, TEXTS * 20)).read_text().splitlines()
    labels.write_text("".join(row + "2" * (n % 3 > 0) + "\n" for n, row in enumerate(rows)))
    assert confidence("--data", labels) == ("fitted", pytest.approx(1 / 3, abs=0.1))
