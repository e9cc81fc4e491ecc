"""Plugins that add a whole family. tests/models/test_every_family.py trains one without Ray."""

import pickle
import subprocess
import sys

import mlflow
import pandas
import pytest
import torch
from support import fitting, folder_of, packed, small_config, weights_at
from support.families import example_plugin
from support.plugins import documented, forget

from raytrain_ocr import InputError, Reader, list_runs, load_config, train, tune
from raytrain_ocr.config import with_values
from raytrain_ocr.config.stored import stored_config
from raytrain_ocr.exporting.export import export
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint
from raytrain_ocr.training.plan import make_plan

SLOTS = documented("class SlotsConfig")
NOTEBOOK = """
from torch import nn
from raytrain_ocr import CtcConfig, CtcRecognizer, register_family

@register_family("cell")
class CellConfig(CtcConfig):
    dim: int = 8

    def build(self, vocab):
        return Cell(self, vocab)

class Cell(CtcRecognizer):
    def __init__(self, config, vocab):
        super().__init__(config, vocab)
        self.encoder = nn.Conv2d(1, config.dim, (32, 4), 4)
        self.classifier = nn.Linear(config.dim, vocab.classes)

    def encode(self, images):
        return (self.encoder(self.normalize(images).permute(0, 3, 1, 2)).flatten(2).mT,)

    def frames(self, width):
        return width // 4
"""


@pytest.fixture(autouse=True)
def _forget_plugins(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget()


def run_cell(code):
    exec(code, {"__name__": "__main__"})


def test_a_modules_family_is_searched_served_listed_and_exported(cluster, tmp_path, lines):
    image, storage = lines.parent / "images/0.png", tmp_path / "runs"
    search = {"space": {"model.dim": {"grid": [8, 16]}}, "concurrency": 1, "prune_after": 1}
    with example_plugin(tmp_path):
        (tmp_path / "slots.py").unlink()  # No worker can find it there.
        config = small_config(storage, lines, {"name": "slots", "dim": 8}, tune=search)
        result = tune(config)
        stored = [Checkpoint.find(trial.last_checkpoint) for trial in result.trials]
        assert {len(each.tensors(WEIGHTS)["columns.bias"]) for each in stored} == {8, 16}
        (expected,) = Reader(result.best.best_checkpoint).read([image])
        export(result.best.best_checkpoint, tmp_path / "slots.onnx")

    assert [run.status for run in list_runs(str(storage)).runs] == ["finished"]
    with pytest.raises(InputError, match="needs the plugin slots"):
        Reader(result.best.best_checkpoint)
    assert Reader(tmp_path / "slots.onnx").read([image])[0].text == expected.text

    (manifest,) = storage.rglob("MLmodel")
    table = pandas.DataFrame({"image": [image.read_bytes()]})
    assert mlflow.pyfunc.load_model(str(manifest.parent)).predict(table)["text"][0] == expected.text


def test_a_notebooks_family_trains_on_two_workers_as_it_does_here(cluster, tmp_path, lines):
    run_cell(NOTEBOOK)
    run_cell(NOTEBOOK.replace("dim: int = 8", "dim: int = 12"))  # The cell is edited and run again.
    config = small_config(tmp_path, lines, {"name": "cell"}, optim__name="sgd", cluster__workers=2)
    result = train(config)
    list(fitting(here := with_values(config, {"name": "here"})))
    stored = Checkpoint.find(result.last_checkpoint).tensors(WEIGHTS)
    assert stored["encoder.bias"].shape == (12,)
    torch.testing.assert_close(stored, weights_at(here, 8))


@pytest.mark.slow
def test_a_family_that_takes_only_one_width_is_exported(tmp_path, lines):
    run_cell(SLOTS.replace("positions[: columns.shape[1]]", "positions[:15]"))
    config = small_config(tmp_path, lines, {"name": "slots", "image": {"sizes": [[16, 64]]}})
    list(fitting(config))
    export(folder_of(config).uri, tmp_path / "slots.onnx")
    exported, expected = (Reader(tmp_path / name).evaluate(lines) for name in ("slots.onnx", "run"))
    assert exported["cer"] == expected["cer"]


def test_a_stored_section_is_whole_without_its_plugin():
    run_cell(NOTEBOOK)
    stored = load_config({"model": {"name": "cell", "dim": 4, "ngram": 3}}).public()
    forget()
    config = stored_config(stored)
    assert (config.public(), config.model.ngram_order) == (stored, 3)
    with pytest.raises(InputError, match="defined in a script or a notebook"):
        config.model.build(config.model.vocabulary())


@pytest.mark.slow
def test_a_config_reaches_a_node_that_lacks_a_library_of_its_plugin(tmp_path):
    """There it stands for a missing plugin, so that the job can say what to install."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/library.py").touch()
    (tmp_path / "needy.py").write_text(f"import library\n{SLOTS}")
    sys.path.append(str(tmp_path / "site"))
    config = load_config({"plugins": [str(tmp_path / "needy.py")], "model": {"name": "slots"}})
    del sys.modules["library"]
    code = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer).model))"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(config))
    assert printed.startswith(b"MissingPlugin(name='slots', plugin='needy'")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("(RecognizerConfig)", "", "must be a subclass of CtcConfig or RecognizerConfig"),
        ("def build", "def make", "lacks the method `build`"),
        ('"dim": 128', '"dims": 128', "its default for model.dims is invalid"),
        ('"slots-wide"', '"vit"', "'vit': that name is built in"),
        ("max_tokens: int", "ngram: int", "only a CtcConfig may have the key `ngram`"),
        ("max_tokens: int", "augmentation: int", "model.augmentation has another meaning"),
        ("(losses.mean(1) * weights)", "losses.mean(1)", "by `labels.weights`"),
        ("return Loss(", "return (", "must return a `Loss"),
        ("def generate", "def decode", "cannot be built: TypeError.*generate"),
        (".softmax(1)", ".softmax(7)", r"fails in a training step: IndexError.*faulty.py, line"),
        (" + self.positions[: columns.shape[1]]", "", "gives no gradient to positions"),
        ("return ids, log_probabilities", "return ids", "fails in a training step"),
        ("return ids, log_probabilities", "return ids, log_probabilities.exp()", "log-probabil"),
        ("return ids, log_probabilities", "return ids, log_probabilities[:, 0]", "from `generate`"),
    ],
)
@pytest.mark.filterwarnings("ignore:Field name")
def test_a_faulty_family_gets_one_clear_error(tmp_path, lines, right, wrong, message):
    assert SLOTS.count(right) == 1
    (file := tmp_path / "faulty.py").write_text(SLOTS.replace(right, wrong))
    with pytest.raises(InputError, match=message) as raised:
        config = small_config(tmp_path, lines, {"name": "slots"}, plugins=str(file))
        make_plan(config, packed(config))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (".mT,)", ",)", r"frames of \(batch, frames, 8\) from `encode`, and not \(3, 8, 16\)"),
        (".mT,)", ".mT)", "must return a tuple"),
        ("width // 4", "width // 2", "has 16 frames for a width of 64, but `frames` says 32"),
    ],
)
def test_a_ctc_family_is_held_to_its_frames(tmp_path, lines, right, wrong, message):
    run_cell(NOTEBOOK.replace(right, wrong))
    config = small_config(tmp_path, lines, {"name": "cell", "image": {"sizes": [[32, 64]]}})
    with pytest.raises(InputError, match=message):
        make_plan(config, packed(config))
