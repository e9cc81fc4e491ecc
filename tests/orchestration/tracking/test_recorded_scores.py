"""`eval` records its scores on the model's run, in real MLflow."""

import json
import shutil
import socket

import pytest
from mlflow import MlflowClient
from support import STORED, write_lines
from support.command_line import run as command

from raytrain_ocr import Reader, load_config, record_scores
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import evaluations
from raytrain_ocr.orchestration.tracking.destination import embedded_uri
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs import run_ids
from raytrain_ocr.runs.identity import Resumption, claim
from raytrain_ocr.runs.lock import locked

CHECKPOINT = STORED / "v2/runs/svtr/checkpoints/step-00000300"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What it has learned.


@pytest.fixture
def labels(tmp_path):
    return write_lines(tmp_path / "data", [*TEXTS, "ABC"])


def begin(storage, tracked=True, **tracking):
    """A run with one checkpoint, without the training. Returns its folder and its tracker."""
    config = load_config({"storage": str(storage), "tracking": tracking})
    run = Location.of(storage) / "run"
    run.local.mkdir(parents=True)
    claim(run, config, {}, Resumption(begun=False))
    for file in CHECKPOINT.iterdir():
        (run / "checkpoints" / CHECKPOINT.name / file.name).write(file.read_bytes())
    tracker = Tracker(config, run) if tracked else None
    journal = tracker.journal if tracker else Journal(run)
    journal.start("key", "run", None, config.public(), {"folder": str(run)})
    return run, tracker


def finished(storage):
    run, tracker = begin(storage)
    tracker.journal.end("key", "FINISHED", {}, None)
    tracker.close()
    return run


def runs_in(storage):
    client = MlflowClient(embedded_uri(Location.of(str(storage))))
    return client.search_runs([found.experiment_id for found in client.search_experiments()])


def accuracies(run):
    return {k.removesuffix("/accuracy"): v for k, v in run.data.metrics.items() if "/accuracy" in k}


def scored(*arguments):
    printed = command("eval", *arguments, "--json")
    return json.loads(printed.stdout), printed.stderr


@pytest.mark.slow
def test_each_test_set_and_decoding_is_recorded_once_and_survives_a_rebuild(tmp_path, labels):
    run = finished(storage := tmp_path / "runs")
    (before,) = runs_in(storage)
    scored(run, labels, "--no-record")
    assert not accuracies(*runs_in(storage))
    for model in (run, run / "checkpoints" / CHECKPOINT.name, storage / before.info.run_id):
        scores, _ = scored(model, labels)
    plain = f"test/labels-{scores['data_digest'][:8]}"
    (words := tmp_path / "words.txt").write_text("abc")
    scored(run, labels, "model.beam=3", "--protocol=openocr")
    scored(run, labels, f"data.lexicon={words}")
    other, _ = scored(run, write_lines(tmp_path / "other", TEXTS))

    (after,) = runs_in(storage)
    found = accuracies(after)
    (with_lexicon,) = (name for name in found if name.startswith(f"{plain}/lexicon-"))
    assert found.keys() == {
        plain,
        with_lexicon,
        f"{plain}/protocol-openocr_beam-3",
        f"test/labels-{other['data_digest'][:8]}",
    }
    assert found[plain] == scores["accuracy"] == 5 / 6 > found[with_lexicon]
    client = MlflowClient(embedded_uri(Location.of(storage)))
    close_abandoned_runs(Location.of(storage))  # It sends the journal, which repeats the scores.
    assert [m.step for m in client.get_metric_history(after.info.run_id, f"{plain}/cer")] == [300]
    assert (run / "journal.jsonl").read().count(b'"evaluation"') == 4
    assert after.data.tags[f"{plain}/data"] == str(labels)
    digests = {used.dataset.digest for used in after.inputs.dataset_inputs}
    assert digests == {scores["data_digest"], other["data_digest"]}
    assert (after.info.status, after.info.end_time) == ("FINISHED", before.info.end_time)

    (storage / "mlflow.db").unlink()
    shutil.rmtree(run.local / "evaluations")
    close_abandoned_runs(Location.of(storage))
    (rebuilt,) = runs_in(storage)
    assert (accuracies(rebuilt), rebuilt.info.end_time) == (found, before.info.end_time)


