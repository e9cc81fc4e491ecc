"""Tracing takes seconds, so each exported model serves several purposes."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support import ROOT, SMALL_SVTR, SMALL_VIT, draw, predict, random_images, write_lines

from raytrain_ocr import InputError, Reader, RunError, load_config
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.decoding.calibration import Calibration
from raytrain_ocr.decoding.language_model import LanguageModel
from raytrain_ocr.exporting import export as exporting
from raytrain_ocr.exporting.checking import as_arrays, difference
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.exported_engine import ExportedEngine
from raytrain_ocr.text.vocab import BLANK, Vocabulary

RUNS = ROOT / "tests/stored/v1/runs"
EARLIER = ROOT / "tests/stored/v2/svtr.onnx"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What the stored runs have learned.

pytestmark = pytest.mark.slow  # They trace a network.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for family in ("svtr", "vit"):
        exporting.export(RUNS / family, folder / f"{family}.onnx")
    return {family: folder / f"{family}.onnx" for family in ("svtr", "vit")}


@pytest.mark.parametrize("family", ["svtr", "vit"])
def test_the_file_alone_reads_and_scores_as_its_checkpoint(files, family, tmp_path):
    onnx.checker.check_model(files[family])
    assert str(ROOT).encode() not in files[family].read_bytes()
    labels = write_lines(tmp_path, TEXTS)
    reader, images = Reader(files[family]), sorted((tmp_path / "images").iterdir())
    texts, confidences = zip(*reader.read(images), strict=True)
    assert list(texts) == TEXTS
    wanted = [found.confidence for found in Reader(RUNS / family).read(images)]
    assert confidences == pytest.approx(wanted, abs=1e-4)
    assert reader.evaluate(labels)["accuracy"] == 1


def test_an_export_redacts_the_ngrams_of_an_earlier_checkpoint(tmp_path, caplog):
    run = ROOT / "tests/stored/v2/runs/svtr"
    exporting.export(run, tmp_path / "model.onnx")
    before, after = Reader(run), Reader(tmp_path / "model.onnx")
    assert (before.language.protects_confident, after.language.protects_confident) == (False, True)
    assert "leaves those out" in caplog.text
    assert "confidence of this export is not calibrated" in caplog.text
    assert after.evaluate(run.parent.parent / "shards")["accuracy"] == 1


@pytest.mark.parametrize(
    ("family", "block", "printed"), [("svtr", 1, "bb\n"), ("vit", 2, "b b\n")], ids=["svtr", "vit"]
)
def test_the_manuals_lines_read_without_this_package(files, family, block, printed, tmp_path):
    section = (ROOT / "docs/export.md").read_text().partition("## Without this package")[2]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    (tmp_path / "model.onnx").write_bytes(files[family].read_bytes())
    draw("bb", shade=3).save(tmp_path / "line.png")
    barred = "import sys; sys.modules.update(raytrain_ocr=None, torch=None)\n"
    command = [sys.executable, "-c", barred + blocks[0] + blocks[block]]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == printed


SIZES = {"image": {"sizes": [[16, 32], [32, 240]]}}
KINDS = {
    "local, positions, context": SMALL_SVTR
    | {"mixers": ["local", "conv"], "positions": True, "head": "context", "context_dim": 8}
    | {"context_depth": 1},
    "rectifier, columns, frames": SMALL_SVTR
    | {"mixers": ["conv2", "residual"], "norm": "post", "head": "columns", "frames": 5}
    | {"rectifier": {"size": [16, 48]}},
    "backbone, beam": SMALL_VIT
    | {"backbone": [1], "encoder_depth": 0, "decoder_depth": 1, "beam": 3},
}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_kind_of_layer_exports_for_any_size(kind):
    torch.manual_seed(0)
    model = load_config({"model": KINDS[kind] | SIZES}).model.build(Vocabulary(tuple("abc")))
    for weight in model.eval().parameters():  # Some begin at 0, and would hide their branch.
        weight += torch.randn_like(weight) * (0.2 if weight.numel() < 5000 else 0.005)
    if "beam" in kind:
        model.decoder.classifier.bias[BLANK] -= 3  # Texts long enough for hypotheses to swap.
    content = exporting.to_onnx(model, LanguageModel(), Calibration(), SeenImages())
    exported = ExportedEngine(content, Location.of("model.onnx"))
    decoder = exported.build_decoder(exported.language)
    for batch, size in [(1, (16, 20)), (5, (24, 52)), (2, (32, 236))]:
        images = random_images(batch, size)
        images.extents[-1, 1] //= 2
        assert difference(model, exported, images) < 1e-4
        wanted = [found.text for found in predict(model, images)]
        assert [found.text for found in decoder(exported.infer(*as_arrays(images)))] == wanted
        assert any(wanted)
        ours = decoder(exported.infer(images.pixels.numpy(), images.extents.numpy()), True)
        for one, other in zip(ours, model.build_decoder()(model.infer(images), True), strict=True):
            each = [token.probability for token in other.tokens]
            assert [token.probability for token in one.tokens] == pytest.approx(each, abs=1e-3)


@pytest.mark.parametrize("family", ["svtr", "vit"])
def test_a_graph_that_differs_is_not_written(files, family, tmp_path, monkeypatch):
    def of_other_weights(model, *_):
        for name, weight in model.state_dict().items():
            weight *= 0.9 if name.endswith("classifier.weight") else 1
        return files[family].read_bytes()

    monkeypatch.setattr(exporting, "to_onnx", of_other_weights)
    earlier = EARLIER.read_bytes()
    (tmp_path / "model.onnx").write_bytes(earlier)
    with pytest.raises(RunError, match="differs from the checkpoint"):
        exporting.export(RUNS / family, tmp_path / "model.onnx", replace=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]


def test_a_file_is_replaced_only_on_request(files, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "to_onnx", lambda *_: files["svtr"].read_bytes())
    out = tmp_path / "model.onnx"
    out.write_bytes(EARLIER.read_bytes())
    command = [sys.executable, "-m", "raytrain_ocr", "export", RUNS / "svtr", out]
    refusal = subprocess.run(command, capture_output=True, text=True)
    assert (refusal.returncode, out.read_bytes()) == (2, EARLIER.read_bytes())
    assert "--replace" in refusal.stderr
    assert exporting.export(RUNS / "svtr", out, replace=True)["bytes"] == out.stat().st_size
    assert out.read_bytes() == files["svtr"].read_bytes()


def test_mistakes_are_named(files, tmp_path):
    graph = onnx.load(files["svtr"])
    (entry,) = graph.metadata_props
    stored = json.loads(entry.value)
    edits = {"newer": {"format_version": 99}, "edited": {"language": "AAAA"}}
    for name, edit in (edits | {"longer": {"tokens": ["x", *stored["tokens"]]}}).items():
        entry.value = json.dumps(stored | edit)
        onnx.save(graph, tmp_path / f"{name}.onnx")
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "foreign.onnx")
    (tmp_path / "cut.onnx").write_bytes(files["svtr"].read_bytes()[:5000])
    faults = {"newer": "Upgrade", "foreign": "is neither", "cut": "is damaged", "absent": "no file"}
    faults |= {"edited": "lacks the dictionary", "longer": "does not fit its 6 classes"}
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            Reader(tmp_path / f"{name}.onnx")
    with pytest.raises(InputError, match="beam cannot change after export"):
        Reader(files["vit"], ["model.beam=2"])
    with pytest.raises(InputError, match="exported already"):
        exporting.export(files["vit"], tmp_path / "again.onnx")
    with pytest.raises(InputError, match="whose name ends in"):
        exporting.export(RUNS / "vit", tmp_path / "model")


def test_a_missing_extra_is_named(files, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install onnxscript$"):
        exporting.export(RUNS / "svtr", tmp_path / "model.onnx")
    assert Reader(files["svtr"]).read([np.asarray(draw("abc"))])[0].text == "abc"


def test_a_lexicon_and_ngrams_given_after_training_travel_in_the_file(tmp_path):
    (tmp_path / "words.txt").write_text("abb\nc1\n")
    (tmp_path / "corpus.txt").write_text("abca\nabcb\nabcc\naabc\nbabc\n")
    lexicon, corpus = f"data.lexicon={tmp_path}/words.txt", f"data.corpus={tmp_path}/corpus.txt"
    exporting.export(RUNS / "svtr", tmp_path / "model.onnx", [lexicon, corpus, "model.ngram=3"])
    (tmp_path / "words.txt").unlink()
    steered, plain = (Reader(tmp_path / "model.onnx", [f"model.beam={n}"]) for n in ("auto", 1))
    assert [reader.read([draw("abc")])[0].text for reader in (steered, plain)] == ["abb", "abc"]
    assert steered.vocab.encode("abc") in steered.language.ngrams.grams.tolist()
    with pytest.raises(InputError, match=r"need both model\.ngram"):
        Reader(RUNS / "svtr", [corpus])
