"""What a release wrote must open in every later one. Add a folder for each new format version."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import STORED, fitting, packed

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.trials import stored_trials
from raytrain_ocr.runs.identity import Resumption, claim, with_split_of


@pytest.mark.parametrize(
    ("version", "family"), [("v1", "svtr"), ("v1", "vit"), ("v2", "svtr"), ("v3", "svtr")]
)
def test_a_stored_run_reads_its_stored_shards_and_resumes(tmp_path, monkeypatch, version, family):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / "copy"))
    assert Reader(f"runs/{family}").evaluate("shards")["accuracy"] == 1

    def claimed(*overrides):
        config = load_config(run / "config.yaml", ["train.steps=301", *overrides])
        config = with_split_of(Location.of(run), config)
        longer = Resumption(begun=True, may_change=("train.steps",))
        return config, claim(Location.of(run), config, packed(config).digests(), longer)

    # Its config.yaml lacks the keys that came later, and their defaults are not its behaviour.
    run = Path("runs", family)
    run_id = json.loads((run / "run.json").read_text())["id"]
    overrides = []
    if version != "v3":
        with pytest.raises(InputError) as refusal:
            claimed()
        overrides = shlex.split(re.search(r"\(add (.*)\)", str(refusal.value))[1])
    assert claimed(*overrides)[1] == run_id
    config, again = claimed()  # The file has them all now.
    assert (again, config.data.hold_out) == (run_id, "lines" if version == "v3" else "images")
    opening, last = fitting(config)
    assert (opening.step, last.status, last.metrics["val/accuracy"]) == (300, "finished", 1)


@pytest.mark.parametrize(("version", "more"), [("v2", []), ("v3", ["symbols"])])
def test_a_stored_export_reads_with_its_ngrams_and_lexicon(version, more):
    reader = Reader(STORED / version / "svtr.onnx")
    assert reader.evaluate(STORED / version / "shards")["accuracy"] == 1
    assert reader.language.arrays().keys() == {"grams", "shares", "lexicon", *more}


def test_stored_shards_keep_their_marks_and_mix_with_older_ones():
    folders = [Location.of(STORED / name) for name in ("v3/shards-2", "v1/shards")]
    dataset = Dataset([Pack("stored", folder) for folder in folders])
    assert list(dataset.labels())[:3] == ["abc", "c1", "abc"]
    assert (dataset.pages()[0], dataset.pages()[1:].any()) == (255, False)
    assert (dataset.by_model()[1], dataset.by_model().sum()) == (True, 1)
    assert dataset.left_out() == {"illegible": ["stored (images/2.png)"]}


def test_stored_shards_keep_the_orientation_of_their_lines():
    folders = [Location.of(STORED / name) for name in ("v4/shards", "v3/shards-2")]
    orientations = Dataset([Pack("stored", folder) for folder in folders]).texts("orientation")
    assert orientations.to_pylist() == ["level", None, None]


def test_a_stored_checkpoint_keeps_its_split():
    reader = Reader(STORED / "v4/svtr")
    assert reader.evaluate(STORED / "v3/shards")["accuracy"] == 1
    images = Dataset([Pack("stored", Location.of(STORED / "v3/shards"))]).column("fingerprint")
    assert len(held_out := set(reader.engine.seen.held_out)) == 1 and held_out < set(images)


def test_a_stored_trial_opens():
    (trial,) = stored_trials(Location.of(STORED / "v1/runs/svtr/search"))
    assert (trial.params, trial.outcome.status, trial.error("cer")) == (
        {"optim.lr": 0.02},
        "finished",
        0,
    )


def test_the_environments_defaults_never_reach_a_stored_model(monkeypatch):
    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", "model.ngram=4 model.dropout=0.3")
    assert Reader(STORED / "v1/runs/vit").evaluate(STORED / "v1/shards")["accuracy"] == 1
    assert Reader(STORED / "v1/runs/svtr").config.model.ngram == 0


@pytest.mark.parametrize("model", ["v1/runs/svtr", "v2/runs/svtr", "v2/svtr.onnx"])
def test_a_stored_model_keeps_its_own_rules_for_text(model):
    reader = Reader(STORED / model)
    assert reader.vocab.split("e\u0301\u00a0") == ["e", "\u0301", "\u00a0"]
    assert not reader.config.model.bidi