def test_a_trial_gets_its_own_scores(tmp_path, searched, lines):
    original, result = searched
    storage = shutil.copytree(original, tmp_path / "copy")
    scores, _ = scored(storage / "run/search", lines)
    (with_scores,) = (r for r in runs_in(storage) if any("test/" in k for k in r.data.metrics))
    assert with_scores.info.run_id == result.best.mlflow_run_id
    assert with_scores.data.metrics[f"test/labels-{scores['data_digest'][:8]}/cer"] == scores["cer"]
    command("runs", "rm", "run", "--storage", storage, "--yes")
    assert not (storage / "run").exists()


@pytest.mark.slow
def test_a_run_that_is_training_keeps_its_journal_to_itself(tmp_path, labels):
    run, tracker = begin(storage := tmp_path / "runs")
    with locked(run):
        tracker.close()
        with tracker.journal.path.open("ab") as file:
            file.write(b'{"kind": "start", "ru')
        journal = tracker.journal.path.read_bytes()
        scored(run, labels)
        assert tracker.journal.path.read_bytes() == journal
    (found,) = runs_in(storage)
    assert (found.info.status, [*accuracies(found).values()]) == ("RUNNING", [5 / 6])
    (storage / "mlflow.db").unlink()
    close_abandoned_runs(Location.of(storage))
    assert accuracies(*runs_in(storage)) == accuracies(found)


def test_scores_go_to_the_latest_attempt_and_bring_no_deleted_run_back(tmp_path, labels):
    run, tracker = begin(storage := tmp_path / "runs")
    tracker.journal.start("key~2", "again", None, {}, {"folder": str(run)})
    tracker.journal.end_all("FINISHED", {})
    tracker.close()
    scored(run, labels)
    assert [found.info.run_name for found in runs_in(storage) if accuracies(found)] == ["again"]
    client = MlflowClient(tracker.uri)
    client.delete_experiment(runs_in(storage)[0].info.experiment_id)
    assert "does not have this run" in scored(run, labels)[1]
    close_abandoned_runs(Location.of(storage))
    assert not runs_in(storage)


def test_what_cannot_be_recorded_is_still_scored(tmp_path, labels):
    run = finished(storage := tmp_path / "runs")
    copied = shutil.copytree(run.local / "checkpoints", storage / "copied/checkpoints")
    assert scored(copied.parent, labels)[1] == ""
    (run.local / "evaluations").write_text("A file, where the folder should be.")
    scores, message = scored(run, labels)
    assert (scores["samples"], "were not recorded" in message) == (6, True)
    assert not accuracies(*runs_in(storage))

    (run.local / "evaluations").unlink()
    (storage / "mlflow.db").unlink()
    assert "start `raytrain-ocr ui`" in scored(run, labels)[1]
    assert not (storage / "mlflow.db").exists()


def test_a_server_is_asked_only_if_the_user_knows_it_and_not_for_long(
    tmp_path, labels, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.setblocking(False)
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        run, _ = begin(tmp_path / "runs", tracked=False, uri=uri)
        assert "give --tracking-uri" in scored(run, labels)[1]
        with pytest.raises(BlockingIOError):
            silent.accept()
        run_ids.register_run_id("f" * 32, run, run.parent, "key")
        with monkeypatch.context() as patch:
            patch.setattr(evaluations, "WAIT_SECONDS", 1)
            assert "no answer in 1 s" in scored(run, labels)[1]
    _, message = scored(run, labels, "--tracking-uri", uri.replace("//", "//me:secret@"))
    assert "MLflow lacks them" in message and "secret" not in message
    assert Journal(run, abandoned=False).read(0)[-1].event.scores["accuracy"] == 5 / 6


def test_a_run_in_s3(s3, labels, tmp_path, monkeypatch):
    run = finished(storage := "s3://bucket/runs")
    journal, reader = s3.objects["runs/run/journal.jsonl"], Reader(str(run))
    assert record_scores(reader, labels, reader.evaluate(labels))
    found = accuracies(*runs_in(storage))
    assert ([*found.values()], s3.objects["runs/run/journal.jsonl"]) == ([5 / 6], journal)
    monkeypatch.setenv("HOME", str(tmp_path / "another head"))
    close_abandoned_runs(Location.of(storage))
    assert accuracies(*runs_in(storage)) == found
