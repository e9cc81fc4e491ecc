"""What a release wrote must open in every later one. Add a folder for each new format version."""

import json
import shutil
from pathlib import Path

import pytest
from support import STORED, fitting, packed

from raytrain_ocr import Reader, load_config
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import Pack
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.search.trials import stored_trials
from raytrain_ocr.runs.identity import Resumption, claim, with_defaults_of


@pytest.mark.parametrize(
    ("version", "family"), [("v1", "svtr"), ("v1", "vit"), ("v2", "svtr"), ("v3", "svtr")]
)
def test_a_stored_run_reads_its_stored_shards_and_resumes(tmp_path, monkeypatch, version, family):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / "copy"))
    assert Reader(f"runs/{family}").evaluate("shards")["accuracy"] == 1

    record = json.loads(Path(f"runs/{family}/run.json").read_text())
    # As the command of that time gives it: the keys that came later are at today's defaults.
    run = Location.of(f"runs/{family}")
    config = with_defaults_of(run, load_config(record["config"], ["train.steps=301"]))
    longer = Resumption(begun=True, may_change=("train.steps",))
    assert claim(run, config, packed(config).digests(), longer) == record["id"]
    assert with_defaults_of(run, load_config(record["config"], ["train.steps=301"])) == config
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
    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", "model.ngram=4 model.guidance=1")
    assert Reader(STORED / "v1/runs/vit").evaluate(STORED / "v1/shards")["accuracy"] == 1
    assert Reader(STORED / "v1/runs/svtr").config.model.ngram == 0


@pytest.mark.parametrize("model", ["v1/runs/svtr", "v2/runs/svtr", "v2/svtr.onnx"])
def test_a_stored_model_keeps_its_own_rules_for_text(model):
    reader = Reader(STORED / model)
    assert reader.vocab.split("e\u0301\u00a0") == ["e", "\u0301", "\u00a0"]
    assert not reader.config.model.bidi


@pytest.mark.parametrize(("version", "family"), [("v1", "vit"), ("v2", "svtr")])
def test_a_stored_run_keeps_the_defaults_that_its_command_left_unsaid(tmp_path, version, family):
    record = json.loads((STORED / version / "runs" / family / "run.json").read_text())
    record["config"]["optim"]["name"] = "adamw"
    if family == "vit":
        record["config"]["model"]["ctc_weight"] = 0
    (tmp_path / "run.json").write_text(json.dumps(record))
    given = load_config({"model": {"name": record["config"]["model"]["name"]}})
    kept = with_defaults_of(Location.of(tmp_path), given)
    assert (kept.optim.name, getattr(kept.model, "ctc_weight", 0)) == ("adamw", 0)
    assert (kept.model.direction, kept.model.image.rotate_tall) == ("ltr", None)
    assert (kept.model.bidi, kept.model.normalize_labels) == (False, False)
